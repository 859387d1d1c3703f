//! Views with any strides.

use std::marker::PhantomData;
use std::slice;

use super::walk::{Runs, Walk};
use super::{DenseStorage, Descriptor, In, Mut, Out, Strided};
use crate::Element;

impl Descriptor {
    fn elements(&self) -> Walk<'_> {
        Runs::new(self, self.shape().len()).walk(0..self.count())
    }

    fn is_contiguous(&self) -> bool {
        self.elements().contiguous(1).is_some()
    }

    /// The address of the element with one position for each axis, if there is one.
    fn element<T>(&self, index: &[usize]) -> Option<*mut T> {
        self.offset(self.shape().len(), index).map(|offset| self.0.data.cast::<T>().wrapping_offset(offset))
    }
}

/// The elements of a [`Strided`] input, in row-major order.
#[derive(Clone)]
pub struct Elements<'a, T>(Walk<'a>, PhantomData<&'a [T]>);

/// The elements of a [`Strided`] output or mutated input, in row-major order.
pub struct ElementsMut<'a, T>(Walk<'a>, PhantomData<&'a mut [T]>);

impl<T: Element> Elements<'_, T> {
    /// Fills `into` with the next elements, a whole run of neighbours at a time.
    ///
    /// # Panics
    /// If too few are left.
    #[inline]
    #[track_caller]
    pub fn read(&mut self, mut into: &mut [T]) {
        while !into.is_empty() {
            let (offset, count) = self.0.advance(into.len()).expect("too few elements are left");
            let part;
            (part, into) = into.split_at_mut(count);
            // SAFETY: the walk gave `count` elements of the tensor, from `offset` on and `step` apart.
            unsafe {
                let first = self.0.runs.data::<T>().offset(offset);
                match self.0.runs.step {
                    1 if count > 4 => part.copy_from_slice(slice::from_raw_parts(first, count)),
                    step => (0..).zip(part).for_each(|(at, to)| *to = *first.offset(at * step)),
                }
            }
        }
    }
}

macro_rules! element_iterators {
    ($($iterator:ident $(by $mutable:tt)?),+) => {$(
        impl<'a, T: Element> Iterator for $iterator<'a, T> {
            type Item = &'a $($mutable)? T;

            #[inline]
            fn next(&mut self) -> Option<Self::Item> {
                // SAFETY: the walk gives each element once, with its view's access. One that is written does not overlap itself.
                self.0.advance(1).map(|(offset, _)| unsafe { &$($mutable)? *self.0.runs.data::<T>().offset(offset) })
            }

            #[inline]
            fn nth(&mut self, skipped: usize) -> Option<Self::Item> {
                self.0.skip(skipped);
                self.next()
            }

            fn size_hint(&self) -> (usize, Option<usize>) {
                (self.0.left(), Some(self.0.left()))
            }
        }

        impl<T: Element> ExactSizeIterator for $iterator<'_, T> {}
    )+};
}

element_iterators!(Elements, ElementsMut by mut);

macro_rules! strides {
    ($($view:ident),+) => {$(
        impl<T, S: DenseStorage, D> $view<'_, T, S, D> {
            /// The distance in elements between neighbours along an axis. It may be negative, and in an [`In`] zero.
            ///
            /// # Panics
            /// If there is no such axis.
            #[inline]
            #[track_caller]
            pub fn stride(&self, axis: usize) -> isize {
                self.tensor.stride(axis)
            }

            /// The [`stride`](Self::stride) of each axis, to take apart: `let [token, head, _] = q.strides();`.
            ///
            /// # Panics
            /// If the rank is not `N`.
            #[inline]
            #[track_caller]
            pub fn strides<const N: usize>(&self) -> [isize; N] {
                self.dims::<N>();
                std::array::from_fn(|axis| self.stride(axis))
            }
        }
    )+};
}

strides!(In, Out, Mut);

impl<'a, T: Element> In<'a, T, Strided> {
    /// The elements in row-major order.
    pub fn iter(&self) -> Elements<'a, T> {
        Elements(self.tensor.elements(), PhantomData)
    }

    /// The element with one position for each axis, if there is one.
    pub fn get(&self, index: &[usize]) -> Option<&'a T> {
        // SAFETY: it is an element, to which nothing writes during `'a`.
        self.tensor.element(index).map(|element| unsafe { &*element })
    }

    /// The address of the first element, from which [`stride`](Self::stride) leads to the others. Gaps must not be read.
    pub fn as_ptr(&self) -> *const T {
        self.tensor.0.data.cast()
    }

    /// The elements as one slice, if they happen to be in row-major order with no gaps.
    pub fn as_contiguous(&self) -> Option<&'a [T]> {
        // SAFETY: the tensor is packed, and nothing writes to it during `'a`.
        self.tensor.is_contiguous().then(|| unsafe { self.tensor.values() })
    }
}

macro_rules! writable_elements {
    ($($view:ident),+) => {$(
        impl<T: Element> $view<'_, T, Strided> {
            /// The elements in row-major order.
            pub fn iter_mut(&mut self) -> ElementsMut<'_, T> {
                ElementsMut(self.tensor.elements(), PhantomData)
            }

            /// The element with one position for each axis, if there is one.
            pub fn get_mut(&mut self, index: &[usize]) -> Option<&mut T> {
                // SAFETY: it is an element, and the view, which is borrowed, has the only access.
                self.tensor.element(index).map(|element| unsafe { &mut *element })
            }

            /// The elements as one slice, if they happen to be in row-major order with no gaps.
            pub fn as_contiguous_mut(&mut self) -> Option<&mut [T]> {
                // SAFETY: the tensor is packed, and the view, which is borrowed, has the only access.
                self.tensor.is_contiguous().then(|| unsafe { self.tensor.values_mut() })
            }
        }
    )+};
}

writable_elements!(Out, Mut);
