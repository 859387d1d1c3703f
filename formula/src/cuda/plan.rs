//! How the threads of a launch share a sweep.
//!
//! A team of threads holds one row, so that each element is read once however many passes there are. It goes through a few
//! rows in turn, and holds weights and sums over rows too. The rows of a group that one team takes are a part.

use opdock_sdk::prelude::*;

use super::stash::Stash;
use crate::call::Call;
use crate::program::{Program, Variant};
use crate::sweep::Sweep;

pub const WARP: usize = 32;
pub const SECTOR_BYTES: usize = 32;
const PACK_BYTES: usize = 16;
const LINE_BYTES: usize = 128;

/// With this many threads in a block, each may still have 128 registers.
const LARGEST_TEAM: usize = 512;

/// Enough loads in flight to keep the memory busy.
const USUAL_ELEMENTS: usize = 8;

/// Where a team holds its row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    Registers,
    /// Each pass is a loop over the row's segments.
    Shared,
    /// Each segment has a team of its own, and each pass is a launch that reads it again.
    Split,
}

/// All that a module's text depends on, beside the program.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub variant: Variant,
    pub dtype: DType,
    pub outer_rank: usize,
    pub inner_rank: usize,
    pub storage: Storage,
    /// The threads of a team: a power of two.
    pub team: usize,
    /// The packs of a segment that a thread takes, and the neighbouring elements in each.
    pub packs: usize,
    pub pack: usize,
    /// A pack may hang over an end of its row.
    pub is_ragged: bool,
    /// The rows of this argument start anywhere, so a team's first pack starts at the sector before.
    pub shifted_by: Option<usize>,
    /// A sum over rows is left in scratch memory, since a group has several parts.
    pub has_parts: bool,
}

impl Layout {
    /// The columns of a segment.
    pub fn span(&self) -> usize {
        self.team * self.packs * self.pack
    }

    /// Teams that are larger than a warp meet at barriers, so each has a block to itself.
    pub fn block(&self) -> usize {
        if self.team > WARP { self.team } else { 4 * WARP }
    }

    pub fn is_split(&self) -> bool {
        self.storage == Storage::Split
    }
}

pub struct Plan {
    pub layout: Layout,
    /// Of a group. The part `p` has the rows `p`, `p + parts` and so on.
    pub parts: usize,
    pub segments: usize,
    /// The length of each array of the [`Stash`], and the bytes of all.
    pub stash_columns: usize,
    pub stash_bytes: usize,
}

impl Plan {
    pub fn new(cx: &CudaContext, call: &Call, sweep: &Sweep, program: &Program) -> Self {
        let size = call.dtype.size();
        let wide = program.wide_arguments();
        let (pack, shifted_by) = packing(call, sweep, &wide);
        let reach = sweep.width() + if shifted_by.is_some() { SECTOR_BYTES / size - 1 } else { 0 };
        let packs_in_row = reach.div_ceil(pack).max(1);

        // A cache line is best read at once.
        let fewest_threads = packs_in_row.min(LINE_BYTES / (pack * size)).min(WARP);
        let threads = packs_in_row.div_ceil(USUAL_ELEMENTS / pack).max(fewest_threads);
        let team = threads.next_power_of_two().min(LARGEST_TEAM);
        let most_elements = match wide.len() * size.div_ceil(4) {
            _ if program.passes <= 1 => USUAL_ELEMENTS,
            ..=2 => 4 * USUAL_ELEMENTS,
            3..=4 => 2 * USUAL_ELEMENTS,
            _ => USUAL_ELEMENTS,
        };
        let stash_columns = reach.next_multiple_of(PACK_BYTES);
        let stash_bytes = || stash_columns.saturating_mul(Stash::new(program, sweep.variant, size).column_bytes());
        let packs = packs_in_row.div_ceil(team);
        let fits_in_registers = packs * pack <= most_elements;
        // As the shift changes, a column passes from thread to thread, and its weight and its sum must follow.
        let is_held = |&position: &usize| sweep.variant.steady.has(position) || sweep.variant.summed.has(position);
        let moves_held_values = shifted_by.is_some() && wide.iter().any(is_held);
        let wants_stash = if fits_in_registers { moves_held_values } else { program.passes > 1 };
        let has_stash = wants_stash && fits_in_shared_memory(cx, program, stash_bytes());
        let (storage, team, packs) = match (has_stash, fits_in_registers) {
            (false, true) => (Storage::Registers, team, packs),
            // A stash is one team's, so that must have its block to itself.
            (true, true) => {
                (Storage::Shared, team.max(2 * WARP), packs_in_row.div_ceil(team.max(2 * WARP)).min(USUAL_ELEMENTS))
            }
            (true, false) => (Storage::Shared, LARGEST_TEAM, (most_elements / 2).max(USUAL_ELEMENTS) / pack),
            (false, false) => (Storage::Split, LARGEST_TEAM / 2, USUAL_ELEMENTS / pack),
        };
        let shifted_by = shifted_by.filter(|_| has_stash || !wide.iter().any(is_held));

        let parts = parts(sweep, &wide, size);
        let layout = Layout {
            variant: sweep.variant,
            dtype: call.dtype,
            outer_rank: sweep.outer.len(),
            inner_rank: sweep.inner.len(),
            storage,
            team,
            packs,
            pack,
            is_ragged: pack > 1 && (shifted_by.is_some() || !sweep.width().is_multiple_of(pack)),
            shifted_by,
            has_parts: !sweep.variant.summed.is_empty() && parts > 1,
        };
        Self {
            layout,
            parts,
            segments: packs_in_row.div_ceil(team * packs),
            stash_columns,
            stash_bytes: if storage == Storage::Shared { stash_bytes() } else { 0 },
        }
    }
}

