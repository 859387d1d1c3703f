//! What a caller passes for each of an op's arguments, and what it gets back.

use std::{ops::Deref, slice};

use smallvec::SmallVec;

use super::{Tensor, TensorMut, TensorView};
use crate::error::{Result, error};

/// The tensors of one argument.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[repr(u8)] // A tag of its own is quicker to test than one hidden in the `Vec`.
pub enum Argument<T> {
    /// An optional argument that is not there.
    #[default]
    Absent,
    /// One tensor.
    One(T),
    /// The tensors of a list argument.
    List(Vec<T>),
}

/// One input of an inline call. [`TensorView::input`] makes the usual kind.
pub type Input<'a> = Argument<&'a TensorView<'a>>;

impl<T> Argument<T> {
    /// Its tensors: none, one or a list's.
    #[inline]
    pub fn as_slice(&self) -> &[T] {
        match self {
            Self::Absent => &[],
            Self::One(tensor) => slice::from_ref(tensor),
            Self::List(items) => items,
        }
    }

    /// Its tensors: none, one or a list's.
    pub fn into_vec(self) -> Vec<T> {
        match self {
            Self::Absent => Vec::new(),
            Self::One(tensor) => vec![tensor],
            Self::List(items) => items,
        }
    }

    /// The same kind of argument, with what `each` makes of its tensors.
    #[inline]
    pub fn map_ref<'a, U>(&'a self, mut each: impl FnMut(&'a T) -> U) -> Argument<U> {
        match self {
            Self::Absent => Argument::Absent,
            Self::One(tensor) => Argument::One(each(tensor)),
            Self::List(items) => Argument::List(items.iter().map(each).collect()),
        }
    }

    /// As [`map_ref`](Self::map_ref), with the right to change them.
    #[inline]
    pub fn map_mut<'a, U>(&'a mut self, mut each: impl FnMut(&'a mut T) -> U) -> Argument<U> {
        match self {
            Self::Absent => Argument::Absent,
            Self::One(tensor) => Argument::One(each(tensor)),
            Self::List(items) => Argument::List(items.iter_mut().map(each).collect()),
        }
    }

    /// The same kind of argument, with what `each` turns its tensors into, or the first error.
    #[inline]
    pub fn try_map<U, E>(self, mut each: impl FnMut(T) -> Result<U, E>) -> Result<Argument<U>, E> {
        Ok(match self {
            Self::Absent => Argument::Absent,
            Self::One(tensor) => Argument::One(each(tensor)?),
            Self::List(items) => Argument::List(items.into_iter().map(each).collect::<Result<_, E>>()?),
        })
    }
}

impl TensorView<'_> {
    /// This tensor as an input of a call.
    #[inline]
    pub fn input(&self) -> Input<'_> {
        Argument::One(self)
    }

    /// This tensor as an output of a call.
    #[inline]
    pub fn output(&mut self) -> Output<TensorMut<'_>> {
        Output::Given(self.to_mut())
    }
}

impl Tensor {
    /// This tensor as an output of a call.
    #[inline]
    pub fn output(&mut self) -> Output<TensorMut<'_>> {
        Output::Given(self.to_mut())
    }
}

impl Argument<Tensor> {
    /// These tensors as an input of a call.
    #[inline]
    pub fn input(&self) -> Input<'_> {
        self.map_ref(|tensor| &**tensor)
    }
}

impl<T> From<Option<T>> for Argument<T> {
    #[inline]
    fn from(tensor: Option<T>) -> Self {
        tensor.map_or(Self::Absent, Self::One)
    }
}

/// What a caller wants for one output.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[repr(u8)] // A tag of its own is quicker to test than one hidden in the `Vec`.
pub enum Output<T> {
    /// The host allocates it, and returns it.
    Allocate,
    /// It is not computed. Only optional outputs and intermediates can be skipped.
    Skip,
    /// It is written into this dense tensor.
    Given(T),
    /// A list is written into these.
    GivenList(Vec<T>),
    /// This tensor is both the input that the output may reuse and the output. Pass that input as absent.
    InPlace(T),
}

impl<T> Output<T> {
    /// The tensors that were given.
    #[inline]
    #[doc(hidden)]
    pub fn given(&self) -> &[T] {
        match self {
            Self::Allocate | Self::Skip => &[],
            Self::Given(tensor) | Self::InPlace(tensor) => slice::from_ref(tensor),
            Self::GivenList(items) => items,
        }
    }

