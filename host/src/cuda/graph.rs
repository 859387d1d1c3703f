//! A graph that the host captures itself, as an embedder would. `opdock check` tests ops with it.

use std::{ptr, sync::Arc};

use cudarc::driver::sys::{self, CUstreamCaptureMode};

use super::{Queue, driver::Handle};
use crate::error::Result;

/// Captured work, which can be queued again on its stream.
pub struct Graph {
    executable: Handle<sys::CUgraphExec_st>,
    queue: Arc<Queue>,
}

impl Graph {
    /// It captures in the strictest mode, as PyTorch does.
    pub(crate) fn capture<T>(queue: &Arc<Queue>, work: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        let _entered = queue.gpu.enter()?;
        // SAFETY: the stream is alive and of the current context. An executable does not need the graph that it came from.
        unsafe {
            cu!(cuStreamBeginCapture_v2(queue.raw(), CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL))?;
            let result = work();
            let mut graph = ptr::null_mut();
            let executable = cu!(cuStreamEndCapture(queue.raw(), &mut graph)).and_then(|()| {
                let executable = cu_get!(cuGraphInstantiateWithFlags(graph, 0));
                cu!(cuGraphDestroy(graph)).and(executable)
            });
            let graph = executable.map(|executable| Self { executable: Handle(executable), queue: queue.clone() });
            // The work's own failure says more than the spoilt capture that follows from it.
            let result = result?;
            Ok((graph?, result))
        }
    }

    /// Queues the work.
    ///
    /// # Safety
    /// The lent memory that the captured calls used must stay alive, and be used by nothing else, until the work is done.
    pub unsafe fn replay(&self) -> Result<()> {
        let _entered = self.queue.gpu.enter()?;
        // SAFETY: both handles are alive, and the caller vouches for the memory.
        unsafe { cu!(cuGraphLaunch(self.executable.0, self.queue.raw())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _entered = self.queue.gpu.enter();
        // SAFETY: the handle is ours, and the driver keeps what a launch in flight needs.
        let _ = unsafe { cu!(cuGraphExecDestroy(self.executable.0)) };
    }
}