/// The shared memory in which the warps of a team leave their shares of each reduction.
pub fn exchange_bytes(reductions: usize) -> usize {
    reductions * WARP * size_of::<f64>()
}

fn fits_in_shared_memory(cx: &CudaContext, program: &Program, stash_bytes: usize) -> bool {
    const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: i32 = 97;
    let bytes = stash_bytes.saturating_add(exchange_bytes(program.reductions.len()));
    cx.attribute(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN).is_ok_and(|most| bytes <= most as usize)
}

/// Each part reads the weights and leaves its own sums, so it has enough rows for that to be about 5% of its traffic.
fn parts(sweep: &Sweep, wide: &[usize], size: usize) -> usize {
    const MOST_SUMMED_PARTS: usize = 1 << 14;
    let parts = if !sweep.variant.summed.is_empty() {
        // The sums of 16-bit elements are wider than those.
        (sweep.rows() / if size < 4 { 64 } else { 32 }).min(MOST_SUMMED_PARTS)
    } else if wide.iter().any(|&position| sweep.variant.steady.has(position)) {
        sweep.rows().div_ceil(16)
    } else {
        sweep.rows()
    };
    parts.max(1)
}

/// How many elements one instruction can move, and the argument by whose alignment rows are shifted.
fn packing(call: &Call, sweep: &Sweep, wide: &[usize]) -> (usize, Option<usize>) {
    let Variant { steady, summed, .. } = sweep.variant;
    let pack = PACK_BYTES / call.dtype.size();
    let strides = |position: usize| sweep.outer.iter().chain(&sweep.inner).map(move |axis| axis.strides[position]);
    let address = |position| call.address(position).addr();
    if sweep.width() < pack || wide.is_empty() || wide.iter().any(|&position| sweep.columns.strides[position] != 1) {
        return (1, None);
    }
    let is_aligned = |&position: &usize| {
        // The parts' sums are packed, so their rows are aligned only if the width is.
        let has_aligned_sums = !summed.has(position) || sweep.width().is_multiple_of(pack);
        has_aligned_sums
            && address(position).is_multiple_of(PACK_BYTES)
            && strides(position).all(|stride| stride.unsigned_abs().is_multiple_of(pack))
    };
    if wide.iter().all(is_aligned) {
        return (pack, None);
    }

    let is_streamed = |&position: &usize| !steady.has(position) && !summed.has(position);
    // Shifted packs are aligned only if a row starts equally far into a sector in every tensor.
    let lies_like_first = |&position: &usize| {
        is_streamed(&position)
            && address(position) % SECTOR_BYTES == address(wide[0]) % SECTOR_BYTES
            && strides(position).eq(strides(wide[0]))
    };
    // Each element of a pack that hangs over an end is a request of its own, which only a long row makes up for.
    let is_long = sweep.width() >= 32 * pack * pack;
    if is_long && wide.iter().all(lies_like_first) {
        return (pack, Some(wide[0]));
    }
    let streamed = wide.iter().copied().find(is_streamed);
    (1, streamed.filter(|_| sweep.width() > WARP))
}
