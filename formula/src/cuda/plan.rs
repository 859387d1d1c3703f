//! How the threads of a launch share a sweep.
//!
//! A team of threads holds one row in its registers, so that each element is read once however many passes there are. It
//! goes through a few rows in turn, and keeps weights and sums over rows in registers too. A longer row is split into
//! segments, and then each pass is a launch of its own.

use opdock_sdk::DType;

use crate::call::Call;
use crate::graph::Op;
use crate::program::{Program, Variant};
use crate::sweep::Sweep;

pub const WARP: usize = 32;
pub const SECTOR_BYTES: usize = 32;
const PACK_BYTES: usize = 16;

/// With this many threads in a block, each may still have 128 registers.
const LARGEST_TEAM: usize = 512;

/// Enough loads in flight to keep the memory busy.
const USUAL_ELEMENTS: usize = 8;

/// All that a module's text depends on, beside the program.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub variant: Variant,
    pub dtype: DType,
    pub outer_rank: usize,
    pub inner_rank: usize,
    /// The threads of a team: a power of two.
    pub team: usize,
    /// The packs of a row that a thread holds, and the neighbouring elements in each.
    pub packs: usize,
    pub pack: usize,
    /// A pack may hang over an end of its row.
    pub is_ragged: bool,
    /// Rows start anywhere, so the first pack starts at the sector before.
    pub is_shifted: bool,
    pub is_split: bool,
    /// A sum over rows is left in scratch memory, since a group has several parts.
    pub has_parts: bool,
}

impl Layout {
    /// The columns that a team holds.
    pub fn span(&self) -> usize {
        self.team * self.packs * self.pack
    }

    /// Teams that are larger than a warp meet at barriers, so each has a block to itself.
    pub fn block(&self) -> usize {
        if self.team > WARP { self.team } else { 4 * WARP }
    }
}

pub struct Plan {
    pub layout: Layout,
    /// Of a group, and the rows in each.
    pub parts: usize,
    pub rows: usize,
    pub segments: usize,
}

impl Plan {
    pub fn new(call: &Call, sweep: &Sweep, program: &Program) -> Self {
        let wide = wide_arguments(program);
        let (pack, is_shifted) = packing(call, sweep, &wide);
        let reach = sweep.width() + if is_shifted { SECTOR_BYTES / call.dtype.size() - 1 } else { 0 };
        let packs_in_row = reach.div_ceil(pack).max(1);

        // Eight neighbouring packs are a cache line, which is best read at once.
        let threads = packs_in_row.div_ceil(USUAL_ELEMENTS / pack).max(packs_in_row.min(8));
        let mut team = threads.next_power_of_two().min(LARGEST_TEAM);
        let mut packs = packs_in_row.div_ceil(team);
        let most_elements = match wide.len() * call.dtype.size().div_ceil(4) {
            _ if program.passes <= 1 => USUAL_ELEMENTS,
            ..=2 => 32,
            3..=6 => 16,
            _ => USUAL_ELEMENTS,
        };
        let is_split = packs * pack > most_elements;
        if is_split {
            team = LARGEST_TEAM / 2;
            packs = USUAL_ELEMENTS / pack;
        }
        let segments = packs_in_row.div_ceil(team * packs);

        let has_sums = !sweep.variant.summed.is_empty();
        let rows = if has_sums {
            // The parts' sums cost a few percent of the traffic, and there is a bound on how many are joined.
            sweep.rows().div_ceil(1 << 14).max(32)
        } else if wide.iter().any(|&position| sweep.variant.steady.has(position)) {
            // Reading a weight less often is not worth leaving the device idle.
            (sweep.groups() * sweep.rows() * segments / 256).clamp(1, 16)
        } else {
            1
        };
        let rows = rows.min(sweep.rows()).max(1);
        let parts = sweep.rows().div_ceil(rows).max(1);
        let layout = Layout {
            variant: sweep.variant,
            dtype: call.dtype,
            outer_rank: sweep.outer.len(),
            inner_rank: sweep.inner.len(),
            team,
            packs,
            pack,
            is_ragged: is_shifted || !sweep.width().is_multiple_of(pack),
            is_shifted,
            is_split,
            has_parts: has_sums && parts > 1,
        };
        Self { layout, parts, rows, segments }
    }
}

/// The positions of the arguments that the program uses, and that vary along a row.
pub fn wide_arguments(program: &Program) -> Vec<usize> {
    let inputs = (0..program.nodes.len()).filter_map(|id| match program.nodes[id].op {
        Op::Input(position) => Some((position, id)),
        _ => None,
    });
    let outputs = program.outputs.iter().map(|output| (output.position, output.value));
    inputs.chain(outputs).filter(|&(_, id)| program.is_wide(id)).map(|(position, _)| position).collect()
}

/// How many elements one instruction can move, and whether that takes a shift.
fn packing(call: &Call, sweep: &Sweep, wide: &[usize]) -> (usize, bool) {
    let pack = PACK_BYTES / call.dtype.size();
    let strides = |position: usize| sweep.outer.iter().chain(&sweep.inner).map(move |axis| axis.strides[position]);
    let address = |position| call.address(position).addr();
    if sweep.width() < pack || wide.is_empty() || wide.iter().any(|&position| sweep.columns.strides[position] != 1) {
        return (1, false);
    }
    let is_aligned = |&position: &usize| {
        // The parts' sums are packed, so their rows are aligned only if the width is.
        let has_aligned_sums = !sweep.variant.summed.has(position) || sweep.width().is_multiple_of(pack);
        has_aligned_sums
            && address(position).is_multiple_of(PACK_BYTES)
            && strides(position).all(|stride| stride.unsigned_abs().is_multiple_of(pack))
    };
    if wide.iter().all(is_aligned) {
        return (pack, false);
    }
    let lies_like_first = |&position: &usize| {
        let is_held = sweep.variant.steady.has(position) || sweep.variant.summed.has(position);
        !is_held
            && address(position) % SECTOR_BYTES == address(wide[0]) % SECTOR_BYTES
            && strides(position).eq(strides(wide[0]))
    };
    if sweep.width() >= 8 * pack && wide.iter().all(lies_like_first) { (pack, true) } else { (1, false) }
}
