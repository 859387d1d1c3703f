//! A dense product, computed only where a sparse mask has entries.

use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use crate::REALS;
use crate::dots::Dots;
use crate::entries::repeats;
use crate::picking::{RowReader, picked_by, without_gaps};

opdock_sdk::register!(masked_matmul);

/// Going to an entry's column and summing the lanes, or going to a row, costs about as much as this many elements.
const JUMP: usize = 32;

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
    let ([height, depth], structure) = (a.dims(), c.structure());
    if c.is_empty() {
        return Ok(());
    }
    let a = without_gaps(cx, a.matrix(), c.len())?.unwrap_or(a.matrix());
    let (columns_of_b, picks) = picked_by(cx, b.matrix().transposed(), structure.columns())?;

    let cost = depth * size_of::<T>() / 4 + JUMP + JUMP * height / c.len().max(height);
    // Cutting the entries, and not the rows, gives each task the same work however uneven the rows are.
    cx.parallel_chunks(grain(cost), (picks, c), |entries, (mut picks, mut values)| {
        let mut row = structure.offsets()[1..].partition_point(|end| end.to_usize() <= entries.start);
        let mut rows_of_a = RowReader::new(a)?;
        vectorize!(simd => {
            // A copy stays in registers, where what is captured would be read again for each entry.
            let (dots, columns_of_b) = (Dots::new(simd, depth), columns_of_b);
            while !values.is_empty() {
                let first = entries.end - values.len();
                let count = structure.row(row)?.end.saturating_sub(first).min(values.len());
                if let (1.., Some(picks), Some(values)) = (count, picks.split_off(..count), values.split_off_mut(..count)) {
                    dots.fill(values, rows_of_a.row(row), &columns_of_b, picks)?;
                }
                row += 1;
            }
            Ok(())
        })
    })
}
