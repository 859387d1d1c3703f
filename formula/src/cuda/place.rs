//! Writes how a thread finds its place in the sweep, and the addresses of its rows.

use std::ops::Range;

use super::access::{Row, Space};
use super::plan::{Layout, SECTOR_BYTES};
use super::stash::Array;
use super::text::{Kind, Register, Text, compute};
use super::words::Word;

/// Where a thread is. All but the predicates have 64 bits.
pub struct Place {
    layout: Layout,
    /// Its number in its team.
    pub lane: Register,
    pub is_first_lane: Register,
    /// Its team has work. The others stay, since a shuffle needs the whole warp.
    pub is_live: Register,
    pub part: Register,
    pub segment: Register,
    pub first_column: Register,
    group: Register,
    /// Its group's index along each outer axis.
    pub outer: Vec<Register>,
}

/// The row that a team is at.
pub struct Turn {
    pub is_active: Register,
    /// Among the rows of all groups.
    pub number: Register,
    /// Its index along each axis.
    pub indices: Vec<Register>,
}

impl Place {
    pub fn new(text: &mut Text, layout: Layout) -> Self {
        let [block, thread] = ["%ctaid.x", "%tid.x"].map(|special| text.special(special));
        let thread = compute!(text, Kind::B64, "mad.lo.u64", "{block}, {}, {thread}", layout.block());
        let lane = compute!(text, Kind::B64, "and.b64", "{thread}, {}", layout.team - 1);
        let is_first_lane = compute!(text, Kind::Predicate, "setp.eq.u64", "{lane}, 0");
        let team = compute!(text, Kind::B64, "shr.u64", "{thread}, {}", layout.team.ilog2());
        let zero = compute!(text, Kind::B64, "mov.u64", "0");
        let teams = text.word(Word::Teams);
        let is_live = compute!(text, Kind::Predicate, "setp.lt.u64", "{team}, {teams}");

        let (rest, segment) = if layout.is_split() { divide(text, team, Word::Segments) } else { (team, zero) };
        let (group, part) = if layout.outer_rank > 0 { divide(text, rest, Word::Parts) } else { (zero, rest) };
        let in_segment = compute!(text, Kind::B64, "mul.lo.u64", "{lane}, {}", layout.pack);
        let first_column = compute!(text, Kind::B64, "mad.lo.u64", "{segment}, {}, {in_segment}", layout.span());
        let outer = indices(text, group, 0..layout.outer_rank);
        Self { layout, lane, is_first_lane, is_live, part, segment, first_column, group, outer }
    }

    pub fn turn(&self, text: &mut Text, row: Register) -> Turn {
        let Layout { outer_rank, inner_rank, .. } = self.layout;
        let rows = text.word(Word::RowsInGroup);
        let exists = compute!(text, Kind::Predicate, "setp.lt.u64", "{row}, {rows}");
        let is_active = compute!(text, Kind::Predicate, "and.pred", "{exists}, {}", self.is_live);
        let number = compute!(text, Kind::B64, "mad.lo.u64", "{}, {rows}, {row}", self.group);
        let indices = [self.outer.clone(), indices(text, row, outer_rank..outer_rank + inner_rank)].concat();
        Turn { is_active, number, indices }
    }

    /// How many columns before the start of this row the team's first pack starts.
    pub fn shift(&self, text: &mut Text, turn: &Turn) -> Option<Register> {
        let Row { address, size, .. } = self.row(text, self.layout.shifted_by?, &turn.indices);
        let bytes = compute!(text, Kind::B64, "and.b64", "{address}, {}", SECTOR_BYTES - 1);
        Some(compute!(text, Kind::B64, "shr.u64", "{bytes}, {}", size.ilog2()))
    }

    /// An argument's row, from its index along the first few axes.
    pub fn row(&self, text: &mut Text, position: usize, indices: &[Register]) -> Row {
        let mut address = global_address(text, Word::Address(position));
        for (axis, index) in indices.iter().enumerate() {
            let stride = text.word(Word::Stride(position, axis));
            address = compute!(text, Kind::B64, "mad.lo.s64", "{index}, {stride}, {address}");
        }
        let step = (self.layout.pack == 1).then(|| text.word(Word::Step(position)));
        Row { space: Space::Global, address, step, size: self.layout.dtype.size() }
    }

    /// Where the team leaves its share of an output that is a sum over rows.
    pub fn row_of_part(&self, text: &mut Text, position: usize) -> Row {
        let parts = text.word(Word::Parts);
        let mut index = compute!(text, Kind::B64, "mad.lo.u64", "{}, {parts}, {}", self.group, self.part);
        if self.layout.variant.wide.has(position) {
            let width = text.word(Word::Width);
            index = compute!(text, Kind::B64, "mul.lo.u64", "{index}, {width}");
        }
        let address = scratch(text, Word::Address(position), index);
        Row { space: Space::Global, address, step: None, size: text.float_size() }
    }

    /// Where rows are moved in packs, it has their `shift`, so that its packs are aligned too.
    pub fn stashed_row(&self, text: &mut Text, Array { before, size, .. }: Array, shift: Option<Register>) -> Row {
        let stash = text.special("stash");
        let columns = text.word(Word::StashColumns);
        let mut address = compute!(text, Kind::B64, "mad.lo.u64", "{columns}, {before}, {stash}");
        if let Some(shift) = shift.filter(|_| self.layout.pack > 1) {
            address = compute!(text, Kind::B64, "mad.lo.u64", "{shift}, {size}, {address}");
        }
        Row { space: Space::Shared, address, step: None, size }
    }
}

/// The address of the value with this index in some scratch memory, which holds the type that is computed in.
pub fn scratch(text: &mut Text, start: Word, index: Register) -> Register {
    let start = global_address(text, start);
    let size = text.float_size();
    compute!(text, Kind::B64, "mad.lo.u64", "{index}, {size}, {start}")
}

fn global_address(text: &mut Text, word: Word) -> Register {
    let generic = text.word(word);
    compute!(text, Kind::B64, "cvta.to.global.u64", "{generic}")
}

/// The quotient and the remainder.
fn divide(text: &mut Text, number: Register, divisor: Word) -> (Register, Register) {
    let divisor = text.word(divisor);
    let quotient = compute!(text, Kind::B64, "div.u64", "{number}, {divisor}");
    let product = compute!(text, Kind::B64, "mul.lo.u64", "{quotient}, {divisor}");
    (quotient, compute!(text, Kind::B64, "sub.u64", "{number}, {product}"))
}

/// From a row-major index along some axes, the index along each.
fn indices(text: &mut Text, mut index: Register, axes: Range<usize>) -> Vec<Register> {
    let mut indices = Vec::new();
    for axis in axes.clone().skip(1).rev() {
        let (rest, own) = divide(text, index, Word::Size(axis));
        indices.insert(0, own);
        index = rest;
    }
    if !axes.is_empty() {
        indices.insert(0, index);
    }
    indices
}
