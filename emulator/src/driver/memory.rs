//! Device memory and pinned memory, and the rules on when queued work may use them.

use std::collections::BTreeMap;

use super::Driver;
use super::clock::Moment;
use super::context::{DEVICE_BYTES, Device, has_pools};
use super::error::*;
use super::foreign::Pinned;
use super::handles::Handle;
use super::stream::Stream;
use super::work::{Operation, Side, Work};
use crate::address;
use crate::machine::{Buffer, Memory};

pub(super) struct Allocation {
    pub device: Device,
    size: usize,
    allocated: Moment,
    freed: Option<Moment>,
    /// Made on first use.
    pub buffer: Option<Buffer>,
}

/// Both kinds are kept by their starts.
#[derive(Default)]
pub(super) struct Heap {
    pub allocations: BTreeMap<u64, Allocation>,
    pub pinned: BTreeMap<u64, Pinned>,
    made: u64,
}

impl Heap {
    /// A new allocation, which counts against no device's size.
    pub(super) fn add(&mut self, device: Device, size: usize) -> Result<u64> {
        let start = address::of_allocation(self.made).ok_or(OUT_OF_MEMORY)?;
        self.made += 1;
        self.allocations
            .insert(start, Allocation { device, size, allocated: Moment::default(), freed: None, buffer: None });
        Ok(start)
    }

    fn holding(&self, address: u64, bytes: usize) -> Option<&Allocation> {
        let start = address::allocation_at(address);
        let end = address.checked_sub(start)?.checked_add(bytes as u64)?;
        self.allocations.get(&start).filter(|allocation| end <= allocation.size as u64)
    }

    pub(super) fn device_at(&self, address: u64) -> Option<Device> {
        self.holding(address, 1).filter(|allocation| allocation.freed.is_none()).map(|allocation| allocation.device)
    }

    pub(super) fn pinned_at(&self, address: u64) -> Option<(u64, &Pinned)> {
        let (&start, pinned) = self.pinned.range(..=address).next_back()?;
        (address - start < pinned.size() as u64).then_some((start, pinned))
    }

    pub(super) fn is_pinned(&self, address: u64, bytes: usize) -> bool {
        self.pinned_at(address).is_some_and(|(_, pinned)| pinned.holds(address, bytes))
    }

    /// Checks one end of a copy, and tells pinned memory from pageable.
    fn classify(&self, side: Side, bytes: usize) -> Result<Side> {
        match side {
            Side::Device(address) => self.require_range(address, bytes)?,
            Side::Host(memory) if self.pinned_at(memory.address()).is_some() => {
                return require(self.is_pinned(memory.address(), bytes), INVALID_VALUE).map(|()| Side::Pinned(memory));
            }
            Side::Host(ref memory) => require((1..address::SHARED).contains(&memory.address()), INVALID_VALUE)?,
            Side::Pinned(_) | Side::Staged(_) => {}
        }
        Ok(side)
    }

    pub(super) fn require_range(&self, address: u64, bytes: usize) -> Result<()> {
        require(self.holding(address, bytes).is_some(), INVALID_VALUE)
    }

    /// The buffer that an address is in or near, if work at this moment may use it. An error ends "an address ...".
    pub(super) fn usable(&mut self, address: u64, moment: &Moment) -> Result<&mut Buffer, &'static str> {
        let start = address::allocation_at(address);
        let was_made = address >= address::GLOBAL && address::of_allocation(self.made).is_none_or(|next| start < next);
        let missing = if was_made { "in memory that has been freed" } else { "that is not in device memory" };
        let allocation = self.allocations.get_mut(&start).ok_or(missing)?;
        if !allocation.allocated.precedes(&moment.after) {
            return Err("whose allocation is not ordered before this use");
        }
        if allocation.freed.as_ref().is_some_and(|freed| !moment.precedes(&freed.after)) {
            return Err("in memory that has been freed, with no wait for this use");
        }
        Ok(allocation.buffer.get_or_insert_with(|| Buffer::unwritten(allocation.size)))
    }

    /// Ends a free that was queued.
    pub(super) fn release(&mut self, start: u64, moment: &Moment) -> Result<()> {
        let is_ordered = self.allocations.remove(&start).is_some_and(|it| it.allocated.precedes(&moment.after));
        require(is_ordered, ILLEGAL_ADDRESS.because("a free that is not ordered after its allocation"))
    }
}

