//! One call: convert its tensors, lend them to the host, run it without the GIL, and wrap what comes back.

pub mod lend;
pub mod parts;
pub mod quantized;
mod results;
pub mod shortcut;

use opdock_host::{
    Argument, BoundOp, CallOptions, Cancellation, Device, Error, ErrorKind, Output, Outputs, Tensor, TensorView,
};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyList, PyTuple};
use smallvec::SmallVec;

use crate::copies;
use crate::error::{Culprit, Refusal, raise, raise_in};
use crate::interop::cuda::{Failure, TorchCuda, default_stream};
use crate::interop::torch::Torch;
use crate::package::python_module;
use lend::{Converted, Lender, Operand};
use results::{Results, visible_outputs};

pub struct Call<'a, 'py> {
    py: Python<'py>,
    op: &'a BoundOp,
    lender: Lender<'a, 'py>,
    /// The tensors of the inputs, and then those that were given for outputs.
    tensors: SmallVec<[Converted<'a, 'py>; 4]>,
    /// How many tensors each input has.
    inputs: SmallVec<[Argument<()>; 4]>,
    outputs: SmallVec<[Output<Bound<'py, PyAny>>; 2]>,
    torch_cuda: Option<Box<TorchCuda>>,
}

impl<'a, 'py> Call<'a, 'py> {
    pub fn new(py: Python<'py>, op: &'a BoundOp) -> Self {
        let (tensors, inputs, outputs) = Default::default();
        Self { py, op, lender: Lender::default(), tensors, inputs, outputs, torch_cuda: None }
    }

    /// A call that gives torch tensors, for a caller that has seen to autograd.
    pub fn below_autograd(py: Python<'py>, op: &'a BoundOp) -> PyResult<Self> {
        let lender = Lender { torch: Some(Torch::import(py)?), ignores_autograd: true, ..Lender::default() };
        Ok(Self { lender, ..Self::new(py, op) })
    }

    /// Fails if the call has a torch tensor, and one of torch's tracers is watching.
    pub fn refuse_tracers(&self) -> PyResult<()> {
        if let Some(torch) = self.lender.torch
            && torch.is_in_dispatch_mode(self.py)?
        {
            python_module!(self.py, "_torch_tensors")?.call_method1("refuse_tracers", (self.op.op().to_string(),))?;
        }
        Ok(())
    }

    /// The first argument whose derivative would be lost if the call simply ran.
    pub fn tracked_by_autograd(&self) -> Option<Culprit<'a>> {
        self.lender.tracked
    }

