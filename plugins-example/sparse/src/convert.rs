//! Conversion between formats. A sparse result is sorted and has no repeats.

use opdock_sdk::prelude::*;
use opdock_simd::{Caches, vectorize};

use crate::REALS;
use crate::entries::{Build, ENTRY_COST, Entry, fill_gaps, pieces_in_rows, sorted, visit_entries, zero};

opdock_sdk::register!(to_csr, to_coo, to_dense);

fn conversion(name: &str, description: &str) -> CustomOp {
    CustomOp::new(name).description(description).input(Arg::new("x").dtypes(REALS).shape("[m, n]"))
}

fn result(format: Format) -> Arg {
    Arg::new("y").dtype_of("x").shape("[m, n]").format(format)
}

/// A sparse input keeps its index type. A dense one gets i64, which fits any size.
fn index_type(cx: &Infer) -> Result<IndexType> {
    Ok(cx.input("x")?.layout().index_type().unwrap_or(IndexType::I64))
}

fn to_csr() -> CustomOp {
    conversion("to_csr", "Converts a matrix to CSR, sorted and with repeated entries summed.")
        .output(result(Format::Csr))
        .infer_format(|cx: &Infer| index_type(cx).map(Layout::Csr))
        .compute(Cpu, sparse_kernels!(sparse_to_csr))
        .compute(Cpu, kernels!(from_dense: (f32, Csr<i64>), (f64, Csr<i64>)))
}

fn to_coo() -> CustomOp {
    conversion("to_coo", "Converts a matrix to COO, sorted and with repeated entries summed.")
        .output(result(Format::Coo))
        .infer_format(|cx: &Infer| index_type(cx).map(Layout::Coo))
        .compute(Cpu, sparse_kernels!(sparse_to_coo))
        .compute(Cpu, kernels!(from_dense: (f32, Coo<i64>), (f64, Coo<i64>)))
}

fn to_dense() -> CustomOp {
    conversion("to_dense", "Converts a matrix to dense, with repeated entries summed.")
        .output(result(Format::Dense))
        .compute(Cpu, kernels!(csr_to_dense: (f32, i32), (f32, i64)))
        .compute(Cpu, kernels!(coo_to_dense: (f32, i32), (f32, i64)))
        .compute(Cpu, kernels!(csr_to_dense: (f64, i32), (f64, i64)))
        .compute(Cpu, kernels!(coo_to_dense: (f64, i32), (f64, i64)))
        .compute(Cpu, kernels!(copy: f32, f64))
}

/// A sparse format whose entries, if they are in order, become another's with no sorting.
trait Convert: Sparse + Sized {
    fn columns<'a, T>(x: In<'a, T, Self>) -> &'a [Self::Index];

    fn write_offsets<T>(cx: &CpuContext, x: In<T, Self>, offsets: &mut [Self::Index]) -> Result<()>;

    fn write_rows<T>(cx: &CpuContext, x: In<T, Self>, rows: &mut [Self::Index]) -> Result<()>;
}

impl<I: IndexElement> Convert for Csr<I> {
    fn columns<'a, T>(x: In<'a, T, Self>) -> &'a [I] {
        x.structure().columns()
    }

    fn write_offsets<T>(cx: &CpuContext, x: In<T, Self>, offsets: &mut [I]) -> Result<()> {
        copy_slice(cx, x.structure().offsets(), offsets)
    }

    fn write_rows<T>(cx: &CpuContext, x: In<T, Self>, rows: &mut [I]) -> Result<()> {
        invert(cx, &x.structure().offsets()[1..], rows, 0)
    }
}

impl<I: IndexElement> Convert for Coo<I> {
    fn columns<'a, T>(x: In<'a, T, Self>) -> &'a [I] {
        x.structure().columns()
    }

    fn write_offsets<T>(cx: &CpuContext, x: In<T, Self>, offsets: &mut [I]) -> Result<()> {
        invert(cx, x.structure().rows(), offsets, 1)
    }

    fn write_rows<T>(cx: &CpuContext, x: In<T, Self>, rows: &mut [I]) -> Result<()> {
        copy_slice(cx, x.structure().rows(), rows)
    }
}

/// Sets `counts[at]` to how many of the rising `numbers` are at most `at - gap`.
///
/// Of the rows' ends that gives each entry's row, and of the entries' rows it gives the offsets.
fn invert<I: IndexElement>(cx: &CpuContext, numbers: &[I], counts: &mut [I], gap: usize) -> Result<()> {
    cx.parallel_chunks(GRAIN, counts, |places, counts| {
        let place = |number: &I| number.to_usize().saturating_add(gap);
        let [first, end] =
            [places.start, places.end].map(|limit| numbers.partition_point(|number| place(number) < limit));
        let numbers = numbers.get(first..end).unwrap_or_default();
        let has_long_runs = numbers.len() < counts.len();
        let steps = numbers.iter().map(|number| place(number) - places.start);
        if has_long_runs {
            return vectorize!(_ => fill_runs(counts, first, steps));
        }
        counts.fill(I::from_usize(first));
        (first + 1..).zip(steps).for_each(|(count, at)| counts[at] = I::from_usize(count));
        fill_gaps(counts);
    })
}

