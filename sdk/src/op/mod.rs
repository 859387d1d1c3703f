//! The declaration of an op.

mod arg;
mod callback;
mod example;
mod library;
mod signature;

use std::any::Any;
use std::ffi::c_void;
use std::fmt;

use anyhow::Result;
use opdock_abi::manifest::{Autocast, DeviceKind, Hook, OpSchema};
use opdock_abi::{DType, Device, Layout};

pub use arg::Arg;
pub use callback::Callback;
pub use example::Example;

use crate::export::Binder;
use crate::infer::{Answer, HookFrame, Infer, Shape};
use crate::kernel::{Closure, Kernel, KernelContext, Step, Target, TypeTag};
use crate::params::Params;
use crate::services::Call;

/// One version of an op: its arguments, params, hooks and kernels. [`register!`](crate::register) adds it to the plugin.
///
/// A mistake in it is an error when the plugin loads, or from [`testing::validate`](crate::testing::validate).
///
/// ```
/// # use opdock_sdk::prelude::*;
/// params! {
///     struct ScaleParams { factor: f64 = 1.0 }
/// }
///
/// fn scale() -> CustomOp {
///     CustomOp::new("scale")
///         .description("Multiplies each element by a factor.")
///         .input(Arg::new("x"))
///         .output(Arg::new("y").like("x").reuses("x"))
///         .params::<ScaleParams>()
///         .compute(Cpu, kernels!(scale_cpu: f32, f64))
/// }
///
/// fn scale_cpu<T: Float>(_: &CpuContext, x: InOut<T>, p: &ScaleParams) -> Result<()> {
///     x.buffers().map(|x| x * T::from_f64(p.factor));
///     Ok(())
/// }
/// # opdock_sdk::testing::validate([scale()]).unwrap();
/// ```
#[must_use]
pub struct CustomOp {
    pub(crate) schema: OpSchema,
    pub(crate) params: Option<Binder>,
    pub(crate) hooks: Vec<HookEntry>,
    pub(crate) states: Vec<StateEntry>,
    steps: Vec<(DeviceKind, Phase, Step)>,
    /// In the manifest they follow the other kernels.
    pub(crate) closures: Vec<Closure>,
    companions: Vec<CustomOp>,
    mistake: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Preprocess,
    Compute,
    Postprocess,
}

/// Its function may be called only for an op whose params have the type `params`.
pub(crate) struct HookEntry {
    pub hook: Hook,
    params: Option<TypeTag>,
    pub run: Box<HookFn>,
}

/// Its function may be called only on `device`, for an op whose params have the type `params`.
pub(crate) struct StateEntry {
    pub device: DeviceKind,
    params: Option<TypeTag>,
    state: TypeTag,
    pub create: Box<CreateFn>,
}

type HookFn = dyn Fn(&Infer, &HookFrame) -> Result<()> + Send + Sync;
type CreateFn = dyn Fn(&Call) -> Result<AnyState> + Send + Sync;
pub(crate) type AnyState = Box<dyn Any + Send + Sync>;

impl CustomOp {
    /// Version 1 of an op with this name.
    pub fn new(name: &str) -> Self {
        let mut schema = OpSchema::default();
        schema.name = name.into();
        Self {
            schema,
            params: None,
            hooks: Vec::new(),
            states: Vec::new(),
            steps: Vec::new(),
            closures: Vec::new(),
            companions: Vec::new(),
            mistake: None,
        }
    }

    /// Sets its version, which rises only with a change that breaks callers. A plugin may hold several.
    pub fn version(mut self, version: u32) -> Self {
        self.schema.version = version;
        self
    }

    /// Says what it computes, for `inspect`, bindings and reference pages.
    pub fn description(mut self, description: &str) -> Self {
        self.schema.description = description.into();
        self
    }

    /// Adds an input.
    pub fn input(mut self, input: Arg) -> Self {
        self.schema.inputs.push(input.into_input());
        self.refuse_late("input")
    }

    /// Adds an output.
    pub fn output(mut self, output: Arg) -> Self {
        self.schema.outputs.push(output.into_output());
        self.refuse_late("output")
    }

    /// Sets its params, which [`params!`](crate::params!) declared.
    pub fn params<P: Params>(mut self) -> Self {
        self.schema.params = P::schema();
        self.params = Some(Binder::of::<P>(self.schema.params.len()));
        self
    }

    /// Adds [`kernels!`](crate::kernels) for a device. A call runs the one that fits its dtypes and formats.
    ///
    /// No step runs when the call has outputs and all are empty, unless the op mutates an input. A check that must hold even
    /// then, or that should fail a queued call when it is submitted, belongs in [`validate`](Self::validate).
    pub fn compute<D: Target>(self, _device: D, kernels: &[Kernel<D>]) -> Self {
        self.with_steps(Phase::Compute, kernels)
    }

