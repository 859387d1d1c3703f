//! How undefined bits pass through a step. A value may be defined in part, as a pair of halves is at an odd tail.

use super::instruction::Compute;

/// Which bits of its sources each bit of a result depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Needs {
    All,
    /// At most one of each of the first so many sources, and all of the rest, which select. Moves and logic are such.
    OneBitOf(usize),
    /// Those at its own place and below, as in a sum.
    LowerBits,
    /// Its own half of each source. The sizes are those of a half.
    Halves {
        source_bits: u32,
        result_bits: u32,
    },
    /// The first source for the upper half, which starts at this bit, and the second for the lower.
    Pair(u32),
    /// All, unless the result is the same with all of them clear and with all of them set, as in a search for a one.
    Extremes,
}

fn all_if(is_undefined: bool) -> u64 {
    if is_undefined { u64::MAX } else { 0 }
}

impl Compute {
    pub(super) fn needing(self, needs: Needs) -> Self {
        Self { needs, ..self }
    }

    /// The undefined bits of one lane's result, from its sources and their undefined bits.
    pub(crate) fn undefined_bits(&self, values: [u64; 4], undefined: [u64; 4]) -> u64 {
        let any = undefined.into_iter().fold(0, |any, bits| any | bits);
        // Each bit of `choice` says whether one source's undefined bits are taken as set.
        let result_if = |choice: usize| {
            let source = |at: usize| values[at] & !undefined[at] | undefined[at] & all_if(choice >> at & 1 == 1);
            self.function.of_lane(std::array::from_fn(source))
        };
        let halves = |low: bool, high: bool, bits: u32| all_if(low) >> (64 - bits) | all_if(high) << bits;
        match self.needs {
            _ if any == 0 => 0,
            Needs::OneBitOf(count) if undefined[count..].iter().all(|&bits| bits == 0) => {
                let matters = |choice: &usize| (0..count).all(|at| choice >> at & 1 == 0 || undefined[at] != 0);
                let cleared = result_if(0);
                (1..1 << count).filter(matters).fold(0, |bits, choice| bits | result_if(choice) ^ cleared)
            }
            Needs::All | Needs::OneBitOf(_) => u64::MAX,
            Needs::LowerBits => any | any.wrapping_neg(),
            Needs::Halves { source_bits, result_bits } => {
                let half = |number: u32| any >> (number * source_bits) << (64 - source_bits) != 0;
                halves(half(0), half(1), result_bits)
            }
            Needs::Pair(bits) => halves(undefined[1] != 0, undefined[0] != 0, bits),
            Needs::Extremes => all_if(result_if(0) != result_if(0b1111)),
        }
    }
}