/// The heap, as one launch may use it.
pub(super) struct Lent<'a> {
    pub heap: &'a mut Heap,
    pub operation: &'a Operation,
}

impl Memory for Lent<'_> {
    fn open(&mut self, address: u64) -> Result<(u64, Buffer), &'static str> {
        if let Some((start, pinned)) = self.heap.pinned_at(address) {
            return Ok((start, Buffer::written(pinned.memory().read())));
        }
        let start = address::allocation_at(address);
        if self.heap.allocations.get(&start).is_some_and(|allocation| allocation.device != self.operation.device) {
            return Err("in another device's memory");
        }
        Ok((start, std::mem::take(self.heap.usable(address, &self.operation.moment)?)))
    }

    fn close(&mut self, start: u64, buffer: Buffer) {
        if let Some(allocation) = self.heap.allocations.get_mut(&start) {
            allocation.buffer = Some(buffer);
        } else if let Some(pinned) = self.heap.pinned.get(&start) {
            pinned.memory().write_changes(buffer.bytes());
        }
    }
}

impl Driver {
    pub(super) fn allocate(&mut self, device: Device, size: usize) -> Result<u64> {
        let context = &mut self.contexts[device.0];
        require(size > 0, INVALID_VALUE)?;
        require(size <= DEVICE_BYTES - context.allocated, OUT_OF_MEMORY)?;
        self.heap.add(device, size).inspect(|_| context.allocated += size)
    }

    pub(super) fn allocate_on(&mut self, stream: Handle, size: usize) -> Result<u64> {
        let Stream { device, capture, .. } = *self.stream(stream)?;
        // Graphs have no memory nodes here.
        require(has_pools() && capture.is_none(), NOT_SUPPORTED)?;
        self.forbid_during_capture()?;
        let start = self.allocate(device, size)?;
        let allocated = self.submit(stream, Work::Nothing)?;
        self.heap.allocations.entry(start).and_modify(|allocation| allocation.allocated = allocated);
        Ok(start)
    }

    /// Gives an allocation's size back to its device.
    fn disown(&mut self, start: u64) -> Result<()> {
        self.forbid_during_capture()?;
        let allocation = self.heap.allocations.get(&start).filter(|it| it.freed.is_none()).ok_or(INVALID_VALUE)?;
        let allocated = &mut self.contexts[allocation.device.0].allocated;
        *allocated = allocated.saturating_sub(allocation.size);
        Ok(())
    }

    /// A real driver may wait for the device here, but does not promise to.
    pub(super) fn free(&mut self, start: u64) -> Result<()> {
        self.current()?;
        self.disown(start)?;
        self.heap.allocations.remove(&start);
        Ok(())
    }

    pub(super) fn free_on(&mut self, stream: Handle, start: u64) -> Result<()> {
        let capture = self.stream(stream)?.capture;
        require(has_pools(), NOT_SUPPORTED)?;
        if let Some(graph) = capture {
            return Err(self.invalidate(graph, INVALID_VALUE));
        }
        self.disown(start)?;
        let freed = self.submit(stream, Work::Free(start))?;
        self.heap.allocations.entry(start).and_modify(|allocation| allocation.freed = Some(freed));
        Ok(())
    }

    pub(super) fn copy(&mut self, stream: Handle, to: Side, from: Side, bytes: usize) -> Result<()> {
        let is_captured = self.stream(stream)?.capture.is_some();
        if bytes == 0 {
            return Ok(());
        }
        let to = self.heap.classify(to, bytes)?;
        // Pageable memory is read before the call returns, and written before it returns.
        let waits = matches!(to, Side::Host(_));
        let from = match self.heap.classify(from, bytes)? {
            Side::Host(memory) if !is_captured => Side::Staged(memory.read()),
            other => other,
        };
        if waits && !is_captured {
            // Nothing may stay queued that would write the memory after a call that failed.
            self.forbid_during_capture()?;
        }
        self.submit(stream, Work::Copy { to, from, bytes })?;
        if waits { self.wait_for_stream(stream, false) } else { Ok(()) }
    }
}
