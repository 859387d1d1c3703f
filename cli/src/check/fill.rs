//! The elements of inputs.

use std::fmt;

use fastrand::Rng;
use opdock_cli::scalar;
use opdock_host::DType;
use serde::{Deserialize, Serialize};

use crate::invent::Declared;

/// Where the elements of one input come from.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fill {
    /// The user's tensor, cut or repeated along each axis.
    File,
    /// It also stands for random bools and quantized numbers.
    #[serde(untagged)]
    Floats(Floats),
    #[serde(untagged)]
    Integers(Integers),
    #[serde(untagged)]
    Declared(Declared),
}

impl Fill {
    pub fn suits(&self, dtype: DType) -> bool {
        match self {
            Self::Floats(_) => !is_integer(dtype),
            Self::Integers(_) => is_integer(dtype),
            Self::File | Self::Declared(_) => true,
        }
    }

    pub fn is_invented(&self) -> bool {
        matches!(self, Self::Floats(_) | Self::Integers(_))
    }

    pub fn integers(&self) -> Option<&Integers> {
        if let Self::Integers(integers) = self { Some(integers) } else { None }
    }
}

pub fn is_integer(dtype: DType) -> bool {
    !(scalar::is_inexact(dtype) || dtype.is_quantized() || dtype == DType::Bool)
}

/// A kind of floats. An op that refuses one kind is offered the next.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Floats {
    /// Between -2 and 2.
    Signed,
    /// Between 0 and 1.
    Positive,
    /// Positive and rising, as corners and bins are.
    Sorted,
    /// Rows that add up to 1.
    Probabilities,
    /// Square matrices are symmetric and positive definite.
    Definite,
    /// Equal along the first axis.
    Repeated,
    /// Up to 120, whose exponential is beyond f32, and five of whose squares are beyond f16.
    Large,
    /// Within 0.25 of 500, where a difference of squares cancels in f32. Narrower dtypes, which lack the digits, are positive.
    Clustered,
    /// Zeros, ties, infinities and NaN.
    Special,
}

impl Floats {
    /// What a case starts with.
    pub fn first(is_large: bool, rng: &mut Rng) -> Self {
        match rng.usize(..if is_large { 8 } else { 16 }) {
            0..=4 => Self::Signed,
            5..=7 => Self::Positive,
            8 => Self::Sorted,
            9 => Self::Repeated,
            10 | 11 => Self::Large,
            12 | 13 => Self::Clustered,
            _ => Self::Special,
        }
    }

    /// The kind that is offered after this many refusals.
    pub fn after(self, refusals: usize) -> Self {
        (0..refusals).fold(self, |kind, _| match kind {
            Self::Signed => Self::Positive,
            Self::Positive => Self::Sorted,
            Self::Sorted => Self::Probabilities,
            Self::Probabilities => Self::Definite,
            _ => Self::Signed,
        })
    }

    pub fn numbers(self, shape: &[usize], dtype: DType, rng: &mut Rng) -> Vec<f64> {
        const SPECIAL: [f64; 10] = [0.0, 0.0, -0.0, 1.0, 1.0, -1.0, 100.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];

        let draw = |_| match self {
            _ if dtype == DType::Bool => rng.bool().into(),
            _ if dtype.is_quantized() => rng.i16(-128..256).into(),
            Self::Special => SPECIAL[rng.usize(..SPECIAL.len())],
            Self::Signed | Self::Repeated => rng.f64() * 4.0 - 2.0,
            Self::Large => rng.f64() * 240.0 - 120.0,
            Self::Clustered if dtype.size() >= 4 => 499.75 + rng.f64() * 0.5,
            _ => 0.05 + rng.f64() * 0.9,
        };
        let mut numbers: Vec<_> = (0..shape.iter().product()).map(draw).collect();
        match (self, shape) {
            (Self::Sorted, _) => numbers.sort_unstable_by(f64::total_cmp),
            (Self::Repeated, &[count, ..]) if count > 0 => numbers = numbers[..numbers.len() / count].repeat(count),
            _ if !scalar::is_inexact(dtype) => {}
            (Self::Probabilities, &[.., width]) if width > 0 => numbers.chunks_mut(width).for_each(|row| {
                let sum: f64 = row.iter().sum();
                row.iter_mut().for_each(|number| *number /= sum);
            }),
            (Self::Definite, &[.., height, n]) if height == n && n > 0 => {
                numbers.chunks_mut(n * n).for_each(|matrix| make_definite(matrix, n));
            }
            _ => {}
        }
        numbers
    }
}

