//! Several rows of `x`. The weights are unpacked once for all of them, a panel at a time, with one of its rows in each
//! lane. So the products come out side by side, and no lanes are ever summed.

use std::array;
use std::ops::Range;

use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use super::{GROUP, GROUP_BYTES};
use crate::{Activation, LANES};

/// How many rows of `weight` make a panel.
const PANEL: usize = LANES;

/// This many of a panel's columns stay in the first-level cache while `x` goes by. Their products are summed on their own
/// first, which keeps rounding errors small.
const COLUMNS: usize = 8 * GROUP;

/// The sums of this many rows of `x` fill the registers of AVX2.
const X_ROWS: usize = 6;

/// One number for each row of a panel.
type Across = [f32; PANEL];

pub fn multiply<T: Activation>(
    cx: &CpuContext,
    x: RowSlices<T>,
    weight: RowSlices<u8>,
    scales: RowSlices<T>,
    y: &mut [T],
) -> Result<()> {
    let (height, depth, width) = (x.len(), x.width(), weight.len());
    let wide = cx.scratch::<f32>(height * depth)?;
    cx.parallel_rows(height, grain(depth), (x, &mut *wide), |_, (x, wide)| {
        let mut wide = Writer::cached(wide);
        vectorize!(simd => for row in x {
            map(simd, row, &mut wide, |x| x);
        });
    })?;

    // A task cannot be given columns of `y`, so the products are kept by panel first.
    let panels = width.div_ceil(PANEL);
    let products = cx.scratch::<Across>(panels * height)?;
    cx.parallel_rows(panels, grain(height.max(4) * depth * 2), &mut *products, |panels, products| {
        let (mut unpacked, mut meter) = (Unpacked([[0.0; PANEL]; COLUMNS]), cx.work_meter());
        for (panel, products) in panels.zip(products.chunks_mut(height)) {
            // A short last panel repeats its last row, and those products go unused.
            let row = |lane: usize| (panel * PANEL + lane).min(width - 1);
            let (bytes, scales) =
                (array::from_fn(|lane| &weight[row(lane)]), array::from_fn(|lane| &scales[row(lane)]));
            products.fill([0.0; PANEL]);
            for columns in (0..depth).step_by(COLUMNS).map(|start| start..depth.min(start + COLUMNS)) {
                meter.add(height * columns.len() * 2)?;
                let unpacked = &mut unpacked.0[..columns.len()];
                unpack(&bytes, &scales, columns.start / GROUP..columns.end / GROUP, unpacked);
                add_all_products(&wide[columns.start..], depth, unpacked, products);
            }
        }
        Ok(())
    })?;

    cx.parallel_rows(height, grain(width), y, |rows, y| {
        vectorize!(simd => for (row, y) in rows.zip(y.chunks_mut(width)) {
            for (panel, y) in y.chunks_mut(PANEL).enumerate() {
                lanes::store(simd, lanes::load(simd, &products[panel * height + row]), y);
            }
        });
    })
}

#[repr(align(64))]
struct Unpacked([Across; COLUMNS]);

/// Writes these groups of a panel's weights, times their scales, column by column.
#[expect(clippy::needless_range_loop, reason = "a loop over a constant range unrolls, and its vectors then share work")]
fn unpack<T: Activation>(
    bytes: &[&[u8]; PANEL],
    scales: &[&[T]; PANEL],
    groups: Range<usize>,
    unpacked: &mut [Across],
) {
    vectorize!(simd => {
        let mut gathered = [([[0; GROUP_BYTES]; PANEL], [T::ZERO; PANEL]); COLUMNS / GROUP];
        for lane in 0..PANEL {
            let (own, later) = bytes[lane].as_chunks::<GROUP_BYTES>().0[groups.start..].split_at(groups.len());
            // A CPU follows only so many streams by itself.
            prefetch(&later[..later.len().min(own.len())]);
            for (group, (bytes, scale)) in gathered.iter_mut().zip(own.iter().zip(&scales[lane][groups.start..])) {
                group.0[lane] = *bytes;
                group.1[lane] = *scale;
            }
        }
        // Each step has a loop of its own, since a load that closely follows the stores that it spans has to wait for them.
        let mut blocks = [[Nibbles::new([0; _]); _]; COLUMNS / GROUP];
        for (blocks, (bytes, _)) in blocks.iter_mut().zip(&gathered[..groups.len()]) {
            *blocks = Nibbles::across(simd, bytes);
        }
        for ((group, blocks), (_, scales)) in unpacked.as_chunks_mut::<GROUP>().0.iter_mut().zip(&blocks).zip(&gathered) {
            let scales = lanes::load(simd, scales);
            for (columns, nibbles) in group.as_chunks_mut::<{ Nibbles::VECTORS }>().0.iter_mut().zip(blocks) {
                for vector in 0..Nibbles::VECTORS {
                    lanes::store(simd, nibbles.int4(simd, vector) * scales, &mut columns[vector]);
                }
            }
        }
    });
}

/// Adds the products of `weights` with rows that start every `stride` elements of `x`.
fn add_all_products(x: &[f32], stride: usize, weights: &[Across], products: &mut [Across]) {
    for (x, products) in x.chunks(X_ROWS * stride).zip(products.chunks_mut(X_ROWS)) {
        let add = match products.len() {
            1 => add_products::<1>,
            2 => add_products::<2>,
            3 => add_products::<3>,
            4 => add_products::<4>,
            5 => add_products::<5>,
            _ => add_products::<X_ROWS>,
        };
        add(x, stride, weights, products);
    }
}

fn add_products<const ROWS: usize>(x: &[f32], stride: usize, weights: &[Across], products: &mut [Across]) {
    vectorize!(simd => {
        let weights = weights.as_chunks::<4>().0;
        let mut rows: [&[[f32; 4]]; ROWS] = [&[]; ROWS];
        for row in 0..ROWS {
            rows[row] = &x[row * stride..].as_chunks().0[..weights.len()];
        }
        let mut sums = [f32::splat(simd, 0.0); ROWS];
        for four in 0..weights.len() {
            for column in 0..4 {
                let across = lanes::load(simd, &weights[four][column]);
                for row in 0..ROWS {
                    sums[row] = across.mul_add(rows[row][four][column], sums[row]);
                }
            }
        }
        for row in 0..ROWS {
            lanes::store(simd, lanes::load(simd, &products[row]) + sums[row], &mut products[row]);
        }
    });
}
