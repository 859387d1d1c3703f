//! Proves that a row's maximum was subtracted only to keep `exp` in range, as in a softmax or a log-sum-exp.
//!
//! Its gradient is then exactly zero, but computing that would cost the backward op more than all the rest.

use crate::graph::{Id, Node, Op};

/// What happens to a value when `t` is added to the maximum.
#[derive(Clone, Copy, PartialEq)]
enum Response {
    Same,
    /// It gains this multiple of `t`.
    Shifted(f64),
    /// It is multiplied by `exp` of this multiple of `t`.
    Scaled(f64),
    Unknown,
}

use Response::{Same, Scaled, Shifted, Unknown};

impl Response {
    fn shift(self) -> Option<f64> {
        match self {
            Same => Some(0.0),
            Shifted(rate) => Some(rate),
            _ => None,
        }
    }

    fn scale(self) -> Option<f64> {
        match self {
            Same => Some(0.0),
            Scaled(rate) => Some(rate),
            _ => None,
        }
    }
}

/// Whether the `outputs` would be the same with any other value for the node `maximum`.
pub fn ignores_shift(nodes: &[Node], maximum: Id, outputs: &[Id]) -> bool {
    let mut responses = vec![Same; nodes.len()];
    responses[maximum] = Shifted(1.0);
    for id in maximum + 1..nodes.len() {
        responses[id] = match respond(nodes, &nodes[id], &responses) {
            Some(Shifted(0.0) | Scaled(0.0)) => Same,
            response => response.unwrap_or(Unknown),
        };
    }
    outputs.iter().all(|&output| responses[output] == Same)
}

fn respond(nodes: &[Node], node: &Node, responses: &[Response]) -> Option<Response> {
    let operands: Vec<Response> = node.operands.iter().map(|&id| responses[id]).collect();
    if operands.iter().all(|&operand| operand == Same) {
        return Some(Same);
    }
    let number = |operand: usize| nodes[node.operands[operand]].number();
    Some(match (node.op, &operands[..]) {
        (Op::Neg, &[Shifted(rate)]) => Shifted(-rate),
        (Op::Exp, &[Shifted(rate)]) => Scaled(rate),
        (Op::Log, &[Scaled(rate)]) => Shifted(rate),
        (Op::Neg | Op::Sum, &[Scaled(rate)]) => Scaled(rate),
        (Op::Add | Op::Sub, &[Scaled(a), Scaled(b)]) if a == b => Scaled(a),
        (Op::Add, &[a, b]) => Shifted(a.shift()? + b.shift()?),
        (Op::Sub, &[a, b]) => Shifted(a.shift()? - b.shift()?),
        (Op::Mul, &[Same, Shifted(rate)]) => Shifted(rate * number(0)?),
        (Op::Mul, &[Shifted(rate), Same]) => Shifted(rate * number(1)?),
        (Op::Div, &[Shifted(rate), Same]) => Shifted(rate / number(1)?),
        (Op::Mul, &[a, b]) => Scaled(a.scale()? + b.scale()?),
        (Op::Div, &[a, b]) => Scaled(a.scale()? - b.scale()?),
        _ => Unknown,
    })
}
