//! Tensors as a kernel sees them.
//!
//! A view has a role, an element type `T` and a storage `S`, which is [`Dense`] unless it is written out.
//!
//! | | [`Dense`] | [`Rows`] | [`Strided`] | [`Csr<I>`], [`Coo<I>`] |
//! |---|---|---|---|---|
//! | [`In`] | a slice | [`RowSlices`] | an iterator | a slice of values, and their structure |
//! | [`Out`] | a mutable slice | [`RowSlicesMut`] | an iterator | the same; the host has copied an input's structure |
//! | [`Mut`] | a mutable slice | [`RowSlicesMut`] | an iterator | |
//! | [`InOut`] | one buffer or two | | | the same, of values |
//! | [`Alloc`] | becomes an `Out` | | | becomes mutable values and indices |
//!
//! Views are aligned, and end with their call. An output starts with unspecified values, so write all of it. A view's
//! last type argument is its device: only those on the CPU give access to their elements. Other arguments may lie in
//! the gaps of a `Rows` or `Strided` view, so no view makes a slice or a reference that spans one.

mod alloc;
mod in_out;
mod list;
mod matrix;
mod row_slices;
mod rows;
mod sparse;
mod storage;
mod strided;
mod walk;

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

use anyhow::Result;
use opdock_abi::raw;

pub use alloc::{Alloc, CooParts, CsrParts};
pub use in_out::{Buffers, InOut};
pub use list::{MutList, Outputs};
pub use matrix::Matrix;
pub use row_slices::{RowIter, RowIterMut, RowSlices, RowSlicesMut};
pub use sparse::{CooStructure, CsrStructure, IndexElement, Sparse};
pub use storage::{Coo, Csr, Dense, DenseStorage, Packed, RowMajor, Rows, Storage, Strided};
pub use strided::{Elements, ElementsMut};

use crate::error::resolve_axis;
use crate::{Cpu, Element, Quantized};

/// A tensor's descriptor, as the host gave it to a kernel.
#[repr(transparent)]
pub struct Descriptor(pub(crate) raw::Tensor);

// SAFETY: a descriptor does not change during its call. The views guard access to the memory that it points to.
unsafe impl Sync for Descriptor {}

impl Descriptor {
    /// # Safety
    /// `tensor` must keep the promises that `opdock.h` makes to a kernel, during `'a`.
    #[inline]
    pub(crate) unsafe fn from_raw<'a>(tensor: *const raw::Tensor) -> &'a Self {
        const { assert!(raw::Tensor::IS_ALWAYS_WHOLE, "an older host's tensor is shorter than this reference") };
        // SAFETY: `Self` is a transparent wrapper, and the caller vouches for the pointer.
        unsafe { &*tensor.cast() }
    }

    #[inline]
    pub(crate) fn shape(&self) -> &[usize] {
        match self.0.rank {
            0 => &[],
            // SAFETY: there are `rank` sizes, none negative, and `usize` has 64 bits.
            rank => unsafe { slice::from_raw_parts(self.0.shape.cast(), rank as usize) },
        }
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.0.count as usize
    }

    /// # Safety
    /// The tensor must be packed, on the CPU and of `T`s, and nothing may write to it while the slice lives.
    #[inline]
    unsafe fn values<T>(&self) -> &[T] {
        // SAFETY: `data` is aligned, not null, and has `count` initialized values.
        unsafe { slice::from_raw_parts(self.0.data.cast(), self.count()) }
    }

    /// # Safety
    /// The tensor must be packed, writable, on the CPU and of `T`s, and nothing else may use it while the slice lives.
    #[inline]
    #[allow(clippy::mut_from_ref, reason = "the values are not part of the descriptor")]
    unsafe fn values_mut<T>(&self) -> &mut [T] {
        // SAFETY: `data` is aligned, not null, and has `count` initialized values.
        unsafe { slice::from_raw_parts_mut(self.0.data.cast(), self.count()) }
    }
}

/// An input. On the CPU it dereferences to a slice of its elements in row-major order, or if sparse of its values.
#[repr(transparent)]
pub struct In<'a, T, S = Dense, D = Cpu> {
    pub(crate) tensor: &'a Descriptor,
    types: PhantomData<(T, S, D)>,
}

/// An output. On the CPU it dereferences to a mutable slice, which holds unspecified values until it is written.
pub struct Out<'a, T, S = Dense, D = Cpu> {
    pub(crate) tensor: &'a Descriptor,
    types: PhantomData<(T, S, D)>,
}

/// A [mutated](crate::Arg::mutated) input. On the CPU it dereferences to a mutable slice, which holds the caller's values.
///
/// What a kernel has written stays written if it then fails, so check the arguments first.
///
/// ```
/// # use opdock_sdk::prelude::*;
/// fn accumulate(_: &CpuContext, total: Mut<f32>, x: In<f32>) -> Result<()> {
///     total.into_iter().zip(x).for_each(|(total, x)| *total += x);
///     Ok(())
/// }
///
/// let accumulate = CustomOp::new("accumulate")
///     .input(Arg::new("total").mutated())
///     .input(Arg::new("x").like("total"))
///     .compute(Cpu, kernels!(accumulate));
/// # opdock_sdk::testing::validate([accumulate]).unwrap();
/// ```
pub struct Mut<'a, T, S = Dense, D = Cpu> {
    pub(crate) tensor: &'a Descriptor,
    types: PhantomData<(T, S, D)>,
}

