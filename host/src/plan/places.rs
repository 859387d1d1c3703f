//! The places of a kernel's frame: one for each tensor of a call, and one for each absent argument that is no list.

use opdock_abi::MAX_TENSORS;
use opdock_abi::manifest::KernelArg;

use crate::error::{Result, ensure};
use crate::tensor::Key;
use crate::{Access, TensorSpec};

/// How the kernel lets a tensor lie in memory.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Takes {
    #[default]
    Contiguous,
    /// Only the last axis must be contiguous.
    Rows,
    AnyStrides,
}

impl Takes {
    pub(super) fn of(key: &KernelArg) -> Self {
        match (key.strided, key.rows) {
            (true, _) => Self::AnyStrides,
            (false, true) => Self::Rows,
            (false, false) => Self::Contiguous,
        }
    }
}

/// One input tensor of a call, or an absent one.
#[derive(Clone, Copy)]
pub(crate) struct InputPlace {
    pub(crate) argument: usize,
    pub(crate) origin: Origin,
    pub(crate) takes: Takes,
    pub(crate) mutated: bool,
    /// It is on the CPU, whatever the call's device.
    pub(crate) on_cpu: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    Absent,
    /// This item of the caller's argument.
    Item(usize),
    /// The tensor given in place for this output.
    InPlace(usize),
}

/// One output tensor of a call, or an absent one.
#[derive(Clone)]
pub(crate) struct OutputPlace {
    pub(crate) argument: usize,
    pub(crate) item: usize,
    pub(crate) spec: Option<TensorSpec>,
    /// Of `spec`, unless the tensor is given, and so has a key of its own.
    pub(crate) key: Key,
    pub(crate) given: bool,
    /// The kernel asks for its memory.
    pub(crate) by_kernel: bool,
    pub(crate) takes: Takes,
    /// Places among the inputs.
    pub(crate) reuses: Option<usize>,
    pub(crate) structure_of: Option<usize>,
}

impl InputPlace {
    #[inline]
    pub(crate) fn access(&self) -> Access {
        if self.mutated { Access::ReadWrite } else { Access::ReadOnly }
    }
}

impl OutputPlace {
    /// Whether it is known to have no elements.
    pub(super) fn is_empty(&self) -> bool {
        !self.by_kernel
            && self
                .spec
                .as_ref()
                .is_some_and(|spec| spec.dims().iter().fold(false, |any, &dim| any | (dim.to_raw() == 0)))
    }
}

pub(super) fn check_tensor_count(count: usize) -> Result<()> {
    ensure!(count <= MAX_TENSORS, Limit, "the call has {count} tensors; the limit is {MAX_TENSORS}");
    Ok(())
}
