//! One call from torch: bind the params, have torch allocate the outputs, and run the op on torch's threads or stream.

use opdock_host::adapter::{Bindings, bind_params};
use opdock_host::linux::fork::PerProcess;
use opdock_host::{Argument, Borrowed, BoundOp, CallOptions, Device, Error, ErrorKind, Output, Result};
use opdock_host::{TensorMut, TensorSpec, TensorView};
use smallvec::SmallVec;

use crate::options::with_options;
use crate::shim::{Arguments, Fresh, Results, Run, Torch, TorchAllocator, TorchTensor};
use crate::shortcut::{self, Shortcut};
use crate::signature::Signature;

type Requests = SmallVec<[Output<TensorSpec>; 2]>;

pub(crate) struct Kernel {
    signature: Signature,
    /// No lock of Python's keeps a fork from finding their own lock taken, so a child starts anew.
    bindings: PerProcess<Bindings>,
    /// Of a call with no mask.
    requests: Requests,
    /// For each output, whether the op's kernel asks for the memory once it knows the size.
    is_late: Vec<bool>,
    mutates: bool,
    shortcut: Option<Shortcut>,
}

impl Kernel {
    pub(crate) fn new(signature: Signature) -> Self {
        let schema = signature.op.schema();
        let is_late = |output: usize| schema.kernels.iter().any(|kernel| kernel.outputs[output].allocates);
        Self {
            bindings: PerProcess::new(),
            requests: requests(schema.outputs.iter().map(|output| !output.intermediate)),
            is_late: (0..schema.outputs.len()).map(is_late).collect(),
            mutates: schema.mutates(),
            shortcut: shortcut::find(&signature),
            signature,
        }
    }

    #[inline(never)]
    fn call(
        &self,
        torch: &'static Torch,
        op: &BoundOp,
        tensors: &[Argument<TorchTensor>],
        requests: &[Output<TensorSpec>],
        results: &mut Results,
    ) -> Result<()> {
        let mut inputs = SmallVec::<[_; 4]>::new();
        for (input, schema) in tensors.iter().zip(&op.schema().inputs) {
            inputs.push(input.map_ref(|tensor| tensor).try_map(|tensor| tensor.view(schema))?);
        }
        let specs = op.infer_with(&inputs, requests, None)?;
        let mut fresh = SmallVec::<[_; 2]>::new();
        for (output, (specs, schema)) in specs.iter().zip(&op.schema().outputs).enumerate() {
            let allocate = |spec| Fresh::new(torch, spec, TensorSpec::shape(spec).unwrap_or_default());
            fresh.push(match self.is_late[output] {
                true => Argument::Absent,
                false => {
                    specs.map_ref(|spec| spec).try_map(allocate).map_err(|error| error.about("output", &schema.name))?
                }
            });
        }

        let mut outputs = SmallVec::<[_; 2]>::new();
        for ((tensors, request), &is_late) in fresh.iter_mut().zip(requests).zip(&self.is_late) {
            outputs.push(match tensors {
                _ if matches!(request, Output::Skip) => Output::Skip,
                _ if is_late => Output::Allocate,
                Argument::One(tensor) => Output::Given(tensor.to_mut()),
                Argument::List(tensors) => Output::GivenList(tensors.iter_mut().map(Fresh::to_mut).collect()),
                _ => Output::Skip,
            });
        }
        let output_devices = specs.iter().flat_map(Argument::as_slice).map(TensorSpec::device);
        let input_devices = inputs.iter().flat_map(Argument::as_slice).map(TensorView::device);
        let gpu = output_devices.chain(input_devices).find(|device| *device != Device::Cpu);
        let mut allocator = TorchAllocator::new(torch);
        with_options(torch, gpu, &allocator, |options| self.launch(op, &mut inputs, &mut outputs, options))?;
        drop(outputs);

        for (output, tensors) in fresh.into_iter().enumerate() {
            results.push(match tensors {
                _ if self.is_late[output] && op.schema().outputs[output].list => Argument::List(allocator.take(output)),
                _ if self.is_late[output] => allocator.take(output).pop().into(),
                Argument::One(tensor) => Argument::One(tensor.into_torch()),
                Argument::List(tensors) => Argument::List(tensors.into_iter().map(Fresh::into_torch).collect()),
                _ => Argument::Absent,
            });
        }
        Ok(())
    }

    #[inline]
    fn launch(
        &self,
        op: &BoundOp,
        inputs: &mut [Argument<TensorView<'_>>],
        outputs: &mut [Output<TensorMut<'_>>],
        options: &CallOptions<'_>,
    ) -> Result<()> {
        if !self.mutates {
            let inputs: SmallVec<[_; 4]> = inputs.iter().map(|input| input.map_ref(|view| view)).collect();
            return op.call_into_with(&inputs, outputs, options);
        }
        let borrowed = inputs.iter_mut().zip(&op.schema().inputs).map(|(input, schema)| {
            input.map_mut(
                |view| if schema.mutated { Borrowed::Exclusive(view.to_mut()) } else { Borrowed::Shared(view) },
            )
        });
        op.call_mut_with(&mut borrowed.collect::<SmallVec<[_; 6]>>(), outputs, options).map(drop)
    }
}

impl Run for Kernel {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn run(&'static self, torch: &'static Torch, arguments: &mut Arguments, results: &mut Results) -> Result<()> {
        let Arguments { wanted, inputs, params } = arguments;
        let op = &self.signature.op;
        let bindings = self.bindings.get();
        let with_params;
        let bound = match bindings.defaults().filter(|_| params.is_empty()) {
            Some(defaults) => defaults,
            None => {
                with_params = bindings.get(params, |params| bind_params(op, params))?;
                &with_params
            }
        };

        if let Some(shortcut) = self.shortcut.filter(|_| opdock_host::fast_paths_are_on()) {
            results.push(Argument::One(shortcut(torch, bound, inputs)?));
            return Ok(());
        }
        match wanted {
            None => self.call(torch, bound, inputs, &self.requests, results),
            Some(wanted) if wanted.len() == self.requests.len() => {
                self.call(torch, bound, inputs, &requests(wanted.iter().copied()), results)
            }
            Some(_) => Err(Error::new(ErrorKind::WrongValue, "`wanted` must have a flag for each output")),
        }
    }
}

fn requests(wanted: impl IntoIterator<Item = bool>) -> Requests {
    wanted.into_iter().map(|wanted| if wanted { Output::Allocate } else { Output::Skip }).collect()
}
