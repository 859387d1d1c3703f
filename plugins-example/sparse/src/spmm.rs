//! A matrix in any format times a dense one. The host picks the kernel by the format of `a`.

use std::ops::Range;

use opdock_sdk::cpu::WorkMeter;
use opdock_sdk::prelude::*;
use opdock_sdk::views::Matrix;
use opdock_simd::prelude::*;

use crate::REALS;
use crate::entries::{ENTRY_COST, pieces_in_rows, zero};
use crate::picking::{RowReader, assert_rows, picked, without_gaps};
use crate::spmm_cuda::spmm_cuda;

opdock_sdk::register!(spmm);

/// The sums of this many bytes of a row of `c` stay in registers.
const BLOCK_BYTES: usize = 256;

/// Starting and storing a row costs about as much as this many of its entries.
const ROW_COST: usize = 2;

/// A row with more entries counts its own work. The shorter ones are counted together.
const LONG_ROW: usize = 32;

/// Enough that one slow thread does not hold up the rest.
const TASKS_PER_THREAD: usize = 8;

/// How many entries early a row of `b` is asked for, if it comes from far away.
const PREFETCH_DISTANCE: usize = 24;

fn spmm() -> CustomOp {
    CustomOp::new("spmm")
        .description("Multiplies a CSR, COO or dense matrix by a dense one.")
        .input(Arg::new("a").dtypes(REALS).shape("[m, k]"))
        .input(Arg::new("b").dtype_of("a").format(Format::Dense).shape("[k, n]").any_strides())
        .output(Arg::new("c").dtype_of("a").format(Format::Dense).shape("[m, n]"))
        .independent_along(["n"])
        .compute(Cpu, kernels!(spmm_csr: (f32, i32), (f32, i64), (f64, i32), (f64, i64)))
        .compute(Cpu, kernels!(spmm_coo: (f32, i32), (f32, i64), (f64, i32), (f64, i64)))
        .compute(Cpu, kernels!(spmm_dense: f32, f64))
        .compute(Cuda, kernels!(spmm_cuda: (f32, i32), (f32, i64), (f64, i32), (f64, i64)))
}

fn spmm_csr<T: Real, I: IndexElement>(
    cx: &CpuContext,
    a: In<T, Csr<I>>,
    b: In<T, Strided>,
    mut c: Out<T>,
) -> Result<()> {
    let [height, width] = c.dims();
    if c.is_empty() {
        return Ok(());
    }
    let Some(b) = without_gaps(cx, b.matrix(), a.len())? else { return gather_few_rows(cx, a, b, c) };
    let parts = parts_of_equal_work(a.structure().offsets(), (&mut c, width), cx.thread_count());
    let block = BLOCK_BYTES / size_of::<T>();
    // A few rows go through all their blocks together, while the lines that neighbouring blocks share are at hand.
    let rows_at_once = if width <= block { 4096 } else { (256 / (a.len() / height + 1)).max(8) };
    cx.parallel_each(parts, |(first_row, c)| {
        let mut meter = cx.work_meter();
        for (c, first_row) in c.chunks_mut(rows_at_once * width).zip((first_row..).step_by(rows_at_once)) {
            meter.add(c.len() * LONG_ROW)?;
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
                multiply(a, first_row, b, columns, (c, width), &mut meter)?;
            }
        }
        Ok(())
    })
}

