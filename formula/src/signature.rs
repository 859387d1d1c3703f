//! What the arguments of a formula's three ops are, and what each op computes from them.
//!
//! | Op | Inputs | Outputs |
//! |---|---|---|
//! | Forward | The formula's inputs | The formula's outputs |
//! | Backward | The gradient of each output, then the inputs and outputs that are saved | The gradient of each input |
//! | Double backward | The backward op's inputs, then the gradient of each of its outputs | The gradient of each of its inputs |

use crate::expr::{Expr, record, with_graph};
use crate::gradient::{Seed, gradients};
use crate::graph::{Level, Node, Op, needed};
use crate::trace::Trace;

/// Some of an op's arguments, by position: its inputs, and then its outputs. No op has more than 56.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Set(u64);

impl Set {
    pub const ALL: Self = Self(u64::MAX);

    pub fn of(count: usize, test: impl Fn(usize) -> bool) -> Self {
        Self((0..count).filter(|&position| test(position)).fold(0, |bits, position| bits | 1 << position))
    }

    pub fn has(self, position: usize) -> bool {
        self.0 >> position & 1 == 1
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn level(self, position: usize) -> Level {
        if self.has(position) { Level::Element } else { Level::Row }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Forward,
    Backward,
    DoubleBackward,
}

#[derive(Clone, Debug)]
pub struct Signature {
    pub order: Order,
    /// How many inputs the formula has.
    pub inputs: usize,
    pub outputs: usize,
    /// The formula's arguments that the backward op takes: all of its inputs or none, and some outputs.
    pub saved: Vec<usize>,
}

impl Signature {
    /// For each input of this op and for each output, the argument of the formula whose shape it has.
    pub fn origins(&self) -> (Vec<usize>, Vec<usize>) {
        let inputs: Vec<_> = (0..self.inputs).collect();
        let outputs: Vec<_> = (self.inputs..self.inputs + self.outputs).collect();
        let taken = [&outputs[..], &self.saved].concat();
        match self.order {
            Order::Forward => (inputs, outputs),
            Order::Backward => (taken, inputs),
            Order::DoubleBackward => ([&taken[..], &inputs].concat(), taken),
        }
    }

    /// Records the value of each output. `wide` has the arguments that vary along a row.
    pub fn compute(&self, trace: &Trace, wide: Set, present: Set) -> Vec<Expr> {
        let input = |position| Expr::input(position, wide.level(position));
        if self.order == Order::Forward {
            return trace.replay(&(0..self.inputs).map(input).collect::<Vec<_>>());
        }
        let first = self.backward(trace, wide);
        if self.order == Order::Backward {
            return first;
        }
        let taken = self.outputs + self.saved.len();
        let given = first.into_iter().zip(taken..).filter(|&(_, position)| present.has(position));
        let seeds: Vec<_> = given.map(|(output, position)| Seed { output, gradient: input(position) }).collect();
        gradients(&seeds, &(0..taken).map(input).collect::<Vec<_>>())
    }

    fn backward(&self, trace: &Trace, wide: Set) -> Vec<Expr> {
        let saved_at = |argument| Some(self.outputs + self.saved.iter().position(|&own| own == argument)?);
        let input = |position| Expr::input(position, wide.level(position));
        // An input that is not saved drops out once the outputs are replaced, so any unused position will do.
        let inputs = (0..self.inputs).map(|at| saved_at(at).map_or_else(|| Expr::input(!at, Level::Element), input));
        let inputs: Vec<_> = inputs.collect();
        let outputs = trace.replay(&inputs);
        let seeds: Vec<_> = (0..).zip(&outputs).map(|(at, &output)| Seed { output, gradient: input(at) }).collect();
        let gradients = gradients(&seeds, &inputs);

        for (argument, output) in (self.inputs..).zip(outputs) {
            let node = output.node();
            if let Some(position) = saved_at(argument).filter(|_| node.level == Level::Element)
                && !node.operands.is_empty()
            {
                let id = output.id();
                with_graph(|graph| graph.replace(id, Node::leaf(Op::Input(position), Level::Element)));
            }
        }
        gradients
    }

    /// The outputs from which the gradients follow without any input, if there are such. All arguments must have one shape.
    pub fn sufficient_outputs(trace: &Trace, inputs: usize) -> Option<Vec<usize>> {
        let outputs = trace.outputs.len();
        let trial = Self { order: Order::Backward, inputs, outputs, saved: (0..inputs + outputs).collect() };
        let (nodes, gradients) =
            record(|| trial.backward(trace, Set::ALL).into_iter().map(Expr::id).collect::<Vec<_>>());
        let used = needed(&nodes, gradients, |_| false);
        let is_used = |argument: &usize| used.iter().any(|&id| nodes[id].op == Op::Input(outputs + argument));
        let saved: Vec<_> = trial.saved.into_iter().filter(is_used).collect();
        saved.iter().all(|&argument| argument >= inputs).then_some(saved)
    }
}
