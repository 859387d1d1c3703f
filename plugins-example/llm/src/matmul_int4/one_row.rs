//! One row of `x`. Each weight is used once, so it never leaves the registers.

use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use super::{GROUP, GROUP_BYTES};
use crate::{Activation, LANES};

/// The groups in a block of [`Nibbles`].
const GROUPS: usize = Nibbles::COUNT / GROUP;

/// A block's worth of `x`, in the order in which the weights unpack.
type Arranged = [[f32; LANES]; Nibbles::VECTORS];

/// A block's weights and scales.
type Block<T> = ([u8; GROUPS * GROUP_BYTES], [T; GROUPS]);

pub fn multiply<T: Activation>(
    cx: &CpuContext,
    x: &[T],
    weight: RowSlices<u8>,
    scales: RowSlices<T>,
    y: &mut [T],
) -> Result<()> {
    let arranged = cx.scratch::<Arranged>(x.len().div_ceil(Nibbles::COUNT))?;
    arrange(x, arranged);
    let (whole, ragged) = arranged.split_at(x.len() / Nibbles::COUNT);
    cx.parallel_rows(y.len(), grain(weight.width()), (weight, scales, y), |_, (weight, scales, y)| {
        // A nibble of 8 stands for zero.
        let mut ends: [Block<T>; LANES] = [([0x88; _], [T::ZERO; _]); _];
        vectorize!(simd => for ((weight, scales), y) in weight.chunks(LANES).zip(scales.chunks(LANES)).zip(y.chunks_mut(LANES)) {
            // All ends come first, since a load that closely follows the stores that it spans has to wait for them.
            if !ragged.is_empty() {
                ends.iter_mut().zip(weight).zip(scales).for_each(|((end, bytes), scales)| copy_end(bytes, scales, end));
            }
            let mut products = [0.0; LANES];
            for (((product, bytes), scales), end) in products.iter_mut().zip(weight).zip(scales).zip(&ends) {
                let mut total = f32::splat(simd, 0.0);
                for ((x, bytes), scales) in whole.iter().zip(bytes.as_chunks().0).zip(scales.as_chunks().0) {
                    total = add_block(simd, total, x, bytes, scales);
                }
                if let [x] = ragged {
                    total = add_block(simd, total, x, &end.0, &end.1);
                }
                *product = total.reduce_sum();
            }
            lanes::store(simd, lanes::load(simd, &products), y);
        });
    })
}

/// Converts a row to f32, and arranges it. Zeros fill its last block.
fn arrange<T: Activation>(row: &[T], blocks: &mut [Arranged]) {
    vectorize!(simd => for (values, block) in row.chunks(Nibbles::COUNT).zip(blocks) {
        let mut wide = [0.0; Nibbles::COUNT];
        for (values, wide) in values.chunks(LANES).zip(wide.as_chunks_mut::<LANES>().0) {
            lanes::store(simd, lanes::load(simd, values), wide);
        }
        *block = Nibbles::arrange(&wide);
    });
}

/// Copies the groups of a row that do not fill a block.
#[inline(always)]
fn copy_end<T: Copy>(bytes: &[u8], scales: &[T], end: &mut Block<T>) {
    let (groups, first) = (bytes.as_chunks::<GROUP_BYTES>().0, scales.len() / GROUPS * GROUPS);
    for group in 0..GROUPS - 1 {
        if let (Some(bytes), Some(scale)) = (groups.get(first + group), scales.get(first + group)) {
            end.0.as_chunks_mut().0[group] = *bytes;
            end.1[group] = *scale;
        }
    }
}

#[inline(always)]
fn add_block<S: Simd, T: Activation>(
    simd: S,
    total: Vector<f32, S>,
    x: &Arranged,
    bytes: &[u8; GROUPS * GROUP_BYTES],
    scales: &[T; GROUPS],
) -> Vector<f32, S> {
    let nibbles = Nibbles::new(*bytes);
    // Two sums, so that a product need not wait for the one before.
    let sum = four_products(simd, nibbles, x, 0) + four_products(simd, nibbles, x, 1);
    sum.mul_add(Nibbles::scales(simd, scales), total)
}

/// The sum over every other vector from `first` on: all the low nibbles, or all the high ones.
#[inline(always)]
fn four_products<S: Simd>(simd: S, nibbles: Nibbles, x: &Arranged, first: usize) -> Vector<f32, S> {
    let mut sum = nibbles.int4(simd, first) * lanes::load(simd, &x[first]);
    for vector in [first + 2, first + 4, first + 6] {
        sum = nibbles.int4(simd, vector).mul_add(lanes::load(simd, &x[vector]), sum);
    }
    sum
}