impl<T, S, D> Clone for In<'_, T, S, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, S, D> Copy for In<'_, T, S, D> {}

impl<'a, T, S, D> In<'a, T, S, D> {
    /// # Safety
    /// `tensor` must have these types, and nothing may write to it during `'a`.
    #[inline]
    pub(crate) unsafe fn new(tensor: &'a Descriptor) -> Self {
        Self { tensor, types: PhantomData }
    }
}

impl<'a, T: Element, S: Packed> In<'a, T, S> {
    /// The elements, or a sparse tensor's values, for as long as the call lasts.
    #[inline]
    pub fn as_slice(&self) -> &'a [T] {
        // SAFETY: the view's types are the tensor's, and nothing writes to it during `'a`.
        unsafe { self.tensor.values() }
    }
}

impl<T: Element, S: Packed> Deref for In<'_, T, S> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        self.as_slice()
    }
}

impl<'a, T: Element, S: Packed> IntoIterator for In<'a, T, S> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.as_slice().iter()
    }
}

/// What the views that can be written have in common.
macro_rules! writable {
    ($($view:ident),+) => {$(
        impl<'a, T, S, D> $view<'a, T, S, D> {
            /// # Safety
            /// `tensor` must be the kernel's to write and have these types, and nothing else may use its values during `'a`.
            #[inline]
            pub(crate) unsafe fn new(tensor: &'a Descriptor) -> Self {
                Self { tensor, types: PhantomData }
            }

            /// Lends the view to a function that takes one by value.
            #[inline]
            pub fn reborrow(&mut self) -> $view<'_, T, S, D> {
                $view { tensor: self.tensor, types: PhantomData }
            }

            /// Reads its values.
            #[inline]
            pub fn as_input(&self) -> In<'_, T, S, D> {
                In { tensor: self.tensor, types: PhantomData }
            }
        }

        impl<'a, T: Element, S: Packed> $view<'a, T, S> {
            /// The elements, or a sparse tensor's values, for as long as the call lasts.
            #[inline]
            pub fn into_slice(self) -> &'a mut [T] {
                // SAFETY: the view's types are the tensor's, and the view, which is consumed, had the only access.
                unsafe { self.tensor.values_mut() }
            }
        }

        impl<T: Element, S: Packed> Deref for $view<'_, T, S> {
            type Target = [T];

            #[inline]
            fn deref(&self) -> &[T] {
                self.as_input().as_slice()
            }
        }

        impl<T: Element, S: Packed> DerefMut for $view<'_, T, S> {
            #[inline]
            fn deref_mut(&mut self) -> &mut [T] {
                self.reborrow().into_slice()
            }
        }

        impl<'a, T: Element, S: Packed> IntoIterator for $view<'a, T, S> {
            type Item = &'a mut T;
            type IntoIter = slice::IterMut<'a, T>;

            #[inline]
            fn into_iter(self) -> Self::IntoIter {
                self.into_slice().iter_mut()
            }
        }
    )+};
}

writable!(Out, Mut);

/// The methods that read a view's descriptor.
macro_rules! described {
    ($($view:ident),+) => {$(
        impl<'a, T, S, D> $view<'a, T, S, D> {
            /// The size of each axis.
            #[inline]
            pub fn shape(&self) -> &'a [usize] {
                self.tensor.shape()
            }

            /// The number of axes.
            #[inline]
            pub fn rank(&self) -> usize {
                self.tensor.0.rank as usize
            }

            /// The shape, to take apart: `let [m, k] = a.dims();`.
            ///
            /// # Panics
            /// If the rank is not `N`. A shape pattern or a rank in the op's declaration rules that out.
            #[inline]
            #[track_caller]
            pub fn dims<const N: usize>(&self) -> [usize; N] {
                match self.shape().try_into() {
                    Ok(dims) => dims,
                    Err(_) => panic!("expected a tensor of rank {N}, but its shape is {:?}", self.shape()),
                }
            }

            /// The number of elements, or of a sparse tensor's entries.
            #[inline]
            pub fn len(&self) -> usize {
                self.tensor.count()
            }

            /// Whether there are no elements, or no entries.
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The position of an axis that, if negative, counts from the back. One out of range is the caller's error.
            #[inline]
            pub fn axis(&self, axis: i64) -> Result<usize> {
                resolve_axis(axis, self.rank())
            }

            /// The shape folded around an axis: the product of the sizes before it, its size, and the product after it.
            ///
            /// # Panics
            /// If there is no such axis.
            #[inline]
            #[track_caller]
            pub fn around(&self, axis: usize) -> [usize; 3] {
                // Only the sizes of an empty tensor can overflow.
                let product = |sizes: &[usize]| sizes.iter().fold(1usize, |all, &size| all.saturating_mul(size));
                let shape = self.shape();
                [product(&shape[..axis]), shape[axis], product(&shape[axis + 1..])]
            }
        }

        impl<T: Quantized, S, D> $view<'_, T, S, D> {
            /// The step between neighbouring stored values.
            #[inline]
            pub fn scale(&self) -> f64 {
                self.tensor.0.quantization.scale
            }

            /// The stored value that stands for zero.
            #[inline]
            pub fn zero_point(&self) -> i32 {
                self.tensor.0.quantization.zero_point
            }
        }

        impl<T: Element, S: Storage, D> fmt::Debug for $view<'_, T, S, D> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({} {} {:?})", stringify!($view), S::LAYOUT, T::DTYPE, self.shape())
            }
        }
    )+};
}

described!(In, Out, Mut, InOut);
