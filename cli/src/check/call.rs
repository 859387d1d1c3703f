//! One call, made on guarded memory.

use std::fmt;

use opdock_host::{
    Access, Argument, BoundOp, CallOptions, DType, Describe, Device, Layout, Op, Output, Outputs, Stream, Tensor,
    TensorSpec, Value,
    manifest::{ArgSchema, OpSchema},
};

use super::{
    Fault, Outcome, Stop,
    memory::Memory,
    numbers::{self, flatten},
    setup::Setup,
    threads::Crew,
};
use crate::{
    arguments::{self, Tensors, device_of},
    preview,
};

/// An op with all that it needs to run. Its inputs are on the CPU, and each run gets copies of them.
#[derive(Clone)]
pub struct Call {
    pub op: Op,
    pub params: Vec<(String, Value)>,
    pub inputs: Tensors,
    pub device: Device,
}

/// What the host makes of a call before it runs.
pub struct Plan {
    bound: BoundOp,
    pub outputs: Outputs<TensorSpec>,
    /// Its position in the op's schema.
    pub kernel: usize,
}

impl Plan {
    /// Asks for every output. It binds the op anew, so that no state is left from an earlier call.
    pub fn new(op: &Op, params: &[(String, Value)], inputs: &[Argument<TensorSpec>]) -> Outcome<Self> {
        let bound = op.bind(params.iter().map(|(name, value)| (name.as_str(), value.clone())))?;
        let requests = vec![Output::Allocate; op.schema().outputs.len()];
        let outputs = bound.infer_with(inputs, &requests, None)?;
        let kernel = bound.kernel_for(inputs, &requests)?;
        Ok(Self { bound, outputs, kernel })
    }

    /// Whether the host would skip the kernel, since it has nothing to write.
    pub fn is_idle(&self) -> bool {
        let mut outputs = self.outputs.iter().flat_map(Argument::as_slice).peekable();
        !self.bound.schema().mutates()
            && outputs.peek().is_some()
            && outputs.all(|spec| spec.shape().is_some_and(|shape| shape.contains(&0)))
    }
}

impl Call {
    pub fn schema(&self) -> &OpSchema {
        self.op.schema()
    }

    /// The value of a param: as given, or else its default.
    pub fn param(&self, name: &str) -> Option<&Value> {
        let given = self.params.iter().find(|(given, _)| given == name).map(|(_, value)| value);
        given.or_else(|| self.schema().params[self.schema().param_index(name)?].default.as_ref())
    }

    pub fn plan(&self) -> Outcome<Plan> {
        let specs =
            self.schema().inputs.iter().zip(&self.inputs).map(|(input, tensors)| {
                tensors.map_ref(|tensor| tensor.spec().with_device(device_of(input, self.device)))
            });
        Plan::new(&self.op, &self.params, &specs.collect::<Vec<_>>())
    }

    /// The same call on what `each` makes of the input tensors. It also gets the input's position.
    pub fn map_inputs(&self, mut each: impl FnMut(usize, Tensor) -> anyhow::Result<Tensor>) -> Outcome<Self> {
        let inputs = self.inputs.iter().enumerate().map(|(at, input)| input.clone().try_map(|tensor| each(at, tensor)));
        Ok(Self { inputs: inputs.collect::<anyhow::Result<_>>()?, ..self.clone() })
    }

    /// The same call on the CPU.
    pub fn on_cpu(&self) -> Self {
        let mut call = Self { device: Device::Cpu, ..self.clone() };
        let named = Value::from(self.device);
        call.params.iter_mut().filter(|(_, value)| *value == named).for_each(|(_, value)| *value = Device::Cpu.into());
        call
    }

    /// The same call with each float input that is narrower than `dtype` converted to that.
    pub fn widened(&self, dtype: DType) -> Outcome<Self> {
        self.map_inputs(|_, tensor| {
            if !tensor.dtype().is_float() || tensor.dtype().size() >= dtype.size() {
                return Ok(tensor);
            }
            numbers::converted(&tensor, dtype)
        })
    }

    /// Runs the op, and makes sure that it wrote only where it may. It gives the outputs, and then the mutated inputs.
    pub fn run(&self, setup: Setup) -> Outcome<Tensors> {
        self.run_as_planned(&self.plan()?, setup, &Crew::new(setup.threads))
    }

