//! COO and CSR matrices: their parts.

use std::ffi::c_void;
use std::{marker::PhantomData, slice};

use opdock_abi::{Device, ElementType, Format, IndexType, Layout, raw};

use super::structure::{Share, on_this_thread, scan};
use super::{Access, Key, Tensor, TensorView, Workspace};
use crate::error::{Result, ensure, error};

impl<'a> TensorView<'a> {
    /// A sparse matrix over three contiguous, aligned vectors.
    ///
    /// `rows` has each entry's row for COO, and for CSR where each row starts, with the number of entries last. On the CPU
    /// the structure is checked. The view can be an output in place if `values` can.
    pub fn sparse(
        format: Format,
        shape: &'a [usize; 2],
        rows: &'a TensorView<'_>,
        columns: &'a TensorView<'_>,
        values: TensorView<'a>,
    ) -> Result<Self> {
        Self::join(format, shape, rows, columns, &values, values.access)?.with_flags(&on_this_thread)
    }

    /// As [`sparse`](Self::sparse), with a way to share the check of a large matrix.
    pub(crate) fn sparse_sharing(
        format: Format,
        shape: &'a [usize; 2],
        [rows, columns, values]: [TensorView<'a>; 3],
        share: Share,
    ) -> Result<Self> {
        Self::join(format, shape, &rows, &columns, &values, values.access)?.with_flags(share)
    }

    #[inline]
    fn with_flags(mut self, share: Share) -> Result<Self> {
        self.raw.flags = self.check_structure(share)?;
        Ok(self)
    }

    /// Checks all but the indices' values. The caller must keep the parts alive, and `values` exclusive if writable.
    fn join(
        format: Format,
        shape: &'a [usize; 2],
        rows: &TensorView<'_>,
        columns: &TensorView<'_>,
        values: &TensorView<'_>,
        access: Access,
    ) -> Result<Self> {
        ensure!(format != Format::Dense, WrongValue, "a sparse tensor's format is coo or csr");
        for (name, part) in [("row indices", rows), ("column indices", columns), ("values", values)] {
            let is_vector =
                part.layout == Layout::Dense && part.shape().len() == 1 && part.is_contiguous() && part.is_aligned();
            ensure!(is_vector, WrongValue, "a sparse tensor's {name} must be a contiguous, aligned vector");
            ensure!(part.device == values.device, WrongValue, "a sparse tensor's parts must be on one device");
        }
        let index = IndexType::from_dtype(rows.dtype).filter(|_| rows.dtype == columns.dtype).ok_or_else(|| {
            error!(WrongType, "sparse indices must both be i32 or both i64, got {} and {}", rows.dtype, columns.dtype)
        })?;
        let largest = if index == IndexType::I32 { i32::MAX as usize } else { i64::MAX as usize - 1 };
        let fits = shape.iter().all(|&size| size <= largest) && values.len() <= largest;
        ensure!(fits, Limit, "{index} indices cannot address shape {shape:?} with {} entries", values.len());

        let wanted = (row_index_count(format, shape[0], values.len()), values.len());
        ensure!(
            (rows.len(), columns.len()) == wanted,
            WrongValue,
            "a {format} tensor of shape {shape:?} with {} values needs {} row and {} column indices, got {} and {}",
            values.len(),
            wanted.0,
            wanted.1,
            rows.len(),
            columns.len()
        );
        let overlaps = values.span.overlaps(rows.span) || values.span.overlaps(columns.span);

        let layout = Layout::new(format, index);
        let mut raw = values.raw;
        (raw.shape, raw.rank) = (shape.as_ptr().cast(), 2);
        (raw.format, raw.index_bits) = layout.to_raw();
        (raw.rows, raw.columns) = (rows.raw.data, columns.raw.data);
        let key = Key::tensor(shape, values.dtype, layout, values.device, false);
        let access = if overlaps { Access::ReadOnly } else { access };
        Ok(Self { raw, key, layout, access, row_indices: rows.len(), lent: PhantomData, ..*values })
    }

    /// A sparse tensor's values, as a vector.
    pub fn values(&self) -> Option<TensorView<'_>> {
        self.part(self.raw.data, self.element(), bytemuck::cast_ref(&self.raw.count))
    }

