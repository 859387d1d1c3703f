//! A vector times a matrix. Each element is used once, so the packing that a GEMM library begins with would not pay.

use std::array;

use opdock_sdk::cpu::WorkMeter;
use opdock_sdk::prelude::*;
use opdock_sdk::views::Matrix;
use opdock_simd::prelude::*;

/// This many terms are summed on their own first, which keeps rounding errors small.
const RUN: usize = 256;

/// The sums of this many columns stay in the first-level cache.
const STRIP: usize = 1024;

/// Whether [`add_product`] can take this matrix, and is quick on it.
pub fn suits<T: VectorReal>(matrix: Matrix<T>) -> bool {
    has_long_rows(matrix) || has_long_rows(matrix.transposed())
}

fn has_long_rows<T: VectorReal>(matrix: Matrix<T>) -> bool {
    matrix.has_contiguous_rows() && matrix.shape()[1] >= T::LANES
}

/// Adds `scale * vector * matrix` to `sums`.
pub fn add_product<T: VectorReal>(
    cx: &CpuContext,
    scale: T,
    vector: &[T],
    matrix: Matrix<T>,
    sums: &mut [T],
) -> Result<()> {
    let [depth, _] = matrix.shape();
    let goes_by_rows = has_long_rows(matrix);
    cx.parallel_chunks(grain(depth).max(64), sums, |columns, sums| {
        let (matrix, mut meter) = (matrix.part(0..depth, columns), cx.work_meter());
        if goes_by_rows {
            add_rows(scale, vector, matrix, sums, &mut meter)
        } else {
            add_dots(scale, vector, matrix.transposed(), sums, &mut meter)
        }
    })
}

fn add_rows<T: VectorReal>(
    scale: T,
    weights: &[T],
    matrix: Matrix<T>,
    sums: &mut [T],
    meter: &mut WorkMeter,
) -> Result<()> {
    const AT_ONCE: usize = 8;

    let mut run = memory::filled(sums.len().min(STRIP), T::ZERO)?;
    vectorize!(simd => {
        for (sums, left) in sums.chunks_mut(STRIP).zip((0..).step_by(STRIP)) {
            let (run, strip) = (&mut run[..sums.len()], matrix.part(0..weights.len(), left..left + sums.len()));
            for (weights, top) in weights.chunks(RUN).zip((0..).step_by(RUN)) {
                meter.add(weights.len() * sums.len())?;
                run.fill(T::ZERO);
                for (weights, top) in weights.chunks(AT_ONCE).zip((top..).step_by(AT_ONCE)) {
                    let rows: [&[T]; AT_ONCE] = array::from_fn(|at| strip.contiguous_row(top + at).unwrap_or_default());
                    add_weighted(simd, [&mut *run], [weights], &rows[..weights.len()]);
                }
                update(simd, sums, &*run, |sum, run| sum + run * scale);
            }
        }
        Ok(())
    })
}

fn add_dots<T: VectorReal>(
    scale: T,
    vector: &[T],
    columns: Matrix<T>,
    sums: &mut [T],
    meter: &mut WorkMeter,
) -> Result<()> {
    const AT_ONCE: usize = 4;

    vectorize!(simd => {
        // Each lane has its own run of terms.
        for (terms, start) in vector.chunks(RUN * T::LANES).zip((0..).step_by(RUN * T::LANES)) {
            let columns = columns.part(0..sums.len(), start..start + terms.len());
            for (sums, first) in sums.chunks_mut(AT_ONCE).zip((0..).step_by(AT_ONCE)) {
                meter.add(AT_ONCE * terms.len())?;
                // Past the last column, the products go unused.
                let some: [&[T]; AT_ONCE] = array::from_fn(|at| columns.contiguous_row(first + at).unwrap_or(terms));
                let [products] = dots(simd, [terms], some);
                sums.iter_mut().zip(products).for_each(|(sum, product)| *sum += product * scale);
            }
        }
        Ok(())
    })
}
