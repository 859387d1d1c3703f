//! Finding rows in flat slices.

use std::ops::Range;

use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

/// Cuts the positions `range`, in a matrix with rows of `width`, at the ends of rows. Gives each row with its columns.
pub fn row_pieces(range: Range<usize>, width: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (range.start / width..range.end.div_ceil(width)).map(move |row| {
        let start = row * width;
        (row, range.start.saturating_sub(start)..width.min(range.end - start))
    })
}

/// As [`row_pieces`], with none so wide that what is kept for each of its columns leaves the cache.
pub fn strips(range: Range<usize>, width: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    row_pieces(range, width).flat_map(|(row, Range { start, end })| {
        (start..end).step_by(BATCH).map(move |start| (row, start..end.min(start + BATCH)))
    })
}

/// Some columns of a row, in a matrix with rows of `width`.
#[inline]
pub fn piece<'a, T>(matrix: &'a [T], width: usize, row: usize, columns: &Range<usize>) -> &'a [T] {
    &matrix[row * width..][columns.clone()]
}

/// How many columns are worth a task of their own, if it goes down `height` rows. A narrower strip wastes the cache.
pub fn column_grain(height: usize) -> usize {
    grain(height).max(256)
}

/// This many elements stay in the first-level cache from one pass to the next.
pub const BATCH: usize = 1024;

/// The most rows in a batch.
pub const BATCH_ROWS: usize = 16;

/// How many elements of rows this wide go through each pass together. The CPU overlaps their long chains of arithmetic.
pub fn batch_length(width: usize) -> usize {
    BATCH.next_multiple_of(width).min(BATCH_ROWS * width)
}

/// A row this long has left the cache by its second pass anyway, so threads may as well share it.
pub const LONG_ROW: usize = 8 * GRAIN;

/// The dot product of two long rows. Their segments are fixed, so it is the same on any number of threads.
pub fn long_dot<T: VectorFloat>(cx: &CpuContext, a: &[T], b: &[T]) -> Result<f64> {
    let mut sums = memory::filled(a.len().div_ceil(GRAIN), 0.0)?;
    cx.parallel_rows(sums.len(), 1, &mut sums[..], |segments, sums| {
        for (total, segment) in sums.iter_mut().zip(a.chunks(GRAIN).zip(b.chunks(GRAIN)).skip(segments.start)) {
            *total = vectorize!(simd => sum(simd, segment, |(a, b)| a * b));
        }
    })?;
    Ok(sums.iter().sum())
}

/// A step down a strip costs as much as this many elements, besides its own.
pub const STEP_DOWN: usize = 64;

/// So few rows do not repay the making of a tile.
const FEW_ROWS: usize = 8;

/// How many rows of a narrow matrix are taken for one, which then fills whole vectors.
pub const FOLD: usize = 16;

/// How to reduce down the columns of matrices that lie one after another. The shape alone decides.
pub enum Walk {
    /// Several matrices of this height and width at a time.
    Tiles([usize; 2]),
    /// They have one column, which is a row in memory.
    Rows,
    /// [`FOLD`] rows at a time.
    Folded,
    /// A row at a time, in strips that threads share.
    Strips,
}

impl Walk {
    /// For `count` matrices. A row of under `fewest_vectors` would spend its time at its ends.
    pub fn of<T: VectorFloat>([count, height, width]: [usize; 3], fewest_vectors: usize) -> Self {
        let is_narrow = width < 4 * T::LANES;
        match (height, width) {
            (_, 1) if count <= FEW_ROWS => Self::Rows,
            (1, _) => Self::Tiles([1, 1]),
            (_, 1) if height < fewest_vectors * T::LANES => Self::Tiles([height, 1]),
            (_, 1) => Self::Rows,
            (..=256, _) if is_narrow || height * width <= 256 * T::LANES => Self::Tiles([height, width]),
            _ if is_narrow => Self::Folded,
            _ => Self::Strips,
        }
    }
}

/// Takes results for folded rows, and gives each the combined result of all that belong to its column.
pub fn unfold<T: Copy>(results: &mut [T], width: usize, combine: impl Fn(T, T) -> T) {
    let (first, others) = results.split_at_mut(width);
    for other in others.chunks(width) {
        first.iter_mut().zip(other).for_each(|(first, &other)| *first = combine(*first, other));
    }
    others.chunks_mut(width).for_each(|other| other.copy_from_slice(first));
}
