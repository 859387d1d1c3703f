//! `tanh` and `erf`, on a whole vector at once.
//!
//! Near zero each is `x + x P(x²)` for a polynomial `P`, which keeps the relative error small. Farther out it is one
//! minus a term that dies away with an exponential. The polynomials are least-squares fits at Chebyshev nodes, with an
//! error under a fifth of the type's epsilon. For the `erf` of an f32, one form is precise enough, and takes half the time.

use fearless_simd::SimdFloat;
use fearless_simd::prelude::*;
use opdock_sdk::Float;

use crate::exp::{ExpConstants, polynomial};
use crate::{VectorReal, exp};

/// Where `tanh` changes from one form to the other.
const TANH_FAR_FROM: f64 = 0.625;

/// Polynomials have their highest power first.
pub struct SigmoidConstants<W: 'static> {
    /// `(tanh(x) / x - 1) / x²`, in `x²`.
    tanh_near: &'static [W],
    erf_form: ErfForm<W>,
    /// From here on `erf` rounds to one.
    erf_end: W,
}

enum ErfForm<W: 'static> {
    /// `1 - 2^t`, with minimax fits.
    Power {
        /// `t / x`, in `x`.
        exponent: &'static [W],
        /// `(1 - 2^r) / r`, in the `r` that is left of `t` after its nearest integer.
        deficit: &'static [W],
    },
    Pieces {
        /// `erf(x) / x - 1`, in `x²`, up to one.
        near: &'static [W],
        /// `erfc(x) exp(x²)`, in `x - 1`.
        far: &'static [W],
    },
}

pub(crate) const F32: SigmoidConstants<f32> = SigmoidConstants {
    tanh_near: &[-0.005_765_792, 0.020_700_052, -0.053_761_17, 0.133_317_49, -0.333_332_96],
    erf_form: ErfForm::Power {
        exponent: &[
            -5.737_018e-5,
            5.411_765_3e-4,
            -1.785_790_8e-3,
            -3.194_543e-4,
            0.027_887_909,
            -0.148_333,
            -0.918_443_2,
            -1.627_907,
        ],
        deficit: &[
            -1.540_352_4e-4,
            -1.339_074_3e-3,
            -9.618_238e-3,
            -0.055_503_573,
            -0.240_226_49,
            -std::f32::consts::LN_2,
        ],
    },
    erf_end: 4.0,
};

pub(crate) const F64: SigmoidConstants<f64> = SigmoidConstants {
    tanh_near: &[
        -1.635_489_378_378_039e-5,
        7.776_401_573_641_179e-5,
        -0.000_229_152_974_312_725_73,
        0.000_586_633_599_759_362_2,
        -0.001_455_065_260_346_181_6,
        0.003_592_012_193_405_271_7,
        -0.008_863_224_215_451_325,
        0.021_869_487_856_820_576,
        -0.053_968_253_945_604_436,
        0.133_333_333_332_992_8,
        -0.333_333_333_333_332_04,
    ],
    erf_form: ErfForm::Pieces {
        near: &[
            -7.798_543_850_549_947e-10,
            1.372_152_040_635_109_4e-8,
            -1.620_882_985_681_020_2e-7,
            1.644_747_119_059_461_8e-6,
            -1.492_474_078_537_757_6e-5,
            0.000_120_552_951_126_670_01,
            -0.000_854_832_598_254_322_5,
            0.005_223_977_607_269_946,
            -0.026_866_170_643_256_995,
            0.112_837_916_709_451_3,
            -0.376_126_389_031_835_43,
            0.128_379_167_095_512_56,
        ],
        far: &[
            1.129_161_226_964_584e-12,
            -3.803_053_565_337_151e-11,
            6.029_246_616_504_288e-10,
            -6.024_845_113_922_36e-9,
            4.300_403_272_803_636e-8,
            -2.365_452_986_551_272_3e-7,
            1.061_385_083_534_019_4e-6,
            -4.077_697_696_668_703e-6,
            1.399_283_069_036_532_3e-5,
            -4.437_360_447_616_379e-5,
            0.000_133_048_216_801_108_24,
            -0.000_381_573_157_095_979_85,
            0.001_050_088_562_208_107,
            -0.002_769_000_657_953_492_2,
            0.006_970_125_868_568_508_5,
            -0.016_661_866_127_226_945,
            0.037_572_295_865_165_68,
            -0.079_226_968_916_378_7,
            0.154_371_561_370_981_87,
            -0.273_212_014_783_885_1,
            0.427_583_576_155_807,
        ],
    },
    erf_end: 6.0,
};

/// The hyperbolic tangent in each lane, with a relative error under twice the type's epsilon.
///
/// NaN stays NaN, a zero keeps its sign, and infinity gives one.
#[inline(always)]
pub fn tanh<S: Simd, V: SimdFloat<S, Element: VectorReal>>(x: V) -> V {
    let (magnitude, square) = (x.abs(), x * x);
    let one = V::splat(x.token(), V::Element::ONE);
    let near = (magnitude * square).mul_add(polynomial(V::Element::SIGMOIDS.tanh_near, square), magnitude);
    let far = one - (one + one) / (exp(magnitude + magnitude) + one);
    magnitude.simd_ge(V::Element::from_f64(TANH_FAR_FROM)).select(far, near).copysign(x)
}

/// The error function in each lane, with a relative error under 2.5 times the type's epsilon.
///
/// NaN stays NaN, a zero keeps its sign, and infinity gives one.
#[inline(always)]
pub fn erf<S: Simd, V: SimdFloat<S, Element: VectorReal>>(x: V) -> V {
    let SigmoidConstants { erf_form, erf_end, .. } = V::Element::SIGMOIDS;
    let one = V::splat(x.token(), V::Element::ONE);
    // In this order of operands, `min` passes on a NaN in `x` on every path.
    let magnitude = V::splat(x.token(), erf_end).min(x.abs());
    let result = match erf_form {
        ErfForm::Power { exponent, deficit } => {
            let ExpConstants { mantissa_bits, rounder, .. } = V::Element::EXP;
            // One more than `exp` has, which leaves the biased exponent of `2^n` itself.
            let rounder = one + rounder;
            let t = magnitude * polynomial(exponent, magnitude);
            let rounded = t + rounder;
            let r = t - (rounded - rounder);
            let power = V::from_bits(rounded.to_bits() << mantissa_bits);
            // Near zero `power` is 1, so nothing cancels.
            (r * polynomial(deficit, r)).mul_add(power, one - power)
        }
        ErfForm::Pieces { near, far } => {
            let near = magnitude.mul_add(polynomial(near, x * x), magnitude);
            let far = one - exp(-magnitude * magnitude) * polynomial(far, magnitude - one);
            magnitude.simd_ge(one).select(far, near)
        }
    };
    result.copysign(x)
}
