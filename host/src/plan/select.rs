//! Chooses the kernel for a call's device, formats and dtypes. Whoever needs to know that choice asks here.

use opdock_abi::manifest::{DeviceKind, KernelArg, KernelSchema};
use opdock_abi::{DType, Device, Dim, Layout};

use super::{OutputPlace, Takes, inputs::Inputs};
use crate::error::{Error, Result, comma_list, ensure, error};
use crate::tensor::{Keyed, SpecRef};
use crate::{Argument, BoundOp, Describe, Op, TensorSpec};

impl Op {
    /// The kernels, on any device and trimmed or not, that take the inputs that are present.
    #[doc(hidden)]
    pub fn kernels_taking(&self, inputs: &[Argument<impl Describe>]) -> Vec<&KernelSchema> {
        let takes_all = |(key, input): (_, &Argument<_>)| {
            input.as_slice().iter().all(|tensor| takes(key, &Keyed::spec_ref(tensor)))
        };
        self.schema().kernels.iter().filter(|kernel| kernel.inputs.iter().zip(inputs).all(takes_all)).collect()
    }

    /// The same, for dense inputs of these dtypes.
    #[doc(hidden)]
    pub fn kernels_taking_dtypes(&self, dtypes: &[Option<DType>]) -> Vec<&KernelSchema> {
        let scalar = |dtype: DType| TensorSpec::new([0usize; 0], dtype);
        let inputs: Vec<Argument<_>> = dtypes.iter().map(|dtype| dtype.map(scalar).into()).collect();
        self.kernels_taking(&inputs)
    }
}

#[inline(always)]
fn takes(key: &KernelArg, spec: &SpecRef<'_>) -> bool {
    key.dtype == spec.dtype() && key.layout() == spec.layout
}

#[inline(always)]
fn takes_outputs(kernel: &KernelSchema, outputs: &[OutputPlace]) -> bool {
    let fits = |place: &OutputPlace, spec: &TensorSpec| takes(&kernel.outputs[place.argument], &spec.spec_ref());
    outputs.iter().all(|place| place.spec.as_ref().is_none_or(|spec| fits(place, spec)))
}

#[inline(always)]
pub(super) fn takes_inputs(kernel: &KernelSchema, inputs: &Inputs<'_>) -> bool {
    let mut places = inputs.places.iter().zip(&inputs.specs);
    places.all(|(place, spec)| spec.is_none_or(|spec| takes(&kernel.inputs[place.argument], spec)))
}

/// The position of the first kernel that takes every tensor that is present.
pub(super) fn kernel(op: &BoundOp, device: Device, inputs: &Inputs<'_>, outputs: &[OutputPlace]) -> Result<usize> {
    let schema = op.schema();
    let is_reachable = device == Device::Cpu || !op.op().plugin().is_isolated();
    ensure!(is_reachable, Unsupported, "the call is on {device}, and an isolated plugin runs on the CPU only");
    let on = |kind| {
        let fits = |kernel: &KernelSchema| takes_inputs(kernel, inputs) && takes_outputs(kernel, outputs);
        schema.kernels.iter().position(|kernel| kernel.device == kind && fits(kernel))
    };
    let position = on(device.kind()).or_else(|| op.falls_back_to_cpu().then(|| on(DeviceKind::Cpu))?);
    let position = position.ok_or_else(|| no_kernel(op, device, inputs, outputs))?;
    let kernel = &schema.kernels[position];
    ensure!(!kernel.trimmed, Trimmed, "its kernel {} was trimmed from this build", schema.describe_kernel(kernel));
    Ok(position)
}

#[inline]
pub(super) fn log(op: &BoundOp, kernel: usize) {
    let describe = || op.schema().describe_kernel(&op.schema().kernels[kernel]);
    tracing::debug!(op = %op.op(), kernel = %describe(), "selected a kernel");
}

#[cold]
fn no_kernel(op: &BoundOp, device: Device, inputs: &Inputs<'_>, outputs: &[OutputPlace]) -> Error {
    let schema = op.schema();
    let describe = |name: &str, spec: &SpecRef<'_>| match spec.layout {
        Layout::Dense => format!("{name}: {}", spec.dtype()),
        sparse => format!("{name}: {sparse} {}", spec.dtype()),
    };
    let ins = inputs.places.iter().zip(&inputs.specs);
    let mut ins: Vec<_> =
        ins.filter_map(|(place, spec)| Some(describe(&schema.inputs[place.argument].name, (*spec)?))).collect();
    let mut outs: Vec<_> = outputs
        .iter()
        .filter_map(|place| Some(describe(&schema.outputs[place.argument].name, &place.spec.as_ref()?.spec_ref())))
        .collect();
    ins.dedup();
    outs.dedup();
    let kept = schema.kernels.iter().filter(|kernel| !kernel.trimmed);
    let known: String = kept.map(|kernel| format!("\n  {}", schema.describe_kernel(kernel))).collect();
    error!(NoKernel, "no kernel for {} ({}) -> ({}); it has:{known}", device.kind(), comma_list(ins), comma_list(outs))
}

/// Notes how the kernel takes an output, and checks that somebody can allocate it.
#[inline]
pub(super) fn fit_output(op: &BoundOp, kernel: &KernelSchema, place: &mut OutputPlace) -> Result<()> {
    let Some(spec) = &place.spec else { return Ok(()) };
    let key = kernel.outputs[place.argument];
    place.by_kernel = key.allocates;
    place.takes = Takes::of(&key);
    let failure = if key.allocates {
        place.given.then(|| error!(WrongValue, "its size depends on the data, so it cannot be given"))
    } else if spec.dims().contains(&Dim::DATA_DEPENDENT) {
        Some(error!(Contract, "its shape is {:?}, but the kernel does not allocate it", spec.dims()))
    } else {
        (spec.layout != Layout::Dense && place.structure_of.is_none())
            .then(|| error!(WrongValue, "its structure comes from an input that is absent"))
    };
    failure.map_or(Ok(()), |failure| Err(failure.about("output", &op.schema().outputs[place.argument].name)))
}
