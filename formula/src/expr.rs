//! The symbols that a formula computes with. Each operation adds a node to the graph that its thread is recording.

use std::cell::RefCell;
use std::ops;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::graph::{Graph, Id, Level, Node, Op};

/// A tensor in a formula.
///
/// `+ - * /` work between two, and with an `f64` on either side. On the right, and as a method's argument, an `f32` or an
/// `i32` will do too. Operands broadcast as in NumPy, and infinities and NaN give what they give in PyTorch.
///
/// It has no value while the closure runs, so `if` cannot test it: use a comparison and [`Condition::select`]. Rust's own
/// `if`, loops and functions are fine on params, and for building a formula from parts.
///
/// # Panics
/// Every operation does, outside the run of the closure that its operands come from.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Expr {
    id: Id,
    recording: u64,
}

/// The result of comparing two [`Expr`]s. `&`, `|` and `!` combine conditions, and `Expr::from` makes one 1 or 0.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Condition(Expr);

struct Recording {
    number: u64,
    graph: Graph,
}

thread_local! {
    static CURRENT: RefCell<Option<Recording>> = const { RefCell::new(None) };
}

/// Runs `body` with a new graph, and returns that graph's nodes too.
pub fn record<R>(body: impl FnOnce() -> R) -> (Vec<Node>, R) {
    static RECORDINGS: AtomicU64 = AtomicU64::new(0);

    struct Restore(Option<Recording>);

    impl Drop for Restore {
        fn drop(&mut self) {
            CURRENT.set(self.0.take());
        }
    }

    let recording = Recording { number: RECORDINGS.fetch_add(1, Ordering::Relaxed), graph: Graph::default() };
    let _restore = Restore(CURRENT.replace(Some(recording)));
    let result = body();
    (with_graph(|graph| std::mem::take(&mut graph.nodes)), result)
}

fn with_recording<R>(body: impl FnOnce(&mut Recording) -> R) -> R {
    CURRENT.with_borrow_mut(|current| body(current.as_mut().expect("an `Expr` was used outside a formula's closure")))
}

pub fn with_graph<R>(body: impl FnOnce(&mut Graph) -> R) -> R {
    with_recording(|recording| body(&mut recording.graph))
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident($($other:ident)?) => $op:ident;)+) => {$(
        $(#[$doc])*
        pub fn $name(self $(, $other: impl Into<Self>)?) -> Self {
            Self::apply(Op::$op, &[self $(, $other.into())?])
        }
    )+};
}

impl Expr {
    functions! {
        /// The magnitude.
        abs() => Abs;
        /// e to this power.
        exp() => Exp;
        /// The natural logarithm.
        log() => Log;
        /// The square root.
        sqrt() => Sqrt;
        /// One over the square root.
        rsqrt() => Rsqrt;
        /// The hyperbolic tangent.
        tanh() => Tanh;
        /// The error function.
        erf() => Erf;
        /// `1 / (1 + exp(-x))`.
        sigmoid() => Sigmoid;
        /// The sine.
        sin() => Sin;
        /// The cosine.
        cos() => Cos;
        /// The smaller of the two, or NaN if either is. Equal ones share the gradient.
        min(other) => Min;
        /// The larger of the two, or NaN if either is. Equal ones share the gradient.
        max(other) => Max;
        /// The sum over the last axis, which stays with a size of 1.
        sum() => Sum;
        /// The mean over the last axis, which stays with a size of 1.
        mean() => Mean;
        /// The maximum over the last axis, which stays with a size of 1. Equal maxima share the gradient.
        amax() => RowMax;
    }

    /// The minimum over the last axis, which stays with a size of 1.
    pub fn amin(self) -> Self {
        -(-self).amax()
    }

    /// This to a power. A fixed exponent of 2, 3, ±0.5, -1 or -2 is much quicker than any other.
    pub fn pow(self, exponent: impl Into<Self>) -> Self {
        let exponent = exponent.into();
        match exponent.node().number() {
            Some(1.0) => self,
            Some(2.0) => self * self,
            Some(3.0) => self * self * self,
            Some(0.5) => self.sqrt(),
            Some(-0.5) => self.rsqrt(),
            Some(-1.0) => 1.0 / self,
            // The gradient of `1 / (x * x)` would be NaN at zero and at infinity.
            Some(-2.0) => (1.0 / self).pow(2.0),
            _ => Self::apply(Op::Pow, &[self, exponent]),
        }
    }

