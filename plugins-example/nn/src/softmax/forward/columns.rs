//! Softmax down the columns of matrices of `height` by `width`, which lie one after another.

use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use super::cost;
use crate::layout::{FOLD, STEP_DOWN, column_grain, piece, row_pieces, strips, unfold};

pub fn in_strips<T: VectorFloat>(cx: &CpuContext, x: &[T], y: &mut [T], height: usize, width: usize) -> Result<()> {
    let shifts = cx.scratch::<T::Wide>(x.len() / height)?;
    let scales = cx.scratch::<T::Wide>(x.len() / height)?;
    cx.parallel_chunks(
        column_grain(cost::<T>() * height),
        (&mut *shifts, &mut *scales),
        |positions, (shifts, scales)| {
            for (matrix, columns) in strips(positions.clone(), width) {
                let (at, count) = (matrix * width + columns.start - positions.start, columns.len());
                let strip = &x[matrix * height * width..][..height * width][columns.start..];
                summarize(cx, strip, width, count, &mut shifts[at..][..count], &mut scales[at..][..count])?;
            }
            Ok(())
        },
    )?;

    cx.parallel_chunks(grain(cost::<T>()), y, |positions, y| {
        Writer::scope(y, x.len(), |y| {
            for (row, columns) in row_pieces(positions, width) {
                let shifts = piece(shifts, width, row / height, &columns);
                let scales = piece(scales, width, row / height, &columns);
                write_row(piece(x, width, row, &columns), shifts, scales, y);
            }
        });
    })
}

pub fn folded<T: VectorFloat>(cx: &CpuContext, x: &[T], y: &mut [T], height: usize, width: usize) -> Result<()> {
    let (size, span, total) = (height * width, FOLD * width, x.len());
    cx.parallel_rows(total / size, grain(2 * cost::<T>() * size), (x, y), |_, (x, y)| {
        let mut shifts = memory::filled(span, T::Wide::default())?;
        let mut scales = memory::filled(span, T::Wide::default())?;
        for (x, y) in x.chunks(size).zip(y.chunks_mut(size)) {
            summarize(cx, x, span, width, &mut shifts, &mut scales)?;
            let length = GRAIN.next_multiple_of(span);
            cx.parallel_each(x.chunks(length).zip(y.chunks_mut(length)), |(x, y)| {
                let mut y = Writer::cached(y);
                x.chunks(span).for_each(|x| write_row(x, &shifts[..x.len()], &scales[..x.len()], &mut y));
            })?;
        }
        Ok(())
    })
}

/// Finds each column's maximum, and one over its sum of `exp(x - max)`.
///
/// A row starts every `stride` elements of `strip`, and is as long as `shifts`. Its columns repeat after `width`.
fn summarize<T: VectorFloat>(
    cx: &CpuContext,
    strip: &[T],
    stride: usize,
    width: usize,
    shifts: &mut [T::Wide],
    scales: &mut [T::Wide],
) -> Result<()> {
    let span = shifts.len();
    let rows = strip.chunks(stride).map(|row| &row[..row.len().min(span)]);
    let (mut sums, mut meter) = (ColumnSums::try_new(span)?, cx.work_meter());
    shifts.fill(-T::Wide::INFINITY);
    vectorize!(simd => {
        for row in rows.clone() {
            meter.add(row.len() + STEP_DOWN)?;
            update(simd, &mut shifts[..row.len()], row, |shift, x| shift.max(x));
        }
        unfold(shifts, width, |a, b| if a < b { b } else { a });
        for row in rows {
            meter.add(2 * row.len() + STEP_DOWN)?;
            sums.add(simd, (row, &shifts[..row.len()]), |(x, shift)| exp_nonpositive(x - shift));
        }
        let mut totals = sums.into_totals();
        unfold(&mut totals, width, |a, b| a + b);
        scales.iter_mut().zip(totals).for_each(|(scale, sum)| *scale = Float::from_f64(sum.recip()));
        Ok(())
    })
}

fn write_row<T: VectorFloat>(x: &[T], shifts: &[T::Wide], scales: &[T::Wide], y: &mut Writer<T>) {
    vectorize!(simd => map(simd, (x, shifts, scales), y, |(x, shift, scale)| exp_nonpositive(x - shift) * scale));
}
