//! One lane's read or write, with all of its checks.

use super::Running;
use super::buffer::{Buffer, ByteSet, all_bytes};
use super::global::Watched;
use super::order::{Stamp, Viewpoint};
use super::values::{Origin, Undefined};
use crate::address;
use crate::fault::{FaultKind, Result};
use crate::program::{Address, Region};
use crate::ptx::{Space, Type};
use crate::registers::Register;

#[derive(Clone, Copy)]
pub(super) struct Access {
    pub lane: usize,
    /// A generic one.
    pub address: u64,
    pub space: Space,
    /// A power of two.
    pub bytes: usize,
    pub writes: bool,
    pub is_strong: bool,
}

impl Access {
    pub(super) fn is_global(&self) -> bool {
        matches!(address::window(self.address), 0 | address::GLOBAL)
    }
}

/// A buffer, by its number among those of its kind.
#[derive(Clone, Copy)]
enum Holder {
    Global(usize),
    Shared(usize),
    Frame(usize),
    Parameter(usize),
}

#[inline]
pub(super) fn from_bytes(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)),
    }
}

impl Running<'_, '_> {
    /// A lane's plain read at an instruction's address.
    #[inline]
    pub(super) fn access(&self, address: &Address, lane: usize, bytes: usize) -> Access {
        let within = self.warp.values.get(address.base, lane).wrapping_add(address.offset) & address.mask;
        let generic = if address.space == Space::Shared { address::SHARED.wrapping_add(within) } else { within };
        Access { lane, address: generic, space: address.space, bytes, writes: false, is_strong: false }
    }

    /// Whether an access with some undefined bits is a fault in itself, given which of its bytes have values. Only
    /// global memory that is no tensor can hold structs, and so padding.
    #[cold]
    pub(super) fn must_be_defined(&self, access: Access, defined: ByteSet) -> bool {
        access.is_global() && (defined == 0 || self.grid.launch.tensor_at(access.address).is_some())
    }

    /// Gives which bytes were written.
    #[inline]
    pub(super) fn read(&mut self, access: Access, into: &mut [u8]) -> Result<ByteSet> {
        let written = self.peek(access, into)?;
        if written != all_bytes(access.bytes) && self.must_be_defined(access, written) {
            self.suspect_read(access);
        }
        Ok(written)
    }

    /// As [`Self::read`], for what may be unwritten anywhere.
    #[inline]
    pub(super) fn peek(&mut self, access: Access, into: &mut [u8]) -> Result<ByteSet> {
        let (holder, offset) = self.locate(access)?;
        let keeps_all = self.grid.program.meets_in_parts;
        if let Some((watched, view)) = self.watch(holder, access, offset) {
            let stamp = view.stamp;
            match watched.shadow.read(offset, access.bytes, &view, keeps_all) {
                Ok(false) => {}
                Ok(true) => self.block.readers.add(access.address, access.bytes, stamp),
                Err(conflict) => return Err(self.race(access, &conflict)),
            }
        }
        let buffer = self.buffer(holder, access.lane);
        into[..access.bytes].copy_from_slice(&buffer.bytes()[offset..offset + access.bytes]);
        Ok(buffer.written_at(offset, access.bytes))
    }

    #[inline]
    pub(super) fn write(&mut self, access: Access, from: &[u8], defined: ByteSet) -> Result<()> {
        let access = Access { writes: true, ..access };
        let from = &from[..access.bytes];
        let (holder, offset) = self.locate(access)?;
        if let Holder::Frame(depth) = holder {
            self.warp.stacks[access.lane][depth].locals.write(offset, from, defined);
        } else if let Some((Watched { buffer, shadow }, view)) = self.watch(holder, access, offset) {
            let old = &buffer.bytes()[offset..];
            let changed = || (0..from.len()).fold(0, |set, at| set | ByteSet::from(old[at] != from[at]) << at);
            if let Err(conflict) = shadow.write(offset, access.bytes, changed, &view) {
                return Err(self.race(access, &conflict));
            }
            buffer.write(offset, from, defined);
            self.warp.last_write[access.lane] = Some(self.at as u32);
            if !self.block.readers.is_empty() {
                return self.check_further_readers(access);
            }
        }
        Ok(())
    }

    #[cold]
    fn check_further_readers(&self, access: Access) -> Result<()> {
        let stamp = self.stamp(access);
        let view =
            Viewpoint { grid: &self.grid.order, block: &self.block.order, warp: &self.warp.order, stamp, writes: true };
        let conflict = self.block.readers.conflict(access.address, access.bytes, &view);
        conflict.map_or(Ok(()), |conflict| Err(self.race(access, &conflict)))
    }

    #[inline]
    fn stamp(&self, access: Access) -> Stamp {
        Stamp::new(self.grid.order.now(), self.at, self.warp.thread(access.lane), access.is_strong)
    }

    /// For a value that an access found unwritten.
    pub(super) fn origin(&self, access: Access) -> Origin {
        Origin::Read { instruction: self.at, address: access.address }
    }

