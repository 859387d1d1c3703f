//! Integer arithmetic. The low bits of a sum or a product do not depend on the type, so most of it ignores that.

use super::decoder::{Decoder, copy, step};
use super::instruction::{Op, Reduction};
use super::needs::Needs::LowerBits;
use super::real::{each_element, needs_of};
use crate::fault::Result;
use crate::ptx::{Kind, Type};
use crate::registers::Register;

/// The half of a product that an instruction keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Half {
    Low,
    High,
    Wide,
}

const HALVES: [(&str, Half); 3] = [("lo", Half::Low), ("hi", Half::High), ("wide", Half::Wide)];

fn high_product(ty: Type, a: u64, b: u64) -> u64 {
    (ty.integer_value(a).wrapping_mul(ty.integer_value(b)) >> ty.bits) as u64
}

impl Decoder<'_, '_> {
    pub(super) fn integer(&mut self, name: &str) -> Result<Op> {
        let ty = self.ty()?;
        let sets_carry = self.flag("cc");
        if sets_carry || matches!(name, "addc" | "subc" | "madc") {
            return self.with_carry(name, ty, sets_carry);
        }
        if ty.is_pair || self.has("relu") {
            return self.on_each_half(ty, name);
        }
        let value = move |bits| ty.integer_value(bits);
        match name {
            "add" if self.flag("sat") => self.compute(&[ty; 2], move |[a, b, ..]| ty.saturate(value(a) + value(b))),
            "sub" if self.flag("sat") => self.compute(&[ty; 2], move |[a, b, ..]| ty.saturate(value(a) - value(b))),
            "add" => self.compute_needing(LowerBits, &[ty; 2], |[a, b, ..]| a.wrapping_add(b)),
            "sub" => self.compute_needing(LowerBits, &[ty; 2], |[a, b, ..]| a.wrapping_sub(b)),
            "neg" => self.compute_needing(LowerBits, &[ty], |[a, ..]| a.wrapping_neg()),
            "abs" => self.compute(&[ty], move |[a, ..]| (ty.extend(a) as i64).unsigned_abs()),
            "min" => self.compute(&[ty; 2], move |[a, b, ..]| Reduction::Min.apply(ty, a, b)),
            "max" => self.compute(&[ty; 2], move |[a, b, ..]| Reduction::Max.apply(ty, a, b)),
            "sad" => self.compute(&[ty; 3], move |[a, b, c, _]| c.wrapping_add(value(a).abs_diff(value(b)) as u64)),
            // The manual leaves a division by zero to the machine. GPUs give all ones.
            "div" | "rem" => {
                let wants_rest = name == "rem";
                self.compute(&[ty; 2], move |[a, b, ..]| divide(ty, ty.extend(a), ty.extend(b), wants_rest))
            }
            "mul" | "mul24" => self.multiply(ty, 2, name == "mul24"),
            "mad" | "mad24" => self.multiply(ty, 3, name == "mad24"),
            "dp4a" | "dp2a" => self.dot_product(ty, name == "dp4a"),
            _ => Err(self.lacks()),
        }
    }

    /// `add`, `min` and `max` on pairs, or with `.relu`.
    fn on_each_half(&mut self, ty: Type, name: &str) -> Result<Op> {
        let (_, reduction) = *Reduction::NAMES.iter().find(|(known, _)| *known == name).ok_or_else(|| self.lacks())?;
        let element = Type::new(ty.kind, if ty.is_pair { ty.bits / 2 } else { ty.bits });
        let rectifies = self.flag("relu");
        self.compute_needing(needs_of(ty), &[ty; 2], move |values| {
            each_element(ty, values, |[a, b, ..]| {
                let result = reduction.apply(element, a, b);
                if rectifies { Reduction::Max.apply(element, result, 0) } else { result }
            })
        })
    }

    /// With two sources, the addend is the row of zeros.
    fn multiply(&mut self, ty: Type, sources: usize, of_24_bits: bool) -> Result<Op> {
        let half = self.choice(&HALVES).ok_or_else(|| self.lacks())?;
        let result = if half == Half::Wide { Type::new(ty.kind, 2 * ty.bits) } else { ty };
        self.giving(result);
        let types = &[ty, ty, result][..sources];
        if of_24_bits {
            let narrow = Type::new(ty.kind, 24);
            let shift = if half == Half::High { 16 } else { 0 };
            let product = move |a, b| narrow.extend(a).wrapping_mul(narrow.extend(b)) >> shift;
            return self.compute(types, move |[a, b, c, _]| product(a, b).wrapping_add(c));
        }
        match half {
            Half::Low => self.compute_needing(LowerBits, types, |[a, b, c, _]| a.wrapping_mul(b).wrapping_add(c)),
            Half::High => self.compute(types, move |[a, b, c, _]| high_product(ty, a, b).wrapping_add(c)),
            Half::Wide => self.compute_needing(LowerBits, types, move |[a, b, c, _]| {
                ty.extend(a).wrapping_mul(ty.extend(b)).wrapping_add(c)
            }),
        }
    }

    fn dot_product(&mut self, first: Type, of_four: bool) -> Result<Op> {
        let of_a = Type::new(first.kind, if of_four { 8 } else { 16 });
        let of_b = Type::new(self.ty()?.kind, 8);
        let half = if of_four { Half::Low } else { self.choice(&HALVES[..2]).ok_or_else(|| self.lacks())? };
        let skipped = if half == Half::High { 16 } else { 0 };
        self.compute(&[Type::U32; 3], move |[a, b, c, _]| {
            let term = |at: u32| of_a.extend(a >> (at * of_a.bits)).wrapping_mul(of_b.extend(b >> (skipped + at * 8)));
            (0..32 / of_a.bits).map(term).fold(c, u64::wrapping_add)
        })
    }

    fn with_carry(&mut self, name: &str, ty: Type, sets_carry: bool) -> Result<Op> {
        let (base, takes_carry) = name.strip_suffix('c').map_or((name, false), |base| (base, true));
        let subtracts = base == "sub";
        let half = if base == "mad" { Some(self.choice(&HALVES[..2]).ok_or_else(|| self.lacks())?) } else { None };
        let (destination, mut sources) = self.registers(&[ty; 3][..if half.is_some() { 3 } else { 2 }])?;
        sources.resize(3, Register::ZERO);
        sources.push(if takes_carry { Register::CARRY } else { Register::ZERO });

        let unsigned = Type::new(Kind::Unsigned, ty.bits);
        let whole = move |[a, b, c, carry]: [u64; 4]| {
            let [left, right] = match half {
                None => [a, b],
                Some(Half::High) => [high_product(ty, a, b), c],
                Some(_) => [a.wrapping_mul(b), c],
            };
            let right = unsigned.integer_value(right) + i128::from(carry & 1);
            unsigned.integer_value(left) + if subtracts { -right } else { right }
        };
        let mut steps = vec![step(Register::SCRATCH, &sources, move |values| whole(values) as u64)];
        if sets_carry {
            steps.push(step(Register::CARRY, &sources, move |values| (whole(values) >> ty.bits != 0).into()));
        }
        steps.push(copy(destination, Register::SCRATCH));
        Ok(Op::Compute(steps))
    }
}

fn divide(ty: Type, a: u64, b: u64, wants_rest: bool) -> u64 {
    let quotient = match b {
        0 => return u64::MAX,
        _ if ty.is_signed() => (a as i64).wrapping_div(b as i64) as u64,
        _ => a / b,
    };
    if wants_rest { a.wrapping_sub(quotient.wrapping_mul(b)) } else { quotient }
}
