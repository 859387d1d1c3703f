//! The part of global memory that a launch has touched.

use std::ops::Range;

use super::buffer::Buffer;
use super::launch::{Launch, Memory};
use super::shadow::Shadow;
use super::traffic::{Touched, Traffic};
use crate::address;
use crate::program::Program;

/// A count of bytes and a barrier, as `cooperative_groups.h` declares them.
const WORKSPACE_BYTES: usize = 8;

/// Memory that several threads can reach.
#[derive(Default)]
pub(super) struct Watched {
    pub buffer: Buffer,
    pub shadow: Shadow,
}

impl Watched {
    pub(super) fn reset(&mut self, bytes: usize) {
        self.buffer.reset(bytes);
        self.shadow.reset(bytes);
    }
}

pub(super) struct Opened {
    pub start: u64,
    pub memory: Watched,
    /// The addresses that the kernel may use.
    pub bounds: Vec<Range<u64>>,
    /// Those that it may not write, unless they are another tensor's too.
    read_only: Vec<Range<u64>>,
    /// Whether it may write none of it. Then there can be no race on it.
    pub is_read_only: bool,
    pub read: Touched,
    pub written: Touched,
}

impl Opened {
    #[inline]
    pub(super) fn is_near(&self, address: u64) -> bool {
        address::allocation_at(address) == self.start || self.bounds.iter().any(|bounds| bounds.contains(&address))
    }

    #[inline]
    pub(super) fn may_write(&self, address: u64, launch: &Launch) -> bool {
        !self.read_only.iter().any(|bytes| bytes.contains(&address))
            || launch.tensors.iter().any(|tensor| tensor.is_writable && tensor.bytes.contains(&address))
    }
}

pub(super) struct Global<'m> {
    memory: &'m mut dyn Memory,
    program: &'m Program,
    launch: &'m Launch,
    pub opened: Vec<Opened>,
    latest: usize,
}

impl<'m> Global<'m> {
    pub(super) fn new(memory: &'m mut dyn Memory, program: &'m Program, launch: &'m Launch) -> Self {
        Self { memory, program, launch, opened: Vec::new(), latest: 0 }
    }

    /// The number of the buffer that an address is in or near.
    #[inline]
    pub(super) fn find(&mut self, address: u64) -> Result<usize, &'static str> {
        if !self.opened.get(self.latest).is_some_and(|latest| latest.is_near(address)) {
            self.latest = match self.opened.iter().position(|opened| opened.is_near(address)) {
                Some(number) => number,
                None => self.open(address)?,
            };
        }
        Ok(self.latest)
    }

    #[cold]
    fn open(&mut self, address: u64) -> Result<usize, &'static str> {
        let (start, buffer) = match address::allocation_at(address) {
            address::WORKSPACE => (address::WORKSPACE, Buffer::written(vec![0; WORKSPACE_BYTES])),
            _ => self.memory.open(address)?,
        };
        let bytes = buffer.bytes().len();
        let allocation = start..start + bytes as u64;
        let tensors = || self.launch.tensors.iter().filter(|tensor| allocation.contains(&tensor.bytes.start));
        let variable = self.program.globals.iter().find(|it| address::allocation_at(it.bytes.start) == start);

        let bounds = variable.map_or_else(|| bounds(allocation.clone(), self.launch), |it| vec![it.bytes.clone()]);
        let inputs = tensors().filter(|tensor| !tensor.is_writable).map(|tensor| tensor.bytes.clone());
        let constant = variable.filter(|it| it.is_constant).map(|it| it.bytes.clone());
        let read_only: Vec<_> = inputs.chain(constant).collect();
        let is_read_only = bounds.iter().all(|it| read_only.contains(it)) && !tensors().any(|it| it.is_writable);

        let mut memory = Watched { buffer, shadow: Shadow::default() };
        memory.shadow.reset(if is_read_only { 0 } else { bytes });
        let [read, written] = [Touched::new(bytes), Touched::new(bytes)];
        self.opened.push(Opened { start, memory, bounds, read_only, is_read_only, read, written });
        Ok(self.opened.len() - 1)
    }

    pub(super) fn close(self, traffic: &mut Traffic) {
        for opened in self.opened {
            traffic.distinct_sectors_read += opened.read.count();
            traffic.distinct_sectors_written += opened.written.count();
            self.memory.close(opened.start, opened.memory.buffer);
        }
    }
}

/// If the arguments reach an allocation only through known tensors, the kernel has no business with the rest of it.
fn bounds(allocation: Range<u64>, launch: &Launch) -> Vec<Range<u64>> {
    let mut pointers = launch.pointers().filter(|(_, pointer)| allocation.contains(pointer)).peekable();
    if pointers.peek().is_none() || pointers.any(|(_, pointer)| launch.tensor_at(pointer).is_none()) {
        return vec![allocation];
    }
    let inside = launch.tensors.iter().filter(|tensor| allocation.contains(&tensor.bytes.start));
    inside.map(|tensor| tensor.bytes.start..tensor.bytes.end.min(allocation.end)).collect()
}
