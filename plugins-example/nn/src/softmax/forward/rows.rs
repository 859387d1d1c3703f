//! Softmax along the last axis.

use std::cell::Cell;

use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use super::cost;
use crate::layout::{BATCH_ROWS, batch_length};

/// A long row is cut into segments of this length, which stay in the cache between their maximum and their exponentials.
const SEGMENT: usize = 4096;

/// The segments in a task.
const SEGMENTS_AT_ONCE: usize = 16;

/// Whether an output of `T` can hold the exponentials until their sum is known. A narrow type must be rounded only once.
const fn holds_exponentials<T: VectorFloat>() -> bool {
    size_of::<T>() == size_of::<T::Wide>()
}

pub fn softmax<T: VectorFloat>(cx: &CpuContext, x: &[T], y: &mut [T], width: usize) -> Result<()> {
    // A narrow type's long rows compute each exponential twice, so they begin later.
    let longest = if holds_exponentials::<T>() { 2 * SEGMENT } else { SEGMENTS_AT_ONCE * SEGMENT };
    cx.parallel_rows(x.len() / width, grain(cost::<T>() * width), (x, y), |_, (x, y)| {
        if width <= longest {
            return whole_rows(x, y, width);
        }
        let mut segments = memory::filled(width.div_ceil(SEGMENT), Summary::default())?;
        x.chunks(width).zip(y.chunks_mut(width)).try_for_each(|(x, y)| long_row(cx, x, y, &mut segments))
    })
}

fn whole_rows<T: VectorFloat>(x: &[T], y: &mut [T], width: usize) -> Result<()> {
    let length = batch_length(width).min(x.len());
    let mut wide = memory::filled(if holds_exponentials::<T>() { 0 } else { length }, T::Wide::default())?;
    vectorize!(simd => {
        let mut maxima = [0.0; BATCH_ROWS];
        for (row, maximum) in x[..length].chunks(width).zip(&mut maxima) {
            *maximum = max(simd, row);
        }
        for (y, start) in y.chunks_mut(length).zip((0..).step_by(length)) {
            if const { holds_exponentials::<T>() } {
                // They go straight to `y`, so that fetching it overlaps with computing them.
                let scales = exponentiate_batch(simd, &x[start..], y, width, &mut maxima);
                for (y, scale) in y.chunks_mut(width).zip(scales) {
                    let scale = T::splat(simd, scale);
                    map_in_place(simd, y, |e| e * scale);
                }
            } else {
                let (wide, mut y) = (&mut wide[..y.len()], Writer::cached(y));
                let scales = exponentiate_batch(simd, &x[start..], wide, width, &mut maxima);
                for (exponentials, scale) in wide.chunks(width).zip(scales) {
                    let scale = T::splat(simd, scale);
                    map(simd, exponentials, &mut y, |e| e * scale);
                }
            }
        }
    });
    Ok(())
}

/// Fills `y` with `exp(x - max)` of the first rows, and gives one over each row's sum.
///
/// It takes the `maxima` of those rows, and leaves those of the next batch.
#[inline(always)]
fn exponentiate_batch<S: Simd, X: VectorFloat, Y: VectorFloat<Lane = X::Lane>>(
    simd: S,
    x: &[X],
    y: &mut [Y],
    width: usize,
    maxima: &mut [f64; BATCH_ROWS],
) -> [f64; BATCH_ROWS] {
    let (mut scales, mut later) = ([0.0; BATCH_ROWS], x[y.len()..].chunks(width));
    for ((x, y), (maximum, scale)) in x.chunks(width).zip(y.chunks_mut(width)).zip(maxima.iter_mut().zip(&mut scales)) {
        let sum;
        (sum, *maximum) = exponentiate(simd, x, y, *maximum, later.next().unwrap_or(x));
        *scale = sum.recip();
    }
    scales
}

