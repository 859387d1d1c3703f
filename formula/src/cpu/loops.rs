//! The SIMD loop of each op. They exist once for f32 and once for f64, whatever the formula.
//!
//! The commonest exist for each 16-bit dtype too, and read and write its tensors where they lie. A loop of its own for each
//! conversion would take longer than a cheap op does.

use std::cell::Cell;
use std::slice;

use opdock_sdk::{Float, Real};
use opdock_simd::Inputs;
use opdock_simd::fearless_simd::SimdBase;
use opdock_simd::prelude::*;
use opdock_simd::raw::stream;

use super::functions::{Lane, by_lane, log, sigmoid, wave};
use super::prefetch::Cursor;
use crate::graph::Op;

/// Where a loop reads or writes one value.
#[derive(Clone, Copy)]
pub struct Operand {
    pub next: *mut u8,
    /// The bytes from one vector to the next, or 0 to read one again and again.
    pub step: usize,
    /// The further bytes from one row to the next.
    pub skip: usize,
    /// It has the tensors' 16-bit dtype, and not the type of the lanes.
    pub is_narrow: bool,
}

impl Operand {
    #[inline(always)]
    fn holds<T: VectorFloat>(&self) -> bool {
        size_of::<T>() < size_of::<T::Lane>() && self.is_narrow
    }

    /// # Safety
    /// There must be a whole vector at `next`, of `T` if it is narrow.
    #[inline(always)]
    unsafe fn read<S: Simd, T: VectorFloat>(&mut self, simd: S) -> Vector<T, S> {
        let from = self.next;
        self.next = from.wrapping_add(self.step);
        // SAFETY: the caller vouches for it, and a block is aligned as its elements are.
        unsafe {
            if self.holds::<T>() {
                T::unpack(simd, from.cast::<T::Block>().read())
            } else {
                T::Lane::unpack(simd, from.cast::<<T::Lane as VectorFloat>::Block>().read())
            }
        }
    }

    /// # Safety
    /// There must be room for a whole vector at `next`, of `T` if it is narrow. If it `streams`, it must be as [`stream`] asks.
    #[inline(always)]
    unsafe fn write<S: Simd, T: VectorFloat>(&mut self, simd: S, vector: Vector<T, S>, streams: bool) {
        let to = self.next;
        self.next = to.wrapping_add(self.step);
        // SAFETY: the caller vouches for it.
        unsafe {
            if self.holds::<T>() {
                put::<S, T>(simd, vector, to.cast(), streams);
            } else {
                put::<S, T::Lane>(simd, vector, to.cast(), streams);
            }
        }
    }
}

/// # Safety
/// There must be room for a whole vector at `to`. If it `streams`, that must be as [`stream`] asks.
#[inline(always)]
pub unsafe fn put<S: Simd, T: VectorFloat>(simd: S, vector: Vector<T, S>, to: *mut T, streams: bool) {
    let block = T::pack(simd, vector);
    // SAFETY: the caller vouches for it, and a block is aligned as its elements are.
    unsafe { if streams { stream::<S, T>(simd, block, to.cast()) } else { to.cast::<T::Block>().write(block) } }
}

/// One run of an elementwise op.
pub struct Loop {
    /// An op that has fewer ignores the others.
    pub operands: [Operand; 4],
    /// It may be one of the operands.
    pub result: Operand,
    pub streams: bool,
    pub rows: usize,
    /// In each row.
    pub vectors: usize,
    pub ahead: Cursor,
}

macro_rules! each {
    ($run:ident, $dtype:ty, |$simd:ident, $($operand:ident),+| $value:expr) => {
        vectorize!($simd => {
            let Loop { operands: [$(mut $operand,)+ ..], mut result, streams, rows, vectors, mut ahead } = *$run;
            for _ in 0..rows {
                for _ in 0..vectors {
                    ahead = ahead.fetch();
                    // SAFETY: the function's caller vouches for every vector of the loop.
                    $(let $operand = unsafe { $operand.read::<_, $dtype>($simd) };)+
                    let value = $value;
                    // SAFETY: as above.
                    unsafe { result.write::<_, $dtype>($simd, value, streams) };
                }
                $($operand.next = $operand.next.wrapping_add($operand.skip);)+
            }
        })
    };
}

/// Whether the operands and the result of an op may be narrow.
pub fn converts(op: Op) -> bool {
    op.reduces()
        || matches!(op, Op::Add | Op::Sub | Op::Mul | Op::MulAdd | Op::MulMul | Op::AddMul | Op::SubMul | Op::SubExp)
        || matches!(op, Op::MulMulAdd | Op::SubMulAdd)
}

