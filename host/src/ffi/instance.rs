//! A bound op on the plugin's side: its params, hooks, state and kernels.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use opdock_abi::manifest::{Hook, OpSchema};
use opdock_abi::{Device, Value, raw};
use smallvec::SmallVec;

use super::hooks::{HookAnswer, Inference};
use super::messages;
use super::table::HOST;
use super::{NativeOp, Services, params::RawParams};
use crate::cpu::float_mode::{self, FloatMode};
use crate::cuda::{Gpu, Queue, Submission};
use crate::error::{Result, error};
use crate::tensor::{Algebra, SpecRef};
use crate::{linux::fork, lock};

/// What a plugin made of one set of params.
pub(crate) struct Instance {
    functions: raw::Op,
    kernels: Arc<[raw::Kernel]>,
    is_rust: bool,
    params: RawParams,
    bound: *mut c_void,
    /// Only an op that has state pays for them.
    states: Option<Box<States>>,
}

#[derive(Default)]
struct States {
    /// The address of each device's state.
    built: ArcSwap<Vec<(Device, usize)>>,
    /// Keeps two threads from building the same state, with the process that it belongs to.
    building: ArcSwap<(u64, Mutex<()>)>,
}

// SAFETY: `opdock.h` lets a host use and drop these on any thread, and `params` never changes.
unsafe impl Send for Instance {}
// SAFETY: as above.
unsafe impl Sync for Instance {}

impl Instance {
    /// `values` must have been accepted by `schema`, which must be `op`'s.
    pub(crate) fn bind(op: &NativeOp, schema: &OpSchema, values: &[Option<Value>]) -> Result<Self> {
        let (functions, params) = (op.functions, RawParams::new(&schema.params, values)?);
        let mut bound = ptr::null_mut();
        if let Some(bind) = functions.bind {
            // SAFETY: there is one value of the declared type for each param.
            messages::check(float_mode::preserve(|| unsafe {
                bind(functions.data, &HOST, params.as_ptr(), &mut bound)
            }))?;
        }
        Ok(Self {
            functions,
            kernels: op.kernels.clone(),
            is_rust: op.is_rust,
            params,
            bound,
            states: functions.create_state.map(|_| Box::default()),
        })
    }

