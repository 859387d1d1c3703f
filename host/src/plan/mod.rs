//! Step two, plan: validates the inputs, infers the outputs and selects a kernel, from types alone.

mod inputs;
mod outline;
mod outputs;
mod places;
mod quantized;
mod request;
mod select;
mod sizes;

use opdock_abi::Device;
use smallvec::SmallVec;

pub(crate) use outline::Outline;
pub(crate) use places::{InputPlace, Origin, OutputPlace, Takes};
pub(crate) use quantized::QuantizedInputs;
pub(crate) use request::{Omitted, Request};

use crate::error::Result;
use crate::tensor::{Algebra, Key, SpecRef};
use crate::{Argument, BoundOp, Describe, Output, Outputs};

/// All that is decided about a call before any memory is touched. The default answers no request.
#[derive(Default)]
pub(crate) struct Plan {
    /// The op whose request of this arity and these keys it answers. Zero, which is no op's id, if keys cannot tell.
    pub(crate) op_id: u64,
    pub(crate) arity: u32,
    pub(crate) keys: Vec<Key>,
    pub(crate) kernel: usize,
    /// Of the call's tensors.
    pub(crate) device: Device,
    pub(crate) kernel_device: Device,
    /// Whether the op has a mutated input.
    pub(crate) mutates: bool,
    /// One for each place of the kernel's frame.
    pub(crate) inputs: Vec<InputPlace>,
    pub(crate) outputs: Vec<OutputPlace>,
    pub(crate) list_lengths: Vec<u32>,
}

impl Plan {
    /// Makes this the plan for `request`, in the memory that it has. After an error it answers no request.
    pub(crate) fn remake<I: Describe, O: Describe>(
        &mut self,
        op: &BoundOp,
        request: Request<'_, I, O>,
        algebra: &mut Algebra<'_>,
    ) -> Result<()> {
        self.op_id = 0;
        self.decide(op, request, algebra).map(|()| self.answer(op, request))
    }

    #[inline(never)]
    fn decide<I: Describe, O: Describe>(
        &mut self,
        op: &BoundOp,
        request: Request<'_, I, O>,
        algebra: &mut Algebra<'_>,
    ) -> Result<()> {
        let tensors = request.inputs.iter().map(|input| input.as_slice().len());
        places::check_tensor_count(tensors.chain(request.outputs.iter().map(|output| output.given().len())).sum())?;
        // Collecting them would build each list elsewhere, and then move it.
        let mut inputs = SmallVec::<[_; 8]>::new();
        for input in request.inputs {
            inputs.push(input.map_ref(I::spec_ref));
        }
        let mut outputs = SmallVec::<[_; 4]>::new();
        for output in request.outputs {
            outputs.push(output.map_ref(O::spec_ref));
        }
        self.decide_from_specs(op, &inputs, &outputs, request.omitted, algebra)
    }

    /// Notes the request for which all has been decided.
    #[inline]
    fn answer<I: Describe, O: Describe>(&mut self, op: &BoundOp, request: Request<'_, I, O>) {
        self.arity = request.arity();
        self.keys.clear();
        request.all_keys(|key| {
            self.keys.push(key);
            true
        });
        self.op_id = if self.keys.iter().all(|key| key.is_known()) { op.id() } else { 0 };
        select::log(op, self.kernel);
    }

    fn decide_from_specs(
        &mut self,
        op: &BoundOp,
        given: &[Argument<SpecRef<'_>>],
        outputs: &[Output<SpecRef<'_>>],
        omitted: Omitted,
        algebra: &mut Algebra<'_>,
    ) -> Result<()> {
        self.inputs.clear();
        self.outputs.clear();
        self.list_lengths.clear();
        let mut sizes = sizes::Sizes::new(op, algebra);
        let mut inputs = inputs::Inputs::new(op, &mut self.inputs);
        inputs.check(op, given, outputs, &mut sizes)?;
        self.list_lengths.extend(inputs.list_lengths.iter().copied());
        let mut inference = outputs::Inference::new(op, &inputs, &mut sizes);
        self.device = inference.infer(outputs, omitted, &mut self.outputs, &mut self.list_lengths)?;
        self.kernel = select::kernel(op, self.device, &inputs, &self.outputs)?;

        let schema = &op.schema().kernels[self.kernel];
        self.outputs.iter_mut().try_for_each(|place| select::fit_output(op, schema, place))?;
        inputs.places.iter_mut().for_each(|place| place.takes = Takes::of(&schema.inputs[place.argument]));
        self.kernel_device = if schema.device == self.device.kind() { self.device } else { Device::Cpu };
        self.mutates = op.schema().mutates();
        Ok(())
    }

    /// Whether its keys tell all, so that it can answer a later request.
    #[inline]
    pub(crate) fn is_reusable(&self) -> bool {
        self.op_id != 0
    }

    /// The keys of the inputs, and those of the outputs, of a plan that has no list.
    pub(crate) fn keys_by_role(&self) -> (&[Key], &[Key]) {
        self.keys.split_at(request::input_count(self.arity))
    }

    /// Whether a CPU kernel runs because the call's device has none.
    #[inline]
    pub(crate) fn falls_back(&self) -> bool {
        self.kernel_device != self.device
    }

    /// Whether planning `request` would give this very plan.
    #[inline]
    pub(crate) fn answers<I: Describe, O: Describe>(&self, op: &BoundOp, request: Request<'_, I, O>) -> bool {
        self.op_id == op.id() && self.has_keys_of(request)
    }

    #[inline(always)]
    fn has_keys_of<I: Describe, O: Describe>(&self, request: Request<'_, I, O>) -> bool {
        let mut keys = self.keys.iter();
        self.arity == request.arity() && request.all_keys(|key| keys.next() == Some(&key))
    }

    /// Whether the call has outputs that are all empty, and mutates nothing, which leaves a kernel nothing to do.
    pub(crate) fn is_idle(&self) -> bool {
        let mut present = self.outputs.iter().filter(|place| place.spec.is_some()).peekable();
        !self.mutates && present.peek().is_some() && present.all(OutputPlace::is_empty)
    }

    /// Groups what `each` makes of the output places by the op's outputs.
    #[inline]
    pub(crate) fn gather<T>(&self, op: &BoundOp, mut each: impl FnMut(usize, &OutputPlace) -> Option<T>) -> Outputs<T> {
        let mut places = self.outputs.iter().enumerate();
        let mut outputs = Outputs::default();
        if self.list_lengths.is_empty() {
            places.for_each(|(index, place)| outputs.push(each(index, place).into()));
            return outputs;
        }
        for (argument, output) in op.schema().outputs.iter().enumerate() {
            let count = places.clone().take_while(|(_, place)| place.argument == argument).count();
            let mut items = places.by_ref().take(count).filter_map(|(index, place)| each(index, place));
            outputs.push(if output.list { Argument::List(items.collect()) } else { items.next().into() });
        }
        outputs
    }
}
