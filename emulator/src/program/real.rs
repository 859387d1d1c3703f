//! Arithmetic on floats.
//!
//! An `.approx` instruction gives the nearest value here, which lies within the manual's bounds but is seldom a GPU's
//! very bits.

use super::decoder::Decoder;
use super::instruction::Op;
use super::needs::Needs;
use crate::fault::Result;
use crate::float::{F32, F64, Format, Rounding};
use crate::ptx::Type;

pub(super) const ROUNDINGS: [(&str, Rounding); 4] =
    [("rn", Rounding::NearestEven), ("rz", Rounding::Zero), ("rm", Rounding::Down), ("rp", Rounding::Up)];

/// What modifiers ask to be done around an operation.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Finish {
    pub flushes: bool,
    pub saturates: bool,
    pub rectifies: bool,
}

impl Finish {
    pub(super) fn input(self, format: Format, bits: u64) -> f64 {
        format.value(if self.flushes { format.flush(bits) } else { bits })
    }

    pub(super) fn output(self, format: Format, bits: u64) -> u64 {
        let bits = if self.flushes { format.flush(bits) } else { bits };
        if self.saturates {
            let value = format.value(bits);
            return if value > 0.0 { format.nearest(value.min(1.0)) } else { 0 };
        }
        if self.rectifies && bits & format.sign() != 0 { 0 } else { bits }
    }
}

/// Applies `element` to a value of this type, or to both halves of a pair.
pub(super) fn each_element(ty: Type, values: [u64; 4], element: impl Fn([u64; 4]) -> u64) -> u64 {
    if !ty.is_pair {
        return element(values);
    }
    let half = ty.bits / 2;
    element(values) & ty.mask() >> half | element(values.map(|bits| bits >> half)) << half
}

/// For an instruction that uses [`each_element`].
pub(super) fn needs_of(ty: Type) -> Needs {
    if ty.is_pair { Needs::Halves { source_bits: ty.bits / 2, result_bits: ty.bits / 2 } } else { Needs::All }
}

#[derive(Clone, Copy)]
enum Operation {
    Add,
    Subtract,
    Multiply,
    Fused,
    Divide,
    /// Multiplies by the reciprocal, so a huge divisor gives zero.
    DivideQuickly,
    Reciprocal,
    SquareRoot,
    Approximate(fn(f64) -> f64),
    /// Reads and writes only the upper half of an `f64`.
    Coarse(fn(f64) -> f64),
    Extreme(Extreme),
}

#[derive(Clone, Copy)]
pub(super) struct Extreme {
    pub largest: bool,
    pub keeps_nan: bool,
    pub by_magnitude: bool,
}

impl Extreme {
    pub(super) fn of(self, a: f64, b: f64) -> f64 {
        let [x, y] = if self.by_magnitude { [a.abs(), b.abs()] } else { [a, b] };
        let chosen = match (x.is_nan(), y.is_nan()) {
            (false, false) if x.total_cmp(&y).is_gt() == self.largest => x,
            (false, false) => y,
            _ if self.keeps_nan => f64::NAN,
            (true, _) => y,
            (_, true) => x,
        };
        if self.by_magnitude && a.is_sign_negative() != b.is_sign_negative() { -chosen } else { chosen }
    }
}

impl Operation {
    fn sources(self) -> usize {
        match self {
            Self::Fused => 3,
            Self::Reciprocal | Self::SquareRoot | Self::Approximate(_) | Self::Coarse(_) => 1,
            _ => 2,
        }
    }

    #[inline(never)]
    fn apply(self, format: Format, rounding: Rounding, [a, b, c]: [f64; 3]) -> u64 {
        const UPPER_HALF: u64 = u64::MAX << 32;
        match self {
            Self::Add => format.fused(a, 1.0, b, rounding),
            Self::Subtract => format.fused(a, 1.0, -b, rounding),
            Self::Multiply => format.product(a, b, rounding),
            Self::Fused => format.fused(a, b, c, rounding),
            Self::Divide => format.quotient(a, b, rounding),
            Self::DivideQuickly if b.abs() > 1.0 / f64::from(f32::MIN_POSITIVE) => format.nearest(a * 0f64.copysign(b)),
            Self::DivideQuickly => format.nearest(a / b),
            Self::Reciprocal => format.quotient(1.0, a, rounding),
            Self::SquareRoot => format.square_root(a, rounding),
            Self::Approximate(function) => format.nearest(function(a)),
            Self::Coarse(function) => match function(f64::from_bits(a.to_bits() & UPPER_HALF)) {
                result if result.is_nan() => format.nan() & UPPER_HALF,
                result => result.to_bits() & UPPER_HALF,
            },
            Self::Extreme(extreme) => format.nearest(extreme.of(a, b)),
        }
    }
}

