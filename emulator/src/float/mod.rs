//! Floats of any format, rounded in any direction. A value is its bits, in the low end of a `u64`.

mod exact;

use exact::Exact;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rounding {
    NearestEven,
    NearestAway,
    Zero,
    Down,
    Up,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    exponent_bits: u8,
    fraction_bits: u8,
}

pub(crate) const E4M3: Format = Format { exponent_bits: 4, fraction_bits: 3 };
pub(crate) const E5M2: Format = Format { exponent_bits: 5, fraction_bits: 2 };
pub(crate) const F16: Format = Format { exponent_bits: 5, fraction_bits: 10 };
pub(crate) const BF16: Format = Format { exponent_bits: 8, fraction_bits: 7 };
/// A register has these 19 bits at the top of its 32.
pub(crate) const TF32: Format = Format { exponent_bits: 8, fraction_bits: 10 };
pub(crate) const F32: Format = Format { exponent_bits: 8, fraction_bits: 23 };
pub(crate) const F64: Format = Format { exponent_bits: 11, fraction_bits: 52 };

impl Format {
    pub(crate) fn bits(self) -> u32 {
        u32::from(1 + self.exponent_bits + self.fraction_bits)
    }

    pub(crate) fn sign(self) -> u64 {
        1 << (self.bits() - 1)
    }

    /// The canonical NaN.
    pub(crate) fn nan(self) -> u64 {
        self.sign() - 1
    }

    /// The exponent of the smallest normal number.
    fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    /// The magnitude after the largest finite one: infinity, or NaN in the format that has no infinity.
    fn overflow(self) -> u64 {
        if self == E4M3 { self.nan() } else { self.nan() >> self.fraction_bits << self.fraction_bits }
    }

    pub(crate) fn is_subnormal(self, bits: u64) -> bool {
        (1..1 << self.fraction_bits).contains(&(bits & self.nan()))
    }

    /// Turns a subnormal number into a zero of its sign.
    pub(crate) fn flush(self, bits: u64) -> u64 {
        if self.is_subnormal(bits) { bits & self.sign() } else { bits }
    }

    /// Exact, since an `f64` holds every value of every format.
    #[inline]
    pub(crate) fn value(self, bits: u64) -> f64 {
        match self {
            F64 => f64::from_bits(bits),
            F32 => f32::from_bits(bits as u32).into(),
            BF16 => f32::from_bits((bits as u32) << 16).into(),
            _ => self.narrow_value(bits),
        }
    }

    fn narrow_value(self, bits: u64) -> f64 {
        let magnitude = bits & self.nan();
        let value = if magnitude == self.nan() || magnitude > self.overflow() {
            f64::NAN
        } else if magnitude == self.overflow() {
            f64::INFINITY
        } else {
            let above_least = (magnitude >> self.fraction_bits).saturating_sub(1);
            let significand = magnitude - (above_least << self.fraction_bits);
            let exponent = above_least as i32 + self.least_exponent() - i32::from(self.fraction_bits);
            significand as f64 * f64::from_bits(((exponent + 1023) as u64) << 52)
        };
        if bits & self.sign() == 0 { value } else { -value }
    }

    pub(crate) fn round(self, value: f64, rounding: Rounding) -> u64 {
        if value.is_nan() {
            // Only doubles carry a payload. It comes out quiet.
            if self == F64 { value.to_bits() | 1 << 51 } else { self.nan() }
        } else if value.is_infinite() {
            self.signed(self.overflow(), value < 0.0)
        } else {
            Exact::of(value).round(self, rounding)
        }
    }

    pub(crate) fn nearest(self, value: f64) -> u64 {
        self.round(value, Rounding::NearestEven)
    }

    /// As [`Self::round`], but what is too large becomes the largest finite number.
    pub(crate) fn round_to_finite(self, value: f64, rounding: Rounding) -> u64 {
        let largest = self.value(self.overflow() - 1);
        self.round(value.clamp(-largest, largest), rounding)
    }

    pub(crate) fn round_integer(self, value: i128, rounding: Rounding) -> u64 {
        Exact::integer(value).round(self, rounding)
    }

    /// `a * b + c`, rounded once. Sums and products are cases of it.
    pub(crate) fn fused(self, a: f64, b: f64, c: f64, rounding: Rounding) -> u64 {
        if !a.is_finite() || !b.is_finite() {
            self.round(a * b + c, rounding)
        } else if !c.is_finite() {
            self.round(c, rounding)
        } else {
            Exact::of(a).times(Exact::of(b)).plus(Exact::of(c), rounding).round(self, rounding)
        }
    }

    pub(crate) fn product(self, a: f64, b: f64, rounding: Rounding) -> u64 {
        // The zero that changes the sign of no other zero.
        let zero = if rounding == Rounding::Down { 0.0 } else { -0.0 };
        self.fused(a, b, zero, rounding)
    }

    pub(crate) fn quotient(self, a: f64, b: f64, rounding: Rounding) -> u64 {
        if a.is_finite() && b.is_finite() && a != 0.0 && b != 0.0 {
            Exact::of(a).over(Exact::of(b)).round(self, rounding)
        } else {
            self.round(a / b, rounding)
        }
    }

    pub(crate) fn square_root(self, a: f64, rounding: Rounding) -> u64 {
        if a.is_finite() && a > 0.0 {
            Exact::of(a).square_root().round(self, rounding)
        } else {
            self.round(a.sqrt(), rounding)
        }
    }

    fn signed(self, magnitude: u64, negative: bool) -> u64 {
        if negative { magnitude | self.sign() } else { magnitude }
    }
}
