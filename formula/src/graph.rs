//! The graph that a formula leaves: what is computed for one row of the tensors.

use std::collections::HashMap;

/// A node's position. Its operands come before it.
pub type Id = usize;

/// How often a value changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Level {
    Constant,
    Row,
    Element,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The op's input at this position.
    Input(usize),
    /// The bits of an `f64`.
    Number(u64),
    /// The number of elements in a row.
    Width,

    /// The same value, at a higher level.
    Copy,
    Neg,
    Abs,
    Exp,
    Log,
    Sqrt,
    Rsqrt,
    Tanh,
    Erf,
    Sigmoid,
    Sin,
    Cos,
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Min,
    Max,

    // A condition is the number 1 or 0.
    Less,
    LessOrEqual,
    Equal,
    Select,

    Sum,
    Mean,
    RowMax,

    // Chains of the above, which only a `Program` has: `MulAdd` is `a * b + c`, and `Dot` is the sum of `a * b`.
    MulAdd,
    MulMul,
    AddMul,
    SubMul,
    MulMulAdd,
    SubMulAdd,
    SubExp,
    Dot,
    /// `sigmoid(a) * b * c`, as in the gated activations.
    Gate,
}

impl Op {
    pub fn reduces(self) -> bool {
        matches!(self, Self::Sum | Self::Mean | Self::RowMax | Self::Dot)
    }

    /// The total of this reduction before it has seen anything.
    pub fn neutral(self) -> f64 {
        if self == Self::RowMax { f64::NEG_INFINITY } else { 0.0 }
    }

    /// The op that joins two totals of this reduction.
    pub fn joiner(self) -> Self {
        if self == Self::RowMax { Self::Max } else { Self::Add }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub op: Op,
    pub operands: Vec<Id>,
    pub level: Level,
}

impl Node {
    pub fn leaf(op: Op, level: Level) -> Self {
        Self { op, operands: Vec::new(), level }
    }

    /// Its position, if it is an input.
    pub fn input(&self) -> Option<usize> {
        if let Op::Input(position) = self.op { Some(position) } else { None }
    }

    pub fn number(&self) -> Option<f64> {
        if let Op::Number(bits) = self.op { Some(f64::from_bits(bits)) } else { None }
    }
}

/// Nodes, no two of which are equal.
#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    ids: HashMap<Node, Id>,
}

impl Graph {
    pub fn add(&mut self, node: Node) -> Id {
        *self.ids.entry(node).or_insert_with_key(|node| {
            self.nodes.push(node.clone());
            self.nodes.len() - 1
        })
    }

    pub fn number(&mut self, value: f64) -> Id {
        self.add(Node::leaf(Op::Number(value.to_bits()), Level::Constant))
    }

    /// Applies an op, with the simplifications that hold for infinities and NaN too.
    pub fn apply(&mut self, op: Op, operands: &[Id]) -> Id {
        let number = |id: Id| self.nodes[id].number();
        let numbers: Option<Vec<f64>> = operands.iter().map(|&id| number(id)).collect();
        if let Some(value) = numbers.and_then(|numbers| fold(op, &numbers)) {
            return self.number(value);
        }
        let is_negation = |id: Id| self.nodes[id].op == Op::Neg;
        let negated = |id: Id| self.nodes[id].operands[0];
        let level = operands.iter().map(|&id| self.nodes[id].level).max().unwrap_or(Level::Constant);
        match (op, operands) {
            // As in NumPy, what has one element in a row is its own sum, however far it is broadcast later.
            (_, &[a]) if op.reduces() && level < Level::Element => a,
            (Op::Neg, &[a]) if is_negation(a) => negated(a),
            (Op::Mul, &[a, b] | &[b, a]) if number(b) == Some(1.0) => a,
            (Op::Add, &[a, b] | &[b, a]) if is_negation(b) => self.apply(Op::Sub, &[a, negated(b)]),
            (Op::Add | Op::Mul, &[a, b]) if a > b => self.apply(op, &[b, a]),
            _ => {
                let level = if op.reduces() { Level::Row } else { level };
                self.add(Node { op, operands: operands.to_vec(), level })
            }
        }
    }

    /// Has all that uses a node use `leaf` instead.
    pub fn replace(&mut self, id: Id, leaf: Node) {
        self.ids.remove(&self.nodes[id]);
        self.ids.insert(leaf.clone(), id);
        self.nodes[id] = leaf;
    }
}

fn fold(op: Op, numbers: &[f64]) -> Option<f64> {
    Some(match (op, numbers) {
        (Op::Neg, [a]) => -a,
        (Op::Add, [a, b]) => a + b,
        (Op::Sub, [a, b]) => a - b,
        (Op::Mul, [a, b]) => a * b,
        (Op::Div, [a, b]) => a / b,
        _ => return None,
    })
}

/// In order, the `roots` and all that they need. A node that `is_given` is listed, but not its operands.
pub fn needed(nodes: &[Node], roots: impl IntoIterator<Item = Id>, is_given: impl Fn(Id) -> bool) -> Vec<Id> {
    let mut is_needed = vec![false; nodes.len()];
    for root in roots {
        is_needed[root] = true;
    }
    for id in (0..nodes.len()).rev() {
        if is_needed[id] && !is_given(id) {
            nodes[id].operands.iter().for_each(|&operand| is_needed[operand] = true);
        }
    }
    (0..nodes.len()).filter(|&id| is_needed[id]).collect()
}

/// For a node that divides some exponentials by their sum, the exponent.
pub fn softmax_scores(nodes: &[Node], id: Id) -> Option<Id> {
    let (Op::Div, &[above, below]) = (nodes[id].op, &nodes[id].operands[..]) else { return None };
    let is_softmax = nodes[above].op == Op::Exp && nodes[below].op == Op::Sum && nodes[below].operands == [above];
    is_softmax.then(|| nodes[above].operands[0])
}
