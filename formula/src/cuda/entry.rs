//! Writes the kernel for some passes of a program.

use std::ops::Range;

use super::access::{Columns, Row, load_one};
use super::plan::{Layout, SECTOR_BYTES, WARP, wide_arguments};
use super::text::{Kind, Register, Text, compute, emit};
use super::words::{MOST_WORDS, Word, room_for};
use crate::graph::{Id, Op, needed};
use crate::program::{Output, Program};

/// One kernel of a module.
pub struct Entry {
    pub name: String,
    pub passes: Range<usize>,
    pub words: Vec<Word>,
}

/// Returns its text too, and whether that calls the math library.
pub fn write(program: &Program, layout: Layout, name: String, passes: Range<usize>) -> (Entry, String, bool) {
    let mut writer = Writer {
        program,
        layout,
        text: Text::new(layout.dtype),
        entry: Entry { name, passes, words: Vec::new() },
        values: vec![Vec::new(); program.nodes.len()],
    };
    writer.body();
    let Writer { text, entry, .. } = writer;
    let bytes = 8 * room_for(entry.words.len());
    let head = format!("{}(.param .align 8 .b8 words[{bytes}])\n.maxntid {}, 1, 1", entry.name, layout.block());
    let calls_math = text.calls_math;
    (entry, text.entry(&head), calls_math)
}

/// Where a thread is in the sweep. All but the predicates have 64 bits.
struct Place {
    /// Its number in its team.
    lane: Register,
    is_first_lane: Register,
    /// Its team has work. The others stay, since a shuffle needs the whole warp.
    is_live: Register,
    group: Register,
    part: Register,
    segment: Register,
    first_column: Register,
    /// Its group's index along each outer axis.
    outer: Vec<Register>,
}

/// The row that a team is at.
struct Turn {
    is_active: Register,
    /// Among the rows of all groups.
    number: Register,
    /// Its index along each axis.
    indices: Vec<Register>,
}

struct Writer<'a> {
    program: &'a Program,
    layout: Layout,
    text: Text,
    entry: Entry,
    /// For each node that has been computed, its one register or one for each element.
    values: Vec<Vec<Register>>,
}

