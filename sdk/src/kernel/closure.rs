//! Kernels that carry data: closures, which ask for their arguments by position when they run.

use std::any::{Any, type_name};
use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;

use anyhow::{Context, Result, ensure};
use opdock_abi::manifest::{ArgSchema, DeviceKind, KernelSchema, OpSchema};
use opdock_abi::{DType, raw};

use super::{KernelContext, Role, RunFn, Slot, Target, TensorSlot, TypeTag};
use crate::Element;
use crate::export::guard;
use crate::params::Params;
use crate::services::Call;
use crate::views::{DenseStorage, Descriptor, In, Mut, Out};

/// A closure for one device and dtype.
pub(crate) struct Closure {
    pub device: DeviceKind,
    /// Its `data` is this `Closure`, once it is resolved.
    pub run: RunFn,
    body: Box<Body>,
    dtype: DType,
    inputs: Vec<TensorSlot>,
    outputs: Vec<TensorSlot>,
    params: Option<TypeTag>,
}

type Body = dyn Fn(&Call, &Closure) -> Result<()> + Send + Sync;

impl Closure {
    pub fn new<D: Target>(
        dtype: DType,
        kernel: impl Fn(&D::Context, Arguments<'_, D>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let body = move |call: &Call, closure: &Closure| {
            let arguments = Arguments { call, closure, taken: Vec::new(), device: PhantomData };
            // SAFETY: the manifest lists the closure for `D`, so the call is on such a device.
            kernel(unsafe { D::Context::new(call) }, arguments)
        };
        Self { device: D::KIND, run, body: Box::new(body), dtype, inputs: vec![], outputs: vec![], params: None }
    }

    /// Notes how it takes each of the op's arguments, and returns the manifest's entry that says the same.
    pub fn resolve(&mut self, op: &OpSchema, params: Option<TypeTag>) -> Result<KernelSchema> {
        let slot = |arg: &ArgSchema, role| {
            let is_plain = !arg.list && !arg.on_cpu && arg.reuses.is_none();
            ensure!(is_plain, "a closure cannot take `{}`, which is a `list`, `on_cpu` or `reuses` an input", arg.name);
            let dtype = if let [only] = arg.dtypes[..] { only } else { self.dtype };
            Ok(TensorSlot::dense(role, dtype, arg.any_strides))
        };
        let inputs = op.inputs.iter().map(|input| slot(input, if input.mutated { Role::Mut } else { Role::In }));
        let inputs = inputs.collect::<Result<_>>()?;
        self.outputs = op.outputs.iter().map(|output| slot(output, Role::Out)).collect::<Result<_>>()?;
        self.inputs = inputs;
        self.params = params;

        let mut schema = KernelSchema::default();
        schema.device = self.device;
        schema.inputs = self.inputs.iter().map(|slot| slot.to_manifest()).collect();
        schema.outputs = self.outputs.iter().map(|slot| slot.to_manifest()).collect();
        Ok(schema)
    }
}

/// # Safety
/// `closure` must point to a resolved `Closure`, and `call` must fit the entry that `resolve` returned.
unsafe extern "C" fn run(closure: *const c_void, call: *const raw::Call) -> raw::Status {
    // SAFETY: the caller vouches for both pointers.
    let (closure, call) = unsafe { (&*closure.cast::<Closure>(), Call::from_raw(call)) };
    guard(call.host(), || (closure.body)(call, closure))
}

/// What a kernel from [`compute_with`](crate::CustomOp::compute_with) takes its tensors, params and state from.
///
/// A tensor is asked for by its position among the op's inputs or outputs, and is `None` if it is absent. Its storage is
/// [`Strided`](crate::views::Strided) if it is declared with [`any_strides`](crate::Arg::any_strides), and otherwise
/// [`Dense`](crate::views::Dense). To ask for other types, or twice for a tensor that is written, is an error.
pub struct Arguments<'a, D> {
    call: &'a Call,
    closure: &'a Closure,
    /// The written tensors that have been handed out.
    taken: Vec<(Role, usize)>,
    device: PhantomData<D>,
}

