//! Softmax along the last axis.

use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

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
    cx.parallel_rows(x.len() / width, grain(2 * width), (x, y), |_, (x, y)| {
        if width <= longest {
            return whole_rows(x, y, width);
        }
        let mut segments = memory::filled(width.div_ceil(SEGMENT), Summary::default())?;
        x.chunks(width).zip(y.chunks_mut(width)).try_for_each(|(x, y)| long_row(cx, x, y, &mut segments))
    })
}

fn whole_rows<T: VectorFloat>(x: &[T], y: &mut [T], width: usize) -> Result<()> {
    let length = batch_length(width).min(x.len());
    let batches = x.chunks(length).zip(y.chunks_mut(length));
    if const { holds_exponentials::<T>() } {
        // They go straight to `y`, so that fetching it overlaps with computing them.
        vectorize!(simd => for (x, y) in batches {
            let scales = exponentiate(simd, x, y, width);
            for (y, scale) in y.chunks_mut(width).zip(scales) {
                let scale = T::splat(simd, scale);
                map_in_place(simd, y, |e| e * scale);
            }
        });
        return Ok(());
    }
    let mut wide = memory::filled(length, T::Wide::default())?;
    vectorize!(simd => for (x, y) in batches {
        let (wide, mut y) = (&mut wide[..x.len()], Writer::cached(y));
        let scales = exponentiate(simd, x, wide, width);
        for (exponentials, scale) in wide.chunks(width).zip(scales) {
            let scale = T::splat(simd, scale);
            map(simd, exponentials, &mut y, |e| e * scale);
        }
    });
    Ok(())
}

/// Writes `exp(x - max)` for a batch of rows, and gives one over each row's sum.
#[inline(always)]
fn exponentiate<S: Simd, X: VectorFloat, Y: VectorFloat<Lane = X::Lane>>(
    simd: S,
    x: &[X],
    y: &mut [Y],
    width: usize,
) -> [f64; BATCH_ROWS] {
    let mut numbers = [0.0; BATCH_ROWS];
    for (row, maximum) in x.chunks(width).zip(&mut numbers) {
        *maximum = max(simd, row);
    }
    for ((x, y), number) in x.chunks(width).zip(y.chunks_mut(width)).zip(&mut numbers) {
        let shift = X::splat(simd, *number);
        *number = map_and_sum(simd, x, y, |x| exp_nonpositive(x - shift)).recip();
    }
    numbers
}

/// The largest of some scores, and the sum of `exp(score - max)`.
#[derive(Clone, Copy, Default)]
struct Summary {
    max: f64,
    sum: f64,
}

impl Summary {
    /// Leaves the exponentials in `y`, if that can hold them.
    fn of<T: VectorFloat>(x: &[T], y: &mut [T]) -> Self {
        vectorize!(simd => {
            let max = max(simd, x);
            // A segment that is all masked adds nothing, where `-inf - -inf` would be NaN.
            let shift = T::splat(simd, if max == f64::NEG_INFINITY { 0.0 } else { max });
            let sum = match const { holds_exponentials::<T>() } {
                true => map_and_sum(simd, x, y, |x| exp_nonpositive(x - shift)),
                false => sum(simd, x, |x| exp_nonpositive(x - shift)),
            };
            Summary { max, sum }
        })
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
    for_each_segment(cx, x, y, segments, |segment, x, y| *segment = Summary::of(x, y))?;
    let row = Summary::merge(segments);
    for_each_segment(cx, x, y, segments, |segment, x, y| segment.finish(row, x, y))
}

fn for_each_segment<T: Element>(
    cx: &CpuContext,
    x: &[T],
    y: &mut [T],
    segments: &mut [Summary],
    visit: impl Fn(&mut Summary, &[T], &mut [T]) + Sync,
) -> Result<()> {
    let length = SEGMENTS_AT_ONCE * SEGMENT;
    let tasks = segments.chunks_mut(SEGMENTS_AT_ONCE).zip(x.chunks(length)).zip(y.chunks_mut(length));
    cx.parallel_each(tasks, |((segments, x), y)| {
        for ((segment, x), y) in segments.iter_mut().zip(x.chunks(SEGMENT)).zip(y.chunks_mut(SEGMENT)) {
            visit(segment, x, y);
        }
    })
}
