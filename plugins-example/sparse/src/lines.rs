//! The rows or the columns of a dense operand with any strides.
//!
//! A sparse matrix may pick few of them. So they are read where they lie, and copied together only if that pays.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use opdock_sdk::prelude::*;
use opdock_simd::fearless_simd::SimdBase;
use opdock_simd::prelude::*;

/// Reading an element across the grain costs about as much as copying this many.
const ACROSS: usize = 3;

/// This many lines are transposed together, so that each cache line is fetched once.
const STRIP: usize = 32;

/// `count` lines of `length` elements, to which nothing writes during `'a`.
#[derive(Clone, Copy)]
pub struct Lines<'a, T> {
    first: *const T,
    count: usize,
    length: usize,
    /// From one line to the next.
    stride: isize,
    /// From one element of a line to the next.
    step: isize,
    elements: PhantomData<&'a [T]>,
}

// SAFETY: it only reads, as a `&[T]` does.
unsafe impl<T: Sync> Sync for Lines<'_, T> {}

/// Lines that have no gaps within them.
#[derive(Clone, Copy)]
pub struct Slices<'a, T>(Lines<'a, T>);

impl<'a, T: VectorReal> Lines<'a, T> {
    pub fn rows_of(matrix: In<'a, T, Strided>) -> Self {
        let [count, length] = matrix.dims();
        let [stride, step] = if matrix.is_empty() { [0, 0] } else { matrix.strides() };
        Self { first: matrix.as_ptr(), count, length, stride, step, elements: PhantomData }
    }

    /// The columns for the rows, and the other way round.
    pub fn transposed(self) -> Self {
        Self { count: self.length, length: self.count, stride: self.step, step: self.stride, ..self }
    }

    /// Where they lie, or a copy that pays for itself in this many `uses` of a line. With neither, use [`get`](Self::get).
    pub fn slices(self, cx: &'a CpuContext, uses: usize) -> Result<Option<Slices<'a, T>>> {
        match self.in_place() {
            None if uses.saturating_mul(ACROSS) >= self.count => self.copied(cx).map(Some),
            found => Ok(found),
        }
    }

    /// Slices, and indices that pick the same lines from those as `indices` do from these.
    pub fn picked_by<I: IndexElement>(self, cx: &'a CpuContext, indices: &'a [I]) -> Result<(Slices<'a, T>, &'a [I])> {
        if let Some(slices) = self.slices(cx, indices.len())? {
            return Ok((slices, indices));
        }
        let (count, length) = (indices.len(), self.length);
        let (copy, numbers) = (cx.scratch(count * length)?, cx.scratch(count)?);
        cx.parallel_rows(count, grain(length * 8), (&mut *copy, &mut *numbers), |uses, (copy, numbers)| {
            for ((at, line), number) in uses.zip(copy.chunks_mut(length)).zip(numbers) {
                self.gather(indices[at].checked(self.count)?, 0, line);
                *number = I::from_usize(at);
            }
            Ok(())
        })?;
        Ok((Slices::over(copy, length), numbers))
    }

    /// Room for [`get`](Self::get).
    pub fn buffer(&self) -> Result<Vec<T>> {
        memory::filled(if self.in_place().is_some() { 0 } else { self.length }, T::ZERO)
    }

    /// One line, which is gathered in the [`buffer`](Self::buffer) if it has gaps.
    #[inline(always)]
    pub fn get<'b>(&'b self, index: usize, buffer: &'b mut [T]) -> &'b [T] {
        match self.in_place() {
            Some(slices) => slices.line(index),
            None => {
                self.gather(index, 0, buffer);
                buffer
            }
        }
    }

    #[inline(always)]
    fn in_place(self) -> Option<Slices<'a, T>> {
        (self.step == 1 || self.length <= 1 || self.count == 0).then_some(Slices(self))
    }

    /// Fills `values` with the elements of a line from `start` on.
    #[inline(always)]
    fn gather(&self, index: usize, start: usize, values: &mut [T]) {
        assert!(index < self.count && start <= self.length && values.len() <= self.length - start);
        for (at, value) in (start..).zip(values) {
            // SAFETY: both positions were checked above.
            *value = unsafe { *self.first.offset(index as isize * self.stride + at as isize * self.step) };
        }
    }

