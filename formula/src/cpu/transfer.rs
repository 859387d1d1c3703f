//! Moves values between a tensor and a buffer, converting them.

use opdock_simd::prelude::*;
use opdock_simd::raw::{PIECE, prefetch_line};

use super::loops::put;

const LINE: usize = 64;

/// A row with ragged ends streams only from this many bytes.
const LONG_ROW: usize = 2048;

/// Some rows of a tensor, or a piece of one row. A buffer holds them with no gaps.
#[derive(Clone, Copy)]
pub struct Patch {
    pub address: *mut u8,
    pub rows: usize,
    pub columns: usize,
    /// In elements.
    pub row_stride: isize,
    pub column_stride: isize,
}

impl Patch {
    /// The same elements as one row, if they are evenly spaced.
    #[inline]
    pub fn flattened(self) -> Self {
        let step = if self.columns == 1 { self.row_stride } else { self.column_stride };
        if self.rows > 1 && self.row_stride == step * self.columns as isize {
            Self { rows: 1, columns: self.rows * self.columns, column_stride: step, ..self }
        } else {
            self
        }
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.column_stride == 1 && (self.rows == 1 || self.row_stride == self.columns as isize)
    }
}

/// # Safety
/// `from` must describe `T`s that can be read, and `to` must have room for as many.
pub unsafe fn read<T: VectorFloat>(from: &Patch, to: *mut T::Lane) {
    vectorize!(simd => {
        let Patch { address, rows, columns, row_stride, column_stride } = *from;
        let in_vectors = if column_stride == 1 { columns - columns % T::LANES } else { 0 };
        for row in 0..rows {
            // SAFETY: each access is to elements of this row, in the patch and in the buffer.
            unsafe {
                let from = address.cast::<T>().offset(row as isize * row_stride);
                let to = to.add(row * columns);
                for at in (0..in_vectors).step_by(T::LANES) {
                    let vector = T::unpack(simd, from.add(at).cast::<T::Block>().read());
                    to.add(at).cast::<<T::Lane as VectorFloat>::Block>().write(T::Lane::pack(simd, vector));
                }
                for at in in_vectors..columns {
                    to.add(at).write(from.offset(at as isize * column_stride).read().widen());
                }
            }
        }
    });
}

/// With `streams`, it goes round the cache where it can.
///
/// # Safety
/// `to` must describe `T`s that can be written, and `from` must have as many values. With `streams`, nothing may touch them
/// until this thread has dropped a `Fence`.
pub unsafe fn write<T: VectorFloat>(from: *const T::Lane, to: &Patch, streams: bool) {
    vectorize!(simd => {
        let Patch { address, rows, columns, row_stride, column_stride } = *to;
        let is_long = columns * size_of::<T>() >= LONG_ROW;
        for row in 0..rows {
            // SAFETY: each access is to elements of this row, in the patch and in the buffer. Only aligned blocks stream.
            unsafe {
                let from = from.add(row * columns);
                let to = address.cast::<T>().offset(row as isize * row_stride);
                let is_seamless = to.addr().is_multiple_of(PIECE) && columns.is_multiple_of(T::LANES);
                let streams = streams && column_stride == 1 && (is_seamless || is_long);
                let (head, tail) = if column_stride != 1 {
                    (0, 0)
                } else if streams && !is_seamless {
                    // A cache line that gets both kinds of store is very slow, so the ends have theirs to themselves.
                    prefetch_line(to.add(columns - 1));
                    (to.addr().wrapping_neg() % LINE / size_of::<T>(), columns - to.add(columns).addr() % LINE / size_of::<T>())
                } else {
                    (0, columns - columns % T::LANES)
                };
                for at in (head..tail).step_by(T::LANES) {
                    let block = from.add(at).cast::<<T::Lane as VectorFloat>::Block>().read();
                    put::<_, T>(simd, T::Lane::unpack(simd, block), to.add(at), streams);
                }
                for end in [0..head, tail..columns] {
                    for at in end {
                        to.offset(at as isize * column_stride).write(T::narrow(from.add(at).read()));
                    }
                }
            }
        }
    });
}
