//! What a call would do, from its plan alone.

use super::cache;
use crate::error::{Result, error};
use crate::plan::{Omitted, Plan, Request};
use crate::tensor::Algebra;
use crate::{Argument, BoundOp, Describe, Input, Output, Outputs, Symbols, TensorSpec};

impl BoundOp {
    /// Checks these inputs and tells what the outputs would be, without running anything.
    pub fn infer(&self, inputs: &[Argument<impl Describe>]) -> Result<Outputs<TensorSpec>> {
        self.infer_with(inputs, &[], None)
    }

    /// As [`infer`](Self::infer), for chosen outputs, and with sizes that may be a framework's symbols.
    pub fn infer_with(
        &self,
        inputs: &[Argument<impl Describe>],
        outputs: &[Output<TensorSpec>],
        symbols: Option<&mut dyn Symbols>,
    ) -> Result<Outputs<TensorSpec>> {
        let request = Request { inputs, outputs, omitted: Omitted::Allocate };
        let specs = |plan: &Plan| Ok(plan.gather(self, |_, place| place.spec.clone()));
        let Some(symbols) = symbols else { return self.with_plan(request, specs) };
        let mut plan = Plan::default();
        plan.remake(self, request, &mut Algebra::symbolic(symbols)).map_err(|failure| self.blame(failure))?;
        specs(&plan)
    }

    /// Lends `work` what [`infer`](Self::infer) gives for the first output, which must be one tensor that is always there.
    #[doc(hidden)]
    #[inline]
    pub fn with_first_output<T>(&self, inputs: &[Input<'_>], work: impl FnOnce(&TensorSpec) -> Result<T>) -> Result<T> {
        let outputs: &[Output<TensorSpec>] = &[];
        self.with_plan(Request { inputs, outputs, omitted: Omitted::Allocate }, |plan| {
            let spec = plan.outputs.first().and_then(|place| place.spec.as_ref());
            work(spec.ok_or_else(|| error!(WrongValue, "the call has no first output"))?)
        })
    }

    /// The position in the schema of the kernel that this call would run.
    #[doc(hidden)]
    pub fn kernel_for(&self, inputs: &[Argument<impl Describe>], outputs: &[Output<TensorSpec>]) -> Result<usize> {
        self.with_plan(Request { inputs, outputs, omitted: Omitted::Allocate }, |plan| Ok(plan.kernel))
    }

    /// Hands the plan for `request` to `work`, and names this op in the error of either.
    #[inline]
    pub(crate) fn with_plan<T>(
        &self,
        request: Request<'_, impl Describe, impl Describe>,
        work: impl FnOnce(&Plan) -> Result<T>,
    ) -> Result<T> {
        cache::with_planned(self, request, |planned| work(&planned.plan)).map_err(|failure| self.blame(failure))
    }
}
