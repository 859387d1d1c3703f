//! The CPU's memory and threads.

pub(crate) mod arena;
pub(crate) mod float_mode;
pub(crate) mod memory;
pub(crate) mod tasks;
pub(crate) mod threads;

use std::time::{Duration, Instant};

/// Polls briefly before a thread goes to sleep, because waking one costs more than a small kernel does.
pub(crate) fn spin_for<T>(poll: impl FnMut() -> Option<T>) -> Option<T> {
    spin_within(Duration::from_micros(50), poll)
}

fn spin_within<T>(patience: Duration, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    let mut start = None;
    loop {
        for _ in 0..32 {
            if let Some(found) = poll() {
                return Some(found);
            }
            std::hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > patience {
            return None;
        }
    }
}