/// Writes `exp(x - shift)`. Gives their sum, and the maximum of `next`, whose loads then hide behind the arithmetic.
#[inline(always)]
fn exponentiate<S: Simd, X: VectorFloat, Y: VectorFloat<Lane = X::Lane>>(
    simd: S,
    x: &[X],
    y: &mut [Y],
    shift: f64,
    next: &[X],
) -> (f64, f64) {
    let (shift, maxima) = (X::splat(simd, shift), Cell::new(X::splat(simd, f64::NEG_INFINITY)));
    let sum = map_and_sum(simd, (next, x), y, |(next, x)| {
        maxima.set(maxima.get().max(next));
        exp_nonpositive(x - shift)
    });
    (sum, maxima.get().reduce_max().to_f64())
}

/// The largest of some scores, and the sum of `exp(score - max)`.
#[derive(Clone, Copy, Default)]
struct Summary {
    max: f64,
    sum: f64,
}

impl Summary {
    /// Summarizes each segment of `x`, and leaves the exponentials in `y` if that can hold them.
    fn of_each<T: VectorFloat>(segments: &mut [Self], x: &[T], y: &mut [T]) {
        vectorize!(simd => {
            let (mut later, mut known) = (x.chunks_exact(SEGMENT).skip(1), None);
            for ((segment, x), y) in segments.iter_mut().zip(x.chunks(SEGMENT)).zip(y.chunks_mut(SEGMENT)) {
                segment.max = match known.take() {
                    Some(max) => max,
                    None => max(simd, x),
                };
                // A segment that is all masked adds nothing, where `-inf - -inf` would be NaN.
                let shift = if segment.max == f64::NEG_INFINITY { 0.0 } else { segment.max };
                if const { holds_exponentials::<T>() } {
                    let next = later.next();
                    let (sum, its_max) = exponentiate(simd, x, y, shift, next.unwrap_or(x));
                    segment.sum = sum;
                    known = next.and(Some(its_max));
                } else {
                    let shift = T::splat(simd, shift);
                    segment.sum = sum(simd, x, |x| exp_nonpositive(x - shift));
                }
            }
        });
    }

    fn merge(parts: &[Self]) -> Self {
        let max = parts.iter().map(|part| part.max).fold(f64::NEG_INFINITY, f64::max);
        Summary { max, sum: parts.iter().map(|part| part.sum * (part.max - max).exp()).sum() }
    }

    /// Writes the results of this segment of `row`.
    fn finish<T: VectorFloat>(self, row: Self, x: &[T], y: &mut [T]) {
        vectorize!(simd => if const { holds_exponentials::<T>() } {
            let scale = T::splat(simd, (self.max - row.max).exp() / row.sum);
            map_in_place(simd, y, |e| e * scale);
        } else {
            let (shift, scale) = (T::splat(simd, row.max), T::splat(simd, row.sum.recip()));
            map(simd, x, &mut Writer::cached(y), |x| exp_nonpositive(x - shift) * scale);
        });
    }
}

/// The segments are fixed, so threads share even a single row, and its result does not depend on their number.
fn long_row<T: VectorFloat>(cx: &CpuContext, x: &[T], y: &mut [T], segments: &mut [Summary]) -> Result<()> {
    in_tasks(cx, segments, x, y, Summary::of_each)?;
    let row = Summary::merge(segments);
    in_tasks(cx, segments, x, y, |segments, x, y| {
        for ((segment, x), y) in segments.iter().zip(x.chunks(SEGMENT)).zip(y.chunks_mut(SEGMENT)) {
            segment.finish(row, x, y);
        }
    })
}

fn in_tasks<T: Element>(
    cx: &CpuContext,
    segments: &mut [Summary],
    x: &[T],
    y: &mut [T],
    task: impl Fn(&mut [Summary], &[T], &mut [T]) + Sync,
) -> Result<()> {
    let length = SEGMENTS_AT_ONCE * SEGMENT;
    let parts = segments.chunks_mut(SEGMENTS_AT_ONCE).zip(x.chunks(length)).zip(y.chunks_mut(length));
    cx.parallel_each(parts, |((segments, x), y)| task(segments, x, y))
}
