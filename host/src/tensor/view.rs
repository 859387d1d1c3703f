//! Borrowed tensors.

use std::borrow::Cow;
use std::ffi::c_void;
use std::{fmt, marker::PhantomData, ptr, slice};

use opdock_abi::{DType, Device, ElementType, Layout, raw};

use super::geometry::{self, Span};
use super::{Describe, Element, Key, Keyed, SpecRef, readable_as};
use crate::error::{Error, Result, ensure, error};

/// Whether ops may write to lent memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// It can only be an input.
    ReadOnly,
    /// It can be an output or a mutated input too.
    ReadWrite,
}

/// A tensor whose shape and data are borrowed. Making one allocates nothing.
///
/// ```
/// use opdock_host::TensorView;
///
/// let matrix = TensorView::from_slice(&[2, 3], &[1, 2, 3, 4, 5, 6])?;
/// let transposed = matrix.strided(&[3, 2], &[1, 3], 0)?;
/// assert_eq!(transposed.to_tensor()?.as_slice::<i32>()?, [1, 4, 2, 5, 3, 6]);
/// # Ok::<(), opdock_host::Error>(())
/// ```
// Neither `Clone` nor `Copy`, and no method returns anything that borrows for `'a`: a `Tensor` lends a view whose `'a`
// is longer than the truth.
pub struct TensorView<'a> {
    /// What a kernel sees. Its `strides` are null if and only if the tensor is contiguous.
    pub(super) raw: raw::Tensor,
    pub(super) key: Key,
    /// Of the elements, which for a sparse tensor are its values.
    pub(super) span: Span,
    /// How many indices `raw.rows` has.
    pub(super) row_indices: usize,
    pub(super) dtype: DType,
    pub(super) layout: Layout,
    pub(super) device: Device,
    pub(super) access: Access,
    pub(super) lent: PhantomData<&'a [u8]>,
}

// SAFETY: a view acts as a `&[u8]` or a `&mut [u8]`: writing needs the `TensorMut` that only `&mut self` gives.
unsafe impl Send for TensorView<'_> {}
// SAFETY: as above.
unsafe impl Sync for TensorView<'_> {}

impl<'a> TensorView<'a> {
    /// A read-only, row-major view of `data`.
    #[inline(always)]
    pub fn from_slice<T: Element>(shape: &'a [usize], data: &'a [T]) -> Result<Self> {
        check_length(shape, data)?;
        // SAFETY: `data` has as many elements as `shape`, and nothing writes to it while it is borrowed.
        unsafe {
            Self::from_raw(data.as_ptr().cast_mut().cast(), T::DTYPE.into(), Device::Cpu, shape, None, Access::ReadOnly)
        }
    }

    /// A row-major view of `data` that can be an output.
    #[inline(always)]
    pub fn from_mut_slice<T: Element>(shape: &'a [usize], data: &'a mut [T]) -> Result<Self> {
        check_length(shape, data)?;
        // SAFETY: `data` has as many elements as `shape`, is ours alone for `'a`, and is valid with any bits.
        unsafe {
            Self::from_raw(data.as_mut_ptr().cast(), T::DTYPE.into(), Device::Cpu, shape, None, Access::ReadWrite)
        }
    }

    /// A dense view of any memory. `strides` count elements; `None` is row-major. `data` need not be aligned.
    ///
    /// # Safety
    /// Every element that `shape` and `strides` reach from `data` must be initialized memory of `device`, valid for `'a`
    /// and for any work queued on it, and writable if `access` says so. While a call or a slice reads it, nothing else
    /// may write it; while a call writes it, nothing else may use it. The arguments of one call may overlap each other.
    #[inline(always)]
    pub unsafe fn from_raw(
        data: *mut c_void,
        element: ElementType,
        device: Device,
        shape: &'a [usize],
        strides: Option<&'a [isize]>,
        access: Access,
    ) -> Result<Self> {
        let dtype = element.dtype();
        let count = geometry::element_count(shape, dtype.size())?;
        if let Some(strides) = strides {
            ensure!(strides.len() == shape.len(), WrongValue, "shape {shape:?} cannot have strides {strides:?}");
        }
        let strides = strides.filter(|strides| count > 0 && !geometry::is_contiguous(shape, strides));
        let (data, span) = if count == 0 {
            (ptr::without_provenance_mut(raw::ALIGNMENT), Span::default())
        } else {
            let span = match strides {
                Some(strides) => Span::of_strided(data.addr(), dtype.size(), shape, strides),
                None => data.addr().checked_add(count * dtype.size()).map(|end| Span { start: data.addr(), end }),
            };
            let span = span.filter(|span| span.start != 0);
            (data, span.ok_or_else(|| error!(WrongValue, "a tensor of shape {shape:?} cannot lie at {data:p}"))?)
        };

        let mut raw = raw::Tensor::EMPTY;
        raw.data = data;
        raw.device = device.to_raw();
        raw.rank = shape.len() as i32;
        raw.shape = shape.as_ptr().cast();
        raw.strides = strides.map_or(ptr::null(), |strides| strides.as_ptr().cast());
        raw.count = count as u64;
        (raw.dtype, raw.quantization) = element.to_raw();
        let is_aligned = data.addr() & (dtype.size() - 1) == 0;
        let layout = Layout::Dense;
        let mut key = Key::tensor(shape, dtype, layout, device, is_aligned && strides.is_none());
        if let Some(strides) = strides {
            let has_rows = geometry::has_contiguous_rows(shape, strides) && geometry::is_nested(shape, strides);
            key = key.with_rows(is_aligned && has_rows);
        }
        Ok(Self { raw, key, span, row_indices: 0, dtype, layout, device, access, lent: PhantomData })
    }

