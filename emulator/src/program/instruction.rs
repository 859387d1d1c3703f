//! Decoded instructions, as the machine runs them.

use std::ops::Range;

use super::needs::Needs;
use crate::ptx::{Space, Type};
use crate::registers::{LaneFunction, Register};

pub(crate) struct Instruction {
    pub guard: Option<Predicate>,
    pub op: Op,
    /// Where a warp's lanes have parted, those at the lowest rank go first, so that they meet again.
    pub rank: u32,
    pub line: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Predicate {
    pub register: Register,
    pub negated: bool,
}

pub(crate) enum Op {
    /// All that only computes registers from registers. Most instructions take one step, and hints none.
    Compute(Vec<Compute>),
    ActiveMask(Register),
    Clock(Register),

    /// From a fixed place in the kernel's parameters.
    LoadParameter {
        destination: Register,
        ty: Type,
        parameter: usize,
        offset: usize,
    },
    Load(Transfer),
    Store(Transfer),
    Atomic(Box<Atomic>),
    Fence(Reach),
    CopyAsync(Box<CopyAsync>),
    CommitCopies,
    /// Waits for all but the newest groups.
    WaitForCopies {
        pending_groups: u64,
        commits: bool,
    },

    Branch(usize),
    BranchTable {
        index: Register,
        targets: Vec<usize>,
    },
    Call(Box<Call>),
    Return,
    Exit,
    Trap,

    Barrier(Box<Barrier>),
    Exchange(Box<Exchange>),
    Matrix(Box<Matrix>),
}

pub(crate) struct Compute {
    pub function: Box<dyn LaneFunction>,
    pub destination: Register,
    pub sources: [Register; 4],
    /// The bits of each source that its type has.
    pub read_bits: [u64; 4],
    pub needs: Needs,
}

#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub space: Space,
    pub base: Register,
    pub offset: u64,
    /// The bits that the sum keeps.
    pub mask: u64,
}

/// The threads that a fence orders for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    Block,
    Device,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Semantics {
    /// Atomic, volatile or with a memory order. Two such accesses never race.
    pub is_strong: bool,
    pub releases: Option<Reach>,
}

pub(crate) struct Transfer {
    pub address: Address,
    pub ty: Type,
    pub registers: Vec<Register>,
    pub semantics: Semantics,
}

pub(crate) struct Atomic {
    pub address: Address,
    pub ty: Type,
    pub semantics: Semantics,
    pub update: Update,
    /// These have a register for each element of a vector. `red` has no results.
    pub results: Vec<Register>,
    pub operands: Vec<Register>,
}

/// What an atomic makes of the old value and its operand.
pub(crate) enum Update {
    Exchange,
    /// An exchange, if the old value is the one in these registers.
    ExchangeIf(Vec<Register>),
    Combine(Combination),
}

/// Takes the old value, the operand, and whether the memory is global.
pub(crate) type Combination = Box<dyn Fn(u64, u64, bool) -> u64 + Send + Sync>;

pub(crate) struct CopyAsync {
    pub to: Address,
    pub from: Address,
    pub bytes: usize,
    pub extent: Extent,
}

/// How much of its source an asynchronous copy reads. The rest is zeros.
#[derive(Clone, Copy)]
pub(crate) enum Extent {
    Bytes(Register),
    NothingIf(Predicate),
}

pub(crate) struct Call {
    pub callee: Callee,
    pub arguments: Vec<Slot>,
    pub results: Vec<Slot>,
}

#[derive(Clone, Copy)]
pub(crate) enum Callee {
    /// By its number in the module.
    Function(usize),
    Pointer(Register),
    Printf,
    FailedAssertion,
}

/// Where an argument or a result is, on one side of a call.
#[derive(Clone)]
pub(crate) enum Slot {
    Register(Register),
    /// Bytes of the call's frame.
    Local(Range<usize>),
}

pub(crate) struct Barrier {
    pub number: Register,
    /// All of the block's, if none is given.
    pub threads: Option<Register>,
    pub waits: bool,
    /// Whether all threads must reach this very instruction.
    pub is_aligned: bool,
    pub poll: Option<(Poll, Register, Predicate)>,
}

/// What is made of one predicate from each thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Poll {
    All,
    Any,
    Uniform,
    Count,
    Ballot,
}

/// An instruction in which each of some lanes offers a value, and gets a result once all have.
pub(crate) struct Exchange {
    pub kind: ExchangeKind,
    pub members: Register,
    pub offered: Register,
    pub offered_bits: u64,
    /// Applied to the offered value with an exclusive or, for a negated predicate.
    pub flip: u64,
    /// A shuffle's lane, and its bounds.
    pub selectors: [Register; 2],
    /// The value, and a predicate.
    pub results: [Register; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ExchangeKind {
    Sync,
    Shuffle(Shuffle),
    Vote(Poll),
    MatchAny(Type),
    MatchAll(Type),
    Reduce(Reduction, Type),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reduction {
    Add,
    Min,
    Max,
    And,
    Or,
    Xor,
}

impl Reduction {
    pub(crate) const NAMES: [(&str, Self); 6] = [
        ("add", Self::Add),
        ("min", Self::Min),
        ("max", Self::Max),
        ("and", Self::And),
        ("or", Self::Or),
        ("xor", Self::Xor),
    ];

    /// For integers.
    pub(crate) fn apply(self, ty: Type, a: u64, b: u64) -> u64 {
        match self {
            Self::Add => a.wrapping_add(b),
            Self::Min => std::cmp::min_by_key(a, b, |&bits| ty.rank(bits)),
            Self::Max => std::cmp::max_by_key(a, b, |&bits| ty.rank(bits)),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
        }
    }
}

/// An instruction on matrices that are spread over a whole warp.
pub(crate) enum Matrix {
    /// `d = a * b + c`, where `b` is held as its transpose.
    Multiply { a: Fragment, b: Fragment, c: Fragment, d: Fragment, saturates: bool },
    /// `ldmatrix` and `stmatrix`: 8 by 8 tiles of 16-bit elements, each row at the address that one lane gives.
    Tiles { address: Address, registers: Vec<Register>, transposed: bool, stores: bool },
    /// `movmatrix`
    Transpose { destination: Register, source: Register },
    /// `wmma.load` and `wmma.store`. The stride is in elements, between rows or else between columns.
    Strided { fragment: Fragment, address: Address, stride: Register, by_rows: bool, stores: bool },
}

/// The registers in which a warp holds a matrix.
pub(crate) struct Fragment {
    pub registers: Vec<Register>,
    pub element: Type,
    pub rows: usize,
    pub columns: usize,
    /// How many neighbours in a row one lane holds.
    pub run: usize,
}

impl Fragment {
    pub(crate) fn per_register(&self) -> usize {
        (32 / self.element.bits as usize).max(1)
    }

    /// The row and column of a lane's element. Four lanes share each row of a tile of eight rows, and tiles go down the
    /// matrix before they go across. That is each of `mma`'s layouts, and serves for `wmma`, whose are unspecified.
    pub(crate) fn position(&self, lane: usize, element: usize) -> (usize, usize) {
        let tile = element / self.run;
        let tiles_down = self.rows / 8;
        let row = tile % tiles_down * 8 + lane / 4;
        let column = (tile / tiles_down * 4 + lane % 4) * self.run + element % self.run;
        (row, column % self.columns)
    }
}
