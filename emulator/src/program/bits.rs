//! Moves, logic, shifts and bit fields.

use super::decoder::{Decoder, copy, rows_of, step};
use super::instruction::{Compute, Op};
use super::needs::Needs::{self, OneBitOf};
use crate::fault::Result;
use crate::ptx::{Kind, Operand, Space, Type};
use crate::registers::Register;

const AMOUNT: Type = Type::U32;

/// The selectors of `prmt`'s generic form that each of its modes stands for, by the low two bits of its own.
const PERMUTATIONS: [(&str, [u64; 4]); 6] = [
    ("f4e", [0x3210, 0x4321, 0x5432, 0x6543]),
    ("b4e", [0x5670, 0x6701, 0x7012, 0x0123]),
    ("rc8", [0x0000, 0x1111, 0x2222, 0x3333]),
    ("ecl", [0x3210, 0x3211, 0x3222, 0x3333]),
    ("ecr", [0x0000, 0x1110, 0x2210, 0x3210]),
    ("rc16", [0x1010, 0x3232, 0x1010, 0x3232]),
];

/// This many ones, at the low end.
fn ones(count: u64) -> u64 {
    !u64::MAX.unbounded_shl(count as u32)
}

fn joined(low: u64, high: u64) -> u64 {
    high << 32 | low & ones(32)
}

impl Decoder<'_, '_> {
    pub(super) fn mov(&mut self) -> Result<Op> {
        let ty = self.ty()?;
        let steps = match (self.peek(0), self.peek(1)) {
            (Some(Operand::Vector(_)), _) => self.unpack(ty)?,
            (_, Some(Operand::Vector(_))) => self.pack(ty)?,
            (_, Some(Operand::Name(name, 0))) if matches!(name.as_str(), "%clock" | "%clock64" | "%globaltimer") => {
                let destination = self.destination()?;
                self.operand()?;
                return Ok(Op::Clock(destination));
            }
            (_, Some(source @ Operand::Name(name, _))) if self.place(name)?.is_some_and(|place| place.is_local()) => {
                let destination = self.destination()?;
                self.operand()?;
                let offset = self.address_of(source, Space::Generic)?.offset;
                vec![step(destination, &[Register::FRAME], move |[frame, ..]| frame.wrapping_add(offset))]
            }
            _ => {
                let (destinations, _) = rows_of(vec![self.destination()?], ty);
                let (sources, _) = rows_of(vec![self.source(ty)?], ty);
                destinations.into_iter().zip(sources).map(|(destination, source)| copy(destination, source)).collect()
            }
        };
        Ok(Op::Compute(steps))
    }

    /// The type of each item of a vector that makes up one value.
    fn part_of(&self, ty: Type, parts: usize) -> Result<Type> {
        let is_valid = matches!(parts, 1 | 2 | 4) && (8..=64).contains(&(ty.bits / parts as u32));
        if !is_valid || (parts > 1 && ty.kind != Kind::Bits) {
            return Err(self.invalid(&format!("cannot have {parts} parts")));
        }
        Ok(Type::new(Kind::Bits, ty.bits / parts as u32))
    }

    fn unpack(&mut self, ty: Type) -> Result<Vec<Compute>> {
        let items = self.items()?;
        let part = self.part_of(ty, items.len())?;
        let (rows, _) = rows_of(vec![self.source(ty)?], ty);
        let shifted = |(at, item): (u32, _)| {
            let start = at * part.bits;
            let destination = self.giving(part).destination_of(item)?;
            Ok(step(destination, &[rows[start as usize / 64]], move |[a, ..]| a >> (start % 64)).needing(OneBitOf(1)))
        };
        (0..).zip(items).map(shifted).collect()
    }

    fn pack(&mut self, ty: Type) -> Result<Vec<Compute>> {
        let (rows, _) = rows_of(vec![self.destination()?], ty);
        let items = self.items()?;
        let part = self.part_of(ty, items.len())?;
        let parts = items.iter().map(|item| self.source_of(item, part)).collect::<Result<Vec<_>>>()?;
        // The parts that it does not have are zeros, so their shifts do not matter.
        let placed = move |value: u64, at: u32| (value & part.mask()).wrapping_shl(at * part.bits);
        let join = move |[a, b, c, d]: [u64; 4]| placed(a, 0) | placed(b, 1) | placed(c, 2) | placed(d, 3);
        let of_rows = rows.iter().zip(parts.chunks(parts.len() / rows.len()));
        Ok(of_rows.map(|(&row, parts)| step(row, parts, join).needing(OneBitOf(4))).collect())
    }

