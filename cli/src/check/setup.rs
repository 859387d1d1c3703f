//! The ways in which one call can be made.

use super::{guard::Placement, threads::Threads};

/// The circumstances of a call, none of which should change its results.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub threads: Threads,
    /// The byte in and around the outputs and scratch before the call.
    pub output_fill: u8,
    /// The byte around the inputs.
    pub input_fill: u8,
    pub arrangement: Arrangement,
    pub in_place: bool,
    /// The call is captured in a CUDA graph, and the results are those of a replay.
    pub replayed: bool,
    /// The positions of outputs that are not asked for.
    pub skipped: &'a [usize],
}

impl Setup<'_> {
    /// Its fills read as small numbers in each float dtype.
    pub const PLAIN: Self = Self {
        threads: Threads::InTurn(1),
        output_fill: 0x3c,
        input_fill: 0x3b,
        arrangement: Arrangement::Alike(Placement::Contiguous),
        in_place: false,
        replayed: false,
        skipped: &[],
    };

    pub fn placed(placement: Placement) -> Self {
        Self { arrangement: Arrangement::Alike(placement), ..Self::PLAIN }
    }
}

/// Where the tensors of a call lie.
#[derive(Clone, Copy, PartialEq)]
pub enum Arrangement {
    Alike(Placement),
    /// Each in another of the ways that the kernel takes, drawn from this seed. So no tensor's strides serve for another.
    Mixed(u64),
}
