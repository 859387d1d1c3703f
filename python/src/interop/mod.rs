//! Other libraries' arrays, through their C interfaces.

mod callables;
pub mod cuda;
pub mod dlpack;
pub mod numpy;
pub mod quantized;
pub mod scipy;
pub mod torch;

use std::ffi::c_void;

use opdock_host::{Access, DType, Device, ElementType, Result, TensorView};
use pyo3::prelude::*;
use smallvec::SmallVec;

/// The value of a plain `int` that fits. Unlike `extract`, it never makes an exception.
#[inline(always)]
pub fn small_int(object: &Bound<'_, PyAny>) -> Option<i64> {
    let (int, mut overflow) = (object.cast_exact::<pyo3::types::PyInt>().ok()?, 0);
    // SAFETY: it is a live `int`, and we hold the GIL.
    let value = unsafe { pyo3::ffi::PyLong_AsLongLongAndOverflow(int.as_ptr(), &mut overflow) };
    (overflow == 0).then_some(value)
}

/// What a Python object says of its dense tensor. Only this module's children make one, from the object's own fields.
///
/// Its shape and strides must be copied before any Python code runs, since that may reshape the object.
#[derive(Clone, Copy)]
pub struct Described<'a> {
    data: *mut c_void,
    pub dtype: DType,
    pub device: Device,
    access: Access,
    shape: &'a [usize],
    /// Empty for row-major.
    strides: &'a [isize],
    /// Shifting a stride right by this makes it count elements.
    stride_shift: u32,
    owner: &'a Bound<'a, PyAny>,
}

/// Space for the shape and strides of a tensor of low rank.
#[derive(Clone, Copy, Default)]
pub struct Geometry {
    shape: [usize; 6],
    strides: [isize; 6],
}

impl<'a> Described<'a> {
    /// A view whose shape and strides are in `geometry`, if they fit and are valid.
    #[inline(always)]
    pub fn view(self, geometry: &'a mut Geometry) -> Option<TensorView<'a>> {
        let shape = geometry.shape.get_mut(..self.shape.len())?;
        let strides = geometry.strides.get_mut(..self.strides.len())?;
        shape.iter_mut().zip(self.shape).for_each(|(copy, size)| *copy = *size);
        strides.iter_mut().zip(self.element_strides()).for_each(|(copy, stride)| *copy = stride);
        let strides = (!strides.is_empty()).then_some(&*strides);
        // SAFETY: this is the owner's description of its memory, and the owner is borrowed for as long as the view. As with
        // any array library, it is the program's part not to race with a call from another thread.
        unsafe { TensorView::from_raw(self.data, self.dtype.into(), self.device, shape, strides, self.access) }.ok()
    }

    /// Its length, if it is a contiguous and aligned vector.
    #[inline(always)]
    pub fn packed_length(&self) -> Option<usize> {
        let is_aligned = self.data.addr() & (self.dtype.size() - 1) == 0;
        let &[length] = self.shape else { return None };
        (is_aligned && self.element_strides().all(|stride| stride == 1)).then_some(length)
    }

    pub fn keep(self, py: Python<'_>) -> Dense<'_> {
        let Self { data, device, access, .. } = self;
        let (shape, strides) = (SmallVec::from_slice(self.shape), self.element_strides().collect());
        let owner = self.owner.clone().unbind().into_bound(py);
        Dense { data, element: self.dtype.into(), device, access, shape, strides, owner }
    }

    #[inline(always)]
    fn element_strides(self) -> impl Iterator<Item = isize> {
        self.strides.iter().map(move |stride| stride >> self.stride_shift)
    }
}

/// A dense tensor in memory that a Python object owns, with its own copy of the shape and strides.
pub struct Dense<'py> {
    data: *mut c_void,
    pub element: ElementType,
    pub device: Device,
    access: Access,
    shape: SmallVec<[usize; 4]>,
    /// In elements; empty for row-major.
    strides: SmallVec<[isize; 4]>,
    owner: Bound<'py, PyAny>,
}

impl Dense<'_> {
    #[inline]
    pub fn view(&self) -> Result<TensorView<'_>> {
        let strides = (!self.strides.is_empty()).then_some(self.strides.as_slice());
        // SAFETY: as in `Described::view`, whose fields these are. `self` keeps the owner alive.
        unsafe { TensorView::from_raw(self.data, self.element, self.device, &self.shape, strides, self.access) }
    }

    /// The same tensor, with no borrow.
    pub fn to_owned(&self) -> Result<opdock_host::Tensor> {
        // SAFETY: the tensor gets its own reference to the object that owns the memory.
        Ok(unsafe { opdock_host::Tensor::from_view(self.view()?, self.owner.clone().unbind()) })
    }
}
