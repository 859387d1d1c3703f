//! The CPU's memory and threads.

pub(crate) mod arena;
pub(crate) mod float_mode;
pub(crate) mod memory;
pub(crate) mod tasks;
pub(crate) mod threads;

use std::time::{Duration, Instant};

/// Waking a thread costs about this much, which is more than a small kernel does.
const BRIEFLY: Duration = Duration::from_micros(50);

/// Polls briefly before a thread goes to sleep.
pub(crate) fn spin_for<T>(poll: impl FnMut() -> Option<T>) -> Option<T> {
    spin_within(BRIEFLY, poll)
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
        let waited = start.get_or_insert_with(Instant::now).elapsed();
        if waited > patience {
            return None;
        }
        if waited > BRIEFLY {
            // The thread that it waits for may need this very core.
            std::thread::yield_now();
        }
    }
}