    pub(super) fn bitwise(&mut self, name: &str) -> Result<Op> {
        let ty = self.ty()?;
        let unused_bits = 64 - ty.bits;
        match name {
            "and" => self.logic(ty, 2, |[a, b, ..]| a & b),
            "or" => self.logic(ty, 2, |[a, b, ..]| a | b),
            "xor" => self.logic(ty, 2, |[a, b, ..]| a ^ b),
            "not" => self.logic(ty, 1, |[a, ..]| !a),
            "cnot" => self.compute(&[ty], move |[a, ..]| (a & ty.mask() == 0).into()),
            "lop3" => {
                let (destination, sources) = self.registers(&[ty; 3])?;
                let table = self.number()?;
                let look_up = step(destination, &sources, move |[a, b, c, _]| look_up(table, [a, b, c]));
                Ok(Op::Compute(vec![look_up.needing(OneBitOf(3))]))
            }
            "shl" => self.compute_needing(OneBitOf(1), &[ty, AMOUNT], |[a, b, ..]| a.unbounded_shl(b as u32)),
            "shr" if ty.is_signed() => self.compute_needing(OneBitOf(1), &[ty, AMOUNT], move |[a, b, ..]| {
                (ty.extend(a) as i64).unbounded_shr(b as u32) as u64
            }),
            "shr" => self
                .compute_needing(OneBitOf(1), &[ty, AMOUNT], move |[a, b, ..]| (a & ty.mask()).unbounded_shr(b as u32)),
            "shf" => {
                let left = self.choice(&[("l", true), ("r", false)]).ok_or_else(|| self.lacks())?;
                let limit = self.limit()?;
                self.compute_needing(OneBitOf(2), &[ty, ty, AMOUNT], move |[a, b, c, _]| {
                    joined(a, b) >> if left { 32 - limit(c) } else { limit(c) }
                })
            }
            "prmt" => {
                let mode = self.choice(&PERMUTATIONS);
                self.compute_needing(OneBitOf(2), &[ty; 3], move |[a, b, c, _]| {
                    permute(joined(a, b), mode.map_or(c, |it| it[c as usize % 4]))
                })
            }
            "popc" => self.giving(AMOUNT).compute(&[ty], move |[a, ..]| (a & ty.mask()).count_ones().into()),
            "clz" => self.giving(AMOUNT).compute_needing(Needs::Extremes, &[ty], move |[a, ..]| {
                ((a & ty.mask()).leading_zeros() - unused_bits).into()
            }),
            "brev" => self.logic(ty, 1, move |[a, ..]| a.reverse_bits() >> unused_bits),
            "bfind" => {
                let from_top = self.flag("shiftamt");
                let needs = if ty.is_signed() { Needs::All } else { Needs::Extremes };
                self.giving(AMOUNT).compute_needing(needs, &[ty], move |[a, ..]| {
                    let significant = if ty.integer_value(a) < 0 { !ty.extend(a) } else { ty.extend(a) };
                    let found = significant.checked_ilog2();
                    found.map_or(u32::MAX, |bit| if from_top { ty.bits - 1 - bit } else { bit }).into()
                })
            }
            "bfe" => self.compute_needing(OneBitOf(1), &[ty, AMOUNT, AMOUNT], move |[a, start, length, _]| {
                let shifted = (ty.integer_value(a) >> (start & 0xff).min(64)) as u64;
                low_field(ty.kind, shifted, length & 0xff)
            }),
            "bfi" => self.compute_needing(OneBitOf(2), &[ty, ty, AMOUNT, AMOUNT], |[a, b, start, length]| {
                let shifted = |value: u64| value.unbounded_shl(start as u32 & 0xff);
                let field = shifted(ones(length & 0xff));
                b & !field | shifted(a) & field
            }),
            "fns" => self.compute(&[ty; 3], |[mask, base, offset, _]| nth_one(mask, base as u32, offset as i32).into()),
            "bmsk" => {
                let limit = self.limit()?;
                self.compute(&[ty; 2], move |[start, length, ..]| ones(limit(length)) << limit(start))
            }
            "szext" => {
                let limit = self.limit()?;
                self.compute_needing(OneBitOf(1), &[ty; 2], move |[a, length, ..]| low_field(ty.kind, a, limit(length)))
            }
            _ => Err(self.lacks()),
        }
    }

    fn logic(
        &mut self,
        ty: Type,
        sources: usize,
        function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
    ) -> Result<Op> {
        self.compute_needing(OneBitOf(sources), &[ty; 2][..sources], function)
    }

    /// What `.clamp` or `.wrap` makes of a count of bits.
    fn limit(&mut self) -> Result<impl Fn(u64) -> u64 + use<>> {
        let clamps = self.choice(&[("clamp", true), ("wrap", false)]).ok_or_else(|| self.lacks())?;
        Ok(move |count: u64| if clamps { (count & ones(32)).min(32) } else { count % 32 })
    }
}

/// Bit by bit, the entry of a truth table that three values choose.
fn look_up(table: u64, [a, b, c]: [u64; 3]) -> u64 {
    let matching = |value: u64, bit: u64| if bit == 0 { !value } else { value };
    let rows = (0..8).filter(|row| table >> row & 1 == 1);
    rows.fold(0, |result, row| result | matching(a, row & 4) & matching(b, row & 2) & matching(c, row & 1))
}

/// Counts ones from `base`, upwards or downwards by the sign of `offset`. All ones stands for none.
fn nth_one(mask: u64, base: u32, offset: i32) -> u32 {
    let mut ones = (0..u32::BITS).filter(|&at| mask >> at & 1 == 1);
    let skipped = offset.unsigned_abs().saturating_sub(1) as usize;
    let found = match offset {
        0 => ones.find(|&at| at == base),
        1.. => ones.filter(|&at| at >= base).nth(skipped),
        _ => ones.filter(|&at| at <= base).nth_back(skipped),
    };
    found.unwrap_or(u32::MAX)
}

fn low_field(kind: Kind, value: u64, length: u64) -> u64 {
    if length == 0 { 0 } else { Type::new(kind, length.min(64) as u32).extend(value) }
}

fn permute(bytes: u64, selectors: u64) -> u64 {
    (0..4).fold(0, |result, at| {
        let selector = selectors >> (4 * at);
        let byte = (bytes >> (8 * (selector & 7))) as i8;
        let byte = if selector & 8 == 0 { byte } else { byte >> 7 };
        result | u64::from(byte as u8) << (8 * at)
    })
}