impl<'a, D> Arguments<'a, D> {
    /// Which of the kernel's dtypes the call has.
    pub fn dtype(&self) -> DType {
        self.closure.dtype
    }

    /// How many inputs the op has, present or not.
    pub fn input_count(&self) -> usize {
        self.closure.inputs.len()
    }

    /// How many outputs the op has, present or not.
    pub fn output_count(&self) -> usize {
        self.closure.outputs.len()
    }

    /// An input that is only read.
    pub fn input<T: Element, S: DenseStorage>(&self, position: usize) -> Result<Option<In<'a, T, S, D>>> {
        let tensor = self.tensor(Role::In, position, Slot::tensor::<T, S>(Role::In))?;
        // SAFETY: it has these types. It is not mutated and no output reuses it, so nothing writes to it.
        Ok(tensor.map(|tensor| unsafe { In::new(tensor) }))
    }

    /// A [mutated](crate::Arg::mutated) input.
    pub fn mutated<T: Element, S: DenseStorage>(&mut self, position: usize) -> Result<Option<Mut<'a, T, S, D>>> {
        let tensor = self.take(Role::Mut, position, Slot::tensor::<T, S>(Role::Mut))?;
        // SAFETY: it has these types, overlaps nothing, and is handed out only once.
        Ok(tensor.map(|tensor| unsafe { Mut::new(tensor) }))
    }

    /// An output.
    pub fn output<T: Element, S: DenseStorage>(&mut self, position: usize) -> Result<Option<Out<'a, T, S, D>>> {
        let tensor = self.take(Role::Out, position, Slot::tensor::<T, S>(Role::Out))?;
        // SAFETY: it has these types, overlaps nothing, and is handed out only once.
        Ok(tensor.map(|tensor| unsafe { Out::new(tensor) }))
    }

    /// The op's [params](crate::params!).
    pub fn params<P: Params>(&self) -> Result<&'a P> {
        ensure!(self.closure.params == Some(TypeTag::of::<P>()), "the op has no params of type `{}`", type_name::<P>());
        // SAFETY: the op's params are a `P`, which `bind` boxed.
        Ok(unsafe { &*self.call.raw().bound.cast() })
    }

    /// The op's [state](crate::CustomOp::state) on this device.
    pub fn state<S: 'static>(&self) -> Result<&'a S> {
        // SAFETY: the frame's state is null, or the boxed box that `create_state` made.
        let state = unsafe { self.call.raw().state.cast::<Box<dyn Any + Send + Sync>>().as_ref() };
        let state = state.and_then(|state| state.downcast_ref());
        state.with_context(|| format!("the op has no state of type `{}` on this device", type_name::<S>()))
    }

    fn take(&mut self, role: Role, position: usize, asked: Slot) -> Result<Option<&'a Descriptor>> {
        let tensor = self.tensor(role, position, asked)?;
        ensure!(!self.taken.contains(&(role, position)), "the kernel asked twice for a tensor that it writes");
        self.taken.push((role, position));
        Ok(tensor)
    }

    fn tensor(&self, role: Role, position: usize, asked: Slot) -> Result<Option<&'a Descriptor>> {
        let (side, slots, places) = match role {
            Role::Out => ("output", &self.closure.outputs, self.call.raw().outputs),
            _ => ("input", &self.closure.inputs, self.call.raw().inputs),
        };
        let slot = slots.get(position).with_context(|| format!("the op has no {side} {position}"))?;
        ensure!(asked.as_tensor() == Some(*slot), "the kernel must ask for {side} {position} as {slot}");
        // SAFETY: with no lists, the frame has one place for each slot. It is null, or a tensor that lasts for the call.
        Ok(unsafe { places.add(position).read().as_ref().map(|tensor| Descriptor::from_raw(tensor)) })
    }
}

impl<D> fmt::Debug for Arguments<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arguments").field("dtype", &self.dtype()).finish_non_exhaustive()
    }
}