/// Mirrors the upper triangle, and makes the diagonal outweigh the rest of its row.
fn make_definite(matrix: &mut [f64], n: usize) {
    for row in 0..n {
        (0..row).for_each(|column| matrix[row * n + column] = matrix[column * n + row]);
        matrix[row * n + row] += n as f64;
    }
}

/// Integers whose range follows the call's sizes, so that they stay valid when those change.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Integers {
    pub order: Order,
    pub from: i32,
    pub below: Limit,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stray: Option<Stray>,
}

/// How integers relate to each other.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// At random, with both ends of the range more often than chance would have them.
    Any,
    /// Each is the last of the range.
    Highest,
    /// None repeats, or if there are too many for that, none within a row.
    Distinct,
    Rising,
    /// Each row rises from 0 to the last of the range, by at least `from` in a step, as packed sequences' offsets do.
    Offsets,
    /// The steps of such a row, which add up to the last of the range.
    Parts,
}

/// A value outside the range, which takes the place of a few others.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stray {
    /// -1, which many ops take to mean "none".
    Padding,
    PastTheEnd,
    Lowest,
    Highest,
    /// Its low 32 bits are within the range.
    Wrapped,
}

/// The product of some sizes, plus a number. With no sizes, it is that number.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Limit(pub Vec<String>, pub i32);

impl Limit {
    pub fn number(number: i32) -> Self {
        Self(Vec::new(), number)
    }

    pub fn value(&self, size_of: impl Fn(&str) -> usize) -> i64 {
        let product = self.0.iter().map(|name| size_of(name)).reduce(usize::saturating_mul).unwrap_or(0);
        product.min(u32::MAX as usize) as i64 + i64::from(self.1)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self(sizes, number) if sizes.is_empty() => write!(f, "below {number}"),
            Self(sizes, 0) => write!(f, "below {}", sizes.join(" * ")),
            Self(sizes, _) => write!(f, "up to {}", sizes.join(" * ")),
        }
    }
}

impl Integers {
    pub fn new(order: Order, from: i32, below: Limit) -> Self {
        Self { order, from, below, stray: None }
    }

    /// This number in each place.
    pub fn all(number: i32) -> Self {
        Self::new(Order::Highest, number, Limit::number(number + 1))
    }

    /// Whether it has a value that no op need take. One that does must still stay within its tensors.
    pub fn is_wild(&self) -> bool {
        self.stray.is_some_and(|stray| stray != Stray::Padding)
    }

    /// `limit` is the value of [`Self::below`] in this call.
    pub fn numbers(&self, shape: &[usize], limit: i64, rng: &mut Rng) -> Vec<f64> {
        let count: usize = shape.iter().product();
        if count == 0 {
            return Vec::new();
        }
        let width = shape.last().copied().unwrap_or(1);
        let low = i64::from(self.from);
        let high = (limit - 1).max(low);
        let rows = 0..count / width;
        let mut integers: Vec<i64> = match self.order {
            Order::Any => any(count, low, high, rng),
            Order::Highest => vec![high; count],
            Order::Distinct if count as i64 <= high - low + 1 => distinct(count, low, high, rng),
            Order::Distinct => rows.flat_map(|_| distinct(width, low, high, rng)).collect(),
            Order::Rising if rng.bool() => sorted(distinct(count, low, high, rng)),
            Order::Rising => sorted(any(count, low, high, rng)),
            Order::Offsets => rows.flat_map(|_| offsets(width - 1, low, high, rng)).collect(),
            Order::Parts => rows.flat_map(|_| steps(&offsets(width, low, high, rng))).collect(),
        };
        for _ in 0..self.stray.map_or(0, |_| count.div_ceil(8)) {
            integers[rng.usize(..count)] = match self.stray {
                Some(Stray::PastTheEnd) => high + 1,
                Some(Stray::Lowest) => i64::MIN,
                Some(Stray::Highest) => i64::MAX,
                Some(Stray::Wrapped) => (1 << 32) + low,
                _ => -1,
            };
        }
        integers.into_iter().map(|integer| integer as f64).collect()
    }
}

