//! A list of outputs, whose length comes from a param.

use opdock_sdk::bytemuck::{cast_slice, cast_slice_mut};
use opdock_sdk::prelude::*;

opdock_sdk::register!(split);

params! {
    struct SplitParams {
        /// The size of each piece. They add up to the size of the axis.
        sizes: Vec<usize>,
        /// The axis to cut. A negative one counts from the back.
        axis: i64 = 0,
    }
}

fn split() -> CustomOp {
    CustomOp::new("split")
        .description("Cuts a tensor along an axis, into pieces of the given sizes.")
        .input(Arg::new("x"))
        .output(Arg::new("parts").dtype_of("x").length_of("sizes"))
        .params::<SplitParams>()
        .infer_shape(split_shapes)
        .independent_except("axis")
        .compute(Cpu, kernels!(split_cpu: f32, f64, f16, bf16, u8, u16, u32, u64, i8, i16, i32, i64, Bool))
        .compute(Cpu, kernels!(split_cpu: F8E4M3, F8E5M2, F8E8M0, F4E2M1x2, C64, C128))
}

fn split_shapes(cx: &Infer, p: &SplitParams) -> Result<Vec<Shape>> {
    let x = cx.input("x")?;
    let (axis, size) = (x.axis(p.axis)?, x.dim(p.axis)?);
    let total: Dim = p.sizes.iter().map(|&size| Dim::from(size)).sum();
    require!(size.equals(total)?, "`sizes` add up to {total}, but axis {axis} of `x` has size {size}");
    let part = |&size: &usize| {
        let mut shape = x.shape();
        shape[axis] = size.into();
        shape
    };
    // The host has held the number of parts to its limit on tensors.
    Ok(p.sizes.iter().map(part).collect())
}

fn split_cpu<T: Element>(cx: &CpuContext, x: In<T>, parts: Outputs<Out<T>>, p: &SplitParams) -> Result<()> {
    let axis = x.axis(p.axis)?;
    let [_, size, inner] = x.around(axis);
    let (bytes, step) = (cast_slice(&x), inner * size_of::<T>());
    let mut start = 0;
    for part in parts.filter(|part| !part.is_empty()) {
        let width = part.shape()[axis] * step;
        let copy = match width {
            2 => copy_short_rows::<2>,
            4 => copy_short_rows::<4>,
            8 => copy_short_rows::<8>,
            16 => copy_short_rows::<16>,
            _ => copy_rows,
        };
        copy(cx, &bytes[start..], size * step, width, cast_slice_mut(part.into_slice()))?;
        start += width;
    }
    Ok(())
}

/// Copies the `width` bytes that start at each multiple of `stride`.
fn copy_rows(cx: &CpuContext, from: &[u8], stride: usize, width: usize, to: &mut [u8]) -> Result<()> {
    cx.parallel_chunks(8 * GRAIN, to, |chunk, mut to| {
        let (mut row, mut column) = (chunk.start / width, chunk.start % width);
        while !to.is_empty() {
            let piece;
            (piece, to) = to.split_at_mut(to.len().min(width - column));
            piece.copy_from_slice(&from[row * stride + column..][..piece.len()]);
            row += 1;
            column = 0;
        }
    })
}

/// The same, where a call of `memcpy` for each row would cost more than the copy.
fn copy_short_rows<const WIDTH: usize>(
    cx: &CpuContext,
    from: &[u8],
    stride: usize,
    _: usize,
    to: &mut [u8],
) -> Result<()> {
    cx.parallel_rows(to.len() / WIDTH, GRAIN, to, |rows, to| {
        for (row, to) in rows.zip(to.as_chunks_mut::<WIDTH>().0) {
            to.copy_from_slice(&from[row * stride..][..WIDTH]);
        }
    })
}
