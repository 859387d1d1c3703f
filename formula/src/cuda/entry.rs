//! Writes the kernel for some passes of a program.

use std::ops::Range;

use super::access::{Columns, Row, load_one};
use super::place::{Place, Turn, scratch};
use super::plan::{Layout, Storage, WARP, exchange_bytes};
use super::stash::Stash;
use super::team;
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
    let mut text = Text::new(layout.dtype);
    let place = Place::new(&mut text, layout);
    let stash = match layout.storage {
        Storage::Shared => Stash::new(program, layout.variant, layout.dtype.size()),
        _ => Stash::default(),
    };
    let mut writer = Writer {
        program,
        layout,
        text,
        place: &place,
        stash,
        values: vec![Vec::new(); program.nodes.len()],
        is_stashed: vec![false; program.nodes.len()],
        sums: Vec::new(),
        shift: None,
    };
    writer.body(passes.clone());

    let text = writer.text;
    let entry = Entry { name, passes, words: text.words.clone() };
    let bytes = 8 * room_for(entry.words.len());
    let mut head = format!("{}(.param .align 8 .b8 words[{bytes}])\n.maxntid {}, 1, 1", entry.name, layout.block());
    if layout.storage == Storage::Shared {
        // Or `ptxas` spills registers to make room for more blocks, which the stash would not leave anyway.
        head += "\n.minnctapersm 1";
    }
    let calls_math = text.calls_math;
    (entry, text.entry(&head), calls_math)
}

struct Writer<'a> {
    program: &'a Program,
    layout: Layout,
    text: Text,
    place: &'a Place,
    stash: Stash,
    /// For each node that has been computed, its one register or one for each element.
    values: Vec<Vec<Register>>,
    /// For each node, whether it is an input whose row is in the stash by now.
    is_stashed: Vec<bool>,
    /// The position and the registers of each sum over rows that is not in the stash.
    sums: Vec<(usize, Vec<Register>)>,
    /// That of the row that is being written.
    shift: Option<Register>,
}