/// What an overflow shows at, in a range that needs over 8 or 16 bits: its top, which wraps around, and the number that
/// becomes -1.
fn overflowing(low: i64, high: i64) -> Option<[i64; 2]> {
    let all_ones = [u16::MAX.into(), u8::MAX.into()].into_iter().find(|number| (low..high).contains(number));
    all_ones.map(|all_ones| [high, all_ones])
}

fn any(count: usize, low: i64, high: i64, rng: &mut Rng) -> Vec<i64> {
    let mut integers: Vec<_> = (0..count).map(|_| rng.i64(low..=high)).collect();
    if let Some(edges) = overflowing(low, high) {
        // Few cases have so long a range, and the op may read only some of the integers.
        integers.iter_mut().zip(edges.repeat(count.div_ceil(8))).for_each(|(integer, edge)| *integer = edge);
        rng.shuffle(&mut integers);
        return integers;
    }
    for end in [low, high] {
        if rng.usize(..count + 3) > 2 {
            integers[rng.usize(..count)] = end;
        }
    }
    integers
}

/// One from each of `count` bands of the range, and the highest among them. If there are too few, they repeat.
fn distinct(count: usize, low: i64, high: i64, rng: &mut Rng) -> Vec<i64> {
    let start = |band: usize| low + (high - low + 1) * band as i64 / count as i64;
    let mut integers: Vec<_> =
        (0..count).map(|band| rng.i64(start(band)..start(band + 1).max(start(band) + 1))).collect();
    integers[count - 1] = high;
    if let Some([_, all_ones]) = overflowing(low, high)
        && count > 1
        && !integers.contains(&all_ones)
    {
        integers[0] = all_ones;
    }
    rng.shuffle(&mut integers);
    integers
}

fn sorted(mut integers: Vec<i64>) -> Vec<i64> {
    integers.sort_unstable();
    integers
}

/// The ends of `parts` pieces of `total`, each of at least `least`, after a 0.
fn offsets(parts: usize, least: i64, total: i64, rng: &mut Rng) -> Vec<i64> {
    let spare = (total - least * parts as i64).max(0);
    let cuts = (0..=parts).map(|at| match at {
        0 => 0,
        _ if at == parts => spare,
        _ => rng.i64(0..=spare),
    });
    sorted(cuts.collect()).into_iter().zip(0..).map(|(cut, at)| cut + least * at).collect()
}

fn steps(offsets: &[i64]) -> Vec<i64> {
    offsets.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draw(order: Order, from: i32, shape: &[usize], limit: i64, seed: u64) -> Vec<f64> {
        Integers::new(order, from, Limit::number(0)).numbers(shape, limit, &mut Rng::with_seed(seed))
    }

    #[test]
    fn each_order_keeps_its_promise() {
        for seed in 0..50 {
            let mut permutation = draw(Order::Distinct, 0, &[2, 3], 6, seed);
            permutation.sort_by(f64::total_cmp);
            assert_eq!(permutation, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);

            let offsets = draw(Order::Offsets, 1, &[4], 10, seed);
            assert!(offsets[0] == 0.0 && offsets[3] == 9.0 && offsets.is_sorted_by(|a, b| a < b), "{offsets:?}");
            assert_eq!(draw(Order::Parts, 0, &[5], 10, seed).iter().sum::<f64>(), 9.0);
            for order in [Order::Any, Order::Distinct, Order::Rising] {
                let long = draw(order, 0, &[2], 66_001, seed);
                assert!(long.contains(&66_000.0) && long.contains(&65_535.0), "{long:?}");
            }
            assert!(draw(Order::Rising, 0, &[9], 4, seed).is_sorted());
            assert!(draw(Order::Any, 2, &[9], 5, seed).iter().all(|number| (2.0..5.0).contains(number)));
        }
    }
}
