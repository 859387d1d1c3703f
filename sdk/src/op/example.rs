//! The declaration of a typical call.

use std::ops::Range;

use opdock_abi::Value;
use opdock_abi::manifest::{ExampleInput, ExampleSchema};

/// A typical call of an op, for [`CustomOp::example`](crate::CustomOp::example). What it leaves out is invented.
///
/// It names no dtypes, and so serves each kernel. A name that the op lacks is an error when the plugin loads.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Example(pub(super) ExampleSchema);

impl Example {
    /// An example that says nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a size that the inputs' patterns name.
    pub fn size(mut self, name: &str, size: usize) -> Self {
        self.0.sizes.push((name.into(), size));
        self
    }

    /// Sets a param. A choice is given by its name.
    pub fn param(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.0.params.push((name.into(), value.into()));
        self
    }

    /// Sets the shape of an input. For a list, each use adds a tensor.
    pub fn shape(mut self, input: &str, shape: impl IntoIterator<Item = usize>) -> Self {
        self.input(input).shapes.get_or_insert_default().push(shape.into_iter().collect());
        self
    }

    /// Leaves an optional input out.
    pub fn without(mut self, input: &str) -> Self {
        self.input(input).shapes = Some(Vec::new());
        self
    }

    /// Sets the numbers of an input, in row-major order. They repeat until its tensor is full.
    pub fn values(mut self, input: &str, values: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        self.input(input).values = values.into_iter().map(Into::into).collect();
        self
    }

    /// Draws the numbers of an input from a range.
    pub fn range(mut self, input: &str, range: Range<impl Into<Value>>) -> Self {
        self.input(input).range = Some([range.start.into(), range.end.into()]);
        self
    }

    fn input(&mut self, name: &str) -> &mut ExampleInput {
        let inputs = &mut self.0.inputs;
        let at = inputs.iter().position(|(known, _)| known == name).unwrap_or(inputs.len());
        if at == inputs.len() {
            inputs.push((name.into(), ExampleInput::default()));
        }
        &mut inputs[at].1
    }
}
