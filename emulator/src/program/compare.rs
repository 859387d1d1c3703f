//! Comparisons and selection.

use super::decoder::{Decoder, copy, step};
use super::instruction::{Compute, Op, Reduction};
use super::needs::Needs;
use super::real::Finish;
use crate::fault::Result;
use crate::float::Format;
use crate::ptx::Type;
use crate::registers::Register;

// A comparison is the set of outcomes for which it holds.
const LESS: u64 = 1;
const EQUAL: u64 = 2;
const GREATER: u64 = 4;
const UNORDERED: u64 = 8;

pub(super) fn outcomes(name: &str) -> Option<u64> {
    let ordered = |name| match name {
        "eq" => Some(EQUAL),
        "ne" => Some(LESS | GREATER),
        "lt" | "lo" => Some(LESS),
        "le" | "ls" => Some(LESS | EQUAL),
        "gt" | "hi" => Some(GREATER),
        "ge" | "hs" => Some(GREATER | EQUAL),
        "num" => Some(LESS | EQUAL | GREATER),
        "nan" => Some(UNORDERED),
        _ => None,
    };
    ordered(name).or_else(|| Some(ordered(name.strip_suffix('u')?)? | UNORDERED))
}

#[inline]
pub(super) fn holds<T: PartialOrd>(wanted: u64, a: T, b: T) -> u64 {
    let outcome = u64::from(a < b) * LESS + u64::from(a == b) * EQUAL + u64::from(a > b) * GREATER;
    u64::from(wanted & if outcome == 0 { UNORDERED } else { outcome } != 0)
}

impl Decoder<'_, '_> {
    pub(super) fn compare(&mut self, name: &str) -> Result<Op> {
        let ty = self.ty()?;
        match name {
            "selp" => {
                let (destination, sources) = self.registers(&[ty, ty, Type::PREDICATE])?;
                Ok(Op::Compute(vec![select(destination, &sources)]))
            }
            "slct" => {
                let of_test = self.ty()?;
                let (destination, sources) = self.registers(&[ty, ty, of_test])?;
                let test = self.test(GREATER | EQUAL, of_test, [sources[2], Register::ZERO]);
                Ok(Op::Compute(vec![test, select(destination, &[sources[0], sources[1], Register::SCRATCH])]))
            }
            "testp" => self.classify(ty),
            "set" => self.set(ty),
            _ => self.set_predicates(ty),
        }
    }

    /// Leaves its result in the scratch row: in bit 0, and for the upper halves of pairs in bit 1.
    fn test(&mut self, wanted: u64, ty: Type, sources: [Register; 2]) -> Compute {
        let Some(format) = ty.format() else {
            return step(Register::SCRATCH, &sources, move |[a, b, ..]| holds(wanted, ty.rank(a), ty.rank(b)));
        };
        let finish = Finish { flushes: self.flag("ftz"), ..Finish::default() };
        let one = move |a, b| holds(wanted, finish.input(format, a), finish.input(format, b));
        if !ty.is_pair {
            return step(Register::SCRATCH, &sources, move |[a, b, ..]| one(a, b));
        }
        let half = format.bits();
        step(Register::SCRATCH, &sources, move |[a, b, ..]| one(a, b) | one(a >> half, b >> half) << 1)
            .needing(Needs::Halves { source_bits: half, result_bits: 1 })
    }

    fn comparison(&mut self, ty: Type) -> Result<Compute> {
        let wanted = self.modifier(outcomes).ok_or_else(|| self.lacks())?;
        let sources = [self.source(ty)?, self.source(ty)?];
        Ok(self.test(wanted, ty, sources))
    }

    /// The step that joins both bits of the scratch row with a further predicate, if there is one.
    fn combination(&mut self) -> Result<Option<Compute>> {
        let Some(how) = self.choice(&Reduction::NAMES[3..]) else { return Ok(None) };
        let other = self.predicate()?;
        let join = step(Register::SCRATCH, &[Register::SCRATCH, other.register], move |[results, bits, ..]| {
            how.apply(Type::B32, results, if (bits & 1 == 1) != other.negated { 3 } else { 0 })
        });
        Ok(Some(join.needing(Needs::OneBitOf(2))))
    }

    fn set_predicates(&mut self, ty: Type) -> Result<Op> {
        let [first, second] = self.giving(Type::PREDICATE).two_destinations()?;
        let comparison = self.comparison(ty)?;
        let combination = self.combination()?;
        if second == Register::SINK && combination.is_none() {
            return Ok(Op::Compute(vec![Compute { destination: first, ..comparison }]));
        }
        let mut steps = vec![comparison];
        if !ty.is_pair {
            // The second predicate starts from the opposite result.
            steps.push(step(Register::SCRATCH, &[Register::SCRATCH], |[result, ..]| 2 - result));
        }
        steps.extend(combination);
        steps.push(copy(first, Register::SCRATCH));
        steps.push(step(second, &[Register::SCRATCH], |[results, ..]| results >> 1).needing(Needs::OneBitOf(1)));
        Ok(Op::Compute(steps))
    }

    fn set(&mut self, result: Type) -> Result<Op> {
        let ty = self.ty()?;
        let destination = self.destination()?;
        let mut steps = vec![self.comparison(ty)?];
        steps.extend(self.combination()?);
        let all_ones = if ty.is_pair { 0xffff } else { result.mask() };
        let truth = result.format().map_or(all_ones, |format| format.nearest(1.0));
        let upper_truth = if ty.is_pair { truth << 16 } else { 0 };
        let spread = move |[results, ..]: [u64; 4]| (results & 1) * truth + (results >> 1 & 1) * upper_truth;
        let needs = if ty.is_pair { Needs::Halves { source_bits: 1, result_bits: 16 } } else { Needs::All };
        steps.push(step(destination, &[Register::SCRATCH], spread).needing(needs));
        Ok(Op::Compute(steps))
    }

    fn classify(&mut self, ty: Type) -> Result<Op> {
        type Test = fn(Format, u64) -> bool;
        let tests: [(&str, Test); 6] = [
            ("finite", |format, bits| format.value(bits).is_finite()),
            ("infinite", |format, bits| format.value(bits).is_infinite()),
            ("number", |format, bits| !format.value(bits).is_nan()),
            ("notanumber", |format, bits| format.value(bits).is_nan()),
            // The manual counts zeros as normal.
            ("normal", |format, bits| format.value(bits).is_finite() && !format.is_subnormal(bits)),
            ("subnormal", Format::is_subnormal),
        ];
        let (test, format) = self.choice(&tests).zip(ty.format()).ok_or_else(|| self.lacks())?;
        self.giving(Type::PREDICATE).compute(&[ty], move |[a, ..]| test(format, a).into())
    }
}

fn select(destination: Register, sources: &[Register]) -> Compute {
    step(destination, sources, |[a, b, c, _]| if c & 1 == 1 { a } else { b }).needing(Needs::OneBitOf(2))
}