    /// Adds a step that runs before compute. If it fails, the rest is skipped.
    ///
    /// It takes the same tensors as a compute kernel, and then runs before that one; or no tensors, and then runs before
    /// each. A step may return `Result<H>`, and those after it then take a [`Handoff<H>`](crate::kernel::Handoff).
    ///
    /// ```
    /// # use opdock_sdk::prelude::*;
    /// fn find_mean(_: &CpuContext, x: In<f32>, _: Out<f32>) -> Result<f32> {
    ///     Ok(x.iter().sum::<f32>() / x.len() as f32)
    /// }
    ///
    /// fn subtract(_: &CpuContext, x: In<f32>, y: Out<f32>, mean: Handoff<f32>) -> Result<()> {
    ///     y.into_iter().zip(x).for_each(|(y, x)| *y = x - *mean);
    ///     Ok(())
    /// }
    ///
    /// let center = CustomOp::new("center")
    ///     .input(Arg::new("x"))
    ///     .output(Arg::new("y").like("x"))
    ///     .preprocess(Cpu, kernels!(find_mean))
    ///     .compute(Cpu, kernels!(subtract));
    /// # opdock_sdk::testing::validate([center]).unwrap();
    /// ```
    pub fn preprocess<D: Target>(mut self, _device: D, kernels: &[Kernel<D>]) -> Self {
        insert_once(&mut self.schema.preprocess, D::KIND);
        self.with_steps(Phase::Preprocess, kernels)
    }

    /// Adds a step that runs after compute has succeeded. It takes what a [`preprocess`](Self::preprocess) step does.
    pub fn postprocess<D: Target>(mut self, _device: D, kernels: &[Kernel<D>]) -> Self {
        insert_once(&mut self.schema.postprocess, D::KIND);
        self.with_steps(Phase::Postprocess, kernels)
    }

    fn with_steps<D: Target>(mut self, phase: Phase, kernels: &[Kernel<D>]) -> Self {
        self.steps.extend(kernels.iter().map(|kernel| (D::KIND, phase, kernel.step)));
        self
    }

    /// Gives it state, which kernels take as a [`State<S>`](crate::kernel::State).
    ///
    /// `create` takes the device's context, and the params if it wants them. It runs once for each bound op and device,
    /// before the first kernel. The state is dropped after the last.
    ///
    /// ```
    /// # use opdock_sdk::prelude::*;
    /// params! {
    ///     struct GammaParams { gamma: f32 }
    /// }
    ///
    /// fn table(_: &CpuContext, p: &GammaParams) -> Result<[f32; 256]> {
    ///     Ok(std::array::from_fn(|level| (level as f32 / 255.0).powf(p.gamma)))
    /// }
    ///
    /// fn look_up(_: &CpuContext, x: In<u8>, y: Out<f32>, table: State<[f32; 256]>) -> Result<()> {
    ///     y.into_iter().zip(x).for_each(|(y, &x)| *y = table[usize::from(x)]);
    ///     Ok(())
    /// }
    ///
    /// let gamma = CustomOp::new("gamma")
    ///     .input(Arg::new("x"))
    ///     .output(Arg::new("y").shape_of("x").dtype(DType::F32))
    ///     .params::<GammaParams>()
    ///     .state(Cpu, table)
    ///     .compute(Cpu, kernels!(look_up));
    /// # opdock_sdk::testing::validate([gamma]).unwrap();
    /// ```
    pub fn state<D: Target, F, P>(mut self, _device: D, create: F) -> Self
    where
        F: Callback<D::Context, P, Output: Send + Sync + 'static>,
    {
        let create = move |call: &Call| {
            // SAFETY: a `StateEntry` is run only on its device, and only if the bound params have its type.
            let state = unsafe { create.call(D::Context::new(call), call.raw().bound) }?;
            Ok(Box::new(state) as AnyState)
        };
        let (device, state) = (D::KIND, TypeTag::of::<F::Output>());
        self.schema.stateful = true;
        self.states.retain(|entry| entry.device != device);
        self.states.push(StateEntry { device, params: F::PARAMS, state, create: Box::new(create) });
        self
    }

    /// Sets the [hook](crate::infer) that checks what patterns cannot say. It runs before the others, and its error refuses
    /// the call.
    ///
    /// ```
    /// # use opdock_sdk::prelude::*;
    /// fn check_heads(cx: &Infer) -> Result<()> {
    ///     let (query_heads, key_heads) = (cx.input("q")?.dim(1)?, cx.input("k")?.dim(1)?);
    ///     require!(query_heads.is_multiple_of(key_heads)?, "`q` has {query_heads} heads, no multiple of {key_heads}");
    ///     Ok(())
    /// }
    ///
    /// CustomOp::new("attention").validate(check_heads);
    /// ```
    pub fn validate<P>(self, hook: impl Callback<Infer, P, Output = ()>) -> Self {
        self.with_hook::<(), _, _>(Hook::Validate, hook)
    }

    /// Sets the [hook](crate::infer) that gives the outputs' device. Without one it is the inputs', or else the CPU.
    pub fn infer_device<P>(self, hook: impl Callback<Infer, P, Output: Answer<Device>>) -> Self {
        self.with_hook(Hook::Device, hook)
    }

