//! With `n = x * rstd` and `g = grad_y * weight`, `grad_x = (g - n * mean(g * n)) * rstd`, and `grad_weight` is the sum
//! of `grad_y * n` over the rows.

use std::ops::Range;

use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use super::repeated_weight;
use crate::layout::{BATCH, STEP_DOWN, Walk, column_grain, piece, unfold};

pub fn cpu<T: VectorFloat>(
    cx: &CpuContext,
    grad_y: In<T>,
    x: In<T>,
    weight: Option<In<T>>,
    rstd: In<T::Wide>,
    grad_x: Option<Out<T>>,
    grad_weight: Option<Out<T>>,
) -> Result<()> {
    let [rows, width, _] = x.around(x.rank() - 1);
    let (weight, total) = (weight.as_deref(), x.len());
    if width == 0 {
        return Ok(());
    }

    if let Walk::Tiles(_) = Walk::of::<T>([rows, width, 1], 3) {
        let rows = ShortRows { grad_y: &grad_y, x: &x, rstd: &rstd, weight, width };
        return rows.gradients(cx, grad_x.map(Out::into_slice), grad_weight.map(Out::into_slice));
    }

    if let Some(grad_x) = grad_x {
        cx.parallel_rows(rows, grain(width), (grad_y, x, rstd, grad_x), |_, (grad_y, x, rstd, grad_x)| {
            Writer::scope(grad_x, total, |grad_x| {
                for ((grad_y, x), &rstd) in grad_y.chunks(width).zip(x.chunks(width)).zip(rstd) {
                    row_gradient(grad_y, x, weight, rstd, grad_x);
                }
            });
        })?;
    }

    if let Some(grad_weight) = grad_weight {
        cx.parallel_chunks(column_grain(rows), grad_weight, |columns, grad_weight| {
            let mut sums = ColumnSums::try_new(columns.len())?;
            let mut meter = cx.work_meter();
            vectorize!(simd => {
                for (row, &rstd) in rstd.iter().enumerate() {
                    meter.add(columns.len() + STEP_DOWN)?;
                    let strip = (piece(&grad_y, width, row, &columns), piece(&x, width, row, &columns));
                    sums.add(simd, strip, |(grad_y, x)| grad_y * (x * rstd));
                }
                Result::<()>::Ok(())
            })?;
            grad_weight.iter_mut().zip(sums.into_totals()).for_each(|(grad, sum)| *grad = T::from_f64(sum));
            Ok(())
        })?;
    }
    Ok(())
}

fn row_gradient<T: VectorFloat>(grad_y: &[T], x: &[T], weight: Option<&[T]>, rstd: T::Wide, grad_x: &mut Writer<T>) {
    vectorize!(simd => {
        let (row, one) = ((grad_y, x, weight), T::splat(simd, 1.0));
        let dot = sum(simd, row, |(grad_y, x, weight)| grad_y * weight.unwrap_or(one) * (x * rstd));
        let mean = T::splat(simd, dot / x.len() as f64);
        map(simd, row, grad_x, |(grad_y, x, weight)| (grad_y * weight.unwrap_or(one) - x * rstd * mean) * rstd);
    });
}

/// Rows that do not fill vectors. A batch of them goes through each step together.
struct ShortRows<'a, T: VectorFloat> {
    grad_y: &'a [T],
    x: &'a [T],
    rstd: &'a [T::Wide],
    weight: Option<&'a [T]>,
    width: usize,
}

impl<T: VectorFloat> ShortRows<'_, T> {
    /// The segments are fixed, so the sum over rows is the same on any number of threads.
    fn gradients(&self, cx: &CpuContext, mut grad_x: Option<&mut [T]>, grad_weight: Option<&mut [T]>) -> Result<()> {
        let Self { x, width, .. } = *self;
        let segment = GRAIN / BATCH * self.batch();
        let starts = (0..x.len()).step_by(segment);
        let mut totals = memory::filled(starts.len() * width, 0.0)?;
        let parts = starts.zip(totals.chunks_mut(width)).map(|(start, totals)| {
            let end = x.len().min(start + segment);
            (start..end, grad_x.as_mut().and_then(|rest| rest.split_off_mut(..end - start)), totals)
        });
        cx.parallel_each(parts, |(positions, grad_x, totals)| self.segment(positions, grad_x, totals))?;
        for (column, grad) in grad_weight.unwrap_or_default().iter_mut().enumerate() {
            *grad = T::from_f64(totals.iter().skip(column).step_by(width).sum());
        }
        Ok(())
    }

    fn batch(&self) -> usize {
        BATCH / self.width * self.width
    }

    /// Writes these elements' `grad_x`, and their share of `grad_weight`.
    fn segment(&self, positions: Range<usize>, grad_x: Option<&mut [T]>, totals: &mut [f64]) -> Result<()> {
        let Self { width, weight, .. } = *self;
        let mut normal = Tile::<T::Wide>::try_new([width, 1], self.batch().min(positions.len()))?;
        let (batch, mut products) = (normal.capacity(), normal.clone());
        let weights = repeated_weight(weight, batch)?;
        let (mut sums, mut grad_x) = (ColumnSums::try_new(batch)?, grad_x.map(Writer::cached));
        vectorize!(simd => {
            for start in positions.clone().step_by(batch) {
                let own = start..positions.end.min(start + batch);
                let (grad_y, x, weights) = (&self.grad_y[own.clone()], &self.x[own.clone()], &weights[..own.len()]);
                normal.refill(x.len());
                normal.results().copy_from_slice(&self.rstd[own.start / width..own.end / width]);
                let (n, rstd) = normal.spread();
                map(simd, (x, rstd), &mut Writer::cached(n), |(x, rstd)| x * rstd);
                sums.add(simd, (grad_y, &*n), |(grad_y, n)| grad_y * n);

                let Some(grad_x) = &mut grad_x else { continue };
                let row = (grad_y, weights, &*n);
                map(simd, row, &mut Writer::cached(products.refill(x.len())), |(grad_y, weight, n)| grad_y * weight * n);
                let count = T::splat(simd, width as f64);
                map_in_place(simd, products.sums(), |dot| dot / count);
                let inputs = (row, products.spread().1, rstd);
                map(simd, inputs, grad_x, |((grad_y, weight, n), mean, rstd)| (grad_y * weight - n * mean) * rstd);
            }
            let mut folded = sums.into_totals();
            unfold(&mut folded, width, |a, b| a + b);
            totals.copy_from_slice(&folded[..width]);
        });
        Ok(())
    }
}
