//! What a kernel is started with.

use std::ops::Range;

use super::buffer::Buffer;
use crate::fault::{Fault, Result};
use crate::program::Program;
use crate::registers::WARP;

/// The most shared memory that a block can have, as on an H100.
pub(crate) const MAX_SHARED_BYTES: usize = 227 << 10;
/// What a GPU adds to each block's shared memory for itself.
pub(crate) const RESERVED_SHARED_BYTES: usize = 1 << 10;
/// On one multiprocessor.
pub(crate) const MAX_RESIDENT_THREADS: usize = 2048;
const MAX_RESIDENT_BLOCKS: usize = 32;

/// The grid of a launch, and the shape of its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub(crate) blocks: [u32; 3],
    pub(crate) threads: [u32; 3],
    pub(crate) cluster: Option<[u32; 3]>,
    pub(crate) shared_bytes: u32,
    pub(crate) is_cooperative: bool,
    max_steps: Option<u64>,
}

impl Shape {
    /// `gridDim` and `blockDim`.
    pub fn new(blocks: [u32; 3], threads: [u32; 3]) -> Self {
        Self { blocks, threads, cluster: None, shared_bytes: 0, is_cooperative: false, max_steps: None }
    }

    /// Gives each block this much `extern __shared__` memory.
    #[must_use]
    pub fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Has all blocks run at once, so that `grid.sync()` works. The launch is refused if they cannot.
    #[must_use]
    pub fn cooperative(self) -> Self {
        Self { is_cooperative: true, ..self }
    }

    /// Sets how many steps may pass with no progress, before the kernel is taken not to end.
    #[must_use]
    pub fn max_steps(self, steps: u64) -> Self {
        Self { max_steps: Some(steps), ..self }
    }

    pub(crate) fn limits(&self) -> Limits {
        let usual = Limits::from_environment();
        Limits { steps: self.max_steps.unwrap_or(usual.steps), ..usual }
    }

    pub(crate) fn cluster(&self, program: &Program) -> [u32; 3] {
        self.cluster.or(program.required_cluster).unwrap_or([1; 3])
    }

    pub(crate) fn block_count(&self) -> u64 {
        self.blocks.map(u64::from).iter().product()
    }

    /// How many blocks can run at once, and so wait for each other. A GPU's registers may allow fewer.
    pub(crate) fn resident_blocks(&self, program: &Program, limits: Limits) -> usize {
        let threads = self.threads.iter().product::<u32>().next_multiple_of(WARP as u32) as usize;
        let shared_bytes = self.shared_bytes as usize + program.static_shared_bytes() + RESERVED_SHARED_BYTES;
        let by_shared = (MAX_SHARED_BYTES + RESERVED_SHARED_BYTES) / shared_bytes;
        limits.multiprocessors as usize * by_shared.min(MAX_RESIDENT_THREADS / threads).min(MAX_RESIDENT_BLOCKS)
    }

    /// For a shape that has passed [`Self::check`].
    pub(crate) fn check_residence(&self, program: &Program) -> Result<()> {
        let most = self.resident_blocks(program, self.limits());
        if self.is_cooperative && self.block_count() > most as u64 {
            return Err(Fault::invalid(format!("only {most} such blocks can run at once")).in_kernel(&program.name));
        }
        Ok(())
    }

    /// Refuses what a GPU would.
    pub(crate) fn check(&self, program: &Program) -> Result<()> {
        let within = |sizes: [u32; 3], limits: [u32; 3]| (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]));
        let Self { blocks, threads, shared_bytes, .. } = *self;
        let cluster = self.cluster(program);
        let refusal = if !within(blocks, [i32::MAX as u32, 65_535, 65_535]) {
            format!("it cannot have a grid of {blocks:?}")
        } else if !within(threads, [1024, 1024, 64])
            || threads.iter().product::<u32>() > program.max_threads
            || program.required_threads.is_some_and(|required| required != threads)
        {
            format!("it cannot have blocks of {threads:?}")
        } else if !within(cluster, [8; 3])
            || cluster.iter().product::<u32>() > 8
            || (0..3).any(|axis| blocks[axis] % cluster[axis] != 0)
            || program.required_cluster.is_some_and(|required| required != cluster)
        {
            format!("it cannot have clusters of {cluster:?} in a grid of {blocks:?}")
        } else if shared_bytes as usize + program.static_shared_bytes() > MAX_SHARED_BYTES {
            format!("it cannot have {shared_bytes} bytes of dynamic shared memory")
        } else {
            return Ok(());
        };
        Err(Fault::invalid(refusal).in_kernel(&program.name))
    }
}

/// A tensor that a launch is meant to work on.
#[derive(Clone)]
pub(crate) struct Tensor {
    /// It may be empty.
    pub name: String,
    pub bytes: Range<u64>,
    pub is_writable: bool,
}

pub(crate) struct Launch {
    pub shape: Shape,
    /// Each has its parameter's size.
    pub arguments: Vec<Buffer>,
    /// They give reports their names, and bounds that may be narrower than their allocations'.
    pub tensors: Vec<Tensor>,
    pub limits: Limits,
}

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// How many steps may pass with no progress.
    pub steps: u64,
    pub multiprocessors: u32,
}

impl Limits {
    pub(crate) const STEPS_VARIABLE: &str = "EMULATED_CUDA_MAX_STEPS";

    pub(crate) fn from_environment() -> Self {
        let multiprocessors = crate::setting("EMULATED_CUDA_MULTIPROCESSORS").unwrap_or(16u16).max(1).into();
        Self { steps: crate::setting(Self::STEPS_VARIABLE).unwrap_or(200_000_000), multiprocessors }
    }
}

impl Launch {
    /// All that could be a pointer among the arguments, each with its argument's number.
    pub(super) fn pointers(&self) -> impl Iterator<Item = (usize, u64)> {
        self.arguments.iter().enumerate().flat_map(|(number, argument)| {
            argument.bytes().as_chunks().0.iter().map(move |word| (number, u64::from_le_bytes(*word)))
        })
    }

    pub(super) fn tensor_at(&self, address: u64) -> Option<&Tensor> {
        let holders = self.tensors.iter().filter(|tensor| tensor.bytes.contains(&address));
        holders.max_by_key(|tensor| tensor.bytes.start)
    }
}

/// Global memory, which lends a launch each buffer that it touches.
pub(crate) trait Memory {
    /// Takes out the buffer that `address` is in or near, and gives its start. An error ends the words "an address ...".
    fn open(&mut self, address: u64) -> Result<(u64, Buffer), &'static str>;

    fn close(&mut self, start: u64, buffer: Buffer);
}