    /// Runs a hook that the schema lists. `inputs` are the places of a valid call, with `list_lengths` of its lists.
    pub(crate) fn infer(
        &self,
        hook: Hook,
        inputs: &[Option<&SpecRef<'_>>],
        list_lengths: &[u32],
        output_count: usize,
        algebra: &mut Algebra<'_>,
    ) -> Result<Vec<HookAnswer>> {
        let infer = self.functions.infer.ok_or_else(|| error!(Contract, "the op has no `infer`"))?;
        let descriptors: SmallVec<[_; 8]> = inputs.iter().map(|spec| spec.map(describe)).collect();
        let places: SmallVec<[_; 8]> =
            descriptors.iter().map(|place| place.as_ref().map_or(ptr::null(), ptr::from_ref)).collect();
        let inference = RefCell::new(Inference { algebra, answers: Vec::new(), failure: None });

        let mut frame = raw::Infer::EMPTY;
        frame.hook = hook as u32;
        frame.host = &HOST;
        (frame.params, frame.bound) = (self.params.as_ptr(), self.bound);
        (frame.inputs, frame.input_count) = (places.as_ptr(), places.len() as u32);
        (frame.list_lengths, frame.output_count) = (list_lengths.as_ptr(), output_count as u32);
        frame.host_data = ptr::from_ref(&inference).cast();
        // SAFETY: all that the frame points to lives until the end of this function.
        let outcome = messages::check(float_mode::preserve(|| unsafe { infer(self.functions.data, &frame) }));

        let Inference { answers, failure, .. } = inference.into_inner();
        failure.map_or(outcome, Err).map(|()| answers)
    }

    /// Gets a kernel ready to run on `device`, and builds the op's state there if this is the first time.
    pub(crate) fn launcher(&self, kernel: usize, device: Device, services: &Services<'_>) -> Result<Launcher> {
        let kernel = self.kernels.get(kernel).and_then(|kernel| Some((kernel.run?, kernel.data)));
        let (run, data) = kernel.ok_or_else(|| error!(Trimmed, "the kernel was trimmed from this build"))?;
        let mut frame = raw::Call::EMPTY;
        frame.host = &HOST;
        (frame.params, frame.bound) = (self.params.as_ptr(), self.bound);
        frame.device = device.to_raw();
        frame.flags = if crate::usage::is_tracing() { raw::CALL_RECORD_REGIONS } else { 0 };
        frame.flags |= raw::CALL_TAKES_EXTENDED_LAUNCHES;
        frame.state = self.state(device, raw::Call { stream: services.raw_stream(device), ..frame }, services)?;
        // Only now: state that short deadlines kept interrupting would never be built.
        frame.flags |= raw::CALL_CAN_CHECK_CANCELLED;
        Ok(Launcher { run, data, frame, is_rust: self.is_rust, keeps_float_mode: false })
    }

    fn state(&self, device: Device, mut frame: raw::Call, services: &Services<'_>) -> Result<*const c_void> {
        let (Some(create), Some(States { built, building })) = (self.functions.create_state, self.states.as_deref())
        else {
            return Ok(ptr::null());
        };
        // A thread that was building at a fork is gone in the child, and has taken that lock with it.
        let process = fork::generation();
        building.rcu(|lock| if lock.0 == process { lock.clone() } else { Arc::new((process, Mutex::default())) });
        let building = building.load_full();
        let _building = lock(&building.1);
        if let Some(&(_, state)) = built.load().iter().find(|(known, _)| *known == device) {
            return Ok(ptr::with_exposed_provenance(state));
        }
        if device != Device::Cpu {
            Submission::on(device, services.cuda_queue())?
                .require_no_capture("its state is not built yet: call it once before")?;
        }
        let mut state = ptr::null_mut();
        frame.host_data = ptr::from_ref(services).cast();
        // SAFETY: the frame has this instance's params, and no tensors, as the contract asks.
        let status = float_mode::preserve(|| unsafe { create(self.functions.data, &frame, &mut state) });
        services.conclude(status).map_err(|failure| failure.within("building its state"))?;
        built.store(Arc::new([&built.load()[..], &[(device, state.expose_provenance())]].concat()));
        // What building it queued must be done before another stream uses it.
        if device != Device::Cpu {
            Queue::choose(device, services.cuda_queue())?.synchronize()?;
        }
        Ok(state)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let raw::Op { data, drop_state, unbind, .. } = self.functions;
        let built = self.states.as_ref().map(|states| states.built.load_full());
        let states = built.iter().flat_map(|built| built.iter());
        let states = states.map(|&(device, state)| (drop_state, ptr::with_exposed_provenance_mut(state), device));
        let bound = self.functions.bind.map(|_| (unbind, self.bound, Device::Cpu));
        for (release, object, device) in states.chain(bound) {
            let _context = (device != Device::Cpu).then(|| Gpu::of(device).and_then(Gpu::enter));
            // SAFETY: each object goes back, once, to the plugin that made it. Every call borrows us, so none is running.
            let status =
                release.map_or(raw::OK, |release| float_mode::preserve(|| unsafe { release(data, &HOST, object) }));
            if let Err(failure) = messages::check(status) {
                tracing::warn!("a plugin failed to drop a bound op: {failure}");
            }
        }
    }
}

/// The descriptor of a tensor that has no data. It points to the sizes that `spec` does.
pub(crate) fn describe(spec: &SpecRef<'_>) -> raw::Tensor {
    let mut tensor = raw::Tensor::EMPTY;
    tensor.device = spec.device.to_raw();
    (tensor.shape, tensor.rank) = (spec.dims.as_ptr().cast(), spec.dims.len() as i32);
    (tensor.dtype, tensor.quantization) = spec.element.to_raw();
    (tensor.format, tensor.index_bits) = spec.layout.to_raw();
    tensor
}

/// A kernel with its frame, most of which is the same for every call of one plan.
#[derive(Clone, Copy)]
pub(crate) struct Launcher {
    run: unsafe extern "C" fn(*const c_void, *const raw::Call) -> raw::Status,
    data: *const c_void,
    pub(crate) frame: raw::Call,
    is_rust: bool,
    /// Whether the kernel is trusted to leave the floating-point mode alone.
    keeps_float_mode: bool,
}

// SAFETY: its pointers are an `Instance`'s, and only the unsafe `launch` follows them.
unsafe impl Send for Launcher {}
// SAFETY: as above.
unsafe impl Sync for Launcher {}

impl Launcher {
    /// Launches a copy of the frame with these `places`: the inputs, and then the outputs.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    #[inline]
    pub(crate) unsafe fn launch_all(
        mut self,
        places: &[*const raw::Tensor],
        list_lengths: &[u32],
        services: &Services<'_>,
    ) -> Result<()> {
        let (inputs, outputs) = places.split_at(self.frame.input_count as usize);
        self.frame.list_lengths = list_lengths.as_ptr();
        self.frame.stream = services.raw_stream(Device::from_raw(self.frame.device).unwrap_or_default());
        // SAFETY: the caller vouches for the places.
        unsafe { self.launch(inputs.as_ptr(), outputs.as_ptr(), services) }
    }

    /// # Safety
    /// The instance that made this must be alive. `inputs` and `outputs`, with the frame's counts and list lengths, must
    /// be tensors that keep the promises of `opdock.h` for this kernel, and the outputs ours to write.
    #[inline(always)]
    pub(crate) unsafe fn launch(
        &mut self,
        inputs: *const *const raw::Tensor,
        outputs: *const *const raw::Tensor,
        services: &Services<'_>,
    ) -> Result<()> {
        (self.frame.inputs, self.frame.outputs) = (inputs, outputs);
        self.frame.host_data = ptr::from_ref(services).cast();
        // SAFETY: the caller vouches for the frame.
        let status =
            unsafe { if self.keeps_float_mode { (self.run)(self.data, &self.frame) } else { self.run_watched() } };
        services.conclude(status)
    }

    /// Runs the kernel, and puts the floating-point mode back.
    ///
    /// Reading the mode twice takes as long as all else in a small call. Rust code must not change it, so a Rust kernel
    /// that has kept it once is trusted from then on.
    ///
    /// # Safety
    /// The frame must be whole, as [`launch`](Self::launch) makes it.
    #[cold]
    unsafe fn run_watched(&mut self) -> raw::Status {
        float_mode::preserve(|| {
            let mode_to_keep = self.is_rust.then(FloatMode::current);
            // SAFETY: the caller vouches for the frame.
            let status = unsafe { (self.run)(self.data, &self.frame) };
            self.keeps_float_mode = mode_to_keep.is_some_and(|mode| mode == FloatMode::current());
            status
        })
    }
}
