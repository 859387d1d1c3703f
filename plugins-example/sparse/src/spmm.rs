//! A matrix in any format times a dense one. The host picks the kernel by the format of `a`.

use std::ops::Range;

use opdock_sdk::cpu::WorkMeter;
use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use crate::REALS;
use crate::spmm_cuda::spmm_cuda;

opdock_sdk::register!(spmm);

/// The sums of this many bytes of a row of `c` stay in registers.
const BLOCK_BYTES: usize = 256;

/// How many entries early a row of `b` is asked for, if it comes from far away.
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
        let (first_row, block) = (task * rows_per_task, BLOCK_BYTES / size_of::<T>());
        let mut meter = cx.work_meter();
        // A few rows go through all their blocks together, while the lines that neighbouring blocks share are at hand.
        let rows_at_once = if width <= block { rows_per_task } else { 8 };
        for (c, first_row) in c.chunks_mut(rows_at_once * width).zip((first_row..).step_by(rows_at_once)) {
            for columns in (0..width).step_by(block).map(|start| start..width.min(start + block)) {
                let multiply = match columns.len() {
                    64 => csr_block::<T, I, 64, 0>,
                    33.. => csr_block::<T, I, 32, 32>,
                    32 => csr_block::<T, I, 32, 0>,
                    17.. => csr_block::<T, I, 16, 16>,
                    16 => csr_block::<T, I, 16, 0>,
                    9.. => csr_block::<T, I, 8, 8>,
                    8 => csr_block::<T, I, 8, 0>,
                    5.. => csr_block::<T, I, 4, 4>,
                    4 => csr_block::<T, I, 4, 0>,
                    3 => csr_block::<T, I, 2, 2>,
                    2 => csr_block::<T, I, 2, 0>,
                    _ => csr_block::<T, I, 1, 0>,
                };
                multiply(a, first_row, b, columns, c, &mut meter)?;
            }
        }
        Ok(())
    })
}

/// Computes some columns of some rows of `c`: the first `FRONT` and the last `BACK`, which may overlap.
fn csr_block<T: Real, I: IndexElement, const FRONT: usize, const BACK: usize>(
    a: In<T, Csr<I>>,
    first_row: usize,
    b: In<T>,
    block: Range<usize>,
    c: &mut [T],
    meter: &mut WorkMeter,
) -> Result<()> {
    // What is made inside stays in registers, where what is captured would be read again for each entry.
    vectorize!(_ => {
        let ([depth, width], structure, values) = (b.dims(), a.structure(), a.as_slice());
        let is_far = Caches::get().outgrow_own(size_of_val(b.as_slice()));
        let upcoming = structure.columns().get(PREFETCH_DISTANCE..).filter(|_| is_far).unwrap_or_default();
        let b = b.as_slice().get(block.start..).unwrap_or_default();
        let length = if BACK == 0 { FRONT } else { block.len().clamp(FRONT, FRONT + BACK) };
        let terms_of = |column: &I| column.checked(depth).map(|column| &b[column * width..column * width + length]);

        for (row, c) in (first_row..).zip(c.chunks_mut(width)) {
            let entries = structure.row(row)?;
            meter.add(entries.len() * (FRONT + BACK).max(8))?;
            let (columns, values) = (&structure.columns()[entries.clone()], &values[entries.clone()]);
            let (mut front, mut back) = ([T::ZERO; FRONT], [T::ZERO; BACK]);
            for (entry, (column, &value)) in (entries.start..).zip(columns.iter().zip(values)) {
                if const { (FRONT + BACK) * size_of::<T>() >= 128 }
                    && let Some(column) = upcoming.get(entry)
                {
                    let terms = terms_of(column)?;
                    prefetch(&terms[..FRONT]);
                    prefetch(&terms[length - BACK..][..BACK]);
                    prefetch(&terms[length - 1..][..1]);
                }
                let terms = terms_of(column)?;
                add_scaled(&mut front, value, &terms[..FRONT]);
                add_scaled(&mut back, value, &terms[length - BACK..][..BACK]);
            }
            c[block.start..][..FRONT].copy_from_slice(&front);
            c[block.end - BACK..][..BACK].copy_from_slice(&back);
        }
        Ok(())
    })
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
