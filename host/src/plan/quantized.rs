//! Matching a plan to a call with a quantized input, whose scale does not fit in a key.

use super::{Plan, Request};
use crate::{BoundOp, Describe, TensorSpec};

/// What a plan's keys leave out of its request. The default matches no request.
#[derive(Default)]
pub(crate) struct QuantizedInputs {
    /// Zero is no op's id.
    op_id: u64,
    /// Of all the inputs' tensors.
    specs: Vec<TensorSpec>,
}

impl QuantizedInputs {
    #[inline]
    pub(crate) fn forget(&mut self) {
        self.op_id = 0;
    }

    /// Notes the request that a plan was just made for, if it has a quantized input and the keys tell all of its outputs.
    #[inline(never)]
    pub(crate) fn note<I: Describe, O: Describe>(&mut self, op: &BoundOp, request: Request<'_, I, O>) {
        let is_quantized = |tensor: &I| tensor.spec_ref().dtype().is_quantized();
        let outputs = Request::<I, O> { inputs: &[], ..request };
        if input_tensors(request).any(is_quantized) && outputs.all_keys(|key| key.is_known()) {
            self.specs.clear();
            self.specs.extend(input_tensors(request).map(Describe::spec));
            self.op_id = op.id();
        }
    }

    /// Whether planning `request` would give `plan`, whose own request was noted here.
    #[inline]
    pub(crate) fn answer<I: Describe, O: Describe>(
        &self,
        plan: &Plan,
        op: &BoundOp,
        request: Request<'_, I, O>,
    ) -> bool {
        self.op_id == op.id() && self.compare(plan, request)
    }

    #[inline(never)]
    fn compare<I: Describe, O: Describe>(&self, plan: &Plan, request: Request<'_, I, O>) -> bool {
        let mut specs = self.specs.iter();
        plan.has_keys_of(request) && input_tensors(request).all(|tensor| specs.next() == Some(&tensor.spec()))
    }
}

fn input_tensors<'a, I, O>(request: Request<'a, I, O>) -> impl Iterator<Item = &'a I> {
    request.inputs.iter().flat_map(|input| input.as_slice())
}
