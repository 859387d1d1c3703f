//! A kernel and the functions that it calls, decoded once so that running them looks nothing up.

mod bits;
mod compare;
mod control;
mod convert;
mod decoder;
mod flow;
mod forms;
mod globals;
mod guesses;
mod instruction;
mod integer;
mod link;
mod masks;
mod matrix;
mod memory;
mod needs;
mod packed;
mod real;
mod rows;
mod special;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

pub(crate) use globals::Loaded;
pub(crate) use instruction::*;
pub(crate) use memory::MAX_ACCESS;
pub(crate) use special::{Position, Special};

use crate::address::MAX_SKEW;
use crate::registers::Register;

#[derive(Default)]
pub(crate) struct Program {
    pub name: String,
    /// The kernel starts at the first.
    pub instructions: Vec<Instruction>,
    /// By their numbers in the module.
    pub routines: BTreeMap<usize, Routine>,
    pub kernel: usize,

    pub rows: u32,
    pub constants: BTreeMap<u64, Register>,
    pub specials: BTreeMap<Special, Register>,
    /// Of the registers that may be read before they are set.
    pub register_names: HashMap<Register, String>,

    pub parameters: Vec<Region>,
    /// The first is the dynamic shared memory, whose size is the launch's.
    pub shared: Vec<Region>,
    /// Each with the routine in whose frame it lies.
    pub locals: Vec<(usize, Region)>,
    pub globals: Vec<GlobalVariable>,

    /// Whether a part of a warp, or some of a block's warps, may meet without the rest.
    pub meets_in_parts: bool,

    pub max_threads: u32,
    pub required_threads: Option<[u32; 3]>,
    pub required_cluster: Option<[u32; 3]>,
}

/// A variable's name, and its bytes among those of its neighbours.
pub(crate) struct Region {
    pub name: String,
    pub bytes: Range<usize>,
}

impl Region {
    /// The low bits of its address, in shared or local memory. They are those of its place among its neighbours.
    pub(crate) fn skew(&self) -> usize {
        self.bytes.start % MAX_SKEW
    }
}

/// A variable of the module in global or constant memory.
pub(crate) struct GlobalVariable {
    pub name: String,
    pub bytes: Range<u64>,
    pub is_constant: bool,
}

/// A function's place in a program.
#[derive(Default)]
pub(crate) struct Routine {
    pub entry: usize,
    pub parameters: Vec<Slot>,
    pub results: Vec<Slot>,
    pub frame_bytes: usize,
    /// No other routine uses these, so only a recursive call has to save them.
    pub rows: Range<u32>,
    /// Those that may be read before they are set.
    pub unset: Vec<Register>,
}

impl Program {
    pub(crate) fn static_shared_bytes(&self) -> usize {
        self.shared.iter().map(|region| region.bytes.len()).sum()
    }
}
