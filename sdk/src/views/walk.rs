//! Where the elements or the rows of a dense tensor lie.
//!
//! Both are "items": the places that a tensor's first few axes number, in row-major order. Every offset that this module
//! gives is an item's, counted in elements from `data`, so a view that follows them never touches a gap.

use std::ops::Range;

use super::Descriptor;

impl Descriptor {
    /// The distance in elements between neighbours along an axis.
    #[inline]
    #[track_caller]
    pub(crate) fn stride(&self, axis: usize) -> isize {
        let later = &self.shape()[axis..][1..];
        match self.0.strides.is_null() {
            // Only the sizes of an empty tensor can overflow.
            true => later.iter().fold(1usize, |all, &size| all.wrapping_mul(size)) as isize,
            // SAFETY: there is a stride for each axis, and slicing the shape has checked `axis`.
            false => unsafe { *self.0.strides.add(axis) as isize },
        }
    }

    /// The offset of the item with one position for each of the first `rank` axes, if there is one.
    #[inline]
    pub(super) fn offset(&self, rank: usize, index: &[usize]) -> Option<isize> {
        if index.len() != rank || index.iter().zip(self.shape()).any(|(position, size)| position >= size) {
            return None;
        }
        // The strides of an empty tensor may be anything, and its rows are all empty.
        if self.count() == 0 {
            return Some(0);
        }
        if self.0.strides.is_null() {
            let (leading, trailing) = self.shape().split_at(rank);
            let item = index.iter().zip(leading).fold(0, |item, (position, size)| item * size + position);
            return Some(trailing.iter().fold(item, |offset, size| offset * size) as isize);
        }
        Some(index.iter().enumerate().map(|(axis, &position)| position as isize * self.stride(axis)).sum())
    }

    /// The offset of an item of the first `rank` axes, which must exist. Out of line, to keep loops over rows small.
    #[inline(never)]
    fn nth_offset(&self, rank: usize, mut item: usize) -> isize {
        let mut offset = 0;
        for (axis, size) in self.shape()[..rank].iter().enumerate().skip(1).rev() {
            offset += (item % size) as isize * self.stride(axis);
            item /= size;
        }
        offset + item as isize * self.stride(0)
    }

    /// How many items the first `rank` axes number. Only for an empty tensor can that saturate.
    #[inline]
    pub(super) fn items(&self, rank: usize) -> usize {
        self.shape()[..rank].iter().fold(1, |all, &size| all.saturating_mul(size))
    }
}

/// The items of a tensor, as runs of evenly spaced ones that are as long as its strides allow.
#[derive(Clone, Copy)]
pub(super) struct Runs<'a> {
    pub tensor: &'a Descriptor,
    /// How many leading axes are not part of a run. With none, there is just one run.
    pub outer_rank: usize,
    pub length: usize,
    pub step: isize,
    /// The stride of the first axis, if it is not part of a run.
    first_stride: isize,
}

impl<'a> Runs<'a> {
    /// Of the items that the first `rank` axes number.
    #[inline]
    pub fn new(tensor: &'a Descriptor, rank: usize) -> Self {
        if tensor.count() == 0 {
            return Self { tensor, outer_rank: 0, length: tensor.items(rank), step: 0, first_stride: 0 };
        }
        let mut runs = Self { tensor, outer_rank: rank, length: 1, step: 0, first_stride: 0 };
        for (axis, &size) in tensor.shape()[..rank].iter().enumerate().rev() {
            let stride = tensor.stride(axis);
            match size {
                1 => {}
                _ if runs.length == 1 => runs.step = stride,
                _ if runs.step.checked_mul(runs.length as isize) == Some(stride) => {}
                _ => return Self { first_stride: tensor.stride(0), ..runs },
            }
            runs.outer_rank = axis;
            runs.length *= size;
        }
        runs
    }

    /// The run that an item is in, and its position there.
    #[inline]
    fn locate(&self, item: usize) -> (usize, usize) {
        if self.outer_rank == 0 { (0, item) } else { (item / self.length, item % self.length) }
    }

    /// The offset of a run's first item.
    #[inline]
    fn start(&self, run: usize) -> isize {
        if self.outer_rank <= 1 {
            run as isize * self.first_stride
        } else {
            self.tensor.nth_offset(self.outer_rank, run)
        }
    }

    /// The offset of an item, which must exist.
    #[inline]
    pub fn offset(&self, item: usize) -> isize {
        let (run, position) = self.locate(item);
        self.start(run) + position as isize * self.step
    }

    /// Visits these items, which must exist.
    #[inline]
    pub fn walk(self, items: Range<usize>) -> Walk<'a> {
        let mut walk = Walk { runs: self, next_run: 0, offset: 0, left_in_run: 0, left: items.len() };
        if walk.left > 0 {
            let (run, position) = self.locate(items.start);
            walk.next_run = run + 1;
            walk.offset = self.start(run) + position as isize * self.step;
            walk.left_in_run = self.length - position;
        }
        walk
    }

    #[inline]
    pub fn data<T>(&self) -> *mut T {
        self.tensor.0.data.cast()
    }
}

/// Visits items in order, and divides only where a run begins.
#[derive(Clone)]
pub(super) struct Walk<'a> {
    pub runs: Runs<'a>,
    next_run: usize,
    /// The next item's, if `left_in_run` is not 0.
    offset: isize,
    left_in_run: usize,
    left: usize,
}

impl Walk<'_> {
    #[inline]
    pub fn left(&self) -> usize {
        self.left
    }

    /// The offset of the first item, if the items that are left have `width` elements each and no gap between them.
    #[inline]
    pub fn contiguous(&self, width: usize) -> Option<isize> {
        let has_no_gap = self.left <= 1 || self.left <= self.left_in_run && self.runs.step == width as isize;
        has_no_gap.then_some(self.offset)
    }

    /// How many items the next call of [`advance`](Self::advance) could pass, if as many are left.
    #[inline]
    pub fn ahead_in_run(&self) -> usize {
        if self.left_in_run == 0 { self.runs.length } else { self.left_in_run }
    }

    /// Passes as many whole runs as `most` items make, if it stands at the start of one. Returns a walk over their starts.
    #[inline]
    pub fn take_runs(&mut self, most: usize) -> Option<Self> {
        let Runs { tensor, outer_rank, length, .. } = self.runs;
        let most = most.min(self.left);
        if most / 2 < length.max(1) || self.ahead_in_run() < length {
            return None;
        }
        let first = self.next_run - usize::from(self.left_in_run > 0);
        let count = most / length;
        self.next_run = first + count;
        self.left_in_run = 0;
        self.left -= count * length;
        Some(Runs::new(tensor, outer_rank).walk(first..first + count))
    }

    /// Passes this many items, or all that are left.
    #[inline]
    pub fn skip(&mut self, count: usize) {
        let next = self.next_run * self.runs.length - self.left_in_run;
        *self = self.runs.walk(next + count.min(self.left)..next + self.left);
    }

    /// Passes up to `most` items, all in one run. Returns the first one's offset, and their number.
    #[inline]
    pub fn advance(&mut self, most: usize) -> Option<(isize, usize)> {
        if self.left == 0 {
            return None;
        }
        if self.left_in_run == 0 {
            self.offset = self.runs.start(self.next_run);
            self.next_run += 1;
            self.left_in_run = self.runs.length;
        }
        let (first, count) = (self.offset, most.min(self.left_in_run).min(self.left));
        self.offset = first.wrapping_add(self.runs.step.wrapping_mul(count as isize));
        self.left_in_run -= count;
        self.left -= count;
        Some((first, count))
    }
}
