//! What the host does for one running kernel.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use opdock_abi::{DType, Device, raw};

use super::messages::{self, contain};
use crate::cpu::memory::Buffer;
use crate::cuda::Queue;
use crate::error::{Error, Result, error};
use crate::tensor::Shape;
use crate::{CallOptions, Tensor, cancellation, lock, usage};

/// Whoever launches a kernel answers what the plugin's side cannot know.
pub(crate) trait Caller: Sync {
    fn plugin_name(&self) -> &str;

    /// The output at this place, whose size the kernel has just told. It must last until the call ends.
    fn allocate_output(&self, place: usize, _shape: Shape, _entries: usize) -> Result<*const raw::Tensor> {
        Err(Services::unexpected_allocation(place))
    }
}

/// The context of one call. A kernel's tasks may use it from several threads.
pub(crate) struct Services<'a> {
    pub(super) caller: &'a dyn Caller,
    pub(super) options: &'a CallOptions<'a>,
    /// Made on first use, so that a kernel which asks for nothing pays for nothing.
    ledger: ManuallyDrop<OnceLock<Box<Mutex<Ledger>>>>,
}

#[derive(Default)]
struct Ledger {
    scratch: Vec<Buffer>,
    scratch_tensors: Vec<Tensor>,
    failure: Option<Error>,
    /// Why the kernel was told to stop. An interrupt reaches one thread, and the others learn of it here.
    stop: Option<Error>,
}

impl<'a> Services<'a> {
    #[inline]
    pub(crate) fn new(caller: &'a dyn Caller, options: &'a CallOptions<'a>) -> Self {
        Self { caller, options, ledger: ManuallyDrop::new(OnceLock::new()) }
    }

    pub(crate) fn unexpected_allocation(place: usize) -> Error {
        error!(Contract, "output {place} is not one that waits to be allocated")
    }

    /// Turns a kernel's status into a result. If it failed because a service did, that is the cause to report.
    #[inline]
    pub(super) fn conclude(&self, status: raw::Status) -> Result<()> {
        messages::check(status).map_err(|failure| self.cause(status, failure))
    }

    #[cold]
    fn cause(&self, status: raw::Status, reported: Error) -> Error {
        self.ledger().failure.take().filter(|_| status == raw::ERROR_HOST).unwrap_or(reported)
    }

    fn fail(&self, failure: Error) -> raw::Status {
        self.ledger().failure = Some(failure);
        raw::ERROR_HOST
    }

    /// Answers a kernel that asks whether to go on.
    pub(super) fn check_stop(&self) -> Result<()> {
        if let Some(stop) = self.ledger.get().and_then(|ledger| lock(ledger).stop.clone()) {
            return Err(stop);
        }
        let verdict = self.options.check_cancellation().and_then(|()| cancellation::check_interrupt());
        verdict.inspect_err(|stop| self.ledger().stop = Some(stop.clone()))
    }

    pub(super) fn parallel_for(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.options.parallel_for(count, task);
    }

    pub(super) fn cuda_queue(&self) -> Option<&Arc<Queue>> {
        self.options.workspace.queue
    }

    /// What a frame on `device` has for its stream. Null is CUDA's default stream too.
    #[inline]
    pub(super) fn raw_stream(&self, device: Device) -> *mut c_void {
        self.cuda_queue().filter(|_| device != Device::Cpu).map_or(std::ptr::null_mut(), |queue| queue.raw().cast())
    }

    pub(super) fn scratch(&self, device: Device, bytes: usize) -> Result<*mut c_void> {
        let workspace = self.options.workspace;
        if let Some(memory) = workspace.lent_scratch(device, bytes)? {
            return Ok(self.keep(memory));
        }
        if device != Device::Cpu {
            let shape = [bytes.div_ceil(raw::ALIGNMENT), raw::ALIGNMENT];
            return Ok(self.keep(workspace.temporary(&shape, DType::U8.into(), device)?));
        }
        let buffer = Buffer::dirty(bytes)?;
        let start = buffer.as_ptr().cast();
        self.ledger().scratch.push(buffer);
        Ok(start)
    }

    /// The address of scratch, which then lasts until the call ends.
    fn keep(&self, scratch: Tensor) -> *mut c_void {
        let start = scratch.as_ptr();
        self.ledger().scratch_tensors.push(scratch);
        start
    }

    pub(super) fn enter_region(&self, key: &str) -> Result<()> {
        // The kernel goes on whatever happens here, so the log is the only place for a failure.
        usage::record_region(self.caller.plugin_name(), key).inspect_err(|failure| tracing::error!("{failure}"))
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(self.ledger.get_or_init(Box::default))
    }
}

/// Runs a service for a kernel. A failure is kept, to be reported when the kernel returns.
///
/// # Safety
/// `call` must be a frame of ours that is still running.
pub(super) unsafe fn serve(call: *const raw::Call, service: impl FnOnce(&Services<'_>) -> Result<()>) -> raw::Status {
    // SAFETY: the `host_data` of such a frame is the call's services.
    let services = unsafe { &*(*call).host_data.cast::<Services<'_>>() };
    contain(|| service(services)).map_or_else(|failure| services.fail(failure), |()| raw::OK)
}

/// Written by hand so that the test for a ledger is inlined, and only the rare drop of one is a call.
impl Drop for Services<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn close(services: &mut Services<'_>) {
            services.ledger.take();
        }

        if self.ledger.get().is_some() {
            close(self);
        }
    }
}
