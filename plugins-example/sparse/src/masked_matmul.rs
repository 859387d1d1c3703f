//! A dense product, computed only where a sparse mask has entries.

use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use crate::REALS;
use crate::entries::repeats;

opdock_sdk::register!(masked_matmul);

/// Going to an entry's row and column, and summing the lanes, costs about as much as this many elements.
const JUMP: usize = 128;

/// `b` is transposed in squares of this side, so that each cache line is fetched once.
const TILE: usize = 16;

fn masked_matmul() -> CustomOp {
    let mask = Arg::new("mask").format(Format::Csr).shape("[m, n]");
    CustomOp::new("masked_matmul")
        .description("Multiplies two dense matrices at the entries of a mask.")
        .input(Arg::new("a").dtypes(REALS).shape("[m, k]"))
        .input(Arg::new("b").dtype_of("a").shape("[k, n]"))
        .input(mask.description("Only where its entries are counts, not their values."))
        .output(Arg::new("c").like("mask").dtype_of("a"))
        .compute(
            Cpu,
            kernels!(masked_matmul_cpu:
                (f32, f32, i32), (f32, f32, i64), (f32, f64, i32), (f32, f64, i64), (f32, Bool, i32), (f32, Bool, i64),
                (f64, f32, i32), (f64, f32, i64), (f64, f64, i32), (f64, f64, i64), (f64, Bool, i32), (f64, Bool, i64),
            ),
        )
}

fn masked_matmul_cpu<T: VectorReal, M: Element, I: IndexElement>(
    cx: &CpuContext,
    a: In<T>,
    b: In<T>,
    mask: In<M, Csr<I>>,
    mut c: Out<T, Csr<I>>,
) -> Result<()> {
    sample_product(cx, a, b, c.reborrow())?;
    // Entries at one position add up, so only the first may hold the product.
    for repeat in repeats(cx, mask)? {
        c[repeat.later] = T::ZERO;
    }
    Ok(())
}

fn sample_product<T: VectorReal, I: IndexElement>(
    cx: &CpuContext,
    a: In<T>,
    b: In<T>,
    c: Out<T, Csr<I>>,
) -> Result<()> {
    let ([_, depth], structure) = (a.dims(), c.structure());
    if c.is_empty() {
        return Ok(());
    }
    // With fewer entries than columns, most of a transposed `b` would go unused.
    let [_, width] = b.dims();
    let columns_of_b = (c.len() >= width).then(|| transpose(cx, b)).transpose()?;
    let (a, b) = (a.as_slice(), b.as_slice());
    // Cutting the entries, and not the rows, gives each task the same work however uneven the rows are.
    cx.parallel_chunks(grain(depth + JUMP), c, |entries, mut values| {
        let mut row = structure.offsets()[1..].partition_point(|end| end.to_usize() <= entries.start);
        let mut column_of_b = memory::filled(depth, T::ZERO)?;
        vectorize!(simd => {
            while !values.is_empty() {
                let (first, row_of_a) = (entries.end - values.len(), &a[row * depth..][..depth]);
                let count = structure.row(row)?.end.saturating_sub(first).min(values.len());
                for (entry, value) in (first..).zip(values.split_off_mut(..count).unwrap_or_default()) {
                    let column = structure.column(entry)?;
                    let column = match columns_of_b {
                        Some(columns) => &columns[column * depth..][..depth],
                        None => gather(b, column, width, &mut column_of_b),
                    };
                    *value = dot(simd, row_of_a, column);
                }
                row += 1;
            }
            Ok(())
        })
    })
}

#[inline(always)]
fn dot<S: Simd, T: VectorReal>(simd: S, a: &[T], b: &[T]) -> T {
    if a.len() < T::LANES {
        return a.iter().zip(b).fold(T::ZERO, |sum, (&a, &b)| sum + a * b);
    }
    T::from_f64(sum(simd, (a, b), |(a, b)| a * b))
}

/// Fills `values` with every `step`th element of `matrix` from `first` on.
#[inline(always)]
fn gather<'a, T: Copy>(matrix: &[T], first: usize, step: usize, values: &'a mut [T]) -> &'a [T] {
    values.iter_mut().enumerate().for_each(|(at, value)| *value = matrix[first + at * step]);
    values
}

fn transpose<'a, T: Real>(cx: &'a CpuContext, matrix: In<T>) -> Result<&'a [T]> {
    let ([height, width], matrix) = (matrix.dims(), matrix.as_slice());
    let transposed = cx.scratch(matrix.len())?;
    cx.parallel_rows(width, grain(height), &mut *transposed, |columns, block| {
        for (left, strip) in columns.step_by(TILE).zip(block.chunks_mut(TILE * height.max(1))) {
            for top in (0..height).step_by(TILE) {
                for (column, values) in (left..).zip(strip.chunks_mut(height)) {
                    gather(matrix, top * width + column, width, &mut values[top..height.min(top + TILE)]);
                }
            }
        }
    })?;
    Ok(transposed)
}
