//! A matrix in any format times a dense one. The host picks the kernel by the format of `a`.

use opdock_sdk::Error;
use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use crate::REALS;
use crate::spmm_cuda::spmm_cuda;

opdock_sdk::register!(spmm);

/// From this many bytes, the rows of `b` come from far enough away that it pays to ask for them early.
const PREFETCH_FROM: usize = 4 << 20;

/// How many entries early.
const PREFETCH_DISTANCE: usize = 24;

fn spmm() -> CustomOp {
    CustomOp::new("spmm")
        .description("Multiplies a CSR, COO or dense matrix by a dense one.")
        .input(Arg::new("a").dtypes(REALS).shape("[m, k]"))
        .input(Arg::new("b").dtype_of("a").format(Format::Dense).shape("[k, n]"))
        .output(Arg::new("c").dtype_of("a").format(Format::Dense).shape("[m, n]"))
        .independent_along(["n"])
        .compute(Cpu, kernels!(spmm_csr: (f32, i32), (f32, i64), (f64, i32), (f64, i64)))
        .compute(Cpu, kernels!(spmm_coo: (f32, i32), (f32, i64), (f64, i32), (f64, i64)))
        .compute(Cpu, kernels!(spmm_dense: f32, f64))
        .compute(Cuda, kernels!(spmm_cuda: (f32, i32), (f32, i64), (f64, i32), (f64, i64)))
}

fn spmm_csr<T: Real, I: IndexElement>(cx: &CpuContext, a: In<T, Csr<I>>, b: In<T>, mut c: Out<T>) -> Result<()> {
    let [height, width] = c.dims();
    if c.is_empty() {
        return Ok(());
    }
    // Many small tasks, so that threads stay busy when a few rows hold most of the entries.
    let rows_per_task = 2 * grain((a.len() / height + 1) * width.max(8));
    cx.parallel_each(c.chunks_mut(rows_per_task * width).enumerate(), |(task, c)| {
        let first_row = task * rows_per_task;
        match width {
            64.. => vectorize!(_ => csr_rows::<T, I, 64>(a, first_row, b, c)),
            16.. => vectorize!(_ => csr_rows::<T, I, 16>(a, first_row, b, c)),
            8.. => csr_rows::<T, I, 8>(a, first_row, b, c),
            4.. => csr_rows::<T, I, 4>(a, first_row, b, c),
            _ => csr_rows::<T, I, 1>(a, first_row, b, c),
        }
    })
}

/// Computes rows of `c` in tiles of `TILE` columns, whose sums stay in registers. The last may overlap the one before.
#[inline(always)]
fn csr_rows<T: Real, I: IndexElement, const TILE: usize>(
    a: In<T, Csr<I>>,
    first_row: usize,
    b: In<T>,
    c: &mut [T],
) -> Result<()> {
    let ([depth, width], b) = (b.dims(), b.as_slice());
    let structure = a.structure();
    let upcoming = if size_of_val(b) >= PREFETCH_FROM { structure.columns().get(PREFETCH_DISTANCE..) } else { None };
    let upcoming = upcoming.unwrap_or_default();

    for (row, c) in (first_row..).zip(c.chunks_mut(width)) {
        let (entries, (columns, values)) = (structure.row(row)?, a.row(row)?);
        for start in (0..width).step_by(TILE).map(|start| start.min(width - TILE)) {
            let tile_of_b = |column: I| Ok::<_, Error>(&b[column.checked(depth)? * width + start..][..TILE]);
            let mut sums = [T::ZERO; TILE];
            for (entry, (&column, &value)) in (entries.start..).zip(columns.iter().zip(values)) {
                if let Some(&column) = upcoming.get(entry) {
                    prefetch(tile_of_b(column)?);
                }
                add_scaled(&mut sums, value, tile_of_b(column)?);
            }
            c[start..][..TILE].copy_from_slice(&sums);
        }
    }
    Ok(())
}

fn spmm_coo<T: Real, I: IndexElement>(cx: &CpuContext, a: In<T, Coo<I>>, b: In<T>, c: Out<T>) -> Result<()> {
    let ([height, width], structure) = (c.dims(), a.structure());
    // Only where the entries are in order can a block of rows find its own.
    let grain = if a.is_sorted() { grain((a.len() / height.max(1) + 1) * width) } else { usize::MAX };
    let first_entry = |row: usize| match row {
        0 => 0,
        _ if row == height => a.len(),
        _ => structure.rows().partition_point(|other| other.to_usize() < row),
    };
    cx.parallel_rows(height, grain, c, |rows, c| {
        let mut meter = cx.work_meter();
        for piece in c.chunks_mut(GRAIN) {
            meter.add(piece.len())?;
            piece.fill(T::ZERO);
        }
        vectorize!(_ => {
            for entry in first_entry(rows.start)..first_entry(rows.end) {
                meter.add(width + 16)?;
                let [row, column] = structure.position(entry)?;
                add_scaled(&mut c[(row - rows.start) * width..][..width], a[entry], &b[column * width..][..width]);
            }
            Ok(())
        })
    })
}

fn spmm_dense<T: Real>(cx: &CpuContext, a: In<T>, b: In<T>, mut c: Out<T>) -> Result<()> {
    let ([height, depth], [_, width]) = (a.dims(), b.dims());
    cx.parallel_chunks(4 * GRAIN, &mut c, |_, c| c.fill(T::ZERO))?;
    if b.is_empty() {
        return Ok(());
    }
    cx.parallel_rows(height, grain(depth * width), (a, c), |_, (a, c)| {
        let mut meter = cx.work_meter();
        for (a, c) in a.chunks(depth).zip(c.chunks_mut(width)) {
            meter.add(b.len())?;
            vectorize!(_ => for (&factor, b) in a.iter().zip(b.chunks(width)) {
                add_scaled(c, factor, b);
            });
        }
        Ok(())
    })
}

#[inline(always)]
fn add_scaled<T: Real>(sums: &mut [T], factor: T, terms: &[T]) {
    for (sum, &term) in sums.iter_mut().zip(terms) {
        *sum += factor * term;
    }
}