impl Writer<'_> {
    fn body(&mut self, passes: Range<usize>) {
        let Self { program, layout, place, .. } = *self;
        let has_barriers = layout.team > WARP && passes.clone().any(|pass| program.reductions_in(pass).count() > 0);
        if has_barriers {
            emit!(self.text, ".shared .align 8 .b8 shares[{}]", exchange_bytes(program.reductions.len()));
        }
        let roots = passes.clone().flat_map(|pass| program.roots_of(pass));
        let ids = needed(&program.nodes, roots, |id| program.nodes[id].op.reduces());
        let inputs = ids.into_iter().filter_map(|id| Some((id, program.nodes[id].input()?)));
        let (steady, streamed): (Vec<_>, Vec<_>) = inputs.partition(|&(_, at)| layout.variant.steady.has(at));
        let outputs = passes.clone().flat_map(|pass| program.outputs_in(pass));
        let sums: Vec<_> = outputs.filter(|output| layout.variant.summed.has(output.position)).collect();

        let width = self.text.word(Word::Width);
        let held = Columns::new(&mut self.text, layout, place.first_column, width, place.is_live);
        self.each_segment(&held, |writer, columns| {
            for &(id, position) in &steady {
                writer.values[id] = writer.load(id, position, &place.outer, columns);
            }
            sums.iter().for_each(|&output| writer.clear_sum(output, columns));
        });

        let passes_columns_on = layout.storage == Storage::Shared && layout.shifted_by.is_some();
        if passes_columns_on {
            emit!(self.text, "bar.sync 0");
        }

        // All teams take equally many turns, so that a warp never diverges.
        let row = compute!(self.text, Kind::B64, "mov.u64", "{}", place.part);
        self.repeat(Word::Turns, |writer| {
            let turn = place.turn(&mut writer.text, row);
            writer.shift = place.shift(&mut writer.text, &turn);
            let first_column = match writer.shift {
                Some(shift) => compute!(writer.text, Kind::B64, "sub.s64", "{}, {shift}", place.first_column),
                None => place.first_column,
            };
            let columns = Columns::new(&mut writer.text, layout, first_column, width, turn.is_active);
            if layout.storage != Storage::Shared {
                // All loads are under way before the first barrier.
                for &(id, position) in &streamed {
                    writer.values[id] = writer.load(id, position, &turn.indices, &columns);
                }
            }
            passes.for_each(|pass| writer.pass(pass, &turn, &columns));
            if has_barriers || passes_columns_on {
                // The next row must not touch shared memory that a slow warp has yet to use.
                emit!(writer.text, "bar.sync 0");
            }
            let parts = writer.text.word(Word::Parts);
            emit!(writer.text, "add.u64 {row}, {row}, {parts}");
        });

        let (wide, narrow): (Vec<Output>, Vec<Output>) = sums.iter().partition(|output| program.is_wide(output.value));
        narrow.into_iter().for_each(|output| self.store_sum(output, &held));
        self.each_segment(&held, |writer, columns| wide.into_iter().for_each(|sum| writer.store_sum(sum, columns)));
    }

    /// Writes a loop that runs `count` times, which is once or more.
    fn repeat(&mut self, count: Word, body: impl FnOnce(&mut Self)) {
        let left = self.text.word(count);
        let start = self.text.new_label();
        body(self);
        emit!(self.text, "sub.u64 {left}, {left}, 1");
        let goes_on = compute!(self.text, Kind::Predicate, "setp.ne.u64", "{left}, 0");
        emit!(self.text, "@{goes_on} bra.uni {start}");
    }

    /// Writes `body` for all the team's columns, of which the first segment has `first`. A loop's wide values end with it.
    fn each_segment(&mut self, first: &Columns, body: impl FnOnce(&mut Self, &Columns)) {
        if self.layout.storage != Storage::Shared {
            return body(self, first);
        }
        let column = compute!(self.text, Kind::B64, "mov.u64", "{}", first.first);
        self.repeat(Word::Segments, |writer| {
            let columns = first.moved_to(&mut writer.text, column);
            body(writer, &columns);
            emit!(writer.text, "add.s64 {column}, {column}, {}", writer.layout.span());
        });
        for id in (0..self.values.len()).filter(|&id| self.program.is_wide(id)) {
            self.values[id].clear();
        }
    }

    fn pass(&mut self, pass: usize, turn: &Turn, first: &Columns) {
        let program = self.program;
        let is_known = |id: Id| !self.values[id].is_empty();
        let ids = needed(&program.nodes, program.roots_of(pass), |id| is_known(id) || program.nodes[id].op.reduces());
        let (wide, narrow): (Vec<Id>, Vec<Id>) =
            ids.into_iter().filter(|&id| !is_known(id)).partition(|&id| program.is_wide(id));
        for id in narrow {
            self.values[id] = self.evaluate(id, turn, first);
        }
        if pass == program.passes {
            return program.outputs_in(pass).for_each(|output| self.write(output, turn, first));
        }

        let start = |(_, id): (usize, Id)| self.text.number(program.nodes[id].op.neutral());
        let shares: Vec<Register> = program.reductions_in(pass).map(start).collect();
        self.each_segment(first, |writer, columns| {
            for id in wide {
                writer.values[id] = writer.evaluate(id, turn, columns);
            }
            for ((_, id), &share) in program.reductions_in(pass).zip(&shares) {
                writer.reduce(id, share, columns);
            }
            program.outputs_in(pass).for_each(|output| writer.write(output, turn, columns));
        });
        for ((reduction, id), share) in program.reductions_in(pass).zip(shares) {
            self.values[id] = vec![self.total(reduction, share, turn)];
        }
    }

    fn evaluate(&mut self, id: Id, turn: &Turn, columns: &Columns) -> Vec<Register> {
        let text = &mut self.text;
        match self.program.nodes[id].op {
            Op::Input(position) => self.load(id, position, &turn.indices, columns),
            Op::Number(bits) if text.words.len() > MOST_WORDS / 2 => vec![text.number(f64::from_bits(bits))],
            Op::Number(_) => {
                let offset = text.offset_of(Word::Number(id));
                vec![text.arithmetic("ld.param", format_args!("[words+{offset}]"))]
            }
            Op::Width => {
                let width = text.word(Word::Width);
                let float = text.float;
                vec![text.compute(text.kind, format_args!("cvt.rn.{float}.u64"), format_args!("{width}"))]
            }
            // Rows are split, and an earlier launch found it.
            op if op.reduces() => {
                let reduction = self.program.reductions.partition_point(|&other| other < id);
                let address = scratch(text, Word::Totals(reduction), turn.number);
                let kind = text.kind;
                vec![load_one(text, kind, address, turn.is_active)]
            }
            op => {
                let count = self.count(id, columns);
                let element = |element| {
                    let operands = self.operands(id, element);
                    self.text.apply(op, &operands)
                };
                (0..count).map(element).collect()
            }
        }
    }

    /// How many registers a node's value takes.
    fn count(&self, id: Id, columns: &Columns) -> usize {
        if self.program.is_wide(id) { columns.exists.len() } else { 1 }
    }

    fn operands(&self, id: Id, element: usize) -> Vec<Register> {
        let operands = self.program.nodes[id].operands.iter().map(|&operand| &self.values[operand]);
        operands.map(|registers| registers[element % registers.len()]).collect()
    }

    /// Joins the thread's elements to its `share` of a reduction.
    fn reduce(&mut self, id: Id, share: Register, columns: &Columns) {
        let op = self.program.nodes[id].op;
        let float = self.text.float;
        for (element, exists) in columns.exists.iter().enumerate() {
            let operands = [self.operands(id, element), vec![share]].concat();
            let joined = self.text.apply(if op == Op::Dot { Op::MulAdd } else { op.joiner() }, &operands);
            emit!(self.text, "selp.{float} {share}, {joined}, {share}, {exists}");
        }
    }

    /// Joins the team's shares of a reduction. Where rows are split, it leaves that for the next launch.
    fn total(&mut self, reduction: usize, share: Register, turn: &Turn) -> Register {
        let Self { program, layout, place, ref mut text, .. } = *self;
        let joiner = program.nodes[program.reductions[reduction]].op.joiner();
        let total = team::join(text, joiner, share, place.lane, layout.team, reduction);
        if layout.is_split() {
            let segments = text.word(Word::Segments);
            let index = compute!(text, Kind::B64, "mad.lo.u64", "{}, {segments}, {}", turn.number, place.segment);
            let address = scratch(text, Word::Totals(reduction), index);
            let size = text.float_size();
            self.store_one(address, size, total, turn.is_active);
        }
        total
    }

    fn stashed_row(&mut self, position: usize) -> Option<Row> {
        self.stash.find(position).map(|array| self.place.stashed_row(&mut self.text, array, self.shift))
    }

    fn load(&mut self, id: Id, position: usize, indices: &[Register], columns: &Columns) -> Vec<Register> {
        let stashed = self.stashed_row(position);
        let row = match stashed {
            Some(row) if self.is_stashed[id] => row,
            _ => self.place.row(&mut self.text, position, indices),
        };
        let elements = match self.program.is_wide(id) {
            true => columns.load(&mut self.text, row),
            false => vec![load_one(&mut self.text, Kind::of_size(row.size), row.address, columns.is_active)],
        };
        if let Some(row) = stashed.filter(|_| !self.is_stashed[id]) {
            columns.store(&mut self.text, row, &elements);
            self.is_stashed[id] = true;
        }
        elements.into_iter().map(|element| self.text.widen(element)).collect()
    }

    /// Stores an output's values for this row, or adds them to its sum.
    fn write(&mut self, output: Output, turn: &Turn, columns: &Columns) {
        let values = self.values[output.value].clone();
        if !self.layout.variant.summed.has(output.position) {
            let row = self.place.row(&mut self.text, output.position, &turn.indices);
            return self.store(output, row, &values, columns);
        }
        let sums = self.sum(output, columns);
        let float = self.text.float;
        for (sum, value) in sums.iter().zip(values) {
            emit!(self.text, "@{} add.rn.{float} {sum}, {sum}, {value}", turn.is_active);
        }
        if let Some(row) = self.stashed_row(output.position) {
            columns.store(&mut self.text, row, &sums);
        }
    }

    fn clear_sum(&mut self, output: Output, columns: &Columns) {
        let zeros: Vec<_> = (0..self.count(output.value, columns)).map(|_| self.text.number(0.0)).collect();
        match self.stashed_row(output.position) {
            Some(row) => columns.store(&mut self.text, row, &zeros),
            None => self.sums.push((output.position, zeros)),
        }
    }

    /// A sum over rows so far.
    fn sum(&mut self, output: Output, columns: &Columns) -> Vec<Register> {
        if let Some(row) = self.stashed_row(output.position) {
            return columns.load(&mut self.text, row);
        }
        self.sums.iter().find(|(position, _)| *position == output.position).expect("it has been cleared").1.clone()
    }

    fn store_sum(&mut self, output: Output, columns: &Columns) {
        let sums = self.sum(output, columns);
        let row = match self.layout.has_parts {
            true => self.place.row_of_part(&mut self.text, output.position),
            false => self.place.row(&mut self.text, output.position, &self.place.outer),
        };
        self.store(output, row, &sums, columns);
    }

    fn store(&mut self, output: Output, row: Row, values: &[Register], columns: &Columns) {
        let is_narrow = row.size < self.text.float_size();
        let elements: Vec<_> = values.iter().map(|&it| if is_narrow { self.text.narrow(it) } else { it }).collect();
        if self.program.is_wide(output.value) {
            columns.store(&mut self.text, row, &elements);
        } else {
            self.store_one(row.address, row.size, elements[0], columns.is_active);
        }
    }

    /// The team's first thread writes a value that all have.
    fn store_one(&mut self, address: Register, size: usize, value: Register, is_active: Register) {
        let writes = compute!(self.text, Kind::Predicate, "and.pred", "{is_active}, {}", self.place.is_first_lane);
        emit!(self.text, "@{writes} st.global.{} [{address}], {value}", Kind::of_size(size).name());
    }
}
