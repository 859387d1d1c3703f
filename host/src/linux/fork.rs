//! Process-wide state that a forked child starts afresh.
//!
//! A child has only the thread that forked. A lock that another thread held stays held there for good, and a pool's
//! workers are gone.

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};

static GENERATION: AtomicU64 = AtomicU64::new(0);

/// A number that differs between a process and any child that it forks later.
#[inline]
pub(crate) fn generation() -> u64 {
    static WATCHING: AtomicBool = AtomicBool::new(false);

    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Ordering::Relaxed);
    }

    // Not a `Once`, which a fork could interrupt. Registering twice does no harm.
    if !WATCHING.load(Ordering::Acquire) {
        // SAFETY: the handler only touches an atomic, which is allowed in a forked child.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        WATCHING.store(true, Ordering::Release);
    }
    GENERATION.load(Ordering::Relaxed)
}

/// Tells whether a process was forked after some point, at the cost of two loads.
pub struct Watch(AtomicU64);

impl Watch {
    /// One that has not begun.
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(AtomicU64::new(u64::MAX))
    }

    /// Marks the point, unless it is marked already.
    pub fn begin(&self) {
        self.0.fetch_min(generation(), Ordering::Relaxed);
    }

    /// Whether this process was forked since then.
    #[inline]
    pub fn has_forked(&self) -> bool {
        GENERATION.load(Ordering::Relaxed) > self.0.load(Ordering::Relaxed)
    }
}

/// A static that is made on first use in each process. The parent's value is leaked in a child, never touched.
pub struct PerProcess<T>(AtomicPtr<(u64, T)>);

impl<T: Default + Sync> PerProcess<T> {
    /// One that is not made yet.
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// This process's value.
    #[inline]
    pub fn get(&'static self) -> &'static T {
        let now = generation();
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: the only non-null pointers stored below are boxes that are never freed.
            if let Some((_, value)) = unsafe { current.as_ref() }.filter(|(born, _)| *born == now) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((now, T::default())));
            if self.0.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Relaxed).is_err() {
                // SAFETY: `fresh` is the box from just above, and was not published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
