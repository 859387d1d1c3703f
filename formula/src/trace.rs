//! What running a formula's closure leaves.

use opdock_sdk::prelude::*;

use crate::expr::{Expr, record};
use crate::graph::{Id, Level, Node, Op, needed};

/// What one run of a formula computed, with every input taken to vary along the last axis.
#[derive(Clone)]
pub struct Trace {
    pub nodes: Vec<Node>,
    pub outputs: Vec<Id>,
}

impl Trace {
    pub fn of(inputs: usize, formula: impl FnOnce(&[Expr]) -> Vec<Expr>) -> Self {
        let (nodes, outputs) = record(|| {
            let inputs: Vec<_> = (0..inputs).map(|position| Expr::input(position, Level::Element)).collect();
            formula(&inputs).into_iter().map(Expr::id).collect()
        });
        Self { nodes, outputs }
    }

    fn live(&self) -> Vec<Id> {
        needed(&self.nodes, self.outputs.iter().copied(), |_| false)
    }

    pub fn reduces(&self) -> bool {
        self.live().into_iter().any(|id| self.nodes[id].op.reduces())
    }

    /// Fails if it is so large that its second derivative would take a GPU's driver too long to compile.
    pub fn check_size(&self) -> Result<()> {
        const MOST_NODES: usize = 512;
        let count = self.live().len();
        ensure!(count <= MOST_NODES, "its formula has {count} terms, and the limit is {MOST_NODES}; split the op");
        Ok(())
    }

    /// Computes the same from other inputs, in the graph that is being recorded.
    pub fn replay(&self, inputs: &[Expr]) -> Vec<Expr> {
        let mut values: Vec<Option<Expr>> = vec![None; self.nodes.len()];
        for id in self.live() {
            let node = &self.nodes[id];
            let operands: Vec<Expr> = node.operands.iter().filter_map(|&operand| values[operand]).collect();
            values[id] = Some(match node.op {
                Op::Input(position) => inputs[position],
                Op::Mean if operands[0].level() == Level::Element => operands[0].sum() / Expr::width(),
                op => Expr::apply(op, &operands),
            });
        }
        self.outputs.iter().filter_map(|&id| values[id]).collect()
    }
}