    fn copied(self, cx: &'a CpuContext) -> Result<Slices<'a, T>> {
        let Self { count, length, .. } = self;
        let copy = cx.scratch(count * length)?;
        cx.parallel_rows(count, 2 * grain(length), &mut *copy, |lines, copy| {
            for (first, strip) in lines.step_by(STRIP).zip(copy.chunks_mut(STRIP * length)) {
                vectorize!(simd => self.copy_strip(simd, first, strip));
            }
        })?;
        Ok(Slices::over(copy, length))
    }

    /// Fills `strip` with the lines from `first` on. Those of a transposed matrix go in squares, through registers.
    #[inline(always)]
    fn copy_strip<S: Simd>(&self, simd: S, first: usize, strip: &mut [T]) {
        let (length, side) = (self.length, Quarter::<T, S>::LEN);
        let [mut whole_lines, mut whole_length] = [0, 0];
        if let Some(across) = self.transposed().in_place() {
            [whole_lines, whole_length] = [strip.len() / length, length].map(|size| size - size % side);
            let across = across.narrowed(first..first + whole_lines);
            for start in (0..whole_length).step_by(side) {
                for line in (0..whole_lines).step_by(side) {
                    let mut square = [Quarter::<T, S>::splat(simd, T::ZERO); 4];
                    for (at, vector) in square[..side].iter_mut().enumerate() {
                        *vector = SimdBase::from_slice(simd, &across.line(start + at)[line..line + side]);
                    }
                    for (at, vector) in transpose(square)[..side].iter().enumerate() {
                        vector.store_slice(&mut strip[(line + at) * length + start..][..side]);
                    }
                }
            }
        }
        for (line, values) in strip.chunks_mut(length).enumerate() {
            let done = if line < whole_lines { whole_length } else { 0 };
            self.gather(first + line, done, &mut values[done..]);
        }
    }
}

/// A quarter of a [`Vector`]: four of `f32`, or two of `f64`.
pub type Quarter<T, S> = <<T as VectorReal>::Vector<S> as SimdBase<S>>::Block;

/// Of as many vectors as each has lanes.
#[inline(always)]
fn transpose<S: Simd, V: SimdBase<S>>([a, b, c, d]: [V; 4]) -> [V; 4] {
    if V::LEN == 2 {
        return [a.zip_low(b), a.zip_high(b), c, d];
    }
    let [a, b, c, d] = [a.zip_low(c), a.zip_high(c), b.zip_low(d), b.zip_high(d)];
    [a.zip_low(c), a.zip_high(c), b.zip_low(d), b.zip_high(d)]
}

impl<'a, T> Slices<'a, T> {
    fn over(elements: &'a [T], length: usize) -> Self {
        let (first, count) = (elements.as_ptr(), elements.len() / length);
        Self(Lines { first, count, length, stride: length as isize, step: 1, elements: PhantomData })
    }

    /// The line that a sparse index picks, or the caller's error.
    #[inline(always)]
    pub fn picked(&self, index: impl IndexElement) -> Result<&'a [T]> {
        index.checked(self.0.count).map(|index| self.line(index))
    }

    /// Some of the elements of each line.
    #[inline(always)]
    pub fn narrowed(self, part: Range<usize>) -> Self {
        assert!(part.start <= part.end && part.end <= self.0.length);
        Self(Lines { first: self.0.first.wrapping_add(part.start), length: part.end - part.start, ..self.0 })
    }

    pub fn byte_count(&self) -> usize {
        self.0.count * self.0.length * size_of::<T>()
    }

    #[inline(always)]
    fn line(&self, index: usize) -> &'a [T] {
        let Lines { first, count, length, stride, .. } = self.0;
        assert!(index < count);
        // SAFETY: there is such a line, and it has no gaps.
        unsafe { slice::from_raw_parts(first.offset(index as isize * stride), length) }
    }
}

impl<'a, T> From<Slices<'a, T>> for Lines<'a, T> {
    fn from(slices: Slices<'a, T>) -> Self {
        slices.0
    }
}