impl Writer<'_> {
    fn body(&mut self) {
        let Self { program, layout, .. } = *self;
        let passes = self.entry.passes.clone();
        let reductions: Vec<_> = passes.clone().flat_map(|pass| program.reductions_in(pass)).collect();
        let outputs: Vec<_> = passes.flat_map(|pass| program.outputs_in(pass)).collect();
        let roots = reductions.iter().map(|&(_, id)| id).chain(outputs.iter().map(|output| output.value));
        let is_known = |id: Id| program.nodes[id].op.reduces() && program.depths[id] <= self.entry.passes.start;
        let ids = needed(&program.nodes, roots, is_known);
        let has_barriers = layout.team > WARP && !reductions.is_empty();
        if has_barriers {
            emit!(self.text, ".shared .align 8 .b8 shares[{}]", 8 * WARP * program.reductions.len());
        }

        let place = self.place();
        let width = self.word(Word::Width);
        let held = Columns::new(&mut self.text, layout, place.first_column, width, place.is_live);
        for &id in &ids {
            if let Op::Input(position) = program.nodes[id].op
                && layout.variant.steady.has(position)
            {
                self.values[id] = self.load(id, position, &place.outer, &held, place.is_live);
            }
        }
        let zeros = |output: &Output| {
            let count = if program.is_wide(output.value) { held.exists.len() } else { 1 };
            layout.variant.summed.has(output.position).then(|| (0..count).map(|_| self.text.number(0.0)).collect())
        };
        let sums: Vec<Option<Vec<Register>>> = outputs.iter().map(zeros).collect();

        // All teams take equally many turns, so that a warp never diverges.
        let turns = self.word(Word::RowsInPart);
        let row = compute!(self.text, Kind::B64, "mul.lo.u64", "{}, {turns}", place.part);
        let end = compute!(self.text, Kind::B64, "add.u64", "{row}, {turns}");
        self.text.label("$next_row");
        let turn = self.turn(&place, row);
        let first_column = self.shifted(place.first_column, &turn);
        let columns = Columns::new(&mut self.text, layout, first_column, width, turn.is_active);
        for &id in &ids {
            if self.values[id].is_empty() {
                self.values[id] = self.evaluate(id, &place, &turn, &columns);
            }
        }
        for (&output, sums) in outputs.iter().zip(&sums) {
            let values = self.values[output.value].clone();
            match sums {
                Some(sums) => self.accumulate(sums, &values, turn.is_active),
                None => {
                    let row = self.row(output.position, &turn.indices);
                    self.store(output, row, &values, &columns, [turn.is_active, place.is_first_lane]);
                }
            }
        }
        if has_barriers {
            // The next row must not overwrite a share that a slow warp has yet to read.
            emit!(self.text, "bar.sync 0");
        }
        emit!(self.text, "add.u64 {row}, {row}, 1");
        let goes_on = compute!(self.text, Kind::Predicate, "setp.lt.u64", "{row}, {end}");
        emit!(self.text, "@{goes_on} bra.uni $next_row");

        for (&output, sums) in outputs.iter().zip(&sums) {
            let Some(sums) = sums else { continue };
            let row = if layout.has_parts {
                self.row_of_part(output, &place)
            } else {
                self.row(output.position, &place.outer)
            };
            self.store(output, row, sums, &held, [place.is_live, place.is_first_lane]);
        }
    }

    fn offset_of(&mut self, word: Word) -> usize {
        let words = &mut self.entry.words;
        if !words.contains(&word) {
            words.push(word);
        }
        8 * words.iter().take_while(|&&own| own != word).count()
    }

    fn word(&mut self, word: Word) -> Register {
        let offset = self.offset_of(word);
        compute!(self.text, Kind::B64, "ld.param.u64", "[words+{offset}]")
    }

    fn address(&mut self, word: Word) -> Register {
        let generic = self.word(word);
        compute!(self.text, Kind::B64, "cvta.to.global.u64", "{generic}")
    }

    /// The quotient and the remainder.
    fn divide(&mut self, number: Register, divisor: Word) -> (Register, Register) {
        let divisor = self.word(divisor);
        let quotient = compute!(self.text, Kind::B64, "div.u64", "{number}, {divisor}");
        let product = compute!(self.text, Kind::B64, "mul.lo.u64", "{quotient}, {divisor}");
        (quotient, compute!(self.text, Kind::B64, "sub.u64", "{number}, {product}"))
    }

    /// From a row-major index along some axes, the index along each.
    fn indices(&mut self, mut index: Register, axes: Range<usize>) -> Vec<Register> {
        let mut indices = Vec::new();
        for axis in axes.clone().skip(1).rev() {
            let (rest, own) = self.divide(index, Word::Size(axis));
            indices.insert(0, own);
            index = rest;
        }
        if !axes.is_empty() {
            indices.insert(0, index);
        }
        indices
    }

    fn place(&mut self) -> Place {
        let layout = self.layout;
        let text = &mut self.text;
        let [block, thread] = ["%ctaid.x", "%tid.x"].map(|special| {
            let number = compute!(text, Kind::B32, "mov.u32", "{special}");
            compute!(text, Kind::B64, "cvt.u64.u32", "{number}")
        });
        let thread = compute!(text, Kind::B64, "mad.lo.u64", "{block}, {}, {thread}", layout.block());
        let lane = compute!(text, Kind::B64, "and.b64", "{thread}, {}", layout.team - 1);
        let is_first_lane = compute!(text, Kind::Predicate, "setp.eq.u64", "{lane}, 0");
        let team = compute!(text, Kind::B64, "shr.u64", "{thread}, {}", layout.team.ilog2());
        let zero = compute!(text, Kind::B64, "mov.u64", "0");
        let teams = self.word(Word::Teams);
        let is_live = compute!(self.text, Kind::Predicate, "setp.lt.u64", "{team}, {teams}");

        let (rest, segment) = if layout.is_split { self.divide(team, Word::Segments) } else { (team, zero) };
        let (group, part) = if layout.outer_rank > 0 { self.divide(rest, Word::Parts) } else { (zero, rest) };
        let in_segment = compute!(self.text, Kind::B64, "mul.lo.u64", "{lane}, {}", layout.pack);
        let first_column = compute!(self.text, Kind::B64, "mad.lo.u64", "{segment}, {}, {in_segment}", layout.span());
        let outer = self.indices(group, 0..layout.outer_rank);
        Place { lane, is_first_lane, is_live, group, part, segment, first_column, outer }
    }

    fn turn(&mut self, place: &Place, row: Register) -> Turn {
        let Layout { outer_rank, inner_rank, .. } = self.layout;
        let rows = self.word(Word::RowsInGroup);
        let exists = compute!(self.text, Kind::Predicate, "setp.lt.u64", "{row}, {rows}");
        let is_active = compute!(self.text, Kind::Predicate, "and.pred", "{exists}, {}", place.is_live);
        let number = compute!(self.text, Kind::B64, "mad.lo.u64", "{}, {rows}, {row}", place.group);
        let indices = [place.outer.clone(), self.indices(row, outer_rank..outer_rank + inner_rank)].concat();
        Turn { is_active, number, indices }
    }

    /// Moves a column back by as much as the row starts after a sector. That is the same for all tensors.
    fn shifted(&mut self, column: Register, turn: &Turn) -> Register {
        if !self.layout.is_shifted {
            return column;
        }
        let Row { address, size, .. } = self.row(wide_arguments(self.program)[0], &turn.indices);
        let bytes = compute!(self.text, Kind::B64, "and.b64", "{address}, {}", SECTOR_BYTES - 1);
        let shift = compute!(self.text, Kind::B64, "shr.u64", "{bytes}, {}", size.ilog2());
        compute!(self.text, Kind::B64, "sub.s64", "{column}, {shift}")
    }

    /// An argument's row, from its index along the first few axes.
    fn row(&mut self, position: usize, indices: &[Register]) -> Row {
        let mut address = self.address(Word::Address(position));
        for (axis, index) in indices.iter().enumerate() {
            let stride = self.word(Word::Stride(position, axis));
            address = compute!(self.text, Kind::B64, "mad.lo.s64", "{index}, {stride}, {address}");
        }
        let step = (self.layout.pack == 1).then(|| self.word(Word::Step(position)));
        Row { address, step, size: self.layout.dtype.size() }
    }

    /// The value with this index in some scratch memory, which holds the type that is computed in.
    fn scratch(&mut self, start: Word, index: Register) -> Register {
        let start = self.address(start);
        let size = self.text.float_size();
        compute!(self.text, Kind::B64, "mad.lo.u64", "{index}, {size}, {start}")
    }

    fn row_of_part(&mut self, output: Output, place: &Place) -> Row {
        let parts = self.word(Word::Parts);
        let mut index = compute!(self.text, Kind::B64, "mad.lo.u64", "{}, {parts}, {}", place.group, place.part);
        if self.program.is_wide(output.value) {
            let width = self.word(Word::Width);
            index = compute!(self.text, Kind::B64, "mul.lo.u64", "{index}, {width}");
        }
        Row { address: self.scratch(Word::Address(output.position), index), step: None, size: self.text.float_size() }
    }

    fn load(
        &mut self,
        id: Id,
        position: usize,
        indices: &[Register],
        columns: &Columns,
        is_active: Register,
    ) -> Vec<Register> {
        let row = self.row(position, indices);
        let elements = match self.program.is_wide(id) {
            true => columns.load(&mut self.text, row),
            false => vec![load_one(&mut self.text, Kind::of_size(row.size), row.address, is_active)],
        };
        elements.into_iter().map(|element| self.text.widen(element)).collect()
    }

    /// A row's one value is written if both `conditions` hold.
    fn store(&mut self, output: Output, row: Row, values: &[Register], columns: &Columns, conditions: [Register; 2]) {
        let is_narrow = row.size < self.text.float_size();
        let elements: Vec<_> = values.iter().map(|&it| if is_narrow { self.text.narrow(it) } else { it }).collect();
        if self.program.is_wide(output.value) {
            columns.store(&mut self.text, row, &elements);
        } else {
            self.store_one(row.address, row.size, elements[0], conditions);
        }
    }

    fn store_one(&mut self, address: Register, size: usize, value: Register, [first, second]: [Register; 2]) {
        let both = compute!(self.text, Kind::Predicate, "and.pred", "{first}, {second}");
        emit!(self.text, "@{both} st.global.{} [{address}], {value}", Kind::of_size(size).name());
    }

    fn accumulate(&mut self, sums: &[Register], values: &[Register], is_active: Register) {
        let float = self.text.float;
        for (sum, value) in sums.iter().zip(values) {
            emit!(self.text, "@{is_active} add.rn.{float} {sum}, {sum}, {value}");
        }
    }

    fn evaluate(&mut self, id: Id, place: &Place, turn: &Turn, columns: &Columns) -> Vec<Register> {
        let node = &self.program.nodes[id];
        match node.op {
            Op::Input(position) => self.load(id, position, &turn.indices, columns, turn.is_active),
            Op::Number(bits) if self.entry.words.len() > MOST_WORDS / 2 => vec![self.text.number(f64::from_bits(bits))],
            Op::Number(_) => {
                let offset = self.offset_of(Word::Number(id));
                vec![self.text.arithmetic("ld.param", format_args!("[words+{offset}]"))]
            }
            Op::Width => {
                let width = self.word(Word::Width);
                let float = self.text.float;
                vec![self.text.compute(self.text.kind, format_args!("cvt.rn.{float}.u64"), format_args!("{width}"))]
            }
            op if op.reduces() => vec![self.total(id, place, turn, columns)],
            op => {
                let count = if self.program.is_wide(id) { columns.exists.len() } else { 1 };
                let element = |element| {
                    let operands = self.operands(id, element);
                    self.text.apply(op, &operands)
                };
                (0..count).map(element).collect()
            }
        }
    }

    fn operands(&self, id: Id, element: usize) -> Vec<Register> {
        let operands = self.program.nodes[id].operands.iter().map(|&operand| &self.values[operand]);
        operands.map(|registers| registers[element % registers.len()]).collect()
    }

    /// The value of a reduction. Where rows are split, an earlier launch found it, or this one leaves a share of it.
    fn total(&mut self, id: Id, place: &Place, turn: &Turn, columns: &Columns) -> Register {
        let reduction = self.program.reductions.partition_point(|&other| other < id);
        if self.program.depths[id] <= self.entry.passes.start {
            let address = self.scratch(Word::Totals(reduction), turn.number);
            let kind = self.text.kind;
            return load_one(&mut self.text, kind, address, turn.is_active);
        }
        let total = self.reduce(id, reduction, place, columns);
        if self.layout.is_split {
            let segments = self.word(Word::Segments);
            let index = compute!(self.text, Kind::B64, "mad.lo.u64", "{}, {segments}, {}", turn.number, place.segment);
            let address = self.scratch(Word::Totals(reduction), index);
            self.store_one(address, self.text.float_size(), total, [turn.is_active, place.is_first_lane]);
        }
        total
    }

    /// Gives every thread of a team the same total.
    fn reduce(&mut self, id: Id, reduction: usize, place: &Place, columns: &Columns) -> Register {
        let op = self.program.nodes[id].op;
        let (join, neutral) = if op == Op::RowMax { (Op::Max, f64::NEG_INFINITY) } else { (Op::Add, 0.0) };
        let mut total = self.text.number(neutral);
        for (element, &exists) in columns.exists.iter().enumerate() {
            let operands = [self.operands(id, element), vec![total]].concat();
            let joined = self.text.apply(if op == Op::Dot { Op::MulAdd } else { join }, &operands);
            total = self.text.select(exists, joined, total);
        }
        let text = &mut self.text;
        total = across_lanes(text, join, total, self.layout.team.min(WARP));
        let warps = self.layout.team / WARP;
        if warps <= 1 {
            return total;
        }

        let float = text.float;
        let lane = compute!(text, Kind::B32, "cvt.u32.u64", "{}", place.lane);
        let shares = compute!(text, Kind::B32, "mov.u32", "shares");
        let share_of = |text: &mut Text, warp: Register| {
            let size = text.float_size();
            let address = compute!(text, Kind::B32, "mad.lo.u32", "{warp}, {size}, {shares}");
            format!("[{address}+{}]", 8 * WARP * reduction)
        };
        let own_warp = compute!(text, Kind::B32, "shr.u32", "{lane}, {}", WARP.ilog2());
        let in_warp = compute!(text, Kind::B32, "and.b32", "{lane}, {}", WARP - 1);
        let leads_warp = compute!(text, Kind::Predicate, "setp.eq.u32", "{in_warp}, 0");
        let own_share = share_of(text, own_warp);
        emit!(text, "@{leads_warp} st.shared.{float} {own_share}, {total}");
        emit!(text, "bar.sync 0");
        let other_warp = compute!(text, Kind::B32, "and.b32", "{lane}, {}", warps - 1);
        let other_share = share_of(text, other_warp);
        let share = text.arithmetic("ld.shared", format_args!("{other_share}"));
        across_lanes(text, join, share, warps)
    }
}

/// Joins the values of each `count` neighbouring threads of a warp.
fn across_lanes(text: &mut Text, join: Op, mut value: Register, count: usize) -> Register {
    for bit in 0..count.ilog2() {
        let other = text.shuffle(value, 1 << bit);
        value = text.apply(join, &[value, other]);
    }
    value
}