    /// Sets a register to one value of an access, of which these bytes are written.
    #[inline]
    pub(super) fn receive(&mut self, register: Register, ty: Type, bytes: &[u8], written: ByteSet, access: Access) {
        self.warp.values.set(register, access.lane, ty.extend(from_bytes(&bytes[..ty.bytes()])));
        if !written & all_bytes(ty.bytes()) != 0 {
            let undefined = Undefined { bits: ty.extend(Undefined::bits_beside(written)), origin: self.origin(access) };
            self.warp.values.spoil_bits(register, access.lane, undefined);
        }
    }

    /// Ends one instruction's accesses.
    pub(super) fn finish_request(&mut self) {
        self.grid.request.finish(&mut self.grid.traffic);
    }

    #[inline]
    fn locate(&mut self, access: Access) -> Result<(Holder, usize)> {
        self.grid.steps += 1;
        let (number, offset) = address::variable_at(access.address);
        let fits = |bytes: usize| usize::try_from(offset).ok().filter(|offset| offset + access.bytes <= bytes);
        // From the variable's own start, which is skewed.
        let fits_in = |region: &Region| fits(region.skew() + region.bytes.len())?.checked_sub(region.skew());
        let window = address::window(access.address);
        let depth = ((access.address - window) >> address::DEPTH_SHIFT) as usize;
        let found = match (window, access.space) {
            (0 | address::GLOBAL, Space::Generic | Space::Global | Space::Constant) => self.locate_global(access)?,
            (address::SHARED, Space::Generic | Space::Shared) if depth == 0 => {
                let variable = self.block.shared.get(number).zip(self.grid.program.shared.get(number));
                let at = variable.and_then(|(memory, region)| {
                    fits(memory.buffer.bytes().len()).filter(|&at| at >= region.bytes.start)
                });
                at.map(|at| (Holder::Shared(number), at))
            }
            (address::LOCAL, Space::Generic | Space::Local | Space::Parameter) => {
                let frame = self.warp.stacks[access.lane].get(depth);
                match frame.zip(self.grid.program.locals.get(number)) {
                    Some((frame, (owner, region))) if frame.routine == *owner => {
                        fits_in(region).map(|at| (Holder::Frame(depth), region.bytes.start + at))
                    }
                    _ => None,
                }
            }
            (address::PARAMETERS, Space::Generic | Space::Parameter) if !access.writes => {
                let argument = self.grid.launch.arguments.get(number);
                argument.and_then(|argument| fits(argument.bytes().len())).map(|at| (Holder::Parameter(number), at))
            }
            _ => return Err(self.stray(access, "of another state space, or of none")),
        };
        match found {
            None => Err(self.bad_access(FaultKind::OutOfBounds, access, "")),
            Some((_, offset)) if offset & (access.bytes - 1) != 0 => {
                Err(self.bad_access(FaultKind::Misaligned, access, ""))
            }
            Some(found) => Ok(found),
        }
    }

    #[inline]
    fn locate_global(&mut self, access: Access) -> Result<Option<(Holder, usize)>> {
        let number = self.grid.global.find(access.address).map_err(|why| self.stray(access, why))?;
        let opened = &self.grid.global.opened[number];
        let end = access.address.saturating_add(access.bytes as u64);
        let is_inside = opened.bounds.iter().any(|bounds| bounds.start <= access.address && end <= bounds.end);
        if is_inside && access.writes && !opened.may_write(access.address, self.grid.launch) {
            return Err(self.bad_access(FaultKind::OutOfBounds, access, " and is only to be read"));
        }
        Ok(is_inside.then(|| (Holder::Global(number), (access.address - opened.start) as usize)))
    }

    /// Counts an access to memory that other threads can reach, and gives what is needed to look for a race on it.
    #[inline]
    fn watch(&mut self, holder: Holder, access: Access, offset: usize) -> Option<(&mut Watched, Viewpoint<'_>)> {
        let stamp = self.stamp(access);
        let watched = match holder {
            Holder::Global(number) if access.space != Space::Constant => {
                self.grid.request.add_global(access.address, access.writes);
                let opened = &mut self.grid.global.opened[number];
                let touched = if access.writes { &mut opened.written } else { &mut opened.read };
                if touched.add(offset) {
                    self.grid.note_progress();
                }
                let opened = &mut self.grid.global.opened[number];
                if opened.is_read_only {
                    return None;
                }
                &mut opened.memory
            }
            Holder::Shared(number) => {
                self.grid.request.add_shared(access.lane, access.address, access.bytes);
                &mut self.block.shared[number]
            }
            _ => return None,
        };
        Some((
            watched,
            Viewpoint {
                grid: &self.grid.order,
                block: &self.block.order,
                warp: &self.warp.order,
                stamp,
                writes: access.writes,
            },
        ))
    }

    #[inline]
    fn buffer(&self, holder: Holder, lane: usize) -> &Buffer {
        match holder {
            Holder::Global(number) => &self.grid.global.opened[number].memory.buffer,
            Holder::Shared(number) => &self.block.shared[number].buffer,
            Holder::Frame(depth) => &self.warp.stacks[lane][depth].locals,
            Holder::Parameter(number) => &self.grid.launch.arguments[number],
        }
    }
}