    #[inline]
    pub(crate) fn map_ref<'a, U>(&'a self, mut each: impl FnMut(&'a T) -> U) -> Output<U> {
        match self {
            Self::Allocate => Output::Allocate,
            Self::Skip => Output::Skip,
            Self::Given(tensor) => Output::Given(each(tensor)),
            Self::InPlace(tensor) => Output::InPlace(each(tensor)),
            Self::GivenList(items) => Output::GivenList(items.iter().map(each).collect()),
        }
    }

    /// The same request, with what `each` makes of its tensors.
    #[inline]
    pub fn map_mut<'a, U>(&'a mut self, mut each: impl FnMut(&'a mut T) -> U) -> Output<U> {
        match self {
            Self::Allocate => Output::Allocate,
            Self::Skip => Output::Skip,
            Self::Given(tensor) => Output::Given(each(tensor)),
            Self::InPlace(tensor) => Output::InPlace(each(tensor)),
            Self::GivenList(items) => Output::GivenList(items.iter_mut().map(each).collect()),
        }
    }

    /// The same request, with what `each` turns its tensors into, or the first error.
    #[inline]
    pub fn try_map<U, E>(self, mut each: impl FnMut(T) -> Result<U, E>) -> Result<Output<U>, E> {
        Ok(match self {
            Self::Allocate => Output::Allocate,
            Self::Skip => Output::Skip,
            Self::Given(tensor) => Output::Given(each(tensor)?),
            Self::InPlace(tensor) => Output::InPlace(each(tensor)?),
            Self::GivenList(items) => Output::GivenList(items.into_iter().map(each).collect::<Result<_, E>>()?),
        })
    }

    #[inline]
    pub(crate) fn into_argument(self) -> Argument<T> {
        match self {
            Self::Allocate | Self::Skip => Argument::Absent,
            Self::Given(tensor) | Self::InPlace(tensor) => Argument::One(tensor),
            Self::GivenList(items) => Argument::List(items),
        }
    }
}

/// What a call returns: one [`Argument`] for each of the op's outputs, in the schema's order.
///
/// An output that was skipped, or given to an inline call, is absent; such a list is empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Outputs<T>(SmallVec<[Argument<T>; 2]>);

impl<T> Outputs<T> {
    /// The only tensor that the call returned.
    #[inline]
    pub fn into_single(mut self) -> Result<T> {
        if let [first @ Argument::One(_)] | [first @ Argument::One(_), Argument::Absent] = &mut self.0[..]
            && let Argument::One(only) = std::mem::take(first)
        {
            return Ok(only);
        }
        let [only] = <[T; 1]>::try_from(self.into_vec())
            .map_err(|all| error!(WrongType, "the call returned {} tensors, not one", all.len()))?;
        Ok(only)
    }

    /// Every tensor that the call returned, in order, with lists spread out.
    pub fn into_vec(self) -> Vec<T> {
        self.into_iter().flat_map(Argument::into_vec).collect()
    }

    /// Moves one output out, and leaves it absent.
    pub fn take(&mut self, position: usize) -> Argument<T> {
        self.0.get_mut(position).map(std::mem::take).unwrap_or_default()
    }

    #[inline]
    pub(crate) fn absent(count: usize) -> Self {
        Self(match count {
            ..=2 => SmallVec::from_buf_and_len([Argument::Absent, Argument::Absent], count),
            _ => (0..count).map(|_| Argument::Absent).collect(),
        })
    }

    #[inline]
    pub(crate) fn set(&mut self, position: usize, output: Argument<T>) {
        self.0[position] = output;
    }

    #[inline]
    pub(crate) fn push(&mut self, output: Argument<T>) {
        self.0.push(output);
    }
}

impl<T> Default for Outputs<T> {
    #[inline]
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<T> Deref for Outputs<T> {
    type Target = [Argument<T>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> FromIterator<Argument<T>> for Outputs<T> {
    fn from_iter<I: IntoIterator<Item = Argument<T>>>(outputs: I) -> Self {
        Self(outputs.into_iter().collect())
    }
}

impl<T> IntoIterator for Outputs<T> {
    type Item = Argument<T>;
    type IntoIter = OutputsIter<T>;

    fn into_iter(self) -> OutputsIter<T> {
        OutputsIter(self.0.into_iter())
    }
}

/// The outputs of a call, one by one.
pub struct OutputsIter<T>(smallvec::IntoIter<[Argument<T>; 2]>);

impl<T> Iterator for OutputsIter<T> {
    type Item = Argument<T>;

    #[inline]
    fn next(&mut self) -> Option<Argument<T>> {
        self.0.next()
    }
}
