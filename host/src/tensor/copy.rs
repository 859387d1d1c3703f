//! Copies between dense tensors with any strides and alignment.

use opdock_abi::{Device, Layout};

use super::cpu_copy::{CpuCopy, ParallelFor, merged_axes};
use super::{Access, Tensor, TensorMut, TensorView, Workspace};
use crate::cuda::{self, Gpu, Submission};
use crate::error::{Result, ensure};

impl TensorView<'_> {
    /// A contiguous, aligned copy on the same device.
    pub fn to_tensor(&self) -> Result<Tensor> {
        self.copy_to(self.device, Workspace::default())
    }

    /// A contiguous, aligned copy on `device`.
    ///
    /// A copy to a CUDA device is queued on its default stream. A copy from one to the CPU waits for the work that
    /// writes the tensor. [`Stream::fetch`](crate::Stream::fetch) makes either on a stream of your choice.
    pub fn to_device(&self, device: Device) -> Result<Tensor> {
        self.copy_to(device, Workspace::default())
    }

    pub(crate) fn copy_to(&self, device: Device, workspace: Workspace<'_>) -> Result<Tensor> {
        if let Some(values) = self.values() {
            return Tensor::with_structure_of(self, values.copy_to(device, workspace)?, workspace);
        }
        let mut copy = workspace.temporary(self.shape(), self.element(), device)?;
        copy.to_mut().copy_from(self, workspace)?;
        Ok(copy)
    }

    /// A contiguous copy of a dense tensor on the CPU, which this many threads share if it is large.
    ///
    /// # Safety
    /// `parallel_for` must keep its contract.
    pub(crate) unsafe fn copy_on_threads(&self, threads: usize, parallel_for: ParallelFor<'_>) -> Result<Tensor> {
        let mut copy = Tensor::dirty(self.shape(), self.element(), Device::Cpu, None)?;
        // SAFETY: the copy is contiguous, and the caller vouches for the loop.
        unsafe { copy.to_mut().copy_on_threads_from(self, threads, parallel_for) }?;
        Ok(copy)
    }

    /// Announces that the coming work on a CUDA device uses this tensor. A sparse one's structure is only read.
    #[inline]
    pub(crate) fn announce(&self, work: &Submission<'_>, access: Access) -> Result<()> {
        if self.layout != Layout::Dense {
            [self.rows(), self.columns()]
                .iter()
                .flatten()
                .try_for_each(|part| part.announce(work, Access::ReadOnly))?;
        }
        if self.is_empty() { Ok(()) } else { work.uses(self.device, self.as_ptr(), access == Access::ReadWrite) }
    }

    pub(crate) fn is_dense_on_cpu(&self) -> bool {
        (self.device, self.layout) == (Device::Cpu, Layout::Dense)
    }

    fn check_source(&self, source: &TensorView<'_>) -> Result<()> {
        let kind = |view: &TensorView<'_>| (view.dtype, view.layout, view.len());
        let fits = kind(self) == kind(source) && self.shape() == source.shape() && source.values().is_none();
        ensure!(fits && self.is_apart_from(source), Contract, "cannot copy {source:?} into {self:?}");
        Ok(())
    }

    /// Overwrites this dense tensor with another of the same shape and dtype, which must not overlap it.
    ///
    /// # Safety
    /// This tensor's elements must be ours to write.
    pub(crate) unsafe fn overwrite(&self, source: &TensorView<'_>, workspace: Workspace<'_>) -> Result<()> {
        let target = self;
        target.check_source(source)?;
        if source.is_empty() {
            return Ok(());
        }
        if (source.device, target.device) != (Device::Cpu, Device::Cpu) {
            // SAFETY: all that it asks was checked above, or is the caller's promise.
            return unsafe { transfer(source, target, workspace) };
        }

        // SAFETY: both were checked above, and the caller vouches for `target`.
        unsafe { CpuCopy::new(source, target)?.run() };
        Ok(())
    }
}

impl TensorMut<'_> {
    /// As [`copy_from`](Self::copy_from) for two dense tensors on the CPU, on this many threads if they are large.
    ///
    /// # Safety
    /// `parallel_for` must keep its contract, and this tensor must not overlap itself.
    pub(crate) unsafe fn copy_on_threads_from(
        &mut self,
        source: &TensorView<'_>,
        threads: usize,
        parallel_for: ParallelFor<'_>,
    ) -> Result<()> {
        ensure!(
            self.writable && self.view.is_dense_on_cpu() && source.is_dense_on_cpu(),
            Contract,
            "cannot copy {source:?} so"
        );
        self.view.check_source(source)?;
        if !source.is_empty() {
            // SAFETY: both were just checked, this is the right to write, and the caller vouches for the rest.
            unsafe { CpuCopy::new(source, self.view)?.share(threads, parallel_for) };
        }
        Ok(())
    }

    /// Overwrites this tensor's elements with those of one of the same shape and dtype, which must not overlap it.
    pub(crate) fn copy_from(&mut self, source: &TensorView<'_>, workspace: Workspace<'_>) -> Result<()> {
        ensure!(self.writable, Contract, "cannot copy into {:?}, which is read-only", self.view);
        // SAFETY: this is the right to write to its elements, which for a sparse tensor are its values.
        unsafe {
            match (self.view.values(), source.values()) {
                (Some(target), Some(source)) => target.overwrite(&source, workspace),
                _ => self.view.overwrite(source, workspace),
            }
        }
    }
}

/// Queues a copy of `source` into `target`, one of which is on a CUDA device. A copy to the CPU also waits.
///
/// # Safety
/// The two must be dense, apart, not empty and of one shape and dtype, and `target` ours to write.
unsafe fn transfer(source: &TensorView<'_>, target: &TensorView<'_>, workspace: Workspace<'_>) -> Result<()> {
    let (from, to) = (source.device(), target.device());
    // SAFETY: each step copies between these two or a fresh tensor of their shape, and only a gapless run as bytes.
    unsafe {
        if from != to && !source.is_contiguous() {
            return transfer(&*source.copy_to(from, workspace)?, target, workspace);
        }
        if from != to && !target.is_contiguous() {
            return target.overwrite(&*source.copy_to(to, workspace)?, workspace);
        }
        let work = Submission::on(if to == Device::Cpu { from } else { to }, workspace.queue)?;
        if from != Device::Cpu {
            source.announce(&work, Access::ReadOnly)?;
        }
        if to != Device::Cpu {
            target.announce(&work, Access::ReadWrite)?;
        }
        let bytes = source.len() * source.dtype().size();
        match (from, to) {
            (Device::Cpu, _) => work.upload(target.as_ptr(), source.as_ptr(), bytes),
            (_, Device::Cpu) => work.download(target.as_ptr(), source.as_ptr(), bytes),
            _ if from != to => work.copy_from_peer(target.as_ptr(), Gpu::of(from)?, source.as_ptr(), bytes),
            _ if source.is_contiguous() && target.is_contiguous() => work.copy(target.as_ptr(), source.as_ptr(), bytes),
            _ => {
                let axes: Vec<_> =
                    merged_axes(source, target).iter().map(|axis| [axis.size, axis.to, axis.from]).collect();
                cuda::copy_strided(&work, target.as_ptr(), source.as_ptr(), source.dtype().size() as isize, &axes)
            }
        }
    }
}
