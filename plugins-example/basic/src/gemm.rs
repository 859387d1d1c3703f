//! A safe face for the `matrixmultiply` crate, on the host's threads.

use std::ops::Range;
use std::sync::atomic::{AtomicPtr, Ordering};

use opdock_sdk::prelude::*;
use opdock_sdk::views::Matrix;
use opdock_simd::VectorReal;

use crate::gemv;

type GemmFn<T> =
    unsafe fn(usize, usize, usize, T, *const T, isize, isize, *const T, isize, isize, T, *mut T, isize, isize);

/// A float that `matrixmultiply` has a kernel for.
pub trait Gemm: VectorReal {
    const GEMM: GemmFn<Self>;
}

impl Gemm for f32 {
    const GEMM: GemmFn<Self> = matrixmultiply::sgemm;
}

impl Gemm for f64 {
    const GEMM: GemmFn<Self> = matrixmultiply::dgemm;
}

/// Up to this many rows are multiplied one by one.
const MOST_VECTORS: usize = 3;

/// Each block packs all of one factor again, which fewer rows or columns would not repay.
const MIN_BLOCK: usize = 32;

/// The rows, columns and depth of one call of the library, between which a cancelled op can stop. The last two are the sizes
/// that it cuts a product into anyway.
const TILE: [usize; 3] = [512, 1024, 256];

/// Sets `c` to `scale * a * b`.
pub fn multiply<T: Gemm>(cx: &CpuContext, scale: f64, a: Matrix<T>, b: Matrix<T>, c: Out<T>) -> Result<()> {
    gemm(cx, scale, a, b, c, false)
}

/// Adds `scale * a * b` to `c`.
pub fn add_product<T: Gemm>(cx: &CpuContext, scale: f64, a: Matrix<T>, b: Matrix<T>, c: Out<T>) -> Result<()> {
    gemm(cx, scale, a, b, c, true)
}

fn gemm<T: Gemm>(cx: &CpuContext, scale: f64, a: Matrix<T>, b: Matrix<T>, mut c: Out<T>, adds: bool) -> Result<()> {
    let ([m, k], [_, n]) = (a.shape(), b.shape());
    ensure!(b.shape()[0] == k && c.shape() == [m, n], "the shapes of a matrix product do not agree");
    let scale = T::from_f64(scale);
    // A single column of `c` is the one row of its transpose.
    let (vectors, matrix) = if n == 1 { (b.transposed(), a.transposed()) } else { (a, b) };
    let is_thin = vectors.shape()[0] <= MOST_VECTORS && gemv::suits(matrix);
    if !adds && (k == 0 || is_thin) {
        c.fill(T::ZERO);
    }
    if k == 0 || c.is_empty() {
        return Ok(());
    }
    if is_thin {
        let mut copy = memory::filled(vectors.shape()[0] * k, T::ZERO)?;
        vectors.read(&mut copy);
        let mut rows = copy.chunks(k).zip(c.chunks_mut(matrix.shape()[1]));
        return rows.try_for_each(|(vector, sums)| gemv::add_product(cx, scale, vector, matrix, sums));
    }

    let ([a_down, a_across], [b_down, b_across]) = (a.strides(), b.strides());
    // The longer side of `c` is cut, so that the factor which every block packs is the smaller one.
    let (long, short) = (m.max(n), m.min(n));
    // The library pads a thin tile to about 16 rows and columns.
    let blocks = (long / grain(k * short.max(16) / 16).max(MIN_BLOCK)).clamp(1, cx.thread_count());
    let block = long.div_ceil(blocks).next_multiple_of(16);
    let c = AtomicPtr::new(c.into_slice().as_mut_ptr());
    cx.parallel_each((0..long).step_by(block), |start| {
        let own = start..long.min(start + block);
        let (rows, columns) = if m >= n { (own, 0..n) } else { (0..m, own) };
        let mut meter = cx.work_meter();
        for (down, m) in tiles(rows, TILE[0]) {
            for (across, width) in tiles(columns.clone(), TILE[1]) {
                for (along, k) in tiles(0..k, TILE[2]) {
                    meter.add(m.max(16) * k * width.max(16) / 16)?;
                    let a = a.part(down..down + m, along..along + k).as_ptr();
                    let b = b.part(along..along + k, across..across + width).as_ptr();
                    let c = c.load(Ordering::Relaxed).wrapping_add(down * n + across);
                    let kept = if adds || along > 0 { T::ONE } else { T::ZERO };
                    // SAFETY: this tile of `a` is [m, k] and that of `b` is [k, width], each within its matrix. That of `c`,
                    // whose rows are `n` apart, is [m, width]. It lies in this block, which no other task has.
                    unsafe {
                        T::GEMM(m, k, width, scale, a, a_down, a_across, b, b_down, b_across, kept, c, n as isize, 1);
                    }
                }
            }
        }
        Ok(())
    })
}

/// The start and length of each tile along an axis.
fn tiles(range: Range<usize>, tile: usize) -> impl Iterator<Item = (usize, usize)> {
    range.clone().step_by(tile).map(move |start| (start, tile.min(range.end - start)))
}
