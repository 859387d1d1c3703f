//! A dense product, computed only where a sparse mask has entries.

use opdock_sdk::prelude::*;
use opdock_simd::fearless_simd::SimdBase;
use opdock_simd::prelude::*;

use crate::REALS;
use crate::entries::repeats;
use crate::lines::{Lines, Quarter};

opdock_sdk::register!(masked_matmul);

/// Going to an entry's row and column, and summing the lanes, costs about as much as this many elements.
const JUMP: usize = 128;

/// Longer sums move to an `f64` now and then, so that their rounding errors do not grow.
const MOST_TERMS_IN_A_LANE: usize = 16;

fn masked_matmul() -> CustomOp {
    let mask = Arg::new("mask").format(Format::Csr).shape("[m, n]");
    CustomOp::new("masked_matmul")
        .description("Multiplies two dense matrices at the entries of a mask.")
        .input(Arg::new("a").dtypes(REALS).shape("[m, k]").any_strides())
        .input(Arg::new("b").dtype_of("a").shape("[k, n]").any_strides())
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
    a: In<T, Strided>,
    b: In<T, Strided>,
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
    a: In<T, Strided>,
    b: In<T, Strided>,
    c: Out<T, Csr<I>>,
) -> Result<()> {
    let ([depth, width], structure) = (b.dims(), c.structure());
    if c.is_empty() {
        return Ok(());
    }
    let (rows_of_a, columns_of_b) = (Lines::rows_of(a), Lines::rows_of(b).transposed());
    let slices_of_a = rows_of_a.slices(cx, c.len())?;
    let slices_of_b = columns_of_b.slices(cx, c.len())?;
    let rows_of_a = slices_of_a.map_or(rows_of_a, Lines::from);
    // Cutting the entries, and not the rows, gives each task the same work however uneven the rows are.
    cx.parallel_chunks(grain(depth + JUMP), c, |entries, mut values| {
        let mut row = structure.offsets()[1..].partition_point(|end| end.to_usize() <= entries.start);
        let mut buffer = memory::filled(2 * depth, T::ZERO)?;
        let (for_a, for_b) = buffer.split_at_mut(depth);
        vectorize!(simd => {
            while !values.is_empty() {
                let first = entries.end - values.len();
                let count = structure.row(row)?.end.saturating_sub(first).min(values.len());
                if count > 0 {
                    let row_of_a = rows_of_a.get(row, for_a);
                    let values = values.split_off_mut(..count).unwrap_or_default();
                    for (&column, value) in structure.columns()[first..].iter().zip(values) {
                        let column = match slices_of_b {
                            Some(slices) => slices.picked(column)?,
                            None => columns_of_b.get(column.checked(width)?, for_b),
                        };
                        *value = dot(simd, row_of_a, column);
                    }
                }
                row += 1;
            }
            Ok(())
        })
    })
}

#[inline(always)]
fn dot<S: Simd, T: VectorReal>(simd: S, a: &[T], b: &[T]) -> T {
    let b = &b[..a.len()];
    if a.len() > MOST_TERMS_IN_A_LANE * T::LANES {
        T::from_f64(sum(simd, (a, b), |(a, b)| a * b))
    } else if a.len() >= T::LANES {
        short_dot::<S, T, <T as VectorReal>::Vector<S>>(simd, a, b)
    } else if a.len() >= Quarter::<T, S>::LEN {
        short_dot::<S, T, Quarter<T, S>>(simd, a, b)
    } else {
        a.iter().zip(b).fold(T::ZERO, |sum, (&a, &b)| sum + a * b)
    }
}

/// Of slices that fill a `V`. What is left after the whole vectors is cut from one that overlaps the last.
#[inline(always)]
fn short_dot<S: Simd, T: VectorReal, V: SimdBase<S, Element = T>>(simd: S, a: &[T], b: &[T]) -> T {
    let mut sums = V::splat(simd, T::ZERO);
    for (a, b) in a.chunks_exact(V::LEN).zip(b.chunks_exact(V::LEN)) {
        sums += V::from_slice(simd, a) * V::from_slice(simd, b);
    }
    let (last, rest) = (a.len() - V::LEN, a.len() % V::LEN);
    if rest > 0 {
        let lanes = V::from_fn(simd, |lane| T::from_f64(lane as f64));
        let is_new = lanes.simd_ge(V::splat(simd, T::from_f64((V::LEN - rest) as f64)));
        let terms = V::from_slice(simd, &a[last..]) * V::from_slice(simd, &b[last..]);
        sums += is_new.select(terms, V::splat(simd, T::ZERO));
    }
    sums.reduce_sum()
}
