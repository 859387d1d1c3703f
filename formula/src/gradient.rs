//! Reverse-mode differentiation of the graph that is being recorded. The rules are PyTorch's, ties and kinks included.

use std::f64::consts::FRAC_2_SQRT_PI;

use crate::expr::{Expr, with_graph};
use crate::graph::{Id, Level, Node, Op, softmax_scores};
use crate::shift::ignores_shift;

/// An output of the graph, and the gradient that comes back for it.
pub struct Seed {
    pub output: Expr,
    pub gradient: Expr,
}

/// The share of one row in the gradient of each of `inputs`.
pub fn gradients(seeds: &[Seed], inputs: &[Expr]) -> Vec<Expr> {
    let nodes = with_graph(|graph| graph.nodes.clone());
    let outputs: Vec<Id> = seeds.iter().map(|seed| seed.output.id()).collect();
    let mut totals = Totals(vec![None; nodes.len()]);
    for seed in seeds {
        totals.add(seed.output, summed_to(seed.output, seed.gradient.level(), seed.gradient));
    }
    for id in (0..nodes.len()).rev() {
        let Some(gradient) = totals.0[id] else { continue };
        let y = Expr::at(id);
        if let Some(scores) = softmax_scores(&nodes, id) {
            // In terms of the result alone, so that the backward op need not compute the exponentials again.
            totals.add(Expr::at(scores), (gradient - (gradient * y).sum()) * y);
        } else if nodes[id].op != Op::RowMax || !ignores_shift(&nodes, id, &outputs) {
            totals.pass_back(&nodes[id], y, gradient);
        }
    }
    inputs.iter().map(|input| totals.0[input.id()].unwrap_or_else(|| 0.0.into())).collect()
}

/// `share` comes from a value at the level `from`. If `operand` was broadcast to that, it gets the sum over the row.
fn summed_to(operand: Expr, from: Level, share: Expr) -> Expr {
    if from < Level::Element || operand.level() == Level::Element {
        share
    } else if share.level() == Level::Element {
        share.sum()
    } else {
        // An empty row adds nothing, though its share of a mean is infinite.
        let width = Expr::width();
        width.eq(0.0).select(0.0, share * width)
    }
}

/// The gradient of each node so far. One of a lower level than its node holds for each of the node's elements.
struct Totals(Vec<Option<Expr>>);

impl Totals {
    fn add(&mut self, to: Expr, share: Expr) {
        if to.level() != Level::Constant {
            let total = &mut self.0[to.id()];
            *total = Some(total.map_or(share, |total| total + share));
        }
    }

    /// Gives the operands of `node`, whose value is `y`, their shares of its gradient `g`.
    fn pass_back(&mut self, node: &Node, y: Expr, g: Expr) {
        let operands: Vec<Expr> = node.operands.iter().map(|&id| Expr::at(id)).collect();
        let fit = |operand, share| summed_to(operand, node.level, share);
        match (node.op, &operands[..]) {
            (Op::Input(_) | Op::Less | Op::LessOrEqual | Op::Equal, _) => {}
            (op, &[x]) => self.add(x, unary_share(op, x, y, g)),
            (Op::Add, &[a, b]) => {
                self.add(a, fit(a, g));
                self.add(b, fit(b, g));
            }
            (Op::Sub, &[a, b]) => {
                self.add(a, fit(a, g));
                self.add(b, -fit(b, g));
            }
            (Op::Mul, &[a, b]) if a.id() == b.id() => self.add(a, (g + g) * a),
            (Op::Mul, &[a, b]) => {
                self.add(a, fit(a, g * b));
                self.add(b, fit(b, g * a));
            }
            (Op::Div, &[a, b]) => {
                self.add(a, fit(a, g / b));
                self.add(b, -fit(b, g * y) / b);
            }
            (Op::Pow, &[base, exponent]) => {
                // With an exponent of 0 it is 0. Selecting that only in place of a NaN keeps the second derivative right.
                let share = g * exponent * base.pow(exponent - 1.0);
                self.add(base, fit(base, (exponent.eq(0.0) & share.ne(share)).select(0.0, share)));
                let is_flat = base.eq(0.0) & exponent.ge(0.0);
                self.add(exponent, fit(exponent, g * is_flat.select(0.0, y * base.log())));
            }
            (Op::Min | Op::Max, &[a, b]) => {
                let shared = a.eq(b).select(g * 0.5, g);
                for (own, other) in [(a, b), (b, a)] {
                    let loses = if node.op == Op::Max { own.lt(other) } else { own.gt(other) };
                    self.add(own, fit(own, loses.select(0.0, shared)));
                }
            }
            (Op::Select, &[condition, then, otherwise]) => {
                let select = |a, b| Expr::apply(Op::Select, &[condition, a, b]);
                self.add(then, fit(then, select(g, 0.0.into())));
                self.add(otherwise, fit(otherwise, select(0.0.into(), g)));
            }
            (op, _) => unreachable!("{op:?} is in no graph that is differentiated"),
        }
    }
}

fn unary_share(op: Op, x: Expr, y: Expr, g: Expr) -> Expr {
    match op {
        Op::Neg => -g,
        Op::Abs => g * (Expr::from(x.gt(0.0)) - x.lt(0.0)),
        Op::Exp => g * y,
        Op::Log => g / x,
        Op::Sqrt => g / (y + y),
        Op::Rsqrt => g * -0.5 * (y * y * y),
        Op::Tanh => g * (1.0 - y * y),
        Op::Erf => g * FRAC_2_SQRT_PI * (-(x * x)).exp(),
        Op::Sigmoid => g * ((1.0 - y) * y),
        Op::Sin => g * x.cos(),
        Op::Cos => -(g * x.sin()),
        Op::Sum => g,
        Op::RowMax => {
            let is_largest = Expr::from(x.eq(y));
            g / is_largest.sum() * is_largest
        }
        _ => unreachable!("{op:?} is in no graph that is differentiated"),
    }
}