    pub fn convert_inputs(&mut self, inputs: &[Option<Bound<'py, PyAny>>]) -> PyResult<()> {
        for (object, schema) in inputs.iter().zip(&self.op.schema().inputs) {
            let culprit = Culprit::Input(schema);
            let argument = match object.as_ref().filter(|object| !object.is_none()) {
                None => Argument::Absent,
                Some(object) if schema.list && is_sequence(object) => {
                    Argument::List(vec![(); self.convert_list(object, culprit)?.len()])
                }
                Some(object) => Argument::One(self.convert(object, culprit)?),
            };
            self.inputs.push(argument);
        }
        Ok(())
    }

    /// `out` has the form of what the call returns, with `None` for each output that is to be allocated.
    pub fn convert_out(&mut self, out: Option<&Bound<'py, PyAny>>) -> PyResult<()> {
        for output in &self.op.schema().outputs {
            self.outputs.push(if output.intermediate { Output::Skip } else { Output::Allocate });
        }
        let Some(out) = out else { return Ok(()) };
        match *visible_outputs(self.op.schema()) {
            [only] => self.convert_output(only, out),
            ref several if is_sequence(out) && out.len()? == several.len() => {
                for (item, &index) in several.iter().enumerate() {
                    self.convert_output(index, &out.get_item(item)?)?;
                }
                Ok(())
            }
            ref several => {
                let message = format!("`out` must be a tuple of {} outputs: {}", several.len(), self.op.schema());
                Err(raise_in(self.py, self.op.op(), ErrorKind::WrongType, &message))
            }
        }
    }

    /// Has exactly the `wanted` outputs allocated.
    pub fn request(&mut self, wanted: &[bool]) {
        self.outputs.extend(wanted.iter().map(|&wanted| if wanted { Output::Allocate } else { Output::Skip }));
    }

    /// With no tensor to go by, a torch dtype or device among the params asks for torch tensors.
    #[cold]
    pub fn take_kind_from(&mut self, param: &Bound<'py, PyAny>) -> PyResult<()> {
        let is_built_in = param.is_exact_instance_of::<PyInt>()
            || param.is_exact_instance_of::<PyFloat>()
            || param.is_exact_instance_of::<PyList>()
            || param.is_exact_instance_of::<PyTuple>();
        if !is_built_in && param.get_type().module()? == "torch" {
            self.lender.torch = Some(Torch::import(self.py)?);
        }
        Ok(())
    }

    pub fn run(&mut self) -> PyResult<Results<'_, 'py>> {
        let allocated = self.lend_and_launch();
        copies::deliver(self.py)?;
        let Self { py, op, lender, torch_cuda, outputs: requested, .. } = self;
        Ok(Results { py: *py, op, lender, torch_cuda: torch_cuda.as_deref(), requested, allocated: allocated? })
    }

    fn lend_and_launch(&mut self) -> PyResult<Outputs<Tensor>> {
        let cancellation = crate::cancellation::current(self.py)?;
        let cancellation = cancellation.as_ref();
        let mut operands: SmallVec<[Operand<'py>; 4]> = SmallVec::new();
        for tensor in &self.tensors {
            operands.push(tensor.lend().map_err(|refusal| self.blame(refusal, tensor.culprit))?);
        }
        let options = self.options(cancellation);
        let mut views: SmallVec<[TensorView<'_>; 4]> = SmallVec::new();
        for (operand, tensor) in operands.iter().zip(&self.tensors) {
            views.push(operand.view(&options).map_err(|error| self.blame(error.into(), tensor.culprit))?);
        }
        let device = self.device(&views);
        if device == Device::Cpu {
            return self.launch(&mut views, options);
        }
        self.borrow_cuda(device).map_err(|failure| self.explain(failure, None))?;
        let allocated = self.launch(&mut views, self.options(cancellation));
        let is_foreign = self.tensors.iter().any(|tensor| tensor.is_foreign() && !tensor.culprit.is_on_cpu());
        let finished = if is_foreign { self.wait_for(device) } else { Ok(()) };
        allocated.and_then(|allocated| finished.map(|()| allocated))
    }

    #[inline(always)]
    fn options<'c>(&self, cancellation: Option<&'c Cancellation>) -> CallOptions<'c> {
        let options = self.lender.torch.map_or(CallOptions::new(), Torch::call_options);
        cancellation.map_or(options, |cancellation| options.cancellation(cancellation))
    }

    /// Once we let go of a DLPack tensor, its library may reuse the memory on any stream.
    #[cold]
    fn wait_for(&self, device: Device) -> PyResult<()> {
        let stream = self.torch_cuda.as_ref().map_or_else(|| default_stream(device), |cuda| Ok(cuda.stream.clone()));
        self.py.detach(move || stream?.synchronize()).map_err(|error| raise(self.py, &error))
    }

    /// Where the call will run, as far as torch and other libraries need to know.
    #[inline]
    fn device(&self, views: &[TensorView<'_>]) -> Device {
        match self.tensors.iter().position(|tensor| !tensor.culprit.is_on_cpu()) {
            Some(first) => views[first].device(),
            None if self.lender.torch.is_some() => self.infer_device(views),
            None => Device::Cpu,
        }
    }

    /// If inference fails, so will the call, and that reports it.
    #[cold]
    fn infer_device(&self, views: &[TensorView<'_>]) -> Device {
        let (op, mut views) = (self.op, views.iter());
        let inputs = self.inputs.iter().map(|input| input.map_ref(|()| views.next().expect("each tensor has a view")));
        let inputs: Vec<_> = inputs.collect();
        let specs = self.py.detach(|| op.infer(&inputs)).map(Outputs::into_vec).unwrap_or_default();
        specs.first().map_or(Device::Cpu, |spec| spec.device())
    }

    /// Takes torch's stream and allocator, unless all that is on the device is another library's.
    fn borrow_cuda(&mut self, device: Device) -> Result<(), Failure> {
        let Some(torch) = self.lender.torch else { return Ok(()) };
        let mut on_device = self.tensors.iter().filter(|tensor| !tensor.culprit.is_on_cpu()).peekable();
        if on_device.peek().is_some() && !on_device.any(|tensor| torch.is_plain(&tensor.values)) {
            self.lender.torch = None;
            return Ok(());
        }
        let parts = self.tensors.iter().enumerate().flat_map(|(at, tensor)| tensor.parts().map(move |part| (at, part)));
        let cuda = TorchCuda::new(self.py, torch, device, parts)?;
        if self.lender.origin.is_some() {
            cuda.wait_for_default_stream()?;
        }
        self.torch_cuda = Some(Box::new(cuda));
        Ok(())
    }

    /// The exception for what went wrong on torch's side, and has led to the host's `error` if there is one.
    #[cold]
    fn explain(&self, failure: Failure, error: Option<&Error>) -> PyErr {
        match (failure, error) {
            (Failure::Refused(refusal), Some(error)) => refusal.explain(self.py, error),
            (Failure::Refused(refusal), None) => refusal.raise_in(self.py, self.op.op()),
            (Failure::Moved(at), _) => {
                let refusal = Refusal::wrong_value("its storage was resized or replaced during the call");
                self.blame(refusal, self.tensors[at].culprit)
            }
        }
    }

    #[cold]
    fn blame(&self, refusal: Refusal, culprit: Culprit<'_>) -> PyErr {
        refusal.blame(self.py, self.op.op(), culprit)
    }

    fn launch(&mut self, views: &mut [TensorView<'_>], options: CallOptions<'_>) -> PyResult<Outputs<Tensor>> {
        let (py, op) = (self.py, self.op);
        let mut views = views.iter_mut();
        let mut next = || views.next().expect("each lent tensor has a view");
        let (mut inputs, mut outputs) = (SmallVec::<[_; 4]>::new(), SmallVec::<[_; 2]>::new());
        for (input, schema) in self.inputs.iter().zip(&op.schema().inputs) {
            inputs.push(input.map_ref(|()| lend::borrow(next(), schema)));
        }
        for output in &mut self.outputs {
            outputs.push(output.map_mut(|_| next().to_mut()));
        }

        let options = self.torch_cuda.as_deref().map_or(options, |cuda| options.stream(&cuda.stream).allocator(cuda));
        // Always: no size tells how long a kernel takes.
        let outcome = py.detach(|| op.call_mut_with(&mut inputs, &mut outputs, &options));
        if let Some(torch) = self.lender.torch {
            let written = self.tensors.iter().filter(|tensor| tensor.culprit.is_written());
            torch.bump_versions(py, written.map(|tensor| &tensor.values))?;
        }
        outcome.map_err(|error| match self.torch_cuda.as_ref().and_then(|cuda| cuda.take_failure()) {
            Some(failure) => self.explain(failure, Some(&error)),
            None => raise(py, &error),
        })
    }

    fn convert_output(&mut self, index: usize, object: &Bound<'py, PyAny>) -> PyResult<()> {
        let schema = &self.op.schema().outputs[index];
        if schema.list && is_sequence(object) {
            self.outputs[index] = Output::GivenList(self.convert_list(object, Culprit::Output(schema))?);
        } else if !object.is_none() {
            self.convert(object, Culprit::Output(schema))?;
            self.outputs[index] = Output::Given(object.clone());
        }
        Ok(())
    }

    fn convert_list(&mut self, list: &Bound<'py, PyAny>, culprit: Culprit<'a>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let items = list.try_iter()?.collect::<PyResult<Vec<_>>>()?;
        items.iter().try_for_each(|item| self.convert(item, culprit))?;
        Ok(items)
    }

    fn convert(&mut self, object: &Bound<'py, PyAny>, culprit: Culprit<'a>) -> PyResult<()> {
        let converted = self.lender.convert(object, culprit).map_err(|refusal| self.blame(refusal, culprit))?;
        converted.log_copy(self.op.op());
        self.tensors.push(converted);
        Ok(())
    }
}

fn is_sequence(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>()
}
