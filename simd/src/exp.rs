//! The exponential function, on a whole vector at once.
//!
//! With `n = round(x / ln 2)` and `r = x - n ln 2`, `e^x` is `2^n e^r`. A short polynomial gives
//! `e^r`, as `r` is small, and `2^n` is built from its bits.

use fearless_simd::prelude::*;
use opdock_sdk::Float;

use crate::VectorReal;

pub struct ExpConstants<W: 'static> {
    pub(crate) mantissa_bits: u32,
    /// Adding this rounds a value to an integer, and leaves the biased exponent of `2^(n - 1)` in
    /// the low bits of the sum. `2^n` itself would overflow a little before `e^x` does.
    pub(crate) rounder: W,
    /// `ln 2` in two parts. The first is so short that `n` times it is exact.
    ln_2: [W; 2],
    /// `2 e^r`, highest power first.
    series: &'static [W],
    /// At these ends the result is zero and infinity, and `2^(n - 1)` still fits its bits.
    range: [W; 2],
}

pub(crate) const F32: ExpConstants<f32> = ExpConstants {
    mantissa_bits: 23,
    rounder: ((3 << 22) + 126) as f32,
    ln_2: [2839.0 / 4096.0, 3.194_618_3e-5],
    // A minimax fit, with a relative error of 9e-8.
    series: &[0.016_580_614, 0.083_795_95, 0.333_352_74, 0.999_983, 1.999_999_4, 2.0],
    range: [-87.3, 89.0],
};

pub(crate) const F64: ExpConstants<f64> = ExpConstants {
    mantissa_bits: 52,
    rounder: ((3u64 << 51) + 1022) as f64,
    ln_2: [2_977_044_471.0 / 4_294_967_296.0, 1.908_214_929_270_587_7e-10],
    series: &doubled_taylor_series::<14>(),
    range: [-708.3, 710.0],
};

const fn doubled_taylor_series<const N: usize>() -> [f64; N] {
    let mut terms = [2.0; N];
    let (mut power, mut factorial) = (1, 1.0);
    while power < N {
        factorial *= power as f64;
        terms[N - 1 - power] = 2.0 / factorial;
        power += 1;
    }
    terms
}

/// `e^x` in each lane, with a relative error under twice the type's epsilon.
///
/// NaN stays NaN and overflow gives infinity. Results under 1.5 times the smallest normal number
/// may be zero, which spares masked inputs the slow subnormal arithmetic of some CPUs.
#[inline(always)]
pub fn exp<S: Simd, V: fearless_simd::SimdFloat<S, Element: VectorReal>>(x: V) -> V {
    // In this order of operands, `min` and `max` pass on a NaN in `x` on every path.
    exp_nonpositive(V::splat(x.token(), V::Element::EXP.range[1]).min(x))
}

/// As [`exp`] and a little quicker, where no lane is above zero, as after taking away a maximum. One that would overflow
/// gives any value.
#[inline(always)]
pub fn exp_nonpositive<S: Simd, V: fearless_simd::SimdFloat<S, Element: VectorReal>>(x: V) -> V {
    let ExpConstants { mantissa_bits, rounder, ln_2, series, range } = V::Element::EXP;
    let x = V::splat(x.token(), range[0]).max(x);
    let rounded = x.mul_add(V::Element::from_f64(std::f64::consts::LOG2_E), rounder);
    let n = rounded - rounder;
    let r = n.mul_add(-ln_2[1], n.mul_add(-ln_2[0], x));

    polynomial(series, r) * V::from_bits(rounded.to_bits() << mantissa_bits)
}

/// `coefficients` has the highest power first.
#[inline(always)]
pub(crate) fn polynomial<S: Simd, V: fearless_simd::SimdFloat<S>>(coefficients: &[V::Element], x: V) -> V {
    let mut sum = V::splat(x.token(), coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}
