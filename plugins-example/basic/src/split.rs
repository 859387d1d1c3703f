//! A list of outputs, whose length comes from a param.

use opdock_sdk::prelude::*;
use opdock_sdk::views::Matrix;

use crate::concat::skip;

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
        .input(Arg::new("x").any_strides())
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

/// From this many elements, a row of a part repays a copy of its own.
const LONG_ROW: usize = 256;

/// Finding each row of fewer bytes in an input with gaps would cost more than gathering all of that first.
const SHORT_BYTES: usize = 128;

fn split_cpu<T: Element>(cx: &CpuContext, x: In<T, Strided>, parts: Outputs<Out<T>>, p: &SplitParams) -> Result<()> {
    let axis = x.axis(p.axis)?;
    let [_, size, inner] = x.around(axis);
    let mut whole = x.as_contiguous();
    let mut start = 0;
    for part in parts.filter(|part| !part.is_empty()) {
        let (stride, width) = (size * inner, part.shape()[axis] * inner);
        if whole.is_none() && width < stride && width * size_of::<T>() < SHORT_BYTES {
            let copy = cx.scratch(x.len())?;
            gather_rows(cx, x, 0, stride, stride, copy)?;
            whole = Some(copy);
        }
        match whole {
            Some(x) => copy_part(cx, x, start, stride, width, part.into_slice())?,
            None => gather_rows(cx, x, start, stride, width, part.into_slice())?,
        }
        start += width;
    }
    Ok(())
}

/// Copies the `width` elements that follow `start` in each row of `stride`.
fn gather_rows<T: Element>(
    cx: &CpuContext,
    x: In<T, Strided>,
    start: usize,
    stride: usize,
    width: usize,
    to: &mut [T],
) -> Result<()> {
    let [stride, width] = if width == stride { [to.len(); 2] } else { [stride, width] };
    cx.parallel_chunks(GRAIN / 2, to, |chunk, to| {
        let mut elements = x.iter();
        for_each_piece(chunk.start, stride, width, to, |at, piece| {
            let passed = x.len() - elements.len();
            skip(&mut elements, start + at - passed);
            elements.read(piece);
        });
    })
}

/// The same for an input with no gaps.
fn copy_part<T: Element>(
    cx: &CpuContext,
    x: &[T],
    start: usize,
    stride: usize,
    width: usize,
    to: &mut [T],
) -> Result<()> {
    let [stride, width] = if width == stride { [to.len(); 2] } else { [stride, width] };
    if width < LONG_ROW {
        let height = to.len() / width;
        return cx.parallel_rows(height, grain(width.div_ceil(2)), to, |rows, to| {
            Matrix::new([height, stride], x).part(rows, start..start + width).read(to);
        });
    }
    cx.parallel_chunks(8 * GRAIN / size_of::<T>(), to, |chunk, to| {
        let copy = |at, piece: &mut [T]| piece.copy_from_slice(&x[start + at..][..piece.len()]);
        for_each_piece(chunk.start, stride, width, to, copy);
    })
}

/// Cuts `to`, which begins at position `first` in rows of `width`, at their ends. `copy` gets each piece, with its position
/// in rows of `stride`.
fn for_each_piece<T>(
    first: usize,
    stride: usize,
    width: usize,
    mut to: &mut [T],
    mut copy: impl FnMut(usize, &mut [T]),
) {
    let (mut row, mut column) = (first / width, first % width);
    while !to.is_empty() {
        let piece;
        (piece, to) = to.split_at_mut(to.len().min(width - column));
        copy(row * stride + column, piece);
        row += 1;
        column = 0;
    }
}
