//! What one variant of a call computes, in passes over a row.
//!
//! A reduction's result is known only after a pass over the whole row. So a node has a depth, which is how many passes
//! must come before it: softmax finds the maximum in pass 0 and the sum in pass 1, and writes its result in pass 2.

use opdock_sdk::prelude::*;

use crate::expr::{Expr, record, with_graph};
use crate::graph::{Id, Level, Node, Op, needed, softmax_scores};
use crate::signature::{Set, Signature};
use crate::trace::Trace;

/// All that the code for a call depends on, on any device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    /// The inputs that are given, and the outputs to compute.
    pub present: Set,
    /// The arguments that vary along a row.
    pub wide: Set,
    /// The inputs that are the same for the rows that a task goes through, as a weight is.
    pub steady: Set,
    /// The outputs that are sums over those rows, as a weight's gradient is.
    pub summed: Set,
}

#[derive(Clone, Copy)]
pub struct Output {
    /// Among all the op's arguments.
    pub position: usize,
    /// It has the level of the output.
    pub value: Id,
}

pub struct Program {
    /// All are needed.
    pub nodes: Vec<Node>,
    pub depths: Vec<usize>,
    pub outputs: Vec<Output>,
    pub reductions: Vec<Id>,
    pub passes: usize,
}

impl Program {
    pub fn new(signature: &Signature, trace: &Trace, variant: Variant) -> Result<Self> {
        let (nodes, outputs) = record(|| {
            let values = signature.compute(trace, variant.wide, variant.present);
            let wanted = (signature.origins().0.len()..).zip(values).filter(|&(at, _)| variant.present.has(at));
            wanted
                .map(|(position, value)| output(position, value, variant.wide.level(position)))
                .collect::<Result<Vec<_>>>()
        });
        let mut outputs = outputs?;
        let mut nodes = simplified(&nodes, &mut outputs);
        // The second round joins what the first has made.
        for _ in 0..2 {
            fuse(&mut nodes, &outputs);
            nodes = compacted(&nodes, &mut outputs);
        }

        let mut depths: Vec<usize> = Vec::new();
        for node in &nodes {
            let deepest = node.operands.iter().map(|&operand| depths[operand]).max().unwrap_or(0);
            depths.push(deepest + usize::from(node.op.reduces()));
        }
        let passes = nodes.iter().zip(&depths).filter(|(node, _)| node.level == Level::Element);
        let passes = passes.map(|(_, depth)| depth + 1).max().unwrap_or(0);
        let reductions = (0..nodes.len()).filter(|&id| nodes[id].op.reduces()).collect();
        Ok(Self { nodes, depths, outputs, reductions, passes })
    }

    /// The reductions that a pass computes, each with its position among all.
    pub fn reductions_in(&self, pass: usize) -> impl Iterator<Item = (usize, Id)> {
        self.reductions.iter().copied().enumerate().filter(move |&(_, id)| self.depths[id] == pass + 1)
    }

    /// The outputs that a pass writes. Those with one value for a row come after the last, in the "pass" `self.passes`.
    pub fn outputs_in(&self, pass: usize) -> impl Iterator<Item = Output> {
        self.outputs.iter().copied().filter(move |output| match self.is_wide(output.value) {
            true => self.depths[output.value] == pass,
            false => self.passes == pass,
        })
    }

    /// The values that a pass reduces or writes.
    pub fn roots_of(&self, pass: usize) -> Vec<Id> {
        let reduced = self.reductions_in(pass).flat_map(|(_, id)| self.nodes[id].operands.iter().copied());
        reduced.chain(self.outputs_in(pass).map(|output| output.value)).collect()
    }

    /// The passes that have work, with the one after the last if it writes something.
    pub fn busy_passes(&self) -> impl Iterator<Item = usize> {
        (0..=self.passes).filter(|&pass| !self.roots_of(pass).is_empty())
    }

    pub fn is_wide(&self, id: Id) -> bool {
        self.nodes[id].level == Level::Element
    }

    /// The positions of the arguments that it uses, and that vary along a row.
    pub fn wide_arguments(&self) -> Vec<usize> {
        let inputs = self.nodes.iter().enumerate().filter_map(|(id, node)| Some((node.input()?, id)));
        let outputs = self.outputs.iter().map(|output| (output.position, output.value));
        inputs.chain(outputs).filter(|&(_, id)| self.is_wide(id)).map(|(position, _)| position).collect()
    }

