//! The functions on whole vectors that `opdock_simd` lacks. Rare arguments go to the standard library, lane by lane.

use std::f64::consts::{FRAC_2_PI, LN_2, SQRT_2};

use opdock_sdk::{Float, Real};
use opdock_simd::prelude::*;

/// What the functions need to know of f32 or f64.
pub trait Lane: VectorReal {
    const MANTISSA_BITS: u32;
    const EXPONENT_BIAS: f64;
    const SMALLEST_NORMAL: f64;
    /// How many terms of the series for `log`, and for `sin` and `cos`, reach the type's precision.
    const LOG_TERMS: usize;
    const WAVE_TERMS: usize;
    /// `π / 2` in parts. All but the last are so short that their multiples are exact, for angles up to `LARGEST_ANGLE`.
    const QUARTER_TURN: [f64; 4];
    const LARGEST_ANGLE: f64;
}

impl Lane for f32 {
    const MANTISSA_BITS: u32 = 23;
    const EXPONENT_BIAS: f64 = 127.0;
    const SMALLEST_NORMAL: f64 = f32::MIN_POSITIVE as f64;
    const LOG_TERMS: usize = 4;
    const WAVE_TERMS: usize = 5;
    const QUARTER_TURN: [f64; 4] = [1.5703125, 0.0004837512969970703, 7.549533620476723e-8, 2.563344151594519e-12];
    const LARGEST_ANGLE: f64 = 8192.0;
}

impl Lane for f64 {
    const MANTISSA_BITS: u32 = 52;
    const EXPONENT_BIAS: f64 = 1023.0;
    const SMALLEST_NORMAL: f64 = f64::MIN_POSITIVE;
    const LOG_TERMS: usize = 10;
    const WAVE_TERMS: usize = 8;
    const QUARTER_TURN: [f64; 4] =
        [1.5707963276654482, -8.705515692000731e-10, -3.503434396954818e-19, -1.1351118607522202e-28];
    const LARGEST_ANGLE: f64 = 1_048_576.0;
}

#[inline(always)]
pub fn sigmoid<S: Simd, W: Lane>(simd: S, x: Vector<W, S>) -> Vector<W, S> {
    W::splat(simd, 1.0) / (exp(-x) + W::ONE)
}

/// With `x = 2^e m` and `m` near 1, it is `e ln 2 + 2 atanh(s)` for `s = (m - 1) / (m + 1)`.
#[inline(always)]
pub fn log<S: Simd, W: Lane>(simd: S, x: Vector<W, S>) -> Vector<W, S> {
    if !(x.simd_ge(W::splat(simd, W::SMALLEST_NORMAL)) & x.simd_lt(W::INFINITY)).all_true() {
        return by_lane::<S, W>(x, x, |x, _| Real::ln(x));
    }
    let one = W::splat(simd, 1.0);
    let other_bits = 8 * size_of::<W>() as u32 - W::MANTISSA_BITS;
    let mantissa = <Vector<W, S>>::from_bits(((x.to_bits() << other_bits) >> other_bits) | one.to_bits());
    // The last bit of this number is worth 1, so an integer in its low bits is added to it.
    let carrier = W::splat(simd, (1u64 << W::MANTISSA_BITS) as f64);
    let biased = <Vector<W, S>>::from_bits((x.to_bits() >> W::MANTISSA_BITS) | carrier.to_bits()) - carrier;
    let exponent = biased - W::splat(simd, W::EXPONENT_BIAS);

    let is_high = mantissa.simd_gt(W::splat(simd, SQRT_2));
    let mantissa = is_high.select(mantissa * W::splat(simd, 0.5), mantissa);
    let exponent = is_high.select(exponent + one, exponent);
    let s = (mantissa - one) / (mantissa + one);
    let square = s * s;
    let mut series = W::splat(simd, 0.0);
    for term in (1..W::LOG_TERMS + 1).rev() {
        series = series.mul_add(square, W::splat(simd, 2.0 / (2 * term + 1) as f64));
    }
    exponent.mul_add(W::splat(simd, LN_2), (s * square).mul_add(series, s + s))
}

/// The sine, or if `IS_COSINE` the sine of a quarter turn more.
#[inline(always)]
pub fn wave<S: Simd, W: Lane, const IS_COSINE: bool>(simd: S, x: Vector<W, S>) -> Vector<W, S> {
    if !x.abs().simd_le(W::splat(simd, W::LARGEST_ANGLE)).all_true() {
        return by_lane::<S, W>(x, x, |x, _| if IS_COSINE { Real::cos(x) } else { Real::sin(x) });
    }
    let turns = (x * W::splat(simd, FRAC_2_PI)).round_ties_even();
    let mut rest = x;
    for part in W::QUARTER_TURN {
        rest = turns.mul_add(W::splat(simd, -part), rest);
    }

    let square = rest * rest;
    let mut sine = W::splat(simd, 0.0);
    let mut cosine = sine;
    for term in (1..W::WAVE_TERMS + 1).rev() {
        sine = sine.mul_add(square, W::splat(simd, TAYLOR[2 * term + 1]));
        cosine = cosine.mul_add(square, W::splat(simd, TAYLOR[2 * term]));
    }
    let sine = (rest * square).mul_add(sine, rest);
    let cosine = square.mul_add(cosine, W::ONE);

    // How far round the circle the turns lead: 0, 1/4, 1/2 or 3/4.
    let circles = (turns + W::splat(simd, if IS_COSINE { 1.0 } else { 0.0 })) * W::splat(simd, 0.25);
    let phase = circles - circles.floor();
    let half = W::splat(simd, 0.5);
    let magnitude = (phase - half).abs().simd_eq(W::splat(simd, 0.25)).select(cosine, sine);
    phase.simd_ge(half).select(-magnitude, magnitude)
}

/// The coefficient of each power: of the cosine's series for an even one, and of the sine's for an odd one.
const TAYLOR: [f64; 18] = {
    let mut coefficients = [1.0; 18];
    let mut power = 2;
    while power < coefficients.len() {
        coefficients[power] = -coefficients[power - 2] / (power * (power - 1)) as f64;
        power += 1;
    }
    coefficients
};

#[inline(always)]
pub fn by_lane<S: Simd, W: Lane>(mut a: Vector<W, S>, b: Vector<W, S>, function: fn(W, W) -> W) -> Vector<W, S> {
    #[inline(never)]
    fn update<W: Float>(a: &mut [W], b: &[W], function: fn(W, W) -> W) {
        a.iter_mut().zip(b).for_each(|(a, &b)| *a = function(*a, b));
    }
    update(a.as_mut_slice(), b.as_slice(), function);
    a
}
