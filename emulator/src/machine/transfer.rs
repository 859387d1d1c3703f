//! A warp's loads, stores and atomics.

use super::Running;
use super::access::{Access, from_bytes};
use super::buffer::{ByteSet, all_bytes};
use super::execute::STEPS_OF_A_SYNCHRONIZATION;
use super::values::Undefined;
use crate::fault::Result;
use crate::program::{Address, Atomic, MAX_ACCESS, Reach, Transfer, Update};
use crate::registers::{Lanes, each};

/// Has room to write all of a `u64` at the place of an access's last element.
type Bytes = [u8; MAX_ACCESS + 8];

impl Running<'_, '_> {
    pub(super) fn require_address(&mut self, address: &Address, lanes: Lanes) {
        self.require_defined(address.base, address.mask, lanes, "makes an address of");
    }

    pub(super) fn load(&mut self, transfer: &Transfer, lanes: Lanes) -> Result<()> {
        let Transfer { address, ty, registers, semantics } = transfer;
        self.require_address(address, lanes);
        self.acquire(semantics.is_strong);
        let size = ty.bytes();
        let mut bytes: Bytes = [0; _];
        for lane in each(lanes) {
            let access =
                Access { is_strong: semantics.is_strong, ..self.access(address, lane, size * registers.len()) };
            let written = self.read(access, &mut bytes)?;
            for (at, &register) in registers.iter().enumerate() {
                self.receive(register, *ty, &bytes[at * size..], written >> (at * size), access);
            }
        }
        self.finish_request();
        Ok(())
    }

    pub(super) fn store(&mut self, transfer: &Transfer, lanes: Lanes) -> Result<()> {
        let Transfer { address, ty, registers, semantics } = transfer;
        self.require_address(address, lanes);
        self.release(semantics.releases, lanes);
        let size = ty.bytes();
        let mut bytes: Bytes = [0; _];
        for lane in each(lanes) {
            let access =
                Access { is_strong: semantics.is_strong, ..self.access(address, lane, size * registers.len()) };
            let mut defined = 0;
            let mut origin = None;
            for (at, &register) in registers.iter().enumerate() {
                bytes[at * size..][..8].copy_from_slice(&self.warp.values.get(register, lane).to_le_bytes());
                let undefined = self.warp.values.undefined(register, lane, ty.mask());
                defined |= (undefined.map_or(ByteSet::MAX, Undefined::written_bytes) & all_bytes(size)) << (at * size);
                origin = origin.or(undefined.map(|it| it.origin));
            }
            // An undefined value may be put aside, but may not become a result.
            if let Some(origin) = origin.filter(|_| self.must_be_defined(access, defined)) {
                self.suspect_use(origin, lane, "stores");
            }
            self.write(access, &bytes, defined)?;
        }
        self.finish_request();
        Ok(())
    }

    pub(super) fn atomic(&mut self, atomic: &Atomic, lanes: Lanes) -> Result<()> {
        let Atomic { address, ty, semantics, update, results, operands } = atomic;
        self.require_address(address, lanes);
        let expected = if let Update::ExchangeIf(expected) = update { &expected[..] } else { &[] };
        for &operand in operands.iter().chain(expected) {
            self.require_defined(operand, ty.mask(), lanes, "stores");
        }
        self.release(semantics.releases, lanes);
        self.acquire(!results.is_empty());
        let size = ty.bytes();
        let mut old: Bytes = [0; _];
        let mut new: Bytes = [0; _];
        for lane in each(lanes) {
            let access = Access { is_strong: true, ..self.access(address, lane, size * operands.len()) };
            let written = self.peek(access, &mut old)?;
            if written != all_bytes(access.bytes) && !matches!(update, Update::Exchange) {
                self.suspect_read(access);
            }
            let before = |at: usize| ty.extend(from_bytes(&old[at * size..][..size]));
            let value = |register| self.warp.values.get(register, lane);
            let is_expected = expected.iter().enumerate().all(|(at, &it)| ty.extend(value(it)) == before(at));
            for (at, &operand) in operands.iter().enumerate() {
                let after = match update {
                    Update::Combine(combine) => combine(before(at), value(operand), access.is_global()),
                    _ if is_expected => value(operand),
                    _ => before(at),
                };
                new[at * size..][..8].copy_from_slice(&after.to_le_bytes());
            }
            for (at, &result) in results.iter().enumerate() {
                self.receive(result, *ty, &old[at * size..], written >> (at * size), access);
            }
            self.write(access, &new, all_bytes(access.bytes))?;
        }
        self.finish_request();
        Ok(())
    }

    pub(super) fn release(&mut self, reach: Option<Reach>, lanes: Lanes) {
        if let Some(reach) = reach {
            self.grid.steps += STEPS_OF_A_SYNCHRONIZATION;
            self.grid.order.release(reach, &self.block.order, &self.warp.order, lanes);
        }
    }

    fn acquire(&mut self, is_strong_read: bool) {
        if is_strong_read {
            self.warp.order.acquired_at = self.grid.order.now();
            self.warp.polls = self.warp.polls.saturating_add(1);
        }
    }
}
