//! Loops that reduce many elements to one.

use fearless_simd::prelude::*;
use opdock_sdk::{Float, Result, memory};

use crate::cache::prefetch_line;
use crate::map::store_end;
use crate::path::inlined;
use crate::{Inputs, Vector, VectorFloat, VectorReal, update};

/// Each lane adds this many terms before its sum moves to an `f64`, so that rounding errors do not
/// grow with the length.
const TERMS_PER_RUN: usize = 16;

/// The sum of `f` of each element of `inputs`.
///
/// # Panics
/// If the inputs differ in length.
#[inline(always)]
pub fn sum<S: Simd, I: Inputs<S>>(simd: S, inputs: I, f: impl Fn(I::Vectors) -> Vector<I::Wide, S>) -> f64 {
    let f = inlined(simd, f);
    let (lanes, zero) = (I::Wide::LANES, I::Wide::splat(simd, 0.0));
    let count = inputs.count();
    // Two sums, so that an addition need not wait for the one before.
    let (mut even, mut odd) = (zero, zero);
    let mut total = 0.0;
    let mut done = 0;
    loop {
        let run_end = count.min(done + 2 * lanes * TERMS_PER_RUN);
        while done + 2 * lanes <= run_end {
            // SAFETY: there are two more vectors.
            let (first, second) = unsafe { (inputs.load(simd, done), inputs.load(simd, done + lanes)) };
            (even, odd, done) = (even + f(first), odd + f(second), done + 2 * lanes);
        }
        if done + 2 * lanes > count {
            break;
        }
        total += (even + odd).reduce_sum().to_f64();
        (even, odd) = (zero, zero);
    }
    while done < count {
        let is_whole = done + lanes <= count;
        // SAFETY: a whole vector is left.
        let terms = f(if is_whole { unsafe { inputs.load(simd, done) } } else { inputs.load_end(simd) });
        even += if is_whole { terms } else { only_rest(simd, count, terms) };
        done += lanes;
    }
    total + (even + odd).reduce_sum().to_f64()
}

/// Writes `f` of each element of `inputs` to `output`, and gives the sum of those values before they were rounded.
///
/// The output stays in the cache, for a pass that needs the sum.
///
/// ```
/// use opdock_simd::prelude::*;
///
/// let mut squares = [0.0f32; 2];
/// assert_eq!(vectorize!(simd => map_and_sum(simd, &[3.0f32, 4.0][..], &mut squares, |x| x * x)), 25.0);
/// assert_eq!(squares, [9.0, 16.0]);
/// ```
///
/// # Panics
/// If the inputs and the output differ in length.
#[inline(always)]
pub fn map_and_sum<S: Simd, T: VectorFloat, I: Inputs<S, Wide = T::Wide>>(
    simd: S,
    inputs: I,
    output: &mut [T],
    f: impl Fn(I::Vectors) -> Vector<T, S>,
) -> f64 {
    let (f, count) = (inlined(simd, f), inputs.count());
    assert!(output.len() == count, "the inputs and the output differ in length");
    let (mut sums, mut total) = (T::splat(simd, 0.0), 0.0);
    if !count.is_multiple_of(T::LANES) {
        let terms = f(inputs.load_end(simd));
        store_end(T::pack(simd, terms), output);
        sums = only_rest(simd, count, terms);
    }
    let mut done = 0;
    loop {
        let run_end = count.min(done + T::LANES * TERMS_PER_RUN);
        while done + T::LANES <= run_end {
            inputs.look_ahead(done, false);
            // SAFETY: the inputs and the output have `count` elements, so a vector more. A block needs no alignment of its own.
            unsafe {
                let (terms, to) = (f(inputs.load(simd, done)), output.as_mut_ptr().add(done));
                prefetch_line(to.wrapping_byte_add(1024));
                to.cast::<T::Block>().write(T::pack(simd, terms));
                sums += terms;
            }
            done += T::LANES;
        }
        total += sums.reduce_sum().to_f64();
        if done + T::LANES > count {
            return total;
        }
        sums = T::splat(simd, 0.0);
    }
}

/// The largest element, or minus infinity if there is none. Unspecified if one is NaN.
#[inline(always)]
pub fn max<S: Simd, T: VectorFloat>(simd: S, values: &[T]) -> f64 {
    if values.is_empty() {
        return f64::NEG_INFINITY;
    }
    // An element that is seen twice changes nothing, so the end needs no mask.
    let end = values.load_end(simd);
    // Four maxima, since on many CPUs a comparison takes as long as an addition.
    let mut maxima = [end; 4];
    let mut fours = values.chunks_exact(4 * T::LANES);
    for four in &mut fours {
        for (maximum, block) in maxima.iter_mut().zip(four.chunks_exact(T::LANES)) {
            *maximum = maximum.max(block.load_end(simd));
        }
    }
    let mut maximum = maxima[0].max(maxima[1]).max(maxima[2].max(maxima[3]));
    for block in fours.remainder().chunks_exact(T::LANES) {
        maximum = maximum.max(block.load_end(simd));
    }
    maximum.reduce_max().to_f64()
}

/// Takes what [`Inputs::load_end`] gives of `count` elements, and keeps only those that follow the last whole vector.
#[inline(always)]
pub(crate) fn only_rest<S: Simd, V: SimdBase<S>>(simd: S, count: usize, vector: V) -> V {
    let lanes = vector.as_slice().len();
    let end = count.min(lanes);
    let mask = V::Mask::from_bitmask(simd, (1 << end) - (1 << (end - count % lanes)));
    mask.select(vector, V::splat(simd, Default::default()))
}

/// Sums down the columns of a matrix, which is given one row at a time.
#[derive(Clone, Debug)]
pub struct ColumnSums<W> {
    run: Vec<W>,
    rows_in_run: usize,
    totals: Vec<f64>,
}

impl<W: VectorReal> ColumnSums<W> {
    /// Sums of zero, for rows of `width` elements. It fails if there is no memory for them.
    pub fn try_new(width: usize) -> Result<Self> {
        let (run, totals) = (memory::filled(width, W::default())?, memory::filled(width, 0.0)?);
        Ok(ColumnSums { run, rows_in_run: 0, totals })
    }

    /// As [`try_new`](Self::try_new) for a width that is known to be small: with no memory, it aborts the process.
    pub fn new(width: usize) -> Self {
        ColumnSums { run: vec![W::default(); width], rows_in_run: 0, totals: vec![0.0; width] }
    }

    /// Adds `f` of each element of `row` to its column. A shorter row leaves out the last columns.
    ///
    /// # Panics
    /// If the row is wider.
    #[inline(always)]
    pub fn add<S: Simd, I: Inputs<S, Wide = W>>(&mut self, simd: S, row: I, f: impl Fn(I::Vectors) -> Vector<W, S>) {
        update(
            simd,
            &mut self.run[..row.count()],
            row,
            #[inline(always)]
            |sum, row| sum + f(row),
        );
        self.rows_in_run += 1;
        if self.rows_in_run == TERMS_PER_RUN {
            self.end_run();
        }
    }

    /// The sum of each column.
    #[inline(always)]
    pub fn into_totals(mut self) -> Vec<f64> {
        if self.rows_in_run > 0 {
            self.end_run();
        }
        self.totals
    }

    #[inline(always)]
    fn end_run(&mut self) {
        for (total, sum) in self.totals.iter_mut().zip(&mut self.run) {
            *total += std::mem::take(sum).to_f64();
        }
        self.rows_in_run = 0;
    }
}