    pub fn run_as_planned(&self, plan: &Plan, setup: Setup, crew: &Crew) -> Outcome<Tensors> {
        let schema = self.schema();
        let kernel = &schema.kernels[plan.kernel];
        let memory = Memory::new(setup, self.device, flatten(&self.inputs).map(|tensor| tensor.len()).sum());
        let overwritten = |input: &ArgSchema| {
            setup.in_place && schema.outputs.iter().any(|output| output.reuses.as_ref() == Some(&input.name))
        };
        let mut inputs = Vec::new();
        for ((input, &key), tensors) in schema.inputs.iter().zip(&kernel.inputs).zip(&self.inputs) {
            let access = if input.mutated || overwritten(input) { Access::ReadWrite } else { Access::ReadOnly };
            inputs.push(tensors.clone().try_map(|tensor| memory.input(input, key, &tensor, access))?);
        }

        let mut given = Vec::new();
        for (at, (output, specs)) in schema.outputs.iter().zip(plan.outputs.iter()).enumerate() {
            let reused = output.reuses.as_deref().and_then(|name| schema.input_index(name)).filter(|_| setup.in_place);
            let key = kernel.outputs[at];
            let place = |spec| memory.output(output, key, spec);
            given.push(match (reused.map(|input| std::mem::take(&mut inputs[input])), specs) {
                (Some(Argument::One(tensor)), _) => Output::InPlace(tensor),
                _ if setup.skipped.contains(&at) => Output::Skip,
                _ if key.allocates || key.layout() != Layout::Dense => Output::Allocate,
                (_, Argument::One(spec)) => Output::Given(place(spec)?),
                (_, Argument::List(specs)) => Output::GivenList(specs.iter().map(place).collect::<Result<_, _>>()?),
                _ => Output::Allocate,
            });
        }

        let mut requests: Vec<_> = given.iter_mut().map(|output| output.map_mut(Tensor::to_mut)).collect();
        let mut call = |options: &CallOptions| {
            plan.bound.call_mut_with(&mut arguments::borrowed(schema, &mut inputs), &mut requests, options)
        };
        let allocated = if setup.replayed {
            self.replay(&memory, call)
        } else {
            call(&CallOptions::new().allocator(&memory).executor(crew))
        };
        // A kernel that refuses its inputs may still have done harm.
        memory.audit()?;

        let outputs = given.into_iter().zip(allocated?).map(|pair| match pair {
            (Output::Given(tensor) | Output::InPlace(tensor), _) => Argument::One(tensor),
            (Output::GivenList(tensors), _) => Argument::List(tensors),
            (_, allocated) => allocated,
        });
        let results = arguments::results(schema, outputs, inputs).into_iter();
        let results = results.map(|result| result.try_map(|tensor| tensor.to_device(Device::Cpu)));
        // Only on the CPU can the host check a sparse structure that a kernel wrote.
        results.collect::<Result<_, _>>().map_err(|error| Stop::Found(Fault::Contract, error.message().into()))
    }

    /// Captures `call`, and replays it twice on memory that is as it was before. So work that escaped the graph is lost.
    fn replay(
        &self,
        memory: &Memory,
        mut call: impl FnMut(&CallOptions) -> opdock_host::Result<Outputs<Tensor>>,
    ) -> opdock_host::Result<Outputs<Tensor>> {
        let stream = Stream::new(self.device)?;
        let options = CallOptions::new().stream(&stream);
        if self.schema().stateful {
            call(&options)?;
        }
        let (graph, allocated) = stream.capture(|| call(&options))?;
        for _ in 0..2 {
            memory.restore(&stream)?;
            // SAFETY: `memory` keeps the call's tensors alive, and nothing else uses them before the wait below.
            unsafe { graph.replay() }?;
            stream.synchronize()?;
        }
        Ok(allocated)
    }
}

/// The inputs and the params that were given. A small input shows its values.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_SHOWN: usize = 8;

        let inputs = self.schema().inputs.iter().zip(&self.inputs);
        let inputs = inputs.flat_map(|(schema, input)| preview::labelled(schema, input));
        let inputs = inputs.map(|(name, tensor)| match preview::first_values(tensor) {
            Ok(values) if (1..=MOST_SHOWN).contains(&tensor.len()) => format!("{name}: {} = {values}", tensor.spec()),
            _ => format!("{name}: {}", tensor.spec()),
        });
        let params = self.params.iter().map(|(name, value)| format!("{name}={value}"));
        let device = (self.device != Device::Cpu).then(|| format!("on {}", self.device));
        f.write_str(&inputs.chain(params).chain(device).collect::<Vec<_>>().join("; "))
    }
}
