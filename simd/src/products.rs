//! The inner loops of matrix products. Their sums stay in registers, and each vector that is loaded serves several.
//!
//! They add in the type that is computed in, with no `f64` total as [`sum`](crate::sum) has. So a result of `n` terms
//! is off by at most `n` epsilons of the sum of their magnitudes, and is usually far closer. Cut very long rows.

#![expect(
    clippy::needless_range_loop,
    reason = "loops over constant ranges unroll, which keeps the arrays in registers"
)]

use fearless_simd::prelude::*;

use crate::reduce::only_rest;
use crate::{Inputs, Vector, VectorFloat};

/// The dot product of each of `left` with each of `right`.
///
/// Four to six products keep the CPU busy. More no longer fit in the registers of AVX2.
///
/// ```
/// use opdock_sdk::bf16;
/// use opdock_simd::prelude::*;
///
/// let key = [1.0, 2.0].map(bf16::from_f32);
/// assert_eq!(vectorize!(simd => dots(simd, [&[3.0f32, 4.0], &[5.0, 6.0]], [&key])), [[11.0], [17.0]]);
/// ```
///
/// # Panics
/// If the slices differ in length.
#[inline(always)]
pub fn dots<S: Simd, A: VectorFloat, B: VectorFloat<Lane = A::Lane>, const R: usize, const C: usize>(
    simd: S,
    left: [&[A]; R],
    right: [&[B]; C],
) -> [[A::Lane; C]; R] {
    const { assert!(R > 0 && C > 0, "each side needs a slice") };
    let count = left[0].len();
    assert!(all_have_length(&left, count) && all_have_length(&right, count), "the inputs differ in length");

    let zero = A::splat(simd, 0.0);
    let (mut sums, mut columns) = ([[zero; C]; R], [zero; C]);
    let mut done = 0;
    while done + A::LANES <= count {
        for c in 0..C {
            // SAFETY: each slice has `count` elements, so a vector more.
            columns[c] = unsafe { right[c].load(simd, done) };
        }
        for r in 0..R {
            // SAFETY: as above.
            let row = unsafe { left[r].load(simd, done) };
            for c in 0..C {
                sums[r][c] = row.mul_add(columns[c], sums[r][c]);
            }
        }
        done += A::LANES;
    }

    let mut totals = [[A::Lane::default(); C]; R];
    for r in 0..R {
        for c in 0..C {
            totals[r][c] = sums[r][c].reduce_sum();
        }
    }
    if done < count {
        for (left, totals) in left.iter().zip(&mut totals) {
            for (right, total) in right.iter().zip(totals) {
                *total += dot_of_rest(simd, left, right);
            }
        }
    }
    totals
}

/// The elements after the last whole vector. They are cut from one that overlaps it. Out of line, to keep `dots` small.
#[inline(never)]
fn dot_of_rest<S: Simd, A: VectorFloat, B: VectorFloat<Lane = A::Lane>>(simd: S, left: &[A], right: &[B]) -> A::Lane {
    simd.vectorize(
        #[inline(always)]
        || only_rest(simd, left.len(), left.load_end(simd) * right.load_end(simd)).reduce_sum(),
    )
}

/// Adds to each of `sums` all of `rows`, with its own weights: `sums[r][i] += weights[r][t] * rows[t][i]`, for each `t`.
///
/// Up to four sums share each load of a row.
///
/// ```
/// use opdock_simd::prelude::*;
///
/// let mut sum = [0.5f32, 0.0];
/// vectorize!(simd => add_weighted(simd, [&mut sum], [&[10.0, 1.0]], &[&[1.0f32, 2.0], &[3.0, 4.0]]));
/// assert_eq!(sum, [13.5, 24.0]);
/// ```
///
/// # Panics
/// Unless the sums and the rows have one length, and each sum has a weight for each row.
#[inline(always)]
pub fn add_weighted<S: Simd, T: VectorFloat, const R: usize>(
    simd: S,
    mut sums: [&mut [T::Lane]; R],
    weights: [&[T::Lane]; R],
    rows: &[&[T]],
) {
    const { assert!(R > 0, "there must be a sum") };
    let width = sums[0].len();
    assert!(all_have_length(&sums, width) && all_have_length(rows, width), "the sums and the rows differ in length");
    assert!(all_have_length(&weights, rows.len()), "each sum needs a weight for each row");

    // Four vectors of sums at a time, so that an addition need not wait for the one before.
    // SAFETY: the lengths were checked above.
    let done = unsafe {
        let done = match R {
            1 => add_strips::<S, T, R, 4>(simd, &mut sums, weights, rows, 0),
            2 => add_strips::<S, T, R, 2>(simd, &mut sums, weights, rows, 0),
            _ => 0,
        };
        add_strips::<S, T, R, 1>(simd, &mut sums, weights, rows, done)
    };
    if done < width {
        for (sum, weights) in sums.into_iter().zip(weights) {
            add_one_by_one(sum, weights, rows, done);
        }
    }
}

/// Does the columns from `start` on in strips of `V` vectors, and returns where the last whole strip ends.
///
/// # Safety
/// The sums and the rows must have one length.
#[inline(always)]
unsafe fn add_strips<S: Simd, T: VectorFloat, const R: usize, const V: usize>(
    simd: S,
    sums: &mut [&mut [T::Lane]; R],
    weights: [&[T::Lane]; R],
    rows: &[&[T]],
    mut start: usize,
) -> usize {
    while start + V * T::LANES <= sums[0].len() {
        let mut strip = [[T::splat(simd, 0.0); V]; R];
        for (t, row) in rows.iter().enumerate() {
            for v in 0..V {
                // SAFETY: the row is as long as a sum, which has `V` vectors from `start`.
                let values = unsafe { row.load(simd, start + v * T::LANES) };
                for r in 0..R {
                    strip[r][v] = values.mul_add(weights[r][t], strip[r][v]);
                }
            }
        }
        for r in 0..R {
            for v in 0..V {
                let sum = &mut sums[r][start + v * T::LANES..][..T::LANES];
                (Vector::<T, S>::from_slice(simd, sum) + strip[r][v]).store_slice(sum);
            }
        }
        start += V * T::LANES;
    }
    start
}

#[inline(never)]
fn add_one_by_one<T: VectorFloat>(sum: &mut [T::Lane], weights: &[T::Lane], rows: &[&[T]], start: usize) {
    for (&weight, row) in weights.iter().zip(rows) {
        for (sum, value) in sum[start..].iter_mut().zip(&row[start..]) {
            *sum += weight * value.widen();
        }
    }
}

#[inline(always)]
fn all_have_length<T>(slices: &[impl AsRef<[T]>], length: usize) -> bool {
    slices.iter().all(|slice| slice.as_ref().len() == length)
}
