//! Conditions under which a kernel's faults show, for `opdock check`.

use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{ffi::c_void, io, mem, ptr};

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::memory::{GUARD, page_size};

/// Zeroed pages, with addresses on each side that fault when they are touched.
pub struct Fenced {
    reserved: *mut c_void,
    length: usize,
}

// SAFETY: it owns its addresses, and never reads or writes them.
unsafe impl Send for Fenced {}
// SAFETY: as above.
unsafe impl Sync for Fenced {}

impl Fenced {
    /// At least this many bytes.
    pub fn new(bytes: usize) -> io::Result<Self> {
        let length = bytes.next_multiple_of(page_size());
        // SAFETY: the kernel picks addresses that nothing else has, and only some of those are then opened.
        unsafe {
            let reserved =
                mm::mmap_anonymous(ptr::null_mut(), length + 2 * GUARD, ProtFlags::empty(), MapFlags::PRIVATE)?;
            let fenced = Self { reserved, length };
            mm::mprotect(fenced.start().cast(), length, MprotectFlags::READ | MprotectFlags::WRITE)?;
            Ok(fenced)
        }
    }

    /// The first byte that may be touched.
    pub fn start(&self) -> *mut u8 {
        self.reserved.cast::<u8>().wrapping_add(GUARD)
    }

    /// The first byte after those.
    pub fn end(&self) -> *mut u8 {
        self.start().wrapping_add(self.length)
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        // SAFETY: `new` reserved these addresses, and whoever uses them holds this value.
        let _ = unsafe { mm::munmap(self.reserved, self.length + 2 * GUARD) };
    }
}

/// How often one piece of work is paused.
const PAUSES: u32 = 16;

/// A thread's timer, which its signal handler reads.
struct Pauses {
    timer: AtomicPtr<c_void>,
    left: AtomicU32,
    nanoseconds: AtomicU64,
}

thread_local! {
    static PAUSING: Pauses = const {
        Pauses { timer: AtomicPtr::new(ptr::null_mut()), left: AtomicU32::new(0), nanoseconds: AtomicU64::new(0) }
    };
}

/// Runs `work`, and puts this thread to sleep for a moment wherever it then is: after `first`, and at growing intervals.
///
/// So other threads get to run in the middle of it, even on one core. It takes a real-time signal for good.
pub fn with_pauses(first: Duration, work: impl FnOnce()) -> io::Result<()> {
    static HANDLER: Once = Once::new();
    let signal = libc::SIGRTMAX() - 3;
    let mut timer = ptr::null_mut();
    // SAFETY: zeros are valid in both structs, and the handler calls only what a handler may.
    unsafe {
        HANDLER.call_once(|| {
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = pause as extern "C" fn(libc::c_int) as usize;
            action.sa_flags = libc::SA_RESTART;
            libc::sigaction(signal, &action, ptr::null_mut());
        });
        let mut event: libc::sigevent = mem::zeroed();
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = signal;
        event.sigev_notify_thread_id = rustix::thread::gettid().as_raw_nonzero().get();
        if libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    PAUSING.with(|pauses| {
        pauses.timer.store(timer, Relaxed);
        pauses.nanoseconds.store(first.subsec_nanos().into(), Relaxed);
        pauses.left.store(PAUSES, Relaxed);
        pauses.set_timer();
        work();
        pauses.left.store(0, Relaxed);
    });
    // SAFETY: it is the timer from above, which the handler leaves alone once no pauses are left.
    unsafe { libc::timer_delete(timer) };
    Ok(())
}

impl Pauses {
    fn set_timer(&self) {
        let nanoseconds = self.nanoseconds.load(Relaxed);
        self.nanoseconds.store(nanoseconds + nanoseconds / 2, Relaxed);
        // SAFETY: zeros are a valid setting, and the timer is alive while pauses are left.
        unsafe {
            let mut setting: libc::itimerspec = mem::zeroed();
            setting.it_value.tv_nsec = nanoseconds as _;
            libc::timer_settime(self.timer.load(Relaxed), 0, &setting, ptr::null_mut());
        }
    }
}

extern "C" fn pause(_signal: libc::c_int) {
    PAUSING.with(|pauses| {
        let Some(left) = pauses.left.load(Relaxed).checked_sub(1) else { return };
        pauses.left.store(left, Relaxed);
        // SAFETY: `errno` is this thread's own, and is put back for the code that was interrupted.
        unsafe {
            let errno = *libc::__errno_location();
            let _ = rustix::thread::nanosleep(&rustix::thread::Timespec { tv_sec: 0, tv_nsec: 20_000 });
            pauses.set_timer();
            *libc::__errno_location() = errno;
        }
    });
}