/// # Safety
/// The result and the operands that `op` has must be valid for all vectors of the loop, as [`Operand::read`] and
/// [`Operand::write`] ask. Only those of an op that [`converts`] may be narrow.
pub unsafe fn apply<T: VectorFloat<Lane: Lane>>(op: Op, run: &Loop) {
    match op {
        Op::Add => each!(run, T, |simd, a, b| a + b),
        Op::Sub => each!(run, T, |simd, a, b| a - b),
        Op::Mul => each!(run, T, |simd, a, b| a * b),
        Op::MulAdd => each!(run, T, |simd, a, b, c| a.mul_add(b, c)),
        Op::MulMul => each!(run, T, |simd, a, b, c| a * b * c),
        Op::AddMul => each!(run, T, |simd, a, b, c| (a + b) * c),
        Op::SubMul => each!(run, T, |simd, a, b, c| (a - b) * c),
        Op::MulMulAdd => each!(run, T, |simd, a, b, c, d| (a * b).mul_add(c, d)),
        Op::SubMulAdd => each!(run, T, |simd, a, b, c, d| (a - b).mul_add(c, d)),
        Op::SubExp => each!(run, T, |simd, a, b| exp(a - b)),
        // SAFETY: the caller vouches for the loop.
        _ => unsafe { apply_to_lanes::<T::Lane>(op, run) },
    }
}

/// # Safety
/// As for [`apply`], and nothing may be narrow.
unsafe fn apply_to_lanes<W: Lane>(op: Op, run: &Loop) {
    match op {
        Op::Copy => each!(run, W, |simd, a| a),
        Op::Neg => each!(run, W, |simd, a| -a),
        Op::Abs => each!(run, W, |simd, a| a.abs()),
        Op::Exp => each!(run, W, |simd, a| exp(a)),
        Op::Log => each!(run, W, |simd, a| log::<_, W>(simd, a)),
        Op::Sqrt => each!(run, W, |simd, a| a.sqrt()),
        Op::Rsqrt => each!(run, W, |simd, a| W::splat(simd, 1.0) / a.sqrt()),
        Op::Tanh => each!(run, W, |simd, a| tanh(a)),
        Op::Erf => each!(run, W, |simd, a| erf(a)),
        Op::Sigmoid => each!(run, W, |simd, a| sigmoid::<_, W>(simd, a)),
        Op::Gate => each!(run, W, |simd, a, b, c| sigmoid::<_, W>(simd, a) * b * c),
        Op::Sin => each!(run, W, |simd, a| wave::<_, W, false>(simd, a)),
        Op::Cos => each!(run, W, |simd, a| wave::<_, W, true>(simd, a)),
        Op::Div => each!(run, W, |simd, a, b| a / b),
        Op::Pow => each!(run, W, |simd, a, b| by_lane::<_, W>(a, b, Real::powf)),
        Op::Min => each!(run, W, |simd, a, b| (a.simd_lt(b) | a.is_nan()).select(a, b)),
        Op::Max => each!(run, W, |simd, a, b| (a.simd_gt(b) | a.is_nan()).select(a, b)),
        Op::Less => each!(run, W, |simd, a, b| a.simd_lt(b).select(W::splat(simd, 1.0), W::splat(simd, 0.0))),
        Op::LessOrEqual => each!(run, W, |simd, a, b| a.simd_le(b).select(W::splat(simd, 1.0), W::splat(simd, 0.0))),
        Op::Equal => each!(run, W, |simd, a, b| a.simd_eq(b).select(W::splat(simd, 1.0), W::splat(simd, 0.0))),
        Op::Select => each!(run, W, |simd, a, b, c| a.simd_eq(W::ZERO).select(c, b)),
        _ => unreachable!("{op:?} is no elementwise op"),
    }
}

pub fn combine(op: Op, a: f64, b: f64) -> f64 {
    match op {
        Op::RowMax if a > b || a.is_nan() => a,
        Op::RowMax => b,
        _ => a + b,
    }
}

/// One run of a reduction, over rows of `width` elements.
pub struct Reduction {
    /// Only `Dot` reads the second.
    pub operands: [Operand; 2],
    pub width: usize,
    /// Only `Dot` prefetches.
    pub ahead: Cursor,
}

