//! What the host lends a kernel on the CPU: threads, scratch memory and the log.

mod cancel;
mod parallel;
mod pieces;
mod scatter;
mod split;

use std::ffi::c_void;
use std::{fmt, ptr, slice};

use anyhow::Result;
use bytemuck::Pod;
use opdock_abi::manifest::DeviceKind;
use opdock_abi::raw;

pub use cancel::WorkMeter;
pub use parallel::{GRAIN, TaskResult, grain};
pub use scatter::Indices;
pub use split::{Block, Split};

use crate::Level;
use crate::element::Sealed;
use crate::error::host_status;
use crate::kernel::{KernelContext, Target};
use crate::services::{Call, service};

/// The device of kernels that take a [`CpuContext`].
#[derive(Clone, Copy, Debug)]
pub struct Cpu;

impl Sealed for Cpu {}

impl Target for Cpu {
    type Context = CpuContext;

    const KIND: DeviceKind = DeviceKind::Cpu;
}

/// The first argument of a CPU kernel.
///
/// Its loops run on the host's threads, which all plugins share, and may be nested. The first error or panic in a task
/// is the loop's error, and tasks that have not begun by then are skipped. So are they once the call is
/// [cancelled](Self::check_cancelled).
#[repr(transparent)]
pub struct CpuContext(Call);

impl Sealed for CpuContext {}

impl KernelContext for CpuContext {
    #[inline]
    unsafe fn new(call: &Call) -> &Self {
        // SAFETY: `Self` is a transparent wrapper.
        unsafe { &*ptr::from_ref(call).cast() }
    }

    #[inline]
    fn call(&self) -> &Call {
        &self.0
    }
}

impl CpuContext {
    /// How many threads a parallel loop may use, this one among them.
    pub fn thread_count(&self) -> usize {
        // SAFETY: the call is in progress.
        unsafe { service!(self.0.host(), thread_count)(self.0.raw()) }.max(1)
    }

    /// Memory for `count` values, aligned to 64 bytes, which the host takes back after the call. The values are
    /// unspecified until they are written.
    #[allow(clippy::mut_from_ref, reason = "each call gives other memory")]
    pub fn scratch<T: Pod>(&self, count: usize) -> Result<&mut [T]> {
        const { assert!(align_of::<T>() <= raw::ALIGNMENT, "scratch memory is aligned to only 64 bytes") };
        if count == 0 {
            return Ok(&mut []);
        }
        let memory = self.0.scratch(count, size_of::<T>().max(1))?;
        // SAFETY: the memory is fresh, aligned, initialized and large enough, and lasts for the call. Any bits are a `T`.
        Ok(unsafe { slice::from_raw_parts_mut(memory.cast(), count) })
    }

    /// Writes a line to the host's log.
    pub fn log(&self, level: Level, message: impl fmt::Display) {
        self.0.log(level, &message);
    }

    /// Runs `task`, which must not panic, for each index below `count`.
    fn run_on_pool(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        unsafe extern "C" fn run(task: *const c_void, index: usize) {
            // SAFETY: this is the pointer to `task` from below, which outlives the loop.
            unsafe { (*task.cast::<&(dyn Fn(usize) + Sync)>())(index) }
        }
        let task = raw::Task { data: ptr::from_ref(&task).cast(), run: Some(run) };
        // SAFETY: the call is in progress, the task is `Sync`, and the host returns only when no task is running.
        host_status(unsafe { service!(self.0.host(), parallel_for)(self.0.raw(), count, task) }, "run a parallel loop")
    }
}

impl fmt::Debug for CpuContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CpuContext").finish_non_exhaustive()
    }
}