    /// Where this is less than `other`.
    pub fn lt(self, other: impl Into<Self>) -> Condition {
        Condition(Self::apply(Op::Less, &[self, other.into()]))
    }

    /// Where this is at most `other`.
    pub fn le(self, other: impl Into<Self>) -> Condition {
        Condition(Self::apply(Op::LessOrEqual, &[self, other.into()]))
    }

    /// Where this is greater than `other`.
    pub fn gt(self, other: impl Into<Self>) -> Condition {
        other.into().lt(self)
    }

    /// Where this is at least `other`.
    pub fn ge(self, other: impl Into<Self>) -> Condition {
        other.into().le(self)
    }

    /// Where the two are equal.
    pub fn eq(self, other: impl Into<Self>) -> Condition {
        Condition(Self::apply(Op::Equal, &[self, other.into()]))
    }

    /// Where the two differ, as NaN does from everything.
    pub fn ne(self, other: impl Into<Self>) -> Condition {
        !self.eq(other)
    }

    pub(crate) fn at(id: Id) -> Self {
        Self { id, recording: with_recording(|recording| recording.number) }
    }

    pub(crate) fn input(position: usize, level: Level) -> Self {
        Self::at(with_graph(|graph| graph.add(Node::leaf(Op::Input(position), level))))
    }

    pub(crate) fn width() -> Self {
        Self::apply(Op::Width, &[])
    }

    pub(crate) fn apply(op: Op, operands: &[Self]) -> Self {
        let operands: Vec<Id> = operands.iter().map(|operand| operand.id()).collect();
        Self::at(with_graph(|graph| graph.apply(op, &operands)))
    }

    pub(crate) fn id(self) -> Id {
        let is_current = with_recording(|recording| recording.number == self.recording);
        assert!(is_current, "an `Expr` was kept from another run of a formula's closure");
        self.id
    }

    pub(crate) fn node(self) -> Node {
        let id = self.id();
        with_graph(|graph| graph.nodes[id].clone())
    }

    pub(crate) fn level(self) -> Level {
        self.node().level
    }
}

impl Condition {
    /// `then` where it holds, and `otherwise` elsewhere, as `torch.where`. Both are computed.
    pub fn select(self, then: impl Into<Expr>, otherwise: impl Into<Expr>) -> Expr {
        Expr::apply(Op::Select, &[self.0, then.into(), otherwise.into()])
    }
}

impl From<f64> for Expr {
    fn from(value: f64) -> Self {
        Self::at(with_graph(|graph| graph.number(value)))
    }
}

impl From<f32> for Expr {
    fn from(value: f32) -> Self {
        f64::from(value).into()
    }
}

impl From<i32> for Expr {
    fn from(value: i32) -> Self {
        f64::from(value).into()
    }
}

impl From<Condition> for Expr {
    fn from(condition: Condition) -> Self {
        condition.0
    }
}

// Only `f64` may stand on the left. With a second type, Rust could not tell what `(2.0 * x).exp()` calls.
macro_rules! operators {
    ($($op:ident $method:ident $assign:ident $assign_method:ident;)+) => {$(
        impl<T: Into<Expr>> ops::$op<T> for Expr {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                Self::apply(Op::$op, &[self, other.into()])
            }
        }

        impl ops::$op<Expr> for f64 {
            type Output = Expr;

            fn $method(self, other: Expr) -> Expr {
                Expr::apply(Op::$op, &[self.into(), other])
            }
        }

        impl<T: Into<Expr>> ops::$assign<T> for Expr {
            fn $assign_method(&mut self, other: T) {
                *self = Self::apply(Op::$op, &[*self, other.into()]);
            }
        }
    )+};
}

operators! {
    Add add AddAssign add_assign;
    Sub sub SubAssign sub_assign;
    Mul mul MulAssign mul_assign;
    Div div DivAssign div_assign;
}

impl ops::Neg for Expr {
    type Output = Self;

    fn neg(self) -> Self {
        Self::apply(Op::Neg, &[self])
    }
}

impl ops::BitAnd for Condition {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.select(other, 0.0))
    }
}

impl ops::BitOr for Condition {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.select(1.0, other))
    }
}

impl ops::Not for Condition {
    type Output = Self;

    fn not(self) -> Self {
        Self(1.0 - self.0)
    }
}
