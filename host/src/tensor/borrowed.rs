//! The inputs of a call that may write into some of them.

use super::{Argument, Describe, Input, Key, Keyed, SpecRef, Tensor, TensorMut, TensorView};

/// One input of [`BoundOp::call_mut`](crate::BoundOp::call_mut): `tensor.mutated()`, or `tensor.input().into()`.
pub type InputMut<'a> = Argument<Borrowed<'a>>;

/// A tensor as `&` or `&mut` would lend it.
#[derive(Debug)]
#[non_exhaustive]
pub enum Borrowed<'a> {
    /// Others may be reading it, so the op can only read it.
    Shared(&'a TensorView<'a>),
    /// The op may write into it.
    Exclusive(TensorMut<'a>),
}

impl<'a> Borrowed<'a> {
    #[inline]
    pub(crate) fn view(&self) -> &'a TensorView<'a> {
        match self {
            Self::Shared(view) => view,
            Self::Exclusive(tensor) => tensor.view,
        }
    }
}

impl TensorView<'_> {
    /// This tensor as an input that the op writes into. A call refuses it if the view is read-only.
    #[inline]
    pub fn mutated(&mut self) -> InputMut<'_> {
        Argument::One(Borrowed::Exclusive(self.to_mut()))
    }
}

impl Tensor {
    /// This tensor as an input that the op writes into. A call refuses it if it has a clone or is read-only.
    #[inline]
    pub fn mutated(&mut self) -> InputMut<'_> {
        Argument::One(Borrowed::Exclusive(self.to_mut()))
    }
}

impl Argument<Tensor> {
    /// These tensors as an input that the op writes into.
    pub fn mutated(&mut self) -> InputMut<'_> {
        self.map_mut(|tensor| Borrowed::Exclusive(tensor.to_mut()))
    }
}

impl<'a> From<Input<'a>> for InputMut<'a> {
    #[inline]
    fn from(input: Input<'a>) -> Self {
        input.map_ref(|&view| Borrowed::Shared(view))
    }
}

impl Keyed for Borrowed<'_> {
    #[inline]
    fn key(&self) -> Key {
        self.view().key()
    }

    #[inline]
    fn spec_ref(&self) -> SpecRef<'_> {
        self.view().spec_ref()
    }
}

impl Describe for Borrowed<'_> {}
