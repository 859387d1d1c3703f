//! Step four, run: launches the kernel, in this process or in a worker.

use opdock_abi::{Device, raw};
use smallvec::SmallVec;

use super::context::{Asked, Call};
use super::place::{Operand, Operands};
use crate::error::{Result, error};
use crate::ffi::{Caller, Launcher, Services};
use crate::isolate::{self, Remote};
use crate::plugin::Binding;
use crate::tensor::{Shape, Span};
use crate::{Tensor, cuda, lock};

impl Call<'_> {
    /// # Safety
    /// `operands` must have been [placed](Call::place) for this call, and `launcher` made for its op and plan.
    #[inline]
    pub(super) unsafe fn run(&self, launcher: Option<&Launcher>, operands: &Operands<'_>) -> Result<()> {
        let Call { plan, asked: Asked { op, options, .. }, .. } = *self;
        if plan.is_idle() {
            return Ok(());
        }
        match (launcher, op.binding()) {
            (Some(launcher), _) => {
                let all = operands.inputs.iter().chain(&operands.outputs);
                let places: SmallVec<[_; 16]> = all.map(Operand::descriptor).collect();
                // SAFETY: the plan has checked the types and shapes that the kernel was promised, and placing the rest.
                let launch =
                    || unsafe { launcher.launch_all(&places, &plan.list_lengths, &Services::new(self, options)) };
                if plan.kernel_device == Device::Cpu { launch() } else { self.launch_on_cuda(operands, &launch) }
            }
            // SAFETY: placing has made the outputs and mutated inputs ours to write.
            (None, Binding::Isolated(remote)) => unsafe { self.run_in_worker(remote, operands) },
            (None, Binding::Native(_)) => Err(error!(Contract, "the kernel is not ready")),
        }
    }

    /// The emulator is told the tensors, so that it can name them in a report and keep kernels within them,
    /// and off the inputs.
    #[inline(never)]
    fn launch_on_cuda(&self, operands: &Operands<'_>, launch: &dyn Fn() -> Result<()>) -> Result<()> {
        let Some(emulator) = cuda::emulator() else { return launch() };
        let inputs =
            self.plan.inputs.iter().map(|place| (format!("input `{}`", self.input_name(place)), place.mutated));
        let outputs = self.plan.outputs.iter().map(|place| (format!("output `{}`", self.output_name(place)), true));
        let mut tensors = Vec::new();
        for ((name, is_writable), operand) in inputs.chain(outputs).zip(operands.inputs.iter().chain(&operands.outputs))
        {
            let Some(view) = operand.view() else { continue };
            let mut add =
                |name, span: Span| tensors.push(cuda::NamedSpan { name, bytes: span.start..span.end, is_writable });
            for indices in [view.rows(), view.columns()].iter().flatten() {
                add(format!("the indices of {name}"), indices.span());
            }
            add(name, view.span());
        }
        emulator.with_tensors(tensors, launch)
    }

    /// # Safety
    /// The outputs and mutated inputs must be ours to write.
    #[inline(never)]
    unsafe fn run_in_worker(&self, remote: &Remote, operands: &Operands<'_>) -> Result<()> {
        let plan = self.plan;
        let inputs = plan.inputs.iter().zip(&operands.inputs);
        let inputs = inputs.map(|(place, input)| isolate::Input {
            name: self.input_name(place),
            view: input.view(),
            mutated: place.mutated,
        });
        let outputs = plan.outputs.iter().zip(&operands.outputs).map(|(place, output)| isolate::Output {
            name: self.output_name(place),
            view: output.view(),
            spec: place.spec.as_ref(),
            reuses: place.reuses,
        });
        let frame = isolate::Frame {
            op: self.asked.op.op(),
            kernel: plan.kernel,
            threads: self.asked.options.thread_count(),
            list_lengths: &plan.list_lengths,
            inputs: inputs.collect(),
            outputs: outputs.collect(),
        };
        // SAFETY: the caller vouches for what is written.
        unsafe { remote.launch(&frame, &|index, shape, entries| self.allocate(index, shape, entries)) }
    }

    /// We keep a clone, so the tensor's descriptor stays where it is until the call ends.
    fn allocate(&self, index: usize, shape: Shape, entries: usize) -> Result<Tensor> {
        let places = &self.plan.outputs;
        let mut by_kernel = lock(&self.by_kernel);
        by_kernel.resize_with(places.len(), || None);
        let place = places.get(index).filter(|place| place.by_kernel && by_kernel[index].is_none());
        let place = place.ok_or_else(|| Services::unexpected_allocation(index))?;
        let tensor = self.new_as_asked(place, shape, entries);
        let tensor = tensor.map_err(|failure| self.about_output(place, failure))?;
        Ok(by_kernel[index].insert(tensor).clone())
    }
}

impl Caller for Call<'_> {
    fn plugin_name(&self) -> &str {
        self.asked.op.plugin_name()
    }

    fn allocate_output(&self, index: usize, shape: Shape, entries: usize) -> Result<*const raw::Tensor> {
        self.allocate(index, shape, entries).map(|kept| std::ptr::from_ref(kept.descriptor()))
    }
}
