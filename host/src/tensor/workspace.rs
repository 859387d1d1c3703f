//! Where new tensors get their memory, and which stream their work goes on.

use std::sync::Arc;

use opdock_abi::{DType, Device, ElementType, raw};

use super::{Access, Describe, Tensor, TensorSpec, TensorView, geometry};
use crate::cuda::{Queue, Submission};
use crate::error::{Result, ensure};

/// An embedder's memory for a call, such as a framework's own tensors.
pub trait Allocator: Sync {
    /// A dense output: contiguous, aligned, writable, of exactly the wanted type, with no clone and any contents.
    ///
    /// It may be called from a kernel's thread.
    fn allocate(&self, wanted: &Allocation<'_>) -> Result<Tensor>;

    /// Memory of a CUDA device for a kernel's scratch, or for a copy that the host makes to suit a kernel.
    ///
    /// It is a `u8` vector of this length that starts at a multiple of 64 bytes, and otherwise as an output. The host drops
    /// it once the call's work is queued, so it must be freed in the order of the call's stream. With `None`, the host
    /// takes the memory from the driver, which fails where a framework's cache holds all of it.
    fn allocate_temporary(&self, device: Device, bytes: usize) -> Result<Option<Tensor>> {
        let _ = (device, bytes);
        Ok(None)
    }

    /// Whether it is also asked for the vectors that a kernel writes for a sparse output, which `opdock check` guards.
    #[doc(hidden)]
    fn allocates_sparse_parts(&self) -> bool {
        false
    }

    /// A kernel's scratch on any device, which `opdock check` guards. It is as a temporary, but of the exact length.
    #[doc(hidden)]
    fn allocate_scratch(&self, _device: Device, _bytes: usize) -> Result<Option<Tensor>> {
        Ok(None)
    }
}

/// The tensor that an [`Allocator`] is asked for.
#[derive(Debug)]
#[non_exhaustive]
pub struct Allocation<'a> {
    /// Its element type, layout and device.
    pub spec: &'a TensorSpec,
    /// The sizes of `spec`, which are all known.
    pub shape: &'a [usize],
    /// The output's position in the op's schema.
    pub output: usize,
    /// Its position within a list, and otherwise 0.
    pub item: usize,
}

/// By default, memory is the host's own, and CUDA work goes on the default stream.
#[derive(Clone, Copy, Default)]
pub(crate) struct Workspace<'a> {
    pub(crate) allocator: Option<&'a dyn Allocator>,
    /// Work on another device than its own goes on that device's default stream.
    pub(crate) queue: Option<&'a Arc<Queue>>,
}

impl<'a> Workspace<'a> {
    /// The host's own memory, on this stream.
    #[inline]
    pub(crate) const fn on(queue: Option<&'a Arc<Queue>>) -> Self {
        Self { allocator: None, queue }
    }

    /// A dense output of a call.
    #[inline]
    pub(crate) fn output(self, wanted: &Allocation<'_>) -> Result<Tensor> {
        let Allocation { spec, shape, .. } = *wanted;
        match self.allocator {
            Some(allocator) => self.accept(allocator.allocate(wanted)?, spec),
            None => Tensor::dirty(shape, spec.element, spec.device, self.queue),
        }
    }

    /// A dense tensor that is needed only until a call ends.
    pub(crate) fn temporary(self, shape: &[usize], element: ElementType, device: Device) -> Result<Tensor> {
        let bytes = geometry::element_count(shape, element.dtype().size())? * element.dtype().size();
        let allocator = self.allocator.filter(|_| device != Device::Cpu && bytes > 0);
        let Some(memory) = allocator.map_or(Ok(None), |allocator| allocator.allocate_temporary(device, bytes))? else {
            return Tensor::dirty(shape, element, device, self.queue);
        };
        let memory = self.accept_bytes(memory, device, bytes)?;
        // SAFETY: `memory` has exactly the bytes of these elements, is writable and has no clone, and the result owns it.
        unsafe {
            let view = TensorView::from_raw(memory.as_ptr(), element, device, shape, None, Access::ReadWrite)?;
            Ok(Tensor::from_view(view, memory))
        }
    }

    /// A kernel's scratch, if the allocator wants to give that itself.
    pub(crate) fn lent_scratch(self, device: Device, bytes: usize) -> Result<Option<Tensor>> {
        let memory = self.allocator.map_or(Ok(None), |allocator| allocator.allocate_scratch(device, bytes))?;
        memory.map(|memory| self.accept_bytes(memory, device, bytes)).transpose()
    }

    fn accept_bytes(self, memory: Tensor, device: Device, bytes: usize) -> Result<Tensor> {
        let memory = self.accept(memory, &TensorSpec::new([bytes], DType::U8).with_device(device))?;
        let is_aligned = memory.as_ptr().addr().is_multiple_of(raw::ALIGNMENT);
        ensure!(is_aligned, Contract, "the allocator gave memory that is not aligned to {} bytes", raw::ALIGNMENT);
        Ok(memory)
    }

    /// Checks what the embedder's allocator gave.
    #[inline]
    fn accept(self, tensor: Tensor, wanted: &TensorSpec) -> Result<Tensor> {
        let usable = tensor.is_contiguous() && tensor.is_aligned() && tensor.access() == Access::ReadWrite;
        ensure!(tensor.spec() == *wanted, Contract, "the allocator was asked for {wanted}, and gave {}", tensor.spec());
        ensure!(usable, Contract, "the allocator gave a tensor that is strided, misaligned, shared or read-only");
        if wanted.device != Device::Cpu {
            tensor.announce(&Submission::on(wanted.device, self.queue)?, Access::ReadWrite)?;
        }
        Ok(tensor)
    }
}
