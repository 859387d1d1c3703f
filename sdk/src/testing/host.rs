//! The little of a host that a kernel under test needs.

use std::ffi::c_void;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::{ptr, slice, thread};

use opdock_abi::{Device, raw};

use crate::CpuContext;
use crate::kernel::KernelContext;
use crate::services::Call;

const THREADS: usize = 2;

static HOST: raw::Host = raw::Host {
    log: Some(log),
    thread_count: Some(thread_count),
    parallel_for: Some(parallel_for),
    scratch: Some(scratch),
    allocate_output: Some(super::tensor::allocate_output),
    ..raw::Host::EMPTY
};

/// A call on the CPU that has no tensors.
pub(super) fn call(host_data: *const c_void) -> raw::Call {
    raw::Call { host: &HOST, device: Device::Cpu.to_raw(), host_data, ..raw::Call::EMPTY }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; raw::ALIGNMENT]);

/// Aligned memory. Every bit starts set, so that a float which is never written is NaN.
pub(super) struct Buffer(Vec<Line>);

impl Buffer {
    pub fn new(bytes: usize) -> Option<Self> {
        let (mut lines, count) = (Vec::new(), bytes.div_ceil(raw::ALIGNMENT));
        lines.try_reserve_exact(count).ok()?;
        lines.resize(count, Line([0xff; raw::ALIGNMENT]));
        Some(Self(lines))
    }

    pub fn address(&mut self) -> *mut c_void {
        self.0.as_mut_ptr().cast()
    }
}

/// The `host_data` of a [`TestContext`].
#[derive(Default)]
struct Shared {
    scratch: Mutex<Vec<Buffer>>,
    /// How often a call that can be cancelled is still told to go on.
    answers_left: AtomicUsize,
}

/// Dereferences to a [`CpuContext`]. Its loops run on two threads, and its log goes to stderr.
pub struct TestContext {
    call: raw::Call,
    shared: Arc<Shared>,
}

/// A context to call a CPU kernel with.
pub fn cpu() -> TestContext {
    let shared = Arc::<Shared>::default();
    TestContext { call: call(Arc::as_ptr(&shared).cast()), shared }
}

impl TestContext {
    /// Cancels the call once the kernel has [asked](CpuContext::check_cancelled) this many times, as each task does.
    #[must_use]
    pub fn cancelled_after(mut self, questions: usize) -> Self {
        self.call.flags |= raw::CALL_CAN_CHECK_CANCELLED;
        self.shared.answers_left.store(questions, Ordering::Relaxed);
        self
    }
}

impl Deref for TestContext {
    type Target = CpuContext;

    fn deref(&self) -> &CpuContext {
        // SAFETY: the call is on the CPU, and its table has all that a `CpuContext` uses.
        unsafe { CpuContext::new(Call::from_raw(&self.call)) }
    }
}

unsafe extern "C" fn log(_level: u32, message: *const u8, length: usize) {
    // SAFETY: the message has `length` bytes.
    eprintln!("{}", String::from_utf8_lossy(unsafe { slice::from_raw_parts(message, length) }));
}

extern "C" fn thread_count(_: *const raw::Call) -> usize {
    THREADS
}

unsafe extern "C" fn parallel_for(call: *const raw::Call, count: usize, task: raw::Task) -> raw::Status {
    let Some(run) = task.run else {
        // SAFETY: only a `TestContext` runs loops.
        let answers_left = unsafe { &(*(*call).host_data.cast::<Shared>()).answers_left };
        let goes_on =
            answers_left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)).is_ok();
        return if goes_on { raw::OK } else { raw::ERROR_HOST };
    };
    let data = task.data.expose_provenance();
    thread::scope(|scope| {
        for first in 0..THREADS {
            // SAFETY: a task may run on any thread, and its data outlives the scope.
            let run = move |index| unsafe { run(ptr::with_exposed_provenance(data), index) };
            scope.spawn(move || (first..count).step_by(THREADS).for_each(run));
        }
    });
    raw::OK
}

unsafe extern "C" fn scratch(call: *const raw::Call, bytes: usize, memory: *mut *mut c_void) -> raw::Status {
    let Some(mut buffer) = Buffer::new(bytes) else { return raw::ERROR_OUT_OF_MEMORY };
    // SAFETY: only a `TestContext` asks for scratch, and `memory` can be written.
    unsafe {
        memory.write(buffer.address());
        (*(*call).host_data.cast::<Shared>()).scratch.lock().unwrap_or_else(PoisonError::into_inner).push(buffer);
    }
    raw::OK
}
