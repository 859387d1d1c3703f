//! Step three, place: puts a tensor at each place of the kernel's frame, in the form that the kernel was promised.

use std::ptr;

use opdock_abi::{Device, Layout, raw};
use smallvec::SmallVec;

use super::context::Call;
use crate::error::{Result, ensure, error};
use crate::plan::{InputPlace, OutputPlace, Takes};
use crate::tensor::Keyed;
use crate::{Tensor, TensorMut, TensorView, ffi, log_copy};

/// The reason for each copy between a CUDA call and its CPU kernel.
pub(super) const FALLBACK: &str = "the op falls back to the CPU";

/// What stands at one place.
pub(super) enum Operand<'a> {
    Absent,
    /// The caller's own tensor.
    Borrowed(&'a TensorView<'a>),
    /// A copy of an input, or a new output.
    Owned(Tensor),
    /// What the kernel writes instead of a caller's tensor that does not suit it, and the right to write that tensor.
    StandIn(Tensor, &'a TensorMut<'a>),
    /// An output that the kernel will ask for.
    Unallocated(Box<raw::Tensor>),
}

impl Operand<'_> {
    #[inline]
    pub(super) fn view(&self) -> Option<&TensorView<'_>> {
        match self {
            Self::Absent | Self::Unallocated(_) => None,
            Self::Borrowed(view) => Some(view),
            Self::Owned(tensor) | Self::StandIn(tensor, _) => Some(tensor),
        }
    }

    #[inline]
    pub(super) fn descriptor(&self) -> *const raw::Tensor {
        match self {
            Self::Unallocated(descriptor) => &**descriptor,
            _ => self.view().map_or(ptr::null(), |view| view.descriptor()),
        }
    }
}

/// One operand for each place of the plan.
#[derive(Default)]
pub(super) struct Operands<'a> {
    pub(super) inputs: SmallVec<[Operand<'a>; 8]>,
    pub(super) outputs: SmallVec<[Operand<'a>; 8]>,
}

impl<'a> Call<'a> {
    /// Fills the empty `operands`. Each is then aligned, on the kernel's device, and laid out as the kernel takes it.
    /// Each output and mutated input is ours to write, and apart from all else but an input that it may reuse.
    #[inline]
    pub(super) fn place(&self, operands: &mut Operands<'a>) -> Result<()> {
        for place in &self.plan.inputs {
            operands.inputs.push(self.place_input(place).map_err(|failure| self.about_input(place, failure))?);
        }
        for place in &self.plan.outputs {
            let output = match self.given(place) {
                Some(given) => self.place_given(place, given),
                None => self.place_new(place, &operands.inputs),
            };
            operands.outputs.push(output.map_err(|failure| self.about_output(place, failure))?);
        }
        let writes_callers_memory = self.plan.mutates || self.plan.outputs.iter().any(|place| place.given);
        if writes_callers_memory { self.keep_apart(operands) } else { Ok(()) }
    }

    /// Why the kernel cannot take this tensor as it is.
    #[inline]
    fn misfit(&self, view: &TensorView<'_>, takes: Takes) -> Option<&'static str> {
        match takes {
            _ if self.plan.falls_back() && view.device() != Device::Cpu => Some(FALLBACK),
            _ if !view.is_aligned() => Some("it is not aligned"),
            Takes::Contiguous if !view.is_contiguous() => Some("it is not contiguous"),
            Takes::Rows if !view.has_contiguous_rows() => Some("its last axis is not contiguous"),
            _ => None,
        }
    }

    #[inline]
    fn place_input(&self, place: &InputPlace) -> Result<Operand<'a>> {
        let Some(view) = self.input(place) else { return Ok(Operand::Absent) };
        let lack = || error!(WrongType, "the op writes into it, so pass it to `call_mut` as `tensor.mutated()`");
        let mutated = if place.mutated { Some(self.exclusive(place).ok_or_else(lack)?) } else { None };
        if let Some(mutated) = mutated {
            mutated.require_writable()?;
        }
        let Some(reason) = self.misfit(view, place.takes) else { return Ok(Operand::Borrowed(view)) };
        let copy = self.copy_input(place, view, reason)?;
        Ok(match mutated {
            Some(mutated) => Operand::StandIn(copy, mutated),
            None => Operand::Owned(copy),
        })
    }

    pub(super) fn copy_input(&self, place: &InputPlace, view: &TensorView<'_>, reason: &str) -> Result<Tensor> {
        log_copy(self.asked.op.op(), "input", self.input_name(place), view.byte_count(), reason);
        let options = self.asked.options;
        let device = if place.on_cpu { Device::Cpu } else { self.plan.kernel_device };
        if device != Device::Cpu || !view.is_dense_on_cpu() {
            return view.copy_to(device, options.workspace);
        }
        // SAFETY: `parallel_for` runs each task once, and waits for all.
        unsafe { view.copy_on_threads(options.thread_count(), &|count, task| options.parallel_for(count, task)) }
    }

    fn place_given(&self, place: &OutputPlace, given: &'a TensorMut<'a>) -> Result<Operand<'a>> {
        let view = given.view;
        given.require_writable()?;
        if view.layout() != Layout::Dense {
            let source = place.structure_of.filter(|_| place.structure_of == place.reuses);
            let source = source.and_then(|at| self.input(&self.plan.inputs[at]));
            let is_in_place = source.is_some_and(|source| source.coincides_with(view));
            ensure!(is_in_place, WrongValue, "a sparse output can only be given in place");
        }
        let Some(reason) = self.misfit(view, place.takes) else { return Ok(Operand::Borrowed(view)) };
        log_copy(self.asked.op.op(), "output", self.output_name(place), view.byte_count(), reason);
        let (workspace, device) = (self.asked.options.workspace, self.plan.kernel_device);
        let stand_in = match view.layout() {
            Layout::Dense => workspace.temporary(view.shape(), view.element(), device)?,
            _ => view.copy_to(device, workspace)?,
        };
        Ok(Operand::StandIn(stand_in, given))
    }

    #[inline]
    fn place_new(&self, place: &OutputPlace, inputs: &[Operand<'_>]) -> Result<Operand<'a>> {
        let Some(spec) = &place.spec else { return Ok(Operand::Absent) };
        if place.by_kernel {
            let device = self.plan.kernel_device.to_raw();
            let descriptor = raw::Tensor { flags: raw::TENSOR_UNALLOCATED, device, ..ffi::describe(&spec.spec_ref()) };
            return Ok(Operand::Unallocated(Box::new(descriptor)));
        }
        if let Some(Operand::Owned(copy)) = place.reuses.map(|at| &inputs[at])
            && self.can_become_result(copy, spec)
        {
            return Ok(Operand::Owned(copy.clone()));
        }
        match place.structure_of.filter(|_| spec.layout != Layout::Dense).and_then(|at| inputs[at].view()) {
            Some(source) => self.new_with_structure_of(place, source, spec).map(Operand::Owned),
            None => self.new_dense(place, spec).map(Operand::Owned),
        }
    }
}