    /// The same bytes as another element type with the same storage: `u8` as bool, or integers as quantized ones.
    pub fn with_element(mut self, element: impl Into<ElementType>) -> Result<Self> {
        self.set_element(element.into()).map(|()| self)
    }

    pub(super) fn set_element(&mut self, element: ElementType) -> Result<()> {
        let same_storage = readable_as(element.dtype()) == readable_as(self.dtype);
        ensure!(same_storage, WrongType, "a tensor of {} cannot be read as {}", self.dtype, element.dtype());
        self.dtype = element.dtype();
        (self.raw.dtype, self.raw.quantization) = element.to_raw();
        self.key = Key::tensor(self.shape(), self.dtype, self.layout, self.device, self.is_plain())
            .with_rows(self.key.has_rows());
        Ok(())
    }

    /// A read-only view of some of this contiguous tensor's elements. `strides` and `offset` count elements.
    pub fn strided<'b>(&'b self, shape: &'b [usize], strides: &'b [isize], offset: usize) -> Result<TensorView<'b>> {
        self.restride(shape, strides, offset, Access::ReadOnly)
    }

    /// As [`strided`](Self::strided), but it can be an output if this view can.
    pub fn strided_mut<'b>(
        &'b mut self,
        shape: &'b [usize],
        strides: &'b [isize],
        offset: usize,
    ) -> Result<TensorView<'b>> {
        self.restride(shape, strides, offset, self.access)
    }

    /// Only the holder of `&mut self` may ask for more than [`Access::ReadOnly`].
    pub(super) fn restride<'b>(
        &'b self,
        shape: &'b [usize],
        strides: &'b [isize],
        offset: usize,
        access: Access,
    ) -> Result<TensorView<'b>> {
        ensure!(
            self.layout == Layout::Dense && self.is_contiguous(),
            WrongValue,
            "only a contiguous tensor can be restrided"
        );
        let data = self.raw.data.wrapping_byte_add(offset.min(self.len()) * self.dtype.size());
        // SAFETY: the view is dropped unused unless it lies within this one, which has no gaps and which it borrows.
        let view = unsafe { TensorView::from_raw(data, self.element(), self.device, shape, Some(strides), access) }?;
        ensure!(
            self.span.contains(view.span),
            WrongValue,
            "the view reaches outside the tensor's {} elements",
            self.len()
        );
        Ok(view)
    }

    /// The right to write to this tensor. A call refuses it if the view is read-only.
    #[inline]
    pub fn to_mut(&mut self) -> TensorMut<'_> {
        TensorMut { writable: self.access == Access::ReadWrite, view: self }
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        // SAFETY: every constructor takes `shape` and `rank` from a slice that outlives the view.
        unsafe { slice::from_raw_parts(self.raw.shape.cast(), self.raw.rank as usize) }
    }

    /// The step of each axis in elements, unless the tensor is contiguous.
    #[inline]
    pub fn strides(&self) -> Option<&[isize]> {
        // SAFETY: `strides` is null or comes from a slice as long as `shape` that outlives the view.
        (!self.is_contiguous())
            .then(|| unsafe { slice::from_raw_parts(self.raw.strides.cast(), self.raw.rank as usize) })
    }

    /// Whether the elements lie in row-major order with no gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.raw.strides.is_null()
    }

    /// The number of elements, or of a sparse tensor's entries.
    #[inline]
    pub fn len(&self) -> usize {
        self.raw.count as usize
    }

    /// Whether there are no elements or entries.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The kind of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dtype with its scale and zero point.
    #[inline]
    pub fn element(&self) -> ElementType {
        let quantized = || ElementType::from_raw(self.raw.dtype, self.raw.quantization);
        self.dtype.is_quantized().then(quantized).flatten().unwrap_or(self.dtype.into())
    }

    /// Dense, or which sparse format.
    #[inline]
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Where the data is.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    /// The address of the first element, or of a sparse tensor's values, on the tensor's device.
    #[inline]
    pub fn as_ptr(&self) -> *mut c_void {
        self.raw.data
    }

    /// The bytes of a contiguous tensor on the CPU, or of a sparse one's values.
    pub fn bytes(&self) -> Result<&[u8]> {
        ensure!(self.device == Device::Cpu, WrongValue, "the tensor is on {}; copy it to the CPU first", self.device);
        ensure!(self.is_contiguous(), WrongValue, "the tensor is not contiguous; copy it with `to_tensor` first");
        // SAFETY: these are the view's own elements, which nothing writes while it is borrowed.
        Ok(unsafe { slice::from_raw_parts(self.raw.data.cast(), self.byte_count()) })
    }

    /// The elements of a contiguous tensor on the CPU, or a sparse one's values.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.check_readable_as::<T>()?;
        self.bytes().map(bytemuck::cast_slice)
    }

    pub(crate) fn check_readable_as<T: Element>(&self) -> Result<()> {
        ensure!(
            readable_as(self.dtype) == T::DTYPE,
            WrongType,
            "a tensor of {} cannot be read as {}",
            self.dtype,
            T::DTYPE
        );
        ensure!(self.is_aligned(), WrongValue, "the tensor is not aligned; copy it with `to_tensor` first");
        Ok(())
    }

    #[inline]
    pub(crate) fn is_aligned(&self) -> bool {
        self.raw.data.addr() & (self.dtype.size() - 1) == 0
    }

    #[inline]
    pub(crate) fn has_contiguous_rows(&self) -> bool {
        self.strides().is_none_or(|strides| geometry::has_contiguous_rows(self.shape(), strides))
    }

    /// Of its elements, or of a sparse tensor's values.
    #[inline]
    pub(crate) fn byte_count(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// Makes this the view of other memory.
    ///
    /// # Safety
    /// It must be plain and not empty. `data` must be aligned, and as for [`from_raw`](Self::from_raw) while it is used.
    #[inline(always)]
    pub(crate) unsafe fn move_to(&mut self, data: *mut c_void) {
        let length = self.span.end - self.span.start;
        self.raw.data = data;
        self.span = Span { start: data.addr(), end: data.addr() + length };
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.layout == Layout::Dense && self.is_contiguous() && self.is_aligned()
    }

    #[inline]
    pub(crate) fn descriptor(&self) -> &raw::Tensor {
        &self.raw
    }

    #[inline]
    #[doc(hidden)]
    pub fn span(&self) -> Span {
        self.span
    }
}

