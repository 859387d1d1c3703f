//! Step five, finish: brings what the kernel wrote to where the caller expects it.

use opdock_abi::Layout;

use super::context::Call;
use super::place::{FALLBACK, Operand, Operands};
use crate::error::{Error, ErrorKind, Result, error};
use crate::plan::OutputPlace;
use crate::tensor::Workspace;
use crate::{Describe, Outputs, Tensor, TensorMut, lock, log_copy};

impl Call<'_> {
    /// Copies stand-ins into the caller's tensors, and returns the new outputs.
    #[inline]
    pub(super) fn finish(&self, operands: &mut Operands<'_>) -> Result<Outputs<Tensor>> {
        for (index, (output, place)) in operands.outputs.iter_mut().zip(&self.plan.outputs).enumerate() {
            self.finish_output(index, output).map_err(|failure| self.about_output(place, failure))?;
        }
        if self.plan.mutates {
            for (input, place) in operands.inputs.iter().zip(&self.plan.inputs) {
                self.write_back(input).map_err(|failure| self.about_input(place, failure))?;
            }
        }
        let take =
            |index: usize, _: &OutputPlace| match std::mem::replace(&mut operands.outputs[index], Operand::Absent) {
                Operand::Owned(tensor) => Some(tensor),
                _ => None,
            };
        Ok(self.plan.gather(self.asked.op, take))
    }

    #[inline]
    fn finish_output(&self, index: usize, output: &mut Operand<'_>) -> Result<()> {
        if let Operand::Unallocated(_) = output {
            let allocated = lock(&self.by_kernel).get_mut(index).and_then(Option::take);
            let mut tensor = allocated.ok_or_else(|| error!(Contract, "the kernel did not allocate it"))?;
            let blame = |failure: Error| match failure.kind() {
                ErrorKind::Cancelled | ErrorKind::TimedOut => failure,
                _ => failure.with_kind(ErrorKind::Contract).within("the kernel wrote a wrong structure"),
            };
            tensor.finish_structure(&|count, task| self.asked.options.share(count, task)).map_err(blame)?;
            *output = Operand::Owned(tensor);
        }
        if let Operand::Owned(result) = output
            && self.plan.falls_back()
        {
            *result = self.send_back(&self.plan.outputs[index], result)?;
        }
        self.write_back(output)
    }

    #[inline]
    fn write_back(&self, operand: &Operand<'_>) -> Result<()> {
        let Operand::StandIn(written, target) = operand else { return Ok(()) };
        // The call's maker holds the original by `&mut`, and the kernel has returned.
        let mut target = TensorMut { ..**target };
        let options = self.asked.options;
        if !(written.is_dense_on_cpu() && target.view.is_dense_on_cpu()) {
            return target.copy_from(written, options.workspace);
        }
        let parallel_for = |count, task: &(dyn Fn(usize) + Sync)| options.parallel_for(count, task);
        // SAFETY: that runs each task once, and waits for all. Placing has refused a target that overlaps itself.
        unsafe { target.copy_on_threads_from(written, options.thread_count(), &parallel_for) }
    }

    /// Copies a result of the CPU fallback to the call's device.
    fn send_back(&self, place: &OutputPlace, result: &Tensor) -> Result<Tensor> {
        log_copy(self.asked.op.op(), "output", self.output_name(place), result.byte_count(), FALLBACK);
        let workspace = Workspace::on(self.asked.options.workspace.queue);
        if result.layout() != Layout::Dense {
            return result.copy_to(self.plan.device, workspace);
        }
        let mut sent = self.new_result(place, &result.spec().with_device(self.plan.device))?;
        sent.to_mut().copy_from(result, workspace)?;
        Ok(sent)
    }
}