/// Cuts `c` into blocks of rows for the tasks, each with its first row. A few rows may hold most of the entries.
fn parts_of_equal_work<'a, T, I: IndexElement>(
    offsets: &[I],
    (mut c, width): (&'a mut [T], usize),
    threads: usize,
) -> impl ExactSizeIterator<Item = (usize, &'a mut [T])> {
    let height = offsets.len() - 1;
    let work_before = move |row: usize| offsets[row].to_usize().saturating_add(row * ROW_COST);
    let work = work_before(height);
    let tasks = match work / grain(width.max(8)) {
        worthwhile if worthwhile < threads || threads == 1 => worthwhile.clamp(1, threads),
        worthwhile => threads * TASKS_PER_THREAD.min(worthwhile / threads),
    };
    let mut next_row = 0;
    (1..tasks + 1).map(move |task| {
        let is_later = |row| work_before(row) >= work / tasks * task;
        let end = if task == tasks { height } else { first_where(next_row..height, is_later) };
        let first = std::mem::replace(&mut next_row, end);
        (first, c.split_off_mut(..(end - first) * width).unwrap_or_default())
    })
}

/// The first of `rows` that has a property which all later ones have too, or else their end.
fn first_where(mut rows: Range<usize>, has_it: impl Fn(usize) -> bool) -> usize {
    while !rows.is_empty() {
        let middle = rows.start.midpoint(rows.end);
        rows = if has_it(middle) { rows.start..middle } else { middle + 1..rows.end };
    }
    rows.start
}

/// Computes some columns of some rows of `c`: the first `FRONT` and the last `BACK`, which may overlap.
fn csr_block<T: Real, I: IndexElement, const FRONT: usize, const BACK: usize>(
    a: In<T, Csr<I>>,
    first_row: usize,
    b: Matrix<T>,
    block: Range<usize>,
    (c, width): (&mut [T], usize),
    meter: &mut WorkMeter,
) -> Result<()> {
    // What is made inside stays in registers, where what is captured would be read again for each entry.
    vectorize!(_ => {
        let structure = a.structure();
        let values = &a[..structure.columns().len()];
        let is_far = Caches::get().outgrow_own(b.shape()[0] * width * size_of::<T>());
        let upcoming = structure.columns().get(PREFETCH_DISTANCE..).filter(|_| is_far).unwrap_or_default();
        let length = if BACK == 0 { FRONT } else { block.len().clamp(FRONT, FRONT + BACK) };
        let b = b.part(0..b.shape()[0], block.start..block.start + length);
        assert_rows(&b, length);
        let (left, offsets) = (block.start, &structure.offsets()[first_row..]);
        assert!(left < width && length <= width - left);

        for (ends, (row, c)) in offsets.windows(2).zip((first_row..).zip(c.chunks_exact_mut(width))) {
            let entries = ends[0].to_usize()..ends[1].to_usize();
            let Some(columns) = structure.columns().get(entries.clone()) else { return structure.row(row).map(drop) };
            let values = &values[entries.clone()];
            if columns.len() > LONG_ROW {
                meter.add(columns.len() * (FRONT + BACK).max(8))?;
            }
            let (mut front, mut back) = ([T::ZERO; FRONT], [T::ZERO; BACK]);
            for (entry, (column, &value)) in (entries.start..).zip(columns.iter().zip(values)) {
                if const { (FRONT + BACK) * size_of::<T>() >= 128 }
                    && let Some(column) = upcoming.get(entry)
                {
                    let terms = picked(&b, *column)?;
                    prefetch(&terms[..FRONT]);
                    prefetch(&terms[length - BACK..][..BACK]);
                    prefetch(&terms[length - 1..][..1]);
                }
                let terms = picked(&b, *column)?;
                add_scaled(&mut front, value, &terms[..FRONT]);
                add_scaled(&mut back, value, &terms[length - BACK..][..BACK]);
            }
            let c = &mut c[left..][..length];
            c[..FRONT].copy_from_slice(&front);
            c[length - BACK..][..BACK].copy_from_slice(&back);
        }
        Ok(())
    })
}