fn single(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

pub(super) fn single_bits(value: f32) -> u64 {
    if value.is_nan() { F32.nan() } else { value.to_bits().into() }
}

fn double(bits: u64) -> f64 {
    f64::from_bits(bits)
}

impl Decoder<'_, '_> {
    pub(super) fn finish(&mut self) -> Finish {
        Finish { flushes: self.flag("ftz"), saturates: self.flag("sat"), rectifies: self.flag("relu") }
    }

    pub(super) fn real(&mut self, name: &str) -> Result<Op> {
        let ty = self.ty()?;
        let format = ty.format().ok_or_else(|| self.lacks())?;
        if matches!(name, "neg" | "abs" | "copysign") {
            return self.change_sign(name, ty, format);
        }
        let finish = self.finish();
        let rounding = self.choice(&ROUNDINGS).unwrap_or(Rounding::NearestEven);
        let operation = self.operation(name, format == F64 && finish.flushes)?;
        let types = &[ty; 3][..operation.sources()];

        // The CPU's own arithmetic, where it is the same.
        let is_plain = finish == Finish::default() && rounding == Rounding::NearestEven && !ty.is_pair;
        match (is_plain.then_some(format), operation) {
            (Some(F32), Operation::Add) => self.compute(types, |[a, b, ..]| single_bits(single(a) + single(b))),
            (Some(F32), Operation::Subtract) => self.compute(types, |[a, b, ..]| single_bits(single(a) - single(b))),
            (Some(F32), Operation::Multiply) => self.compute(types, |[a, b, ..]| single_bits(single(a) * single(b))),
            (Some(F32), Operation::Divide) => self.compute(types, |[a, b, ..]| single_bits(single(a) / single(b))),
            (Some(F32), Operation::Fused) => {
                self.compute(types, |[a, b, c, _]| single_bits(single(a).mul_add(single(b), single(c))))
            }
            (Some(F64), Operation::Add) => self.compute(types, |[a, b, ..]| (double(a) + double(b)).to_bits()),
            (Some(F64), Operation::Multiply) => self.compute(types, |[a, b, ..]| (double(a) * double(b)).to_bits()),
            (Some(F64), Operation::Fused) => {
                self.compute(types, |[a, b, c, _]| double(a).mul_add(double(b), double(c)).to_bits())
            }
            _ => self.compute_needing(needs_of(ty), types, move |values| {
                each_element(ty, values, |[a, b, c, _]| {
                    let inputs = [finish.input(format, a), finish.input(format, b), finish.input(format, c)];
                    finish.output(format, operation.apply(format, rounding, inputs))
                })
            }),
        }
    }

    fn operation(&mut self, name: &str, is_coarse: bool) -> Result<Operation> {
        let inverse_root: fn(f64) -> f64 = |value| 1.0 / value.sqrt();
        Ok(match (name, self.flag("approx")) {
            ("add", false) => Operation::Add,
            ("sub", false) => Operation::Subtract,
            ("mul", false) => Operation::Multiply,
            ("fma" | "mad", false) => Operation::Fused,
            ("div", true) => Operation::DivideQuickly,
            ("div", false) => {
                self.flag("full");
                Operation::Divide
            }
            ("rcp", true) if is_coarse => Operation::Coarse(f64::recip),
            ("rsqrt", true) if is_coarse => Operation::Coarse(inverse_root),
            ("rcp", _) => Operation::Reciprocal,
            ("sqrt", _) => Operation::SquareRoot,
            ("rsqrt", true) => Operation::Approximate(inverse_root),
            ("sin", true) => Operation::Approximate(f64::sin),
            ("cos", true) => Operation::Approximate(f64::cos),
            ("lg2", true) => Operation::Approximate(f64::log2),
            ("ex2", true) => Operation::Approximate(f64::exp2),
            ("tanh", true) => Operation::Approximate(f64::tanh),
            ("min" | "max", false) => Operation::Extreme(Extreme {
                largest: name == "max",
                keeps_nan: self.flag("NaN"),
                by_magnitude: self.flag("xorsign") && self.flag("abs"),
            }),
            _ => return Err(self.lacks()),
        })
    }

    fn change_sign(&mut self, name: &str, ty: Type, format: Format) -> Result<Op> {
        let signs = if ty.is_pair { format.sign() | format.sign() << format.bits() } else { format.sign() };
        if name == "copysign" {
            return self.compute_needing(Needs::OneBitOf(2), &[ty; 2], move |[a, b, ..]| a & signs | b & !signs);
        }
        let cleared = if name == "abs" { signs } else { 0 };
        let flipped = signs ^ cleared;
        if self.flag("ftz") {
            let flushed = move |values| each_element(ty, values, |[a, ..]| format.flush(a));
            return self.compute_needing(needs_of(ty), &[ty], move |values| flushed(values) & !cleared ^ flipped);
        }
        self.compute_needing(needs_of(ty), &[ty], move |[a, ..]| a & !cleared ^ flipped)
    }
}
