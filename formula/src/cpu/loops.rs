//! The SIMD loop of each op. They exist once for f32 and once for f64, whatever the formula and the tensors' dtype.

use opdock_sdk::Real;
use opdock_simd::Inputs;
use opdock_simd::prelude::*;
use opdock_simd::raw::{prefetch_line, stream};

use super::functions::{Lane, by_lane, erf, log, wave};
use crate::graph::Op;

/// Where a loop reads one operand.
#[derive(Clone, Copy)]
pub struct Operand<W> {
    pub next: *const W,
    /// The number of lanes, or 0 to read one vector again and again.
    pub step: usize,
}

impl<W: Lane> Operand<W> {
    /// # Safety
    /// There must be a whole vector at `next`.
    #[inline(always)]
    unsafe fn read<S: Simd>(&mut self, simd: S) -> Vector<W, S> {
        // SAFETY: the caller vouches for it, and a block is aligned as its elements are.
        let block = unsafe { self.next.cast::<W::Block>().read() };
        self.next = self.next.wrapping_add(self.step);
        W::unpack(simd, block)
    }
}

/// Where a loop writes `count` elements, and as many more as fill the last vector.
#[derive(Clone, Copy)]
pub struct Target<W> {
    pub next: *mut W,
    pub count: usize,
    pub streams: bool,
}

/// The loops of `exp`, which leave the memory idle, prefetch from `ahead` on. That may be any address.
///
/// # Safety
/// `to` and the operands that `op` has must be valid for all its vectors. It may be one of them. If it streams, it must be as
/// [`stream`] asks.
pub unsafe fn apply<W: Lane>(op: Op, operands: &[Operand<W>; 3], to: &Target<W>, ahead: &Operand<u8>) {
    macro_rules! each {
        (|$simd:ident, $($operand:ident),+| $value:expr $(, prefetching $ahead:ident)?) => {
            vectorize!($simd => {
                let [$(mut $operand,)+ ..] = *operands;
                let Target { mut next, count, streams } = *to;
                $(let mut $ahead = *$ahead;)?
                let end = next.wrapping_add(count);
                while next < end {
                    $(
                        prefetch_line($ahead.next);
                        $ahead.next = $ahead.next.wrapping_add($ahead.step);
                    )?
                    // SAFETY: the caller vouches for every vector that starts before `count`.
                    $(let $operand = unsafe { $operand.read($simd) };)+
                    let block = W::pack($simd, $value);
                    let to = next.cast::<W::Block>();
                    // SAFETY: as above.
                    unsafe { if streams { stream::<_, W>($simd, block, to) } else { to.write(block) } }
                    next = next.wrapping_add(W::LANES);
                }
            })
        };
    }
    match op {
        Op::Copy => each!(|simd, a| a),
        Op::Neg => each!(|simd, a| -a),
        Op::Abs => each!(|simd, a| a.abs()),
        Op::Exp => each!(|simd, a| exp(a), prefetching ahead),
        Op::Log => each!(|simd, a| log::<_, W>(simd, a)),
        Op::Sqrt => each!(|simd, a| a.sqrt()),
        Op::Rsqrt => each!(|simd, a| W::splat(simd, 1.0) / a.sqrt()),
        Op::Tanh => each!(|simd, a| tanh(a)),
        Op::Erf => each!(|simd, a| erf::<_, W>(simd, a)),
        Op::Sigmoid => each!(|simd, a| W::splat(simd, 1.0) / (exp(-a) + W::ONE)),
        Op::Sin => each!(|simd, a| wave::<_, W, false>(simd, a)),
        Op::Cos => each!(|simd, a| wave::<_, W, true>(simd, a)),
        Op::Add => each!(|simd, a, b| a + b),
        Op::Sub => each!(|simd, a, b| a - b),
        Op::Mul => each!(|simd, a, b| a * b),
        Op::Div => each!(|simd, a, b| a / b),
        Op::Pow => each!(|simd, a, b| by_lane::<_, W>(a, b, Real::powf)),
        Op::Min => each!(|simd, a, b| (a.simd_lt(b) | a.is_nan()).select(a, b)),
        Op::Max => each!(|simd, a, b| (a.simd_gt(b) | a.is_nan()).select(a, b)),
        Op::Less => each!(|simd, a, b| a.simd_lt(b).select(W::splat(simd, 1.0), W::splat(simd, 0.0))),
        Op::LessOrEqual => each!(|simd, a, b| a.simd_le(b).select(W::splat(simd, 1.0), W::splat(simd, 0.0))),
        Op::Equal => each!(|simd, a, b| a.simd_eq(b).select(W::splat(simd, 1.0), W::splat(simd, 0.0))),
        Op::Select => each!(|simd, a, b, c| a.simd_eq(W::ZERO).select(c, b)),
        Op::MulAdd => each!(|simd, a, b, c| a.mul_add(b, c)),
        Op::MulMul => each!(|simd, a, b, c| a * b * c),
        Op::AddMul => each!(|simd, a, b, c| (a + b) * c),
        Op::SubMul => each!(|simd, a, b, c| (a - b) * c),
        Op::Gate => each!(|simd, a, b, c| W::splat(simd, 1.0) / (exp(-a) + W::ONE) * b * c),
        Op::SubExp => each!(|simd, a, b| exp(a - b), prefetching ahead),
        Op::Input(_) | Op::Number(_) | Op::Width | Op::Sum | Op::Mean | Op::RowMax | Op::Dot => {
            unreachable!("{op:?} is no elementwise op")
        }
    }
}

pub fn combine(op: Op, a: f64, b: f64) -> f64 {
    match op {
        Op::RowMax if a > b || a.is_nan() => a,
        Op::RowMax => b,
        _ => a + b,
    }
}

/// Joins each row of `a` to its total. Only `Dot` reads `b`.
pub fn reduce<W: Lane>(op: Op, a: &[W], b: &[W], width: usize, totals: &mut [f64]) {
    let rows = a.chunks(width).zip(totals);
    match op {
        Op::RowMax => vectorize!(simd => for (row, total) in rows {
            *total = combine(op, *total, largest(simd, row));
        }),
        Op::Dot => vectorize!(simd => for ((a, total), b) in rows.zip(b.chunks(width)) {
            *total += sum(simd, (a, b), |(a, b)| a * b);
        }),
        _ => vectorize!(simd => for (row, total) in rows {
            *total += sum(simd, row, |a| a);
        }),
    }
}

/// NaN if any value is. There must be a value.
#[inline(always)]
fn largest<S: Simd, W: Lane>(simd: S, values: &[W]) -> f64 {
    // An element that is seen twice changes nothing, so the end needs no mask.
    let mut maxima = values.load_end(simd);
    let mut has_nan = maxima.is_nan();
    for block in values.chunks_exact(W::LANES) {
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
