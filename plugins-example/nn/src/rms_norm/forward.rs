use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use super::{RmsParams, repeated_weight};
use crate::layout::{BATCH, BATCH_ROWS, LONG_ROW, Walk, batch_length, long_dot};

pub fn cpu<T: VectorFloat>(
    cx: &CpuContext,
    x: In<T>,
    weight: Option<In<T>>,
    y: Out<T>,
    mut rstd: Option<Out<T::Wide>>,
    p: &RmsParams,
) -> Result<()> {
    let [rows, width, _] = x.around(x.rank() - 1);
    let (weight, total) = (weight.as_deref(), x.len());
    if total == 0 {
        // The mean of nothing.
        rstd.iter_mut().for_each(|rstd| rstd.fill(Float::from_f64(f64::NAN)));
        return Ok(());
    }

    if let Walk::Tiles(_) = Walk::of::<T>([rows, width, 1], 2) {
        return cx.parallel_rows(rows, grain(2 * width), (x, y, rstd), |_, (x, y, rstd)| {
            short_rows(x, weight, y, rstd, width, p.eps)
        });
    }

    let comes_from_memory = Caches::get().outgrow_all(size_of_val(x.as_slice()));
    cx.parallel_rows(rows, grain(width), (x, y, rstd), |_, (x, y, rstd)| {
        let mut rstd = rstd.unwrap_or_default().iter_mut();
        let mut next_factor = |squares: f64| {
            let factor = factor_of(squares, width, p.eps);
            if let Some(rstd) = rstd.next() {
                *rstd = Float::from_f64(factor);
            }
            factor
        };
        if width < LONG_ROW {
            let mut factors = [0.0; BATCH_ROWS];
            Writer::scope(y, total, |y| {
                vectorize!(simd => for (number, batch) in x.chunks(batch_length(width)).enumerate() {
                    if comes_from_memory && width > BATCH {
                        // Memory would be idle during the sum, so it starts on the next row.
                        prefetch(x.get((number + 1) * width..(number + 1) * width + BATCH / 2).unwrap_or_default());
                    }
                    for (x, factor) in batch.chunks(width).zip(&mut factors) {
                        *factor = next_factor(sum(simd, x, |x| x * x));
                    }
                    for (x, &factor) in batch.chunks(width).zip(&factors) {
                        scale(simd, x, factor, weight, y);
                    }
                });
            });
            return Ok(());
        }
        for (x, y) in x.chunks(width).zip(y.chunks_mut(width)) {
            let factor = next_factor(long_dot(cx, x, x)?);
            cx.parallel_chunks(GRAIN, (x, weight, y), |_, (x, weight, y)| {
                Writer::scope(y, total, |y| vectorize!(simd => scale(simd, x, factor, weight, y)));
            })?;
        }
        Ok(())
    })
}

#[inline(always)]
fn factor_of(squares: f64, width: usize, eps: f64) -> f64 {
    (squares / width as f64 + eps).sqrt().recip()
}

fn short_rows<T: VectorFloat>(
    x: &[T],
    weight: Option<&[T]>,
    y: &mut [T],
    mut rstd: Option<&mut [T::Wide]>,
    width: usize,
    eps: f64,
) -> Result<()> {
    let (mut tile, mut y) = (Tile::try_new([width, 1], x.len())?, Writer::cached(y));
    let weights = repeated_weight(weight, tile.capacity())?;
    vectorize!(simd => for x in x.chunks(tile.capacity()) {
        map(simd, x, &mut Writer::cached(tile.refill(x.len())), |x| x * x);
        let factors: &mut [T::Wide] = tile.sums();
        factors.iter_mut().for_each(|sum| *sum = Float::from_f64(factor_of(sum.to_f64(), width, eps)));
        if let Some(rstd) = rstd.as_mut().and_then(|rstd| rstd.split_off_mut(..factors.len())) {
            rstd.copy_from_slice(factors);
        }
        map(simd, (x, tile.spread().1, &weights[..x.len()]), &mut y, |(x, factor, weight)| x * factor * weight);
    });
    Ok(())
}

#[inline(always)]
fn scale<S: Simd, T: VectorFloat>(simd: S, x: &[T], factor: f64, weight: Option<&[T]>, y: &mut Writer<T>) {
    let (factor, one) = (T::splat(simd, factor), T::splat(simd, 1.0));
    map(simd, (x, weight), y, |(x, weight)| x * factor * weight.unwrap_or(one));
}