    /// Fails as PyTorch does, where there is no element to be the largest.
    pub fn check_width(&self, width: usize) -> Result<()> {
        let has_maximum = || self.reductions.iter().any(|&id| self.nodes[id].op == Op::RowMax);
        require!(width > 0 || !has_maximum(), "the last axis is empty, so it has no maximum or minimum");
        Ok(())
    }
}

fn output(position: usize, value: Expr, level: Level) -> Result<Output> {
    ensure!(
        value.level() <= level,
        "with these params, the formula has a value for each element where an output has one for each row"
    );
    let mut value = value.id();
    with_graph(|graph| {
        if graph.nodes[value].level < level {
            value = graph.add(Node { op: Op::Copy, operands: vec![value], level });
        }
    });
    Ok(Output { position, value })
}

/// Makes the changes that would have got in the way of differentiating.
fn simplified(nodes: &[Node], outputs: &mut [Output]) -> Vec<Node> {
    let (simplified, ()) = record(|| {
        let mut ids = vec![0; nodes.len()];
        for id in needed(nodes, outputs.iter().map(|output| output.value), |_| false) {
            let node = renumbered(&nodes[id], &ids);
            let operand = |at: usize| Expr::at(node.operands[at]);
            ids[id] = if softmax_scores(nodes, id).is_some() {
                // Only here: in general the reciprocal may overflow, and `x / x` would not be 1.
                (operand(0) * (1.0 / operand(1))).id()
            } else if node.op == Op::Exp && operand(0).node().op == Op::Neg {
                (0.0 - -operand(0)).exp().id()
            } else {
                with_graph(|graph| graph.add(node))
            };
        }
        outputs.iter_mut().for_each(|output| output.value = ids[output.value]);
    });
    compacted(&simplified, outputs)
}

/// Joins a node with an operand that nothing else uses. On the CPU that saves a trip through the cache.
fn fuse(nodes: &mut [Node], outputs: &[Output]) {
    let mut uses = vec![0; nodes.len()];
    for id in nodes.iter().flat_map(|node| node.operands.iter().copied()).chain(outputs.iter().map(|it| it.value)) {
        uses[id] += 1;
    }
    for id in (0..nodes.len()).rev() {
        let outer = nodes[id].clone();
        let pair = |(at, &operand): (usize, &Id)| {
            let inner = &nodes[operand];
            let is_private = uses[id] > 0 && uses[operand] == 1 && inner.level == Level::Element;
            let op = match (inner.op, outer.op) {
                _ if !is_private => return None,
                (Op::Mul, Op::Add) => Op::MulAdd,
                (Op::Mul, Op::Mul) => Op::MulMul,
                (Op::Sigmoid, Op::MulMul) if at < 2 => Op::Gate,
                (Op::Add, Op::Mul) => Op::AddMul,
                (Op::Sub, Op::Mul) => Op::SubMul,
                (Op::Mul, Op::MulAdd) if at < 2 => Op::MulMulAdd,
                (Op::Sub, Op::MulAdd) if at < 2 => Op::SubMulAdd,
                (Op::Sub, Op::Exp) => Op::SubExp,
                (Op::Mul, Op::Sum) if inner.operands.iter().all(|&id| nodes[id].level == Level::Element) => Op::Dot,
                _ => return None,
            };
            let operands = [&inner.operands[..], &outer.operands[..at], &outer.operands[at + 1..]].concat();
            Some((operand, Node { op, operands, level: outer.level }))
        };
        if let Some((inner, fused)) = outer.operands.iter().enumerate().find_map(pair) {
            uses[inner] = 0;
            nodes[id] = fused;
        }
    }
}

/// Drops what no output needs.
fn compacted(nodes: &[Node], outputs: &mut [Output]) -> Vec<Node> {
    let mut ids = vec![0; nodes.len()];
    let mut kept = Vec::new();
    for id in needed(nodes, outputs.iter().map(|output| output.value), |_| false) {
        ids[id] = kept.len();
        kept.push(renumbered(&nodes[id], &ids));
    }
    outputs.iter_mut().for_each(|output| output.value = ids[output.value]);
    kept
}

fn renumbered(node: &Node, ids: &[Id]) -> Node {
    Node { op: node.op, operands: node.operands.iter().map(|&operand| ids[operand]).collect(), level: node.level }
}
