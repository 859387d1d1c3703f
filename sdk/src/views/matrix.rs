//! A matrix with any strides, for kernels that go along either of its axes.

use std::marker::PhantomData;
use std::ops::Range;
use std::{fmt, slice};

use opdock_abi::copy::{self, Axis};

use super::{In, Strided};
use crate::Element;

/// A matrix to read, with any strides. Transposing it, or taking a part, copies nothing.
///
/// ```
/// use opdock_sdk::views::Matrix;
///
/// let matrix = Matrix::new([2, 3], &[1, 2, 3, 4, 5, 6]);
/// assert_eq!(matrix.contiguous_row(1), Some(&[4, 5, 6][..]));
///
/// let (columns, mut copy) = (matrix.part(0..2, 1..3).transposed(), [0; 4]);
/// assert_eq!(columns.contiguous_row(0), None);
/// columns.read(&mut copy);
/// assert_eq!(copy, [2, 5, 3, 6]);
/// ```
#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    /// The shape and the strides lead from here only to elements, to which nothing writes during `'a`.
    first: *const T,
    shape: [usize; 2],
    strides: [isize; 2],
    /// How many rows are slices: all, or none.
    slices: usize,
    elements: PhantomData<&'a [T]>,
}

// SAFETY: it only reads, as a `&[T]` does.
unsafe impl<T: Sync> Send for Matrix<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Matrix<'_, T> {}

impl<'a, T: Element> In<'a, T, Strided> {
    /// The same elements as a [`Matrix`].
    ///
    /// # Panics
    /// If it does not have two axes.
    #[inline]
    #[track_caller]
    pub fn matrix(&self) -> Matrix<'a, T> {
        // The strides of an empty tensor may be anything.
        let strides = if self.is_empty() { [0; 2] } else { self.strides() };
        // SAFETY: these are the view's, whose elements nothing writes during `'a`.
        unsafe { Matrix::from_raw(self.as_ptr(), self.dims(), strides) }
    }
}

impl<'a, T: Element> Matrix<'a, T> {
    /// # Safety
    /// `first` must be aligned and not null, and the rest must be as the fields say.
    #[inline]
    unsafe fn from_raw(first: *const T, shape: [usize; 2], strides: [isize; 2]) -> Self {
        let slices = if strides[1] == 1 || shape[1] <= 1 { shape[0] } else { 0 };
        Self { first, shape, strides, slices, elements: PhantomData }
    }

    /// The matrix whose rows follow each other in `elements`.
    ///
    /// # Panics
    /// If they do not fill `shape`.
    #[inline]
    #[track_caller]
    pub fn new(shape: [usize; 2], elements: &'a [T]) -> Self {
        assert!(shape[0].checked_mul(shape[1]) == Some(elements.len()), "the elements do not fill {shape:?}");
        let strides = if elements.is_empty() { [0; 2] } else { [shape[1] as isize, 1] };
        // SAFETY: that leads to just the elements of the slice.
        unsafe { Self::from_raw(elements.as_ptr(), shape, strides) }
    }

    /// The number of rows, and of columns.
    #[inline]
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The distance in elements to the next row, and to the next column.
    #[inline]
    pub fn strides(&self) -> [isize; 2] {
        self.strides
    }

    /// The address of the first element, for a library that takes strides. Gaps must not be read.
    #[inline]
    pub fn as_ptr(&self) -> *const T {
        self.first
    }

    /// The columns for the rows, and the other way round.
    #[inline]
    #[must_use]
    pub fn transposed(self) -> Self {
        // SAFETY: they are the same elements.
        unsafe { Self::from_raw(self.first, [self.shape[1], self.shape[0]], [self.strides[1], self.strides[0]]) }
    }

    /// Some of the rows and columns.
    ///
    /// # Panics
    /// If it lacks any of them.
    #[inline]
    #[must_use]
    #[track_caller]
    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let has = |range: &Range<usize>, size| range.start <= range.end && range.end <= size;
        assert!(has(&rows, self.shape[0]) && has(&columns, self.shape[1]), "the part reaches outside the matrix");
        let shape = [rows.len(), columns.len()];
        // SAFETY: the part lies within the matrix. An empty one stays at its first address, which is known to be good.
        unsafe {
            if shape.contains(&0) {
                return Self::from_raw(self.first, shape, [0; 2]);
            }
            let offset = rows.start as isize * self.strides[0] + columns.start as isize * self.strides[1];
            Self::from_raw(self.first.offset(offset), shape, self.strides)
        }
    }

    /// Whether no row has a gap within it.
    #[inline]
    pub fn has_contiguous_rows(&self) -> bool {
        self.slices == self.shape[0]
    }

    /// The row with this number, if there is one and it has no gaps.
    #[inline(always)]
    pub fn contiguous_row(&self, index: usize) -> Option<&'a [T]> {
        // SAFETY: there is such a row, and its elements are neighbours.
        (index < self.slices).then(|| unsafe {
            slice::from_raw_parts(self.first.offset(index as isize * self.strides[0]), self.shape[1])
        })
    }

    /// Fills `into` with all elements, row after row.
    ///
    /// # Panics
    /// If its length is not their number.
    #[inline]
    #[track_caller]
    pub fn read(&self, into: &mut [T]) {
        assert!(self.shape[0].checked_mul(self.shape[1]) == Some(into.len()), "the elements do not fill the slice");
        self.read_with_stride(into, self.shape[1]);
    }

    /// Copies a row to each multiple of `stride` in `into`, and leaves what lies between them.
    ///
    /// Where rows are short, it is several times quicker than a `copy_from_slice` for each.
    ///
    /// # Panics
    /// If the rows would overlap, or `into` ends before the last one does.
    #[inline]
    #[track_caller]
    pub fn read_with_stride(&self, into: &mut [T], stride: usize) {
        let [rows, columns] = self.shape;
        if rows == 0 || columns == 0 {
            return;
        }
        let end = (rows - 1).saturating_mul(stride).saturating_add(columns);
        assert!(columns <= stride && end <= into.len(), "there is no room for {rows} rows of {columns}");
        let down = Axis { size: rows as isize, from: self.strides[0], to: stride as isize };
        let across = Axis { size: columns as isize, from: self.strides[1], to: 1 };
        // SAFETY: the axes reach just the matrix and parts of `into`, which is borrowed mutably and so is apart from it.
        unsafe { copy::matrix(down, across, self.first, into.as_mut_ptr()) }
    }
}

impl<T: Element> fmt::Debug for Matrix<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Matrix({} {:?})", T::DTYPE, self.shape)
    }
}
