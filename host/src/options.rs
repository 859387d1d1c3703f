//! What an embedder can lend to a call: memory, threads, a stream, and a way to stop it.

use std::fmt;

use opdock_abi::Device;

use crate::cancellation::Cancellation;
use crate::cpu::{tasks::Tasks, threads};
use crate::error::Result;
use crate::tensor::{Allocator, Workspace};

/// An embedder's threads, for kernels' parallel loops.
pub trait Executor: Sync {
    /// How many threads work on a loop, the caller included.
    fn thread_count(&self) -> usize;

    /// Calls `work` `count` times, on any threads, and returns when all of those calls have. It may be nested.
    fn run(&self, count: usize, work: &(dyn Fn() + Sync));
}

/// How one inline call gets its memory and threads. By default both come from the host's pools.
#[derive(Clone, Copy, Default)]
pub struct CallOptions<'a> {
    pub(crate) workspace: Workspace<'a>,
    pub(crate) executor: Option<&'a dyn Executor>,
    pub(crate) cancellation: Option<&'a Cancellation>,
    /// Of the stream that the caller named, if it did.
    pub(crate) stream_device: Option<Device>,
}

impl<'a> CallOptions<'a> {
    pub(crate) const DEFAULT: Self =
        Self { workspace: Workspace::on(None), executor: None, cancellation: None, stream_device: None };

    /// The defaults.
    #[inline]
    pub const fn new() -> Self {
        Self::DEFAULT
    }

    /// Takes the dense outputs that the call returns from `allocator`, and on CUDA any temporary memory that it offers.
    #[must_use]
    #[inline]
    pub fn allocator(mut self, allocator: &'a dyn Allocator) -> Self {
        self.workspace.allocator = Some(allocator);
        self
    }

    /// Runs the kernel's parallel loops on `executor`.
    #[must_use]
    #[inline]
    pub fn executor(self, executor: &'a dyn Executor) -> Self {
        Self { executor: Some(executor), ..self }
    }

    /// Stops the call when `cancellation` is cancelled, or passes its deadline.
    #[must_use]
    #[inline]
    pub fn cancellation(self, cancellation: &'a Cancellation) -> Self {
        Self { cancellation: Some(cancellation), ..self }
    }

    #[inline(always)]
    pub(crate) fn check_cancellation(&self) -> Result<()> {
        self.cancellation.map_or(Ok(()), Cancellation::check)
    }

    /// Runs `task`, which must not unwind, once for each index below `count`.
    pub(crate) fn parallel_for(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        let Some(executor) = self.executor else { return threads::parallel_for(count, task) };
        // Memory safety rests on each index running once, so we hand them out, whatever the executor does.
        let tasks = Tasks::new(count, 1, task);
        executor.run(count, &|| _ = tasks.run_one(0));
        while tasks.run_one(0) {}
    }

    /// As [`parallel_for`](Self::parallel_for) for the host's own work, which ends early if the call is cancelled.
    pub(crate) fn share(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        self.parallel_for(count, &|index| {
            if self.check_cancellation().is_ok() {
                task(index);
            }
        });
        // A cancellation is for good, so this fails if any task was left out.
        self.check_cancellation()
    }

    pub(crate) fn thread_count(&self) -> usize {
        self.executor.map_or_else(threads::num_threads, |executor| executor.thread_count().max(1))
    }
}

impl fmt::Debug for CallOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallOptions").finish_non_exhaustive()
    }
}
