//! Remembers who last used each part of a buffer, to find races.
//!
//! A page has one stamp for each cell, and a cell is as large as the page's smallest access. So vector loads cost half a
//! byte for each byte, and only a kernel that moves single bytes pays eight.

use super::buffer::{ByteSet, all_bytes};
use super::order::{Stamp, Viewpoint};

const PAGE: usize = 1024;

#[derive(Default)]
pub(super) struct Shadow {
    pages: Vec<Page>,
}

/// Each list is empty until it is needed.
#[derive(Clone, Default)]
struct Page {
    /// The logarithm of a cell's size.
    cell_bits: Option<u32>,
    writes: Vec<Stamp>,
    /// Writes that an atomic has overwritten, and that others can still race with.
    displaced_writes: Vec<Stamp>,
    reads: Vec<Stamp>,
    /// Reads that are not ordered after those in `reads`. A writer can be only one of the two, though it may follow both.
    rival_reads: Vec<Stamp>,
}

/// The earlier of two accesses that race.
pub(super) struct Conflict {
    pub stamp: Stamp,
    pub wrote: bool,
}

impl Shadow {
    pub(super) fn reset(&mut self, bytes: usize) {
        self.pages.clear();
        self.pages.resize(bytes.div_ceil(PAGE), Page::default());
    }

    /// A block's third reader may take the second's place, or be forgotten. With `keeps_all` it is left to the caller
    /// instead, and the result says so.
    #[inline]
    pub(super) fn read(
        &mut self,
        offset: usize,
        bytes: usize,
        view: &Viewpoint,
        keeps_all: bool,
    ) -> Result<bool, Conflict> {
        let mut is_left_over = false;
        let page = &mut self.pages[offset / PAGE];
        let bits = page.fit(bytes);
        for cell in cells(offset, bytes, bits) {
            check(&page.writes, cell, true, view)?;
            check(&page.displaced_writes, cell, true, view)?;
            let read = stamp_at(&mut page.reads, cell, bits);
            if view.follows(*read) {
                *read = view.stamp;
                continue;
            }
            // A rival from far away is the less likely to be ordered with a later write.
            let rival = stamp_at(&mut page.rival_reads, cell, bits);
            if view.follows(*rival) {
                *rival = view.stamp;
            } else if keeps_all && view.is_of_this_block(*rival) {
                is_left_over = true;
            } else if !view.is_of_this_warp(*read) {
                *rival = view.stamp;
            }
        }
        Ok(is_left_over)
    }

    /// Two writes of the same value are no race, so only the bytes in `changed` can conflict with a write.
    #[inline]
    pub(super) fn write(
        &mut self,
        offset: usize,
        bytes: usize,
        changed: impl Fn() -> ByteSet,
        view: &Viewpoint,
    ) -> Result<(), Conflict> {
        let page = &mut self.pages[offset / PAGE];
        let bits = page.fit(bytes);
        for (at, cell) in cells(offset, bytes, bits).enumerate() {
            let earlier = check(&page.writes, cell, true, view).and(check(&page.displaced_writes, cell, true, view));
            if let Err(conflict) = earlier
                && changed() >> (at << bits) & all_bytes(1 << bits) != 0
            {
                return Err(conflict);
            }
            check(&page.reads, cell, false, view)?;
            check(&page.rival_reads, cell, false, view)?;
            let old = std::mem::replace(stamp_at(&mut page.writes, cell, bits), view.stamp);
            page.displace(old, cell, bits, view);
        }
        Ok(())
    }
}

impl Page {
    /// A plain write follows all earlier ones, and so stands for them. An atomic does not.
    #[inline]
    fn displace(&mut self, old: Stamp, cell: usize, bits: u32, view: &Viewpoint) {
        if !view.stamp.is_strong() {
            if let Some(displaced) = self.displaced_writes.get_mut(cell) {
                *displaced = Stamp::default();
            }
        } else if !old.is_none() {
            let displaced = stamp_at(&mut self.displaced_writes, cell, bits);
            if !old.is_strong() || (!view.follows(old) && view.follows(*displaced)) {
                *displaced = old;
            }
        }
    }

    /// Makes the cells no larger than an access, and gives their size's logarithm.
    #[inline]
    fn fit(&mut self, bytes: usize) -> u32 {
        match self.cell_bits {
            Some(bits) if bits <= bytes.ilog2() => bits,
            _ => self.split(bytes.ilog2()),
        }
    }

    #[cold]
    fn split(&mut self, bits: u32) -> u32 {
        let finer_by = self.cell_bits.replace(bits).map_or(0, |old| old - bits);
        for stamps in [&mut self.writes, &mut self.displaced_writes, &mut self.reads, &mut self.rival_reads] {
            *stamps = (0..stamps.len() << finer_by).map(|cell| stamps[cell >> finer_by]).collect();
        }
        bits
    }
}

fn cells(offset: usize, bytes: usize, bits: u32) -> std::ops::Range<usize> {
    (offset % PAGE) >> bits..(offset % PAGE + bytes) >> bits
}

#[inline]
fn check(stamps: &[Stamp], cell: usize, wrote: bool, view: &Viewpoint) -> Result<(), Conflict> {
    match stamps.get(cell) {
        Some(&stamp) if view.races_with(stamp) => Err(Conflict { stamp, wrote }),
        _ => Ok(()),
    }
}

#[inline]
fn stamp_at(stamps: &mut Vec<Stamp>, cell: usize, bits: u32) -> &mut Stamp {
    if stamps.is_empty() {
        *stamps = vec![Stamp::default(); PAGE >> bits];
    }
    &mut stamps[cell]
}