    /// Sets the [hook](crate::infer) that gives the outputs' shapes, where a pattern cannot.
    pub fn infer_shape<P>(self, hook: impl Callback<Infer, P, Output: Answer<Shape>>) -> Self {
        self.with_hook(Hook::Shape, hook)
    }

    /// Sets the [hook](crate::infer) that gives the outputs' dtypes, with their scales and zero points.
    pub fn infer_dtype<P>(self, hook: impl Callback<Infer, P, Output: Answer<DType>>) -> Self {
        self.with_hook(Hook::DType, hook)
    }

    /// Sets the [hook](crate::infer) that gives the outputs' formats.
    pub fn infer_format<P>(self, hook: impl Callback<Infer, P, Output: Answer<Layout>>) -> Self {
        self.with_hook(Hook::Format, hook)
    }

    fn with_hook<T, P, F: Callback<Infer, P, Output: Answer<T>>>(mut self, hook: Hook, function: F) -> Self {
        let run = move |cx: &Infer, frame: &HookFrame| {
            let bound: *const c_void = frame.raw().bound;
            // SAFETY: a `HookEntry` is run only if the bound params have its type.
            unsafe { function.call(cx, bound) }?.give(frame)
        };
        insert_once(&mut self.schema.hooks, hook);
        self.hooks.retain(|entry| entry.hook != hook);
        self.hooks.push(HookEntry { hook, params: F::PARAMS, run: Box::new(run) });
        self
    }

    /// Names its backward op, which the same plugin registers.
    ///
    /// That op takes `grad_<output>`, and any input, output or intermediate of this one by name. It has the same params,
    /// or some of them, and an optional output `grad_<input>` for each input that is differentiable.
    /// [`Arg::gradient_of`] and [`Arg::value_of`] say the same with other names.
    ///
    /// A backward op may have one too, which gives second derivatives.
    pub fn backward(mut self, name: &str) -> Self {
        self.schema.backward = Some(name.into());
        self
    }

    /// Says that a call can be cut along these axes, each a name in its patterns or `"..."`, so that a framework can batch
    /// and shard it. An argument with no pattern counts as `[...]`.
    ///
    /// Each piece of a call gets its part of the arguments that have the axis, and all of the others. Its results must be that
    /// part of the whole call's, so none may depend on a position along the axis, or on its size. An output that lacks the
    /// axis must be [`summed`](Arg::summed).
    ///
    /// ```
    /// # use opdock_sdk::prelude::*;
    /// CustomOp::new("linear")
    ///     .input(Arg::new("x").shape("[..., k]"))
    ///     .input(Arg::new("weight").shape("[n, k]"))
    ///     .output(Arg::new("y").shape("[..., n]").summed())
    ///     .independent_along(["...", "n", "k"]);
    /// ```
    pub fn independent_along<'a>(mut self, axes: impl IntoIterator<Item = &'a str>) -> Self {
        self.schema.independent.extend(axes.into_iter().map(String::from));
        self
    }

    /// It is [independent along](Self::independent_along) `"..."`, but for the axis that this integer param names, counting
    /// from the back if it is negative.
    pub fn independent_except(mut self, param: &str) -> Self {
        self.schema.dependent_axis = Some(param.into());
        self.independent_along(["..."])
    }

    /// Says that its inputs broadcast as in NumPy, and that it is [independent along](Self::independent_along) each axis of the
    /// shape that results, but for the last `dependent`. Its shape hook still checks the inputs, and gives that shape.
    ///
    /// An output that has the [shape of](Arg::shape_of) an input is a sum along the axes over which that is broadcast. No
    /// argument may have a pattern or a rank, or be a list or mutated.
    pub fn broadcasts(mut self, dependent: u32) -> Self {
        self.schema.broadcasts = Some(dependent);
        self
    }

    /// Says what a framework's automatic mixed precision casts its f16, bf16 and f32 inputs to.
    ///
    /// Without this, a call that fits a kernel is left alone. Either way, one that would fit none is cast to f32.
    pub fn autocast(mut self, policy: Autocast) -> Self {
        self.schema.autocast = Some(policy);
        self
    }

    /// Adds a typical call. `opdock check` runs it on each kernel and then varies it, and `opdock bench` times it.
    ///
    /// ```
    /// # use opdock_sdk::prelude::*;
    /// CustomOp::new("embed")
    ///     .input(Arg::new("table").shape("[words, d]"))
    ///     .input(Arg::new("ids").dtype(DType::I64).shape("[t]"))
    ///     .example(Example::new().size("words", 1000).size("d", 96).size("t", 20).range("ids", 0..1000));
    /// ```
    pub fn example(mut self, example: Example) -> Self {
        self.schema.examples.push(example.0);
        self
    }

    /// Says that its CUDA work cannot be captured in a graph, as when it waits for the device.
    pub fn uncapturable(mut self) -> Self {
        self.schema.uncapturable = true;
        self
    }
}

fn insert_once<T: Ord>(sorted: &mut Vec<T>, item: T) {
    if let Err(position) = sorted.binary_search(&item) {
        sorted.insert(position, item);
    }
}

impl fmt::Debug for CustomOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CustomOp({})", self.schema)
    }
}
