//! `grad_x = (grad_y - sum(grad_y * y)) * y`, with the sum along the axis.

use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use super::SoftmaxParams;
use crate::layout::{FOLD, LONG_ROW, STEP_DOWN, Walk, column_grain, long_dot, piece, row_pieces, strips, unfold};

pub fn cpu<T: VectorFloat>(
    cx: &CpuContext,
    grad_y: In<T>,
    y: In<T>,
    grad_x: Option<Out<T>>,
    p: &SoftmaxParams,
) -> Result<()> {
    let shape @ [_, height, width] = p.fold(y)?;
    let Some(grad_x) = grad_x.filter(|grad_x| !grad_x.is_empty()) else { return Ok(()) };
    let (grad_y, y, grad_x) = (grad_y.as_slice(), y.as_slice(), grad_x.into_slice());
    let walk = Walk::of::<T>(shape, 2);
    if width > 1 {
        region!(cx, "other axis", {
            match walk {
                Walk::Tiles(shape) => tiles(cx, grad_y, y, grad_x, shape),
                Walk::Folded => folded(cx, grad_y, y, grad_x, height, width),
                _ => in_strips(cx, grad_y, y, grad_x, height, width),
            }
        })
    } else {
        region!(cx, "last axis", {
            match walk {
                Walk::Tiles(shape) => tiles(cx, grad_y, y, grad_x, shape),
                _ if height >= LONG_ROW => long_rows(cx, grad_y, y, grad_x, height),
                _ => rows(cx, grad_y, y, grad_x, height),
            }
        })
    }
}

fn tiles<T: VectorFloat>(cx: &CpuContext, grad_y: &[T], y: &[T], grad_x: &mut [T], shape: [usize; 2]) -> Result<()> {
    let size = shape[0] * shape[1];
    cx.parallel_rows(
        y.len() / size,
        grain(size_of::<T::Wide>() * size),
        (grad_y, y, grad_x),
        |_, (grad_y, y, grad_x)| {
            let (mut tile, mut grad_x) = (Tile::try_new(shape, y.len())?, Writer::cached(grad_x));
            for (grad_y, y) in grad_y.chunks(tile.capacity()).zip(y.chunks(tile.capacity())) {
                let mut products = Writer::cached(tile.refill(y.len()));
                vectorize!(simd => map(simd, (grad_y, y), &mut products, |(grad_y, y)| grad_y * y));
                tile.sums();
                write_row(grad_y, y, tile.spread().1, &mut grad_x);
            }
            Ok(())
        },
    )
}

fn rows<T: VectorFloat>(cx: &CpuContext, grad_y: &[T], y: &[T], grad_x: &mut [T], width: usize) -> Result<()> {
    let total = y.len();
    cx.parallel_rows(total / width, grain(width), (grad_y, y, grad_x), |_, (grad_y, y, grad_x)| {
        Writer::scope(grad_x, total, |grad_x| {
            vectorize!(simd => for row in grad_y.chunks(width).zip(y.chunks(width)) {
                write_with_dot(simd, row, sum(simd, row, |(grad_y, y)| grad_y * y), grad_x);
            });
        });
    })
}

fn long_rows<T: VectorFloat>(cx: &CpuContext, grad_y: &[T], y: &[T], grad_x: &mut [T], width: usize) -> Result<()> {
    let total = y.len();
    for ((grad_y, y), grad_x) in grad_y.chunks(width).zip(y.chunks(width)).zip(grad_x.chunks_mut(width)) {
        let dot = long_dot(cx, grad_y, y)?;
        cx.parallel_chunks(GRAIN, (grad_y, y, grad_x), |_, (grad_y, y, grad_x)| {
            Writer::scope(grad_x, total, |grad_x| vectorize!(simd => write_with_dot(simd, (grad_y, y), dot, grad_x)));
        })?;
    }
    Ok(())
}

#[inline(always)]
fn write_with_dot<S: Simd, T: VectorFloat>(simd: S, row: (&[T], &[T]), dot: f64, grad_x: &mut Writer<T>) {
    let dot = T::splat(simd, dot);
    map(simd, row, grad_x, |(grad_y, y)| (grad_y - dot) * y);
}

fn folded<T: VectorFloat>(
    cx: &CpuContext,
    grad_y: &[T],
    y: &[T],
    grad_x: &mut [T],
    height: usize,
    width: usize,
) -> Result<()> {
    let (size, span) = (height * width, FOLD * width);
    cx.parallel_rows(y.len() / size, grain(2 * size), (grad_y, y, grad_x), |_, (grad_y, y, grad_x)| {
        let mut dots = memory::filled(span, T::Wide::default())?;
        let (mut grad_x, mut meter) = (Writer::cached(grad_x), cx.work_meter());
        for (grad_y, y) in grad_y.chunks(size).zip(y.chunks(size)) {
            column_dots(cx, grad_y, y, span, width, &mut dots)?;
            for (grad_y, y) in grad_y.chunks(span).zip(y.chunks(span)) {
                meter.add(span)?;
                write_row(grad_y, y, &dots[..y.len()], &mut grad_x);
            }
        }
        Ok(())
    })
}

fn in_strips<T: VectorFloat>(
    cx: &CpuContext,
    grad_y: &[T],
    y: &[T],
    grad_x: &mut [T],
    height: usize,
    width: usize,
) -> Result<()> {
    let dots = cx.scratch::<T::Wide>(y.len() / height)?;
    cx.parallel_chunks(column_grain(height), &mut *dots, |positions, dots| {
        for (matrix, columns) in strips(positions.clone(), width) {
            let (at, count) = (matrix * width + columns.start - positions.start, columns.len());
            let strip = matrix * height * width + columns.start..(matrix + 1) * height * width;
            column_dots(cx, &grad_y[strip.clone()], &y[strip], width, count, &mut dots[at..][..count])?;
        }
        Ok(())
    })?;

    cx.parallel_chunks(GRAIN, grad_x, |positions, grad_x| {
        Writer::scope(grad_x, y.len(), |grad_x| {
            for (row, columns) in row_pieces(positions, width) {
                let (grad_y, y) = (piece(grad_y, width, row, &columns), piece(y, width, row, &columns));
                write_row(grad_y, y, piece(dots, width, row / height, &columns), grad_x);
            }
        });
    })
}

/// Sums `grad_y * y` down each column.
///
/// A row starts every `stride` elements, and is as long as `dots`. Its columns repeat after `width`.
fn column_dots<T: VectorFloat>(
    cx: &CpuContext,
    grad_y: &[T],
    y: &[T],
    stride: usize,
    width: usize,
    dots: &mut [T::Wide],
) -> Result<()> {
    let (mut sums, mut meter) = (ColumnSums::try_new(dots.len())?, cx.work_meter());
    vectorize!(simd => {
        for (grad_y, y) in grad_y.chunks(stride).zip(y.chunks(stride)) {
            let length = y.len().min(dots.len());
            meter.add(length + STEP_DOWN)?;
            sums.add(simd, (&grad_y[..length], &y[..length]), |(grad_y, y)| grad_y * y);
        }
        let mut totals = sums.into_totals();
        unfold(&mut totals, width, |a, b| a + b);
        dots.iter_mut().zip(totals).for_each(|(dot, total)| *dot = Float::from_f64(total));
        Ok(())
    })
}

fn write_row<T: VectorFloat>(grad_y: &[T], y: &[T], dots: &[T::Wide], grad_x: &mut Writer<T>) {
    vectorize!(simd => map(simd, (grad_y, y, dots), grad_x, |(grad_y, y, dot)| (grad_y - dot) * y));
}