/// Fills `counts` with `first`, and with one more from each of the rising `steps` on.
///
/// A run is written in whole vectors, and the next one overwrites what was too much. So short runs take no branch.
#[inline(always)]
fn fill_runs<I: IndexElement>(counts: &mut [I], first: usize, steps: impl Iterator<Item = usize>) {
    const AT_ONCE: usize = 16;

    let (mut start, mut count) = (0, first);
    for end in steps {
        loop {
            match counts[start..].first_chunk_mut() {
                Some(vector) => *vector = [I::from_usize(count); AT_ONCE],
                None => counts[start..].fill(I::from_usize(count)),
            }
            start += AT_ONCE;
            if start >= end {
                break;
            }
        }
        start = end;
        count += 1;
    }
    counts[start..].fill(I::from_usize(count));
}

fn sparse_to_csr<T: Real, S: Convert>(cx: &CpuContext, x: In<T, S>, y: Alloc<T, Csr<S::Index>>) -> Result<()> {
    if !(x.is_sorted() && x.is_unique()) {
        return sort_into(cx, x, y);
    }
    let y = y.allocate(x.dims(), x.len())?;
    S::write_offsets(cx, x, y.offsets)?;
    copy_slice(cx, S::columns(x), y.columns)?;
    copy_slice(cx, &x, y.values)
}

fn sparse_to_coo<T: Real, S: Convert>(cx: &CpuContext, x: In<T, S>, y: Alloc<T, Coo<S::Index>>) -> Result<()> {
    if !(x.is_sorted() && x.is_unique()) {
        return sort_into(cx, x, y);
    }
    let y = y.allocate(x.dims(), x.len())?;
    S::write_rows(cx, x, y.rows)?;
    copy_slice(cx, S::columns(x), y.columns)?;
    copy_slice(cx, &x, y.values)
}

fn sort_into<T: Real, S: Sparse, B: Build>(cx: &CpuContext, x: In<T, S>, y: Alloc<T, B>) -> Result<()> {
    let entries = sorted(cx, x.dims(), x.len(), &|visit| visit_entries(x, |value| value, visit))?;
    B::build_summed(cx, y, x.dims(), entries)
}

fn from_dense<T: Real, S: Build>(cx: &CpuContext, x: In<T>, y: Alloc<T, S>) -> Result<()> {
    let [height, width] = x.dims();
    let (mut count, mut meter) = (0, cx.work_meter());
    for piece in x.chunks(GRAIN) {
        meter.add(piece.len())?;
        count += piece.iter().filter(|&&value| value != T::ZERO).count();
    }
    let pieces = x.chunks(GRAIN).zip((0..).step_by(GRAIN)).map(|(piece, start)| {
        let nonzero = (start..).zip(piece).filter(|&(_, &value)| value != T::ZERO);
        nonzero.map(|(at, &value)| Entry::new(at / width, at % width, value))
    });
    S::build(cx, y, [height, width], count, pieces)
}

fn csr_to_dense<T: Real, I: IndexElement>(cx: &CpuContext, x: In<T, Csr<I>>, y: Out<T>) -> Result<()> {
    let [height, width] = x.dims();
    if y.is_empty() {
        return Ok(());
    }
    cx.parallel_rows(height, grain_of_dense_rows(x), y, |rows, y| {
        let mut meter = cx.work_meter();
        // A few rows at a time, which are then still in the cache for their entries.
        let together = grain(8 * width);
        for (y, first) in y.chunks_mut(together * width).zip(rows.step_by(together)) {
            zero(y, &mut meter)?;
            for (row, y) in (first..).zip(y.chunks_mut(width)) {
                let (columns, values) = x.row(row)?;
                meter.add(width + columns.len() * ENTRY_COST)?;
                for (column, &value) in columns.iter().zip(values) {
                    y[column.checked(y.len())?] += value;
                }
            }
        }
        Ok(())
    })
}

fn coo_to_dense<T: Real, I: IndexElement>(cx: &CpuContext, x: In<T, Coo<I>>, mut y: Out<T>) -> Result<()> {
    let ([height, width], structure) = (x.dims(), x.structure());
    if y.is_empty() {
        return Ok(());
    }
    // Unsorted entries are one thread's work, which is slow on zeros that lie in another core's cache.
    let shares_zeros = !x.is_sorted() && Caches::get().outgrow_all(size_of_val(&*y));
    if shares_zeros {
        cx.parallel_chunks(4 * GRAIN, &mut y, |_, y| zero(y, &mut cx.work_meter()))?;
    }
    cx.parallel_rows(height, if x.is_sorted() { grain_of_dense_rows(x) } else { usize::MAX }, y, |rows, y| {
        let (first_row, row_count, width, mut meter) = (rows.start, rows.len(), width, cx.work_meter());
        if !shares_zeros {
            zero(y, &mut meter)?;
        }
        for entries in pieces_in_rows(x, &rows, GRAIN) {
            meter.add(entries.len() * ENTRY_COST)?;
            let positions = structure.rows()[entries.clone()].iter().zip(&structure.columns()[entries.clone()]);
            for ((row, column), &value) in positions.zip(&x[entries]) {
                let row = I::from_usize(row.to_usize().wrapping_sub(first_row)).checked(row_count)?;
                y[row * width + column.checked(width)?] += value;
            }
        }
        Ok(())
    })
}

fn grain_of_dense_rows<T, S: Sparse>(x: In<T, S>) -> usize {
    let [height, width] = x.dims();
    grain(width / 4 + x.len() / height * 4)
}

fn copy<T: Real>(cx: &CpuContext, x: In<T>, y: Out<T>) -> Result<()> {
    copy_slice(cx, &x, y.into_slice())
}

fn copy_slice<T: Element>(cx: &CpuContext, from: &[T], to: &mut [T]) -> Result<()> {
    cx.parallel_chunks(4 * GRAIN, (from, to), |_, (from, to)| to.copy_from_slice(from))
}