    /// A COO tensor's row indices, or a CSR tensor's row offsets.
    pub fn rows(&self) -> Option<TensorView<'_>> {
        self.part(self.raw.rows, self.layout.index_type()?.dtype().into(), &self.row_indices)
    }

    /// A sparse tensor's column indices.
    pub fn columns(&self) -> Option<TensorView<'_>> {
        self.part(self.raw.columns, self.layout.index_type()?.dtype().into(), bytemuck::cast_ref(&self.raw.count))
    }

    /// Whether a sparse tensor's entries are known to be in order of row, then column.
    pub fn has_sorted_entries(&self) -> bool {
        self.raw.flags & raw::TENSOR_SORTED != 0
    }

    /// Whether a sparse tensor's entries are known not to repeat.
    pub fn has_unique_entries(&self) -> bool {
        self.raw.flags & raw::TENSOR_UNIQUE != 0
    }

    fn part<'b>(&'b self, data: *mut c_void, element: ElementType, length: &'b usize) -> Option<TensorView<'b>> {
        self.layout.index_type()?;
        // SAFETY: the three callers above name a vector that `join` checked, with its own length. It borrows `self`.
        unsafe { TensorView::from_raw(data, element, self.device, slice::from_ref(length), None, Access::ReadOnly) }
            .ok()
    }

    /// Returns the descriptor's flags. Indices on another device cannot be read, so its kernels check them.
    pub(crate) fn check_structure(&self, share: Share) -> Result<u32> {
        let (Some(rows), Some(columns), Device::Cpu) = (self.rows(), self.columns(), self.device) else { return Ok(0) };
        match self.layout.index_type() {
            Some(IndexType::I32) => {
                scan::<i32>(self.layout.format(), self.shape(), rows.as_slice()?, columns.as_slice()?, share)
            }
            _ => scan::<i64>(self.layout.format(), self.shape(), rows.as_slice()?, columns.as_slice()?, share),
        }
    }
}

impl Tensor {
    /// A CSR matrix over these vectors, with no copy. See [`TensorView::sparse`].
    pub fn csr(shape: [usize; 2], row_offsets: Self, columns: Self, values: Self) -> Result<Self> {
        Self::checked(Format::Csr, shape, [row_offsets, columns, values])
    }

    /// A COO matrix over these vectors, with no copy. See [`TensorView::sparse`].
    pub fn coo(shape: [usize; 2], rows: Self, columns: Self, values: Self) -> Result<Self> {
        Self::checked(Format::Coo, shape, [rows, columns, values])
    }

    fn checked(format: Format, shape: [usize; 2], parts: [Self; 3]) -> Result<Self> {
        let mut tensor = Self::from_parts(format, shape, parts, 0)?;
        tensor.finish_structure(&on_this_thread).map(|()| tensor)
    }

    /// Joins rows, columns and values, without reading the indices.
    pub(crate) fn from_parts(format: Format, shape: [usize; 2], parts: [Self; 3], flags: u32) -> Result<Self> {
        let [rows, columns, values] = &parts;
        let mut view = TensorView::join(format, &shape, rows, columns, values, values.access())?;
        view.raw.flags = flags;
        // SAFETY: the view points into `parts`, which it then owns. It is writable only if `values` has no clone.
        Ok(unsafe { Self::from_view(view, parts) })
    }

    /// A sparse matrix over three new vectors, which hold values that are not specified.
    pub(crate) fn dirty_sparse(
        shape: &[usize],
        entries: usize,
        element: ElementType,
        layout: Layout,
        vector: impl Fn(usize, ElementType) -> Result<Self>,
    ) -> Result<Self> {
        let (&[height, width], Some(index)) = (shape, layout.index_type()) else {
            return Err(error!(Contract, "a sparse tensor has rank 2, got shape {shape:?}"));
        };
        let indices = |count| vector(count, index.dtype().into());
        let rows = indices(row_index_count(layout.format(), height, entries))?;
        let parts = [rows, indices(entries)?, vector(entries, element)?];
        Self::from_parts(layout.format(), [height, width], parts, 0)
    }

    /// A sparse matrix with a copy of `source`'s indices, and these values.
    pub(crate) fn with_structure_of(source: &TensorView<'_>, values: Self, workspace: Workspace<'_>) -> Result<Self> {
        let (Some(rows), Some(columns), &[height, width]) = (source.rows(), source.columns(), source.shape()) else {
            return Err(error!(Contract, "a dense tensor has no structure to copy"));
        };
        let (format, device) = (source.layout.format(), values.device);
        let parts = [rows.copy_to(device, workspace)?, columns.copy_to(device, workspace)?, values];
        if device == Device::Cpu && source.device != Device::Cpu {
            return Self::checked(format, [height, width], parts);
        }
        Self::from_parts(format, [height, width], parts, source.raw.flags)
    }
}

fn row_index_count(format: Format, height: usize, entries: usize) -> usize {
    if format == Format::Csr { height.saturating_add(1) } else { entries }
}