#[inline(always)]
pub(super) fn check_length<T>(shape: &[usize], data: &[T]) -> Result<()> {
    #[cold]
    fn mismatch(shape: &[usize], needed: usize, given: usize) -> Error {
        error!(WrongValue, "shape {shape:?} needs {needed} elements, got {given}")
    }

    let count = geometry::element_count(shape, size_of::<T>())?;
    if count == data.len() { Ok(()) } else { Err(mismatch(shape, count, data.len())) }
}

impl Keyed for TensorView<'_> {
    #[inline]
    fn key(&self) -> Key {
        self.key
    }

    #[inline]
    fn spec_ref(&self) -> SpecRef<'_> {
        // SAFETY: as in `shape`. A `Dim` is a transparent `i64`, and every size fits one.
        let dims = unsafe { slice::from_raw_parts(self.raw.shape.cast(), self.raw.rank as usize) };
        SpecRef { dims: Cow::Borrowed(dims), element: self.element(), layout: self.layout, device: self.device }
    }
}

impl Describe for TensorView<'_> {}

impl fmt::Debug for TensorView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({})", self.spec())
    }
}

/// The exclusive right to write to a tensor, which an output or a mutated input of a call needs.
#[derive(Debug)]
pub struct TensorMut<'a> {
    pub(crate) view: &'a TensorView<'a>,
    /// False for a read-only view or a shared tensor. The call reports that, since it knows the argument's name.
    pub(crate) writable: bool,
}

impl Keyed for TensorMut<'_> {
    #[inline]
    fn key(&self) -> Key {
        self.view.key
    }

    #[inline]
    fn spec_ref(&self) -> SpecRef<'_> {
        self.view.spec_ref()
    }
}

impl Describe for TensorMut<'_> {}
