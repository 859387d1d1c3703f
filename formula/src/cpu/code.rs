//! Turns a program into steps, each a SIMD loop over buffers that stay in the cache.

use super::loops::converts;
use crate::graph::{Id, Level, Op, needed};
use crate::program::{Program, Variant};

/// Names a value. A node's slot is its id, and there are more after those.
pub type Slot = usize;

/// Where a slot's values are.
#[derive(Clone, Copy, PartialEq)]
pub enum Home {
    /// One vector that holds this number, or with `None` the width.
    Number(Option<f64>),
    /// One value for each row of a tile.
    PerRow,
    /// Those values, repeated for each element of their rows.
    Spread,
    /// One chunk, in a buffer with this number, which later steps use again.
    Chunk(usize),
    /// All of a tile, for later passes or later tiles.
    Tile,
}

pub enum Step {
    Load {
        position: usize,
        to: Slot,
    },
    Apply {
        op: Op,
        operands: Vec<Slot>,
        to: Slot,
    },
    Spread {
        from: Slot,
        to: Slot,
    },
    /// Adds a chunk to a reduction's total for each row.
    Reduce {
        op: Op,
        operands: Vec<Slot>,
        reduction: usize,
    },
    Total {
        reduction: usize,
        to: Slot,
    },
    Store {
        from: Slot,
        position: usize,
    },
    /// Adds to a sum over rows.
    Accumulate {
        from: Slot,
        to: Slot,
    },
}

/// An output that is a sum over rows.
pub struct Sum {
    pub position: usize,
    pub slot: Slot,
    pub pass: usize,
}

/// An argument that the loops can use where it lies, if that has no gaps: an input that varies along a row, or an output whose
/// value is computed only to be stored.
#[derive(Clone, Copy)]
pub struct Direct {
    pub position: usize,
    pub slot: Slot,
    /// All those loops can convert a 16-bit dtype.
    pub is_converted: bool,
}

pub struct Code {
    pub homes: Vec<Home>,
    /// For each pass and for after the last, the steps on rows' values that come before it.
    pub stages: Vec<Vec<Step>>,
    /// The steps for each chunk of each pass.
    pub passes: Vec<Vec<Step>>,
    pub directs: Vec<Direct>,
    pub sums: Vec<Sum>,
    /// How many buffers the homes that are chunks share.
    pub buffers: usize,
}

impl Code {
    /// If rows are `split` among tasks, each pass computes all that it needs. Otherwise earlier passes leave it in a tile.
    pub fn new(program: &Program, variant: Variant, split: bool) -> Self {
        let code = Self {
            homes: program.nodes.iter().map(|_| Home::PerRow).collect(),
            stages: (0..=program.passes).map(|_| Vec::new()).collect(),
            passes: Vec::new(),
            directs: Vec::new(),
            sums: Vec::new(),
            buffers: 0,
        };
        let mut builder = Builder { program, variant, code, spreads: vec![None; program.nodes.len()] };
        for id in 0..program.nodes.len() {
            builder.place(id);
        }
        builder.add_passes(split);
        for output in program.outputs_in(program.passes) {
            let step = builder.write(output.value, output.position, program.passes);
            builder.code.stages[program.passes].push(step);
        }
        builder.code
    }
}

struct Builder<'a> {
    program: &'a Program,
    variant: Variant,
    code: Code,
    spreads: Vec<Option<Slot>>,
}

