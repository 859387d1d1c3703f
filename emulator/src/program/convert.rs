//! `cvt`, and conversions between address spaces.

use super::decoder::{Decoder, step};
use super::instruction::Op;
use super::needs::Needs;
use super::real::{Finish, ROUNDINGS};
use crate::address;
use crate::fault::Result;
use crate::float::{F32, F64, Format, Rounding, TF32};
use crate::ptx::{Space, Type};
use crate::registers::Register;

type ToWhole = fn(f64) -> f64;

const TO_WHOLE: [(&str, ToWhole); 4] =
    [("rni", f64::round_ties_even), ("rzi", f64::trunc), ("rmi", f64::floor), ("rpi", f64::ceil)];

/// From one float to another.
#[derive(Clone, Copy)]
struct Conversion {
    to: Format,
    from: Format,
    rounding: Rounding,
    to_whole: Option<ToWhole>,
    stays_finite: bool,
    finish: Finish,
}

/// `.ftz` concerns only the side that is `f32`.
fn on_side(finish: Finish, format: Format) -> Finish {
    Finish { flushes: finish.flushes && format == F32, ..finish }
}

impl Conversion {
    #[inline(never)]
    fn apply(&self, bits: u64) -> u64 {
        let Self { to, from, rounding, finish, .. } = *self;
        let value = on_side(finish, from).input(from, bits);
        let value = self.to_whole.map_or(value, |to_whole| to_whole(value));
        let rounded = if self.stays_finite { to.round_to_finite(value, rounding) } else { to.round(value, rounding) };
        on_side(finish, to).output(to, rounded) << if to == TF32 { 13 } else { 0 }
    }
}

impl Decoder<'_, '_> {
    pub(super) fn convert(&mut self) -> Result<Op> {
        if self.flag("pack") {
            return self.pack_integers();
        }
        let to = self.ty()?;
        let from = self.ty()?;
        match (to.format(), from.format()) {
            (None, None) if self.flag("sat") => {
                self.compute(&[from], move |[a, ..]| to.saturate(from.integer_value(a)))
            }
            (None, None) => self.compute_needing(Needs::OneBitOf(1), &[from], move |[a, ..]| to.extend(from.extend(a))),
            (None, Some(format)) => self.float_to_integer(to, from, format),
            (Some(format), None) => {
                let rounding = self.choice(&ROUNDINGS).ok_or_else(|| self.lacks())?;
                let finish = self.finish();
                let rounded = move |a| format.round_integer(from.integer_value(a), rounding);
                self.compute(&[from], move |[a, ..]| finish.output(format, rounded(a)))
            }
            (Some(to_format), Some(from_format)) => {
                let away = self.flag("rna").then_some(Rounding::NearestAway);
                let conversion = Conversion {
                    to: to_format,
                    from: from_format,
                    rounding: self.choice(&ROUNDINGS).or(away).unwrap_or(Rounding::NearestEven),
                    to_whole: self.choice(&TO_WHOLE),
                    stays_finite: self.flag("satfinite"),
                    finish: self.finish(),
                };
                self.between_floats(to, from, conversion)
            }
        }
    }

    fn between_floats(&mut self, to: Type, from: Type, conversion: Conversion) -> Result<Op> {
        let pair = move |high, low| conversion.apply(high) << (to.bits / 2) | conversion.apply(low);
        match (to.is_pair, from.is_pair) {
            (false, false) => self.compute(&[from], move |[a, ..]| conversion.apply(a)),
            (true, true) => {
                let needs = Needs::Halves { source_bits: from.bits / 2, result_bits: to.bits / 2 };
                self.compute_needing(needs, &[from], move |[a, ..]| pair(a >> (from.bits / 2), a))
            }
            (true, false) => self.compute_needing(Needs::Pair(to.bits / 2), &[from; 2], move |[a, b, ..]| pair(a, b)),
            (false, true) => Err(self.lacks()),
        }
    }

    fn float_to_integer(&mut self, to: Type, from: Type, format: Format) -> Result<Op> {
        let to_whole = self.choice(&TO_WHOLE).ok_or_else(|| self.lacks())?;
        // It saturates with or without being asked to.
        let finish = on_side(self.finish(), format);
        let for_nan = if format == F64 || to.bits == 64 { to.extend(1 << (to.bits - 1)) } else { 0 };
        self.compute(&[from], move |[a, ..]| match finish.input(format, a) {
            value if value.is_nan() => for_nan,
            value => to.saturate(to_whole(value) as i128),
        })
    }

    fn pack_integers(&mut self) -> Result<Op> {
        let to = self.ty()?;
        let from = self.ty()?;
        self.flag("sat");
        self.flag("b32");
        let narrow = move |bits| to.saturate(from.integer_value(bits)) & to.mask();
        let sources = &[from; 3][..if to.bits == 16 { 2 } else { 3 }];
        self.giving(Type::U32).compute(sources, move |[a, b, c, _]| (c << to.bits | narrow(a)) << to.bits | narrow(b))
    }

    /// Only shared memory has addresses of its own. Those of the other spaces are generic already.
    pub(super) fn convert_address(&mut self, name: &str) -> Result<Op> {
        let space = self.space();
        if name == "isspacep" {
            let window = match space {
                Space::Global => address::GLOBAL,
                Space::Shared => address::SHARED,
                Space::Local => address::LOCAL,
                Space::Parameter => address::PARAMETERS,
                _ => return Err(self.lacks()),
            };
            return self
                .giving(Type::PREDICATE)
                .compute(&[Type::B64], move |[a, ..]| (address::window(a) == window).into());
        }
        self.ty()?;
        let window = if space == Space::Shared { address::SHARED } else { 0 };
        let is_from_generic = self.flag("to");
        let change = if is_from_generic { window.wrapping_neg() } else { window };
        let destination = self.destination()?;
        let operand = self.operand()?;
        let address = self.address_of(operand, space)?;
        let is_variable = address.base == Register::ZERO || address.base == Register::FRAME;
        if address.mask != u64::MAX || (is_from_generic && is_variable) {
            return Err(self.invalid("needs a register of 64 bits"));
        }
        let offset = address.offset.wrapping_add(change);
        Ok(Op::Compute(vec![step(destination, &[address.base], move |[a, ..]| a.wrapping_add(offset))]))
    }
}
