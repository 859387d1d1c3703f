//! The rows of a dense operand with any strides, as a sparse matrix picks them.
//!
//! It may pick few of them. So they are read where they lie, and copied together only if that pays.

use opdock_sdk::prelude::*;
use opdock_sdk::views::Matrix;

/// Reading an element across the grain costs about as much as copying this many.
const ACROSS: usize = 3;

/// The matrix itself if its rows have no gaps, or else a copy, if that pays for itself in this many `uses` of a row.
pub fn without_gaps<'a, T: Real>(
    cx: &'a CpuContext,
    matrix: Matrix<'a, T>,
    uses: usize,
) -> Result<Option<Matrix<'a, T>>> {
    let [height, width] = matrix.shape();
    if matrix.has_contiguous_rows() {
        return Ok(Some(matrix));
    }
    if uses.saturating_mul(ACROSS) < height {
        return Ok(None);
    }
    let copy = cx.scratch(height * width)?;
    cx.parallel_rows(height, 2 * grain(width), &mut *copy, |rows, copy| matrix.part(rows, 0..width).read(copy))?;
    Ok(Some(Matrix::new([height, width], copy)))
}

/// A matrix whose rows have no gaps, and indices that pick the same rows from it as `indices` do from `matrix`.
pub fn picked_by<'a, T: Real, I: IndexElement>(
    cx: &'a CpuContext,
    matrix: Matrix<'a, T>,
    indices: &'a [I],
) -> Result<(Matrix<'a, T>, &'a [I])> {
    if let Some(matrix) = without_gaps(cx, matrix, indices.len())? {
        return Ok((matrix, indices));
    }
    let ([height, width], count) = (matrix.shape(), indices.len());
    let (copy, numbers) = (cx.scratch(count * width)?, cx.scratch(count)?);
    cx.parallel_rows(count, grain(width * 8), (&mut *copy, &mut *numbers), |uses, (copy, numbers)| {
        for ((at, row), number) in uses.zip(copy.chunks_mut(width)).zip(numbers) {
            gather(matrix, indices[at].checked(height)?, row);
            *number = I::from_usize(at);
        }
        Ok(())
    })?;
    Ok((Matrix::new([count, width], copy), numbers))
}

/// The row that a sparse index picks from a matrix whose rows have no gaps, or the caller's error.
#[inline(always)]
pub fn picked<'a, T: Real>(matrix: &Matrix<'a, T>, index: impl IndexElement) -> Result<&'a [T]> {
    Ok(matrix.contiguous_row(index.checked(matrix.shape()[0])?).expect("the rows have no gaps"))
}

/// Said before a loop, this leaves each [`picked`] in it one comparison, and its row a known length.
#[inline(always)]
pub fn assert_rows<T: Real>(matrix: &Matrix<T>, width: usize) {
    assert!(matrix.has_contiguous_rows() && matrix.shape()[1] == width);
}

/// Gives any row of a matrix as a slice.
pub struct RowReader<'a, T> {
    matrix: Matrix<'a, T>,
    /// Room for a row, if they have gaps.
    buffer: Vec<T>,
}

impl<'a, T: Real> RowReader<'a, T> {
    pub fn new(matrix: Matrix<'a, T>) -> Result<Self> {
        let room = if matrix.has_contiguous_rows() { 0 } else { matrix.shape()[1] };
        Ok(Self { matrix, buffer: memory::filled(room, T::ZERO)? })
    }

    #[inline(always)]
    pub fn row(&mut self, index: usize) -> &[T] {
        if let Some(row) = self.matrix.contiguous_row(index) {
            return row;
        }
        gather(self.matrix, index, &mut self.buffer);
        &self.buffer
    }
}

fn gather<T: Real>(matrix: Matrix<T>, row: usize, into: &mut [T]) {
    matrix.part(row..row + 1, 0..into.len()).read(into);
}