impl Builder<'_> {
    fn new_slot(&mut self, home: Home) -> Slot {
        self.code.homes.push(home);
        self.code.homes.len() - 1
    }

    /// Deals with a node that is computed outside the passes.
    fn place(&mut self, id: Id) {
        let node = &self.program.nodes[id];
        let step = match node.op {
            Op::Number(_) | Op::Width => return self.code.homes[id] = Home::Number(node.number()),
            _ if node.level == Level::Element => return,
            Op::Input(position) => Step::Load { position, to: id },
            op => match self.program.reductions.binary_search(&id) {
                Ok(reduction) => Step::Total { reduction, to: id },
                Err(_) => Step::Apply { op, operands: node.operands.clone(), to: id },
            },
        };
        self.code.stages[self.program.depths[id]].push(step);
    }

    fn add_passes(&mut self, split: bool) {
        let program = self.program;
        let mut is_done = vec![false; program.nodes.len()];
        let mut computed: Vec<Vec<Id>> = Vec::new();
        for pass in 0..program.passes {
            let used = needed(&program.nodes, program.roots_of(pass), |id| is_done[id] || !program.is_wide(id));
            let (old, new): (Vec<Id>, Vec<Id>) =
                used.into_iter().filter(|&id| program.is_wide(id)).partition(|&id| is_done[id]);
            old.into_iter().for_each(|id| self.code.homes[id] = Home::Tile);
            new.iter().for_each(|&id| is_done[id] = !split);
            computed.push(new);
        }
        for (id, node) in program.nodes.iter().enumerate() {
            if program.is_wide(id) && node.input().is_some_and(|position| self.variant.steady.has(position)) {
                self.code.homes[id] = Home::Tile;
            }
        }
        for (pass, ids) in computed.iter().enumerate() {
            let steps = self.steps_of(pass, ids);
            self.code.passes.push(steps);
        }
        self.assign_buffers();
        self.find_directs();
    }

    fn steps_of(&mut self, pass: usize, ids: &[Id]) -> Vec<Step> {
        let program = self.program;
        let mut steps = Vec::new();
        for &id in ids {
            let node = &program.nodes[id];
            steps.push(match node.op {
                Op::Input(position) => Step::Load { position, to: id },
                op => Step::Apply { op, operands: node.operands.iter().map(|&id| self.wide(id)).collect(), to: id },
            });
        }
        for (reduction, id) in program.reductions_in(pass) {
            let node = &program.nodes[id];
            steps.push(Step::Reduce { op: node.op, operands: node.operands.clone(), reduction });
        }
        steps.extend(program.outputs_in(pass).map(|output| self.write(output.value, output.position, pass)));
        steps
    }

    /// The slot from which a step of a pass reads a node.
    fn wide(&mut self, id: Id) -> Slot {
        if self.program.is_wide(id) || matches!(self.code.homes[id], Home::Number(_)) {
            return id;
        }
        if let Some(spread) = self.spreads[id] {
            return spread;
        }
        let to = self.new_slot(Home::Spread);
        self.code.stages[self.program.depths[id]].push(Step::Spread { from: id, to });
        self.spreads[id] = Some(to);
        to
    }

    fn write(&mut self, from: Slot, position: usize, pass: usize) -> Step {
        if !self.variant.summed.has(position) {
            return Step::Store { from, position };
        }
        let slot = self.new_slot(if self.program.is_wide(from) { Home::Tile } else { Home::PerRow });
        self.code.sums.push(Sum { position, slot, pass });
        Step::Accumulate { from, to: slot }
    }

    /// Lets values share a buffer if one is dead before the other is computed.
    fn assign_buffers(&mut self) {
        // The passes of a split row may have a node in common, and it has one home. So they count as one.
        let steps: Vec<&Step> = self.code.passes.iter().flatten().collect();
        let mut last_use = vec![0; self.code.homes.len()];
        for (at, step) in steps.iter().enumerate() {
            step.reads().iter().for_each(|&slot| last_use[slot] = at);
        }
        let mut busy_until: Vec<usize> = Vec::new();
        for (at, step) in steps.iter().enumerate() {
            if let Step::Load { to, .. } | Step::Apply { to, .. } = **step
                && self.code.homes[to] == Home::PerRow
            {
                let buffer = busy_until.iter().position(|&until| until <= at).unwrap_or(busy_until.len());
                busy_until.resize(busy_until.len().max(buffer + 1), 0);
                busy_until[buffer] = last_use[to];
                self.code.homes[to] = Home::Chunk(buffer);
            }
        }
        self.code.buffers = busy_until.len();
    }

    fn find_directs(&mut self) {
        let steps = || self.code.passes.iter().flatten();
        let readers = |slot: Slot| steps().filter(move |step| step.reads().contains(&slot));
        let mut directs = Vec::new();
        for (slot, node) in self.program.nodes.iter().enumerate().filter(|&(id, _)| self.program.is_wide(id)) {
            if let Some(position) = node.input() {
                let step_converts =
                    |step: &Step| matches!(*step, Step::Apply { op, .. } | Step::Reduce { op, .. } if converts(op));
                directs.push(Direct { position, slot, is_converted: readers(slot).all(step_converts) });
            } else if let [&Step::Store { position, .. }] = readers(slot).collect::<Vec<_>>()[..] {
                directs.push(Direct { position, slot, is_converted: converts(node.op) });
            }
        }
        self.code.directs = directs;
    }
}

impl Step {
    fn reads(&self) -> &[Slot] {
        match self {
            Self::Apply { operands, .. } | Self::Reduce { operands, .. } => operands,
            Self::Spread { from, .. } | Self::Store { from, .. } | Self::Accumulate { from, .. } => {
                std::slice::from_ref(from)
            }
            Self::Load { .. } | Self::Total { .. } => &[],
        }
    }

    /// Roughly, in additions.
    pub fn cost(&self) -> usize {
        match self {
            Self::Apply { op: Op::Div | Op::Sqrt | Op::Rsqrt, .. } => 3,
            Self::Apply { op: Op::Exp | Op::SubExp | Op::Sigmoid | Op::Gate, .. } => 6,
            Self::Apply { op: Op::Log | Op::Tanh | Op::Erf | Op::Sin | Op::Cos, .. } => 12,
            Self::Apply { op: Op::Pow, .. } => 100,
            _ => 1,
        }
    }
}
