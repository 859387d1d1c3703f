//! A call on a CUDA stream. It needs no thread of ours: an inline call on a device only queues its work.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Pending, Stream, task::Task};
use crate::cuda::{Graph, Queue, Submission};
use crate::error::{Result, error};
use crate::tensor::Workspace;
use crate::{CallOptions, Outputs, Tensor, TensorMut, TensorView};

impl Stream {
    /// Captures the calls that `work` makes on this CUDA stream.
    #[doc(hidden)]
    pub fn capture<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(Graph, T)> {
        Graph::capture(self.cuda_queue().ok_or_else(|| error!(Unsupported, "a CPU stream cannot be captured"))?, work)
    }

    /// Overwrites `target`, in this CUDA stream's order.
    #[doc(hidden)]
    pub fn copy_into(&self, source: &TensorView<'_>, target: &mut TensorMut<'_>) -> Result<()> {
        target.copy_from(source, Workspace::on(self.cuda_queue()))
    }

    pub(super) fn enqueue(&self, queue: &Arc<Queue>, mut task: Task) -> Result<Outputs<Pending>> {
        let mut lent = SmallVec::<[_; 4]>::new();
        let mut resolve = |pending: Pending| {
            let tensor = pending.ordered_before(queue)?;
            lent.extend(tensor.lender());
            Ok(tensor)
        };
        let mutated = task.take_mutated().into_iter().map(|input| input.try_map(&mut resolve));
        let mut mutated = mutated.collect::<Result<Vec<_>>>()?;
        let results = task.call(&CallOptions::new().stream(self), &mut mutated, resolve);
        if !lent.is_empty() {
            Submission::on(self.device, Some(queue))?.hold(Box::new(lent))?;
        }
        Ok(results?.iter().map(|output| output.map_ref(|tensor| Pending::enqueued(tensor.clone(), queue))).collect())
    }

    pub(super) fn enqueue_copy(&self, queue: &Arc<Queue>, source: Pending) -> Result<Pending> {
        let source: Tensor = source.ordered_before(queue)?;
        let copy = source.copy_to(self.device, Workspace::on(Some(queue)));
        if let Some(lender) = source.lender() {
            Submission::on(self.device, Some(queue))?.hold(Box::new(lender))?;
        }
        Ok(Pending::enqueued(copy?, queue))
    }
}