/// Joins each row to its total.
///
/// # Safety
/// Each operand must have a row for each total, of `T` if it is narrow, which nothing writes meanwhile.
pub unsafe fn reduce<T: VectorFloat<Lane: Lane>>(op: Op, run: &Reduction, totals: &mut [f64]) {
    let [a, b] = run.operands;
    let count = run.width * totals.len();
    // SAFETY: the caller vouches for an operand that is narrow.
    let narrow = |operand: Operand| unsafe { slice::from_raw_parts(operand.next.cast::<T>(), count) };
    // SAFETY: and for one that is not.
    let wide = |operand: Operand| unsafe { slice::from_raw_parts(operand.next.cast::<T::Lane>(), count) };
    match (op, a.holds::<T>(), b.holds::<T>()) {
        (Op::Dot, true, true) => dot_rows(narrow(a), narrow(b), run, totals),
        (Op::Dot, true, false) => dot_rows(narrow(a), wide(b), run, totals),
        (Op::Dot, false, true) => dot_rows(narrow(b), wide(a), run, totals),
        (Op::Dot, false, false) => dot_rows(wide(a), wide(b), run, totals),
        (_, true, _) => reduce_rows(op, narrow(a), run.width, totals),
        (_, false, _) => reduce_rows(op, wide(a), run.width, totals),
    }
}

fn dot_rows<A: VectorFloat, B: VectorFloat<Lane = A::Lane>>(a: &[A], b: &[B], run: &Reduction, totals: &mut [f64]) {
    if run.width < A::LANES {
        return vectorize!(simd => for (start, total) in (0..).step_by(run.width).zip(totals) {
            let products = lanes::load(simd, &a[start..]) * lanes::load(simd, &b[start..]);
            *total += first_lanes::<_, A>(simd, products, run.width, 0.0).reduce_sum().to_f64();
        });
    }
    vectorize!(simd => {
        let ahead = Cell::new(run.ahead);
        for (row, total) in a.chunks(run.width).zip(b.chunks(run.width)).zip(totals) {
            *total += sum(simd, row, |(a, b)| {
                ahead.set(ahead.get().fetch());
                a * b
            });
        }
    });
}

fn reduce_rows<T: VectorFloat>(op: Op, values: &[T], width: usize, totals: &mut [f64]) {
    if width < T::LANES {
        return vectorize!(simd => for (start, total) in (0..).step_by(width).zip(totals) {
            let row = first_lanes::<_, T>(simd, lanes::load(simd, &values[start..]), width, op.neutral());
            let result = match op {
                Op::RowMax if row.is_nan().any_true() => f64::NAN,
                Op::RowMax => row.reduce_max().to_f64(),
                _ => row.reduce_sum().to_f64(),
            };
            *total = combine(op, *total, result);
        });
    }
    vectorize!(simd => for (row, total) in values.chunks(width).zip(totals) {
        *total = combine(op, *total, if op == Op::RowMax { largest(simd, row) } else { sum(simd, row, |a| a) });
    });
}

/// A short row is loaded with the rows after it, which is quicker than padding it. Then `neutral` takes their place.
#[inline(always)]
fn first_lanes<S: Simd, T: VectorFloat>(simd: S, vector: Vector<T, S>, count: usize, neutral: f64) -> Vector<T, S> {
    let is_kept = <Vector<T, S> as SimdBase<S>>::Mask::from_bitmask(simd, (1 << count) - 1);
    is_kept.select(vector, T::splat(simd, neutral))
}

/// NaN if any value is. There must be a value.
#[inline(always)]
fn largest<S: Simd, T: VectorFloat>(simd: S, values: &[T]) -> f64 {
    // An element that is seen twice changes nothing, so the end needs no mask.
    let mut maxima = values.load_end(simd);
    let mut has_nan = maxima.is_nan();
    for block in values.chunks_exact(T::LANES) {
        let vector = block.load_end(simd);
        maxima = maxima.max(vector);
        has_nan |= vector.is_nan();
    }
    if has_nan.any_true() { f64::NAN } else { maxima.reduce_max().to_f64() }
}

/// Fills `width` elements of `to` with each of `values`. It needs room for one more vector.
pub fn spread<W: Lane>(values: &[W], width: usize, to: &mut [W]) {
    vectorize!(simd => for (row, &value) in values.iter().enumerate() {
        let block = W::pack(simd, <Vector<W, _>>::splat(simd, value));
        for to in to[row * width..][..width.next_multiple_of(W::LANES)].chunks_exact_mut(W::LANES) {
            to.copy_from_slice(block.as_ref());
        }
    });
}

pub fn accumulate<W: Lane>(sums: &mut [W], values: &[W]) {
    vectorize!(simd => update(simd, sums, values, |sum, value| sum + value));
}

/// Moves each row of `sums` into `totals`, and leaves zeros.
pub fn drain<W: Lane>(sums: &mut [W], totals: &mut [f64]) {
    vectorize!(_ => for row in sums.chunks_mut(totals.len()) {
        for (total, sum) in totals.iter_mut().zip(row) {
            *total += std::mem::take(sum).to_f64();
        }
    });
}