fn spmm_coo<T: Real, I: IndexElement>(cx: &CpuContext, a: In<T, Coo<I>>, b: In<T, Strided>, c: Out<T>) -> Result<()> {
    let [height, width] = c.dims();
    if c.is_empty() {
        return Ok(());
    }
    let Some(b) = without_gaps(cx, b.matrix(), a.len())? else { return gather_few_rows(cx, a, b, c) };
    // Only where the entries are in order can a block of rows find its own.
    let rows_per_task = if a.is_sorted() { grain((a.len() / height + 1) * width.max(8)) } else { usize::MAX };
    let add_terms = match width {
        1 => add_coo_terms::<T, I, 1>,
        2 => add_coo_terms::<T, I, 2>,
        3 => add_coo_terms::<T, I, 3>,
        4 => add_coo_terms::<T, I, 4>,
        _ => add_coo_terms::<T, I, 0>,
    };
    cx.parallel_rows(height, rows_per_task, c, |rows, c| {
        let mut meter = cx.work_meter();
        zero(c, &mut meter)?;
        for entries in pieces_in_rows(a, &rows, grain(width + ENTRY_COST)) {
            meter.add(GRAIN)?;
            add_terms(a, entries, b, rows.clone(), c)?;
        }
        Ok(())
    })
}

/// Adds the terms of some entries to `c`, which is these rows of the product. A `WIDTH` of zero stands for any.
fn add_coo_terms<T: Real, I: IndexElement, const WIDTH: usize>(
    a: In<T, Coo<I>>,
    entries: Range<usize>,
    b: Matrix<T>,
    rows: Range<usize>,
    c: &mut [T],
) -> Result<()> {
    vectorize!(_ => {
        let width = if WIDTH == 0 { c.len() / rows.len() } else { WIDTH };
        let (structure, b, first_row, c) = (a.structure(), b, rows.start, &mut *c);
        assert_rows(&b, width);
        let positions = structure.rows()[entries.clone()].iter().zip(&structure.columns()[entries.clone()]);
        for ((row, &column), &value) in positions.zip(&a[entries.clone()]) {
            let row = I::from_usize(row.to_usize().wrapping_sub(first_row)).checked(rows.len())?;
            add_scaled_row(&mut c[row * width..][..width], value, picked(&b, column)?);
        }
        Ok(())
    })
}

/// For a `b` whose rows have gaps, and of which so few are used that a copy would cost more than the product.
fn gather_few_rows<T: Real, S: Sparse>(cx: &CpuContext, a: In<T, S>, b: In<T, Strided>, mut c: Out<T>) -> Result<()> {
    let [_, width] = c.dims();
    cx.parallel_chunks(4 * GRAIN, &mut c, |_, c| zero(c, &mut cx.work_meter()))?;
    let (mut b, mut meter) = (RowReader::new(b.matrix())?, cx.work_meter());
    a.try_for_each_entry(|row, column, value| {
        add_scaled(&mut c[row * width..][..width], value, b.row(column));
        meter.add(width * ENTRY_COST)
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

/// The same for a short row of any length, whose end the compiler's own loop would do one element at a time.
#[inline(always)]
fn add_scaled_row<T: Real>(sums: &mut [T], factor: T, terms: &[T]) {
    let length = sums.len();
    let mut done = 0;
    while length - done >= 16 {
        done += add_scaled_part::<T, 16>(&mut sums[done..], factor, &terms[done..length]);
    }
    done += add_scaled_part::<T, 8>(&mut sums[done..], factor, &terms[done..length]);
    done += add_scaled_part::<T, 4>(&mut sums[done..], factor, &terms[done..length]);
    done += add_scaled_part::<T, 2>(&mut sums[done..], factor, &terms[done..length]);
    add_scaled_part::<T, 1>(&mut sums[done..], factor, &terms[done..length]);
}

/// Does the first `N` if there are as many, and returns how many it did.
#[inline(always)]
fn add_scaled_part<T: Real, const N: usize>(sums: &mut [T], factor: T, terms: &[T]) -> usize {
    let (Some(sums), Some(&terms)) = (sums.first_chunk_mut::<N>(), terms.first_chunk::<N>()) else { return 0 };
    add_scaled(sums, factor, &terms);
    N
}
