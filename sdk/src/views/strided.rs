//! Views with any strides.

use std::marker::PhantomData;
use std::slice;

use opdock_abi::copy::{self, Axis};

use super::walk::{Runs, Walk};
use super::{DenseStorage, Descriptor, In, Mut, Out, Strided};
use crate::Element;

impl Descriptor {
    fn elements(&self) -> Walk<'_> {
        Runs::new(self, self.shape().len()).walk(0..self.count())
    }

    #[inline]
    fn is_contiguous(&self) -> bool {
        self.0.strides.is_null() || self.elements().contiguous(1).is_some()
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

/// A run of neighbours with this many bytes is worth a loop of its own.
const LONG_RUN: usize = 512;

impl<'a, T: Element> Elements<'a, T> {
    /// Fills `into` with the next elements. It copies whole runs of neighbours, and transposes in registers.
    ///
    /// # Panics
    /// If too few are left.
    #[inline]
    #[track_caller]
    pub fn read(&mut self, mut into: &mut [T]) {
        let step = self.0.runs.step;
        while !into.is_empty() {
            if let Some(starts) = self.0.take_runs(into.len()) {
                into = self.read_runs(starts, into);
                continue;
            }
            let (offset, count) = self.0.advance(into.len()).expect("too few elements are left");
            let part;
            (part, into) = into.split_at_mut(count);
            // SAFETY: the walk gave `count` elements of the tensor, from `offset` on and `step` apart.
            unsafe {
                let first = self.0.runs.data::<T>().offset(offset);
                match step {
                    1 if count > 4 => part.copy_from_slice(slice::from_raw_parts(first, count)),
                    _ => (0..).zip(part).for_each(|(at, to)| *to = *first.offset(at * step)),
                }
            }
        }
    }

    /// Fills the front of `into` with the runs that begin at `starts`, and returns the rest.
    #[inline(never)]
    fn read_runs<'b>(&self, mut starts: Walk, mut into: &'b mut [T]) -> &'b mut [T] {
        let Runs { length, step, .. } = self.0.runs;
        let columns = Axis { size: length as isize, from: step, to: 1 };
        while let Some((offset, count)) = starts.advance(usize::MAX) {
            let part;
            (part, into) = into.split_at_mut(count * length);
            let rows = Axis { size: count as isize, from: starts.runs.step, to: columns.size };
            // SAFETY: these are `count` runs of the tensor, to which nothing writes, and `part` has room for just those.
            unsafe { copy::matrix(rows, columns, self.0.runs.data::<T>().offset(offset), part.as_mut_ptr()) };
        }
        into
    }

    /// Whether [`next_piece`](Self::next_piece) gives the elements where they lie, and needs no room.
    pub(crate) fn has_long_runs(&self) -> bool {
        let Runs { outer_rank, length, step, .. } = self.0.runs;
        step == 1 && (outer_rank == 0 || length * size_of::<T>() >= LONG_RUN)
    }

    /// If its runs have gaps within them, as in a transpose: how many are best gathered together, and their length.
    pub(crate) fn runs_per_fetch(&self) -> Option<[usize; 2]> {
        let Runs { outer_rank, length, step, .. } = self.0.runs;
        (outer_rank > 0 && step.unsigned_abs() > 1).then_some([(32 / size_of::<T>()).max(8), length])
    }

    /// The most elements that the next piece should have, given room for this many.
    pub(crate) fn suitable_piece(&self, room: usize) -> usize {
        let (ahead, length) = (self.0.ahead_in_run(), self.0.runs.length);
        match self.has_long_runs() {
            true => ahead,
            // It ends where a run does, since whole runs are gathered faster.
            false if ahead < room => room - (room - ahead) % length,
            false => room,
        }
    }

    /// The next `count` elements, which must be no more than is suitable.
    pub(crate) fn next_piece<'b>(&mut self, count: usize, room: &'b mut [T]) -> &'b [T]
    where
        'a: 'b,
    {
        if !self.has_long_runs() {
            self.read(&mut room[..count]);
            return &room[..count];
        }
        let (offset, count) = self.0.advance(count).expect("too few elements are left");
        // SAFETY: the walk gave `count` elements from `offset` on. They are neighbours, and nothing writes to them during `'a`.
        unsafe { slice::from_raw_parts(self.0.runs.data::<T>().offset(offset), count) }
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

    /// The same from this position on.
    pub(crate) fn iter_from(&self, first: usize) -> Elements<'a, T> {
        let mut elements = self.iter();
        elements.0.skip(first);
        elements
    }

    /// The elements, if the host gave no strides. Ours gives none where [`as_contiguous`](Self::as_contiguous) would succeed.
    #[inline(always)]
    pub(crate) fn without_strides(&self) -> Option<&'a [T]> {
        // SAFETY: a tensor with no strides is packed, and nothing writes to it during `'a`.
        self.tensor.0.strides.is_null().then(|| unsafe { self.tensor.values() })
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
