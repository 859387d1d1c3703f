//! `cp.async`. A copy lands only when its thread waits for it, and until then its destination counts as unwritten.

use super::Running;
use super::access::Access;
use super::buffer::{ByteSet, POISON, all_bytes};
use crate::fault::{Fault, FaultKind, Result};
use crate::program::{CopyAsync, Extent};
use crate::registers::{Lanes, WARP, each};

const MAX_BYTES: usize = 16;
/// A warp's copies in flight can fill shared memory no more than once.
const MAX_PENDING: usize = 1 << 16;

struct Pending {
    to: Access,
    bytes: [u8; MAX_BYTES],
    defined: ByteSet,
    group: u64,
}

#[derive(Default)]
pub(super) struct Copies {
    pending: Vec<Pending>,
    /// For each lane, the number of its open group.
    groups: [u64; WARP],
}

impl Copies {
    pub(super) fn commit(&mut self, lanes: Lanes) {
        each(lanes).for_each(|lane| self.groups[lane] += 1);
    }
}

impl Running<'_, '_> {
    pub(super) fn start_copies(&mut self, copy: &CopyAsync, lanes: Lanes) -> Result<()> {
        self.require_address(&copy.to, lanes);
        match copy.extent {
            Extent::Bytes(count) => self.require_defined(count, u32::MAX.into(), lanes, "takes a size from"),
            Extent::NothingIf(skips) => self.require_defined(skips.register, 1, lanes, "branches on"),
        }
        for lane in each(lanes) {
            let wanted = match copy.extent {
                Extent::Bytes(count) => self.warp.values.get(count, lane) as u32 as usize,
                Extent::NothingIf(skips) => copy.bytes * (!self.warp.values.holding(skips) >> lane & 1) as usize,
            };
            if wanted > copy.bytes || self.warp.copies.pending.len() == MAX_PENDING {
                let detail = format!("a cp.async of {wanted} bytes into {}, or too many with no wait", copy.bytes);
                return Err(self.blame(lane, Fault::new(FaultKind::OutOfBounds, detail)));
            }
            if wanted > 0 {
                self.require_address(&copy.from, 1 << lane);
            }
            let (bytes, defined) = self.read_part(self.access(&copy.from, lane, copy.bytes), wanted)?;
            let to = self.access(&copy.to, lane, copy.bytes);
            self.write(to, &[POISON; MAX_BYTES], 0)?;
            self.warp.copies.pending.push(Pending { to, bytes, defined, group: self.warp.copies.groups[lane] });
        }
        self.finish_request();
        Ok(())
    }

    /// The first bytes of an access, and then zeros. It also gives which of them have values.
    fn read_part(&mut self, whole: Access, wanted: usize) -> Result<([u8; MAX_BYTES], ByteSet)> {
        if wanted > 0 && !whole.address.is_multiple_of(whole.bytes as u64) {
            // Finds the memory that the report is about.
            self.peek(Access { bytes: 1, ..whole }, &mut [0])?;
            return Err(self.bad_access(FaultKind::Misaligned, whole, ""));
        }
        let mut bytes = [0; MAX_BYTES];
        let mut defined = all_bytes(whole.bytes) & !all_bytes(wanted);
        let mut done = 0;
        while done < wanted {
            let part = Access { address: whole.address + done as u64, bytes: 1 << (wanted - done).ilog2(), ..whole };
            defined |= self.read(part, &mut bytes[done..])? << done;
            done += part.bytes;
        }
        Ok((bytes, defined))
    }

    pub(super) fn wait_for_copies(&mut self, pending_groups: u64, commits: bool, lanes: Lanes) -> Result<()> {
        if commits {
            self.warp.copies.commit(lanes);
        }
        for copy in std::mem::take(&mut self.warp.copies.pending) {
            let lane = copy.to.lane;
            if lanes >> lane & 1 == 1 && self.warp.copies.groups[lane] - copy.group > pending_groups {
                self.write(copy.to, &copy.bytes, copy.defined)?;
            } else {
                self.warp.copies.pending.push(copy);
            }
        }
        // They were counted when they were started.
        self.grid.request.clear();
        Ok(())
    }
}
