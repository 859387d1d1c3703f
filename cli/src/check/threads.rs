//! The threads that a kernel is given.

use std::{
    sync::{
        Barrier,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use opdock_host::{Executor, linux::probe::with_pauses};

const RACING_THREADS: usize = 3;
/// Starting threads takes time, so a call's later loops run in turn.
const MOST_RACED_LOOPS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Threads {
    /// The kernel is told of this many, and its tasks run one after another. That tests how it divides its work.
    InTurn(usize),
    /// Its tasks run at once, and each is paused midway for the others. That shows a race, even on one core.
    Racing,
}

/// The executor of one call.
pub struct Crew {
    threads: Threads,
    loops: AtomicUsize,
    was_used: AtomicBool,
}

impl Crew {
    pub fn new(threads: Threads) -> Self {
        Self { threads, loops: AtomicUsize::new(0), was_used: AtomicBool::new(false) }
    }

    /// Whether the kernel asked about threads at all.
    pub fn was_used(&self) -> bool {
        self.was_used.load(Relaxed)
    }
}

impl Executor for Crew {
    fn thread_count(&self) -> usize {
        self.was_used.store(true, Relaxed);
        match self.threads {
            Threads::InTurn(count) => count,
            Threads::Racing => RACING_THREADS,
        }
    }

    fn run(&self, count: usize, work: &(dyn Fn() + Sync)) {
        self.was_used.store(true, Relaxed);
        if self.threads != Threads::Racing || count < 2 || self.loops.fetch_add(1, Relaxed) >= MOST_RACED_LOOPS {
            return (0..count).for_each(|_| work());
        }
        let threads = count.min(RACING_THREADS);
        let start = Barrier::new(threads);
        let taken = AtomicUsize::new(0);
        let take_tasks = || {
            while taken.fetch_add(1, Relaxed) < count {
                work();
            }
        };
        thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| {
                    start.wait();
                    // Without a timer, the threads still race as the system lets them.
                    _ = with_pauses(Duration::from_nanos(fastrand::u64(2_000..8_000)), take_tasks);
                    take_tasks();
                });
            }
        });
    }
}
