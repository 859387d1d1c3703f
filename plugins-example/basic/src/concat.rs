//! A list of inputs with any strides, and a shape hook.

use opdock_sdk::prelude::*;

opdock_sdk::register!(concat);

params! {
    struct ConcatParams {
        /// The axis to join along. A negative one counts from the back.
        axis: i64 = 0,
    }
}

fn concat() -> CustomOp {
    CustomOp::new("concat")
        .description("Joins tensors along an axis. Their other sizes must be equal.")
        .input(Arg::new("xs").list().any_strides())
        .output(Arg::new("y").dtype_of("xs"))
        .params::<ConcatParams>()
        .infer_shape(concat_shape)
        .independent_except("axis")
        .compute(Cpu, kernels!(concat_cpu: f32, f64, f16, bf16, u8, u16, u32, u64, i8, i16, i32, i64, Bool))
        .compute(Cpu, kernels!(concat_cpu: F8E4M3, F8E5M2, F8E8M0, F4E2M1x2, C64, C128))
}

/// It never reads a size's value, so a compiled graph serves all sizes.
fn concat_shape(cx: &Infer, p: &ConcatParams) -> Result<Shape> {
    let first = cx.input("xs")?;
    let (axis, mut joined) = (first.axis(p.axis)?, first.shape());
    for (position, x) in cx.list("xs")?.iter().enumerate().skip(1) {
        require!(
            x.matches_except(first, axis)?,
            "`xs[{position}]` has shape {:?}, but `xs[0]` has {:?}; they may differ only in axis {axis}",
            x.shape(),
            first.shape()
        );
        joined[axis] += x.shape()[axis];
    }
    Ok(joined)
}

fn concat_cpu<T: Element>(cx: &CpuContext, xs: &[In<T, Strided>], y: Out<T>, p: &ConcatParams) -> Result<()> {
    let axis = y.axis(p.axis)?;
    let [_, size, inner] = y.around(axis);
    // Each row of `y` has one piece of each input.
    let row = (size * inner).max(1);
    // An element of a transposed input may cost a cache miss.
    let cost = if xs.iter().all(|x| x.as_contiguous().is_some()) { 1 } else { 8 };
    cx.parallel_chunks(2 * grain(cost), y, |chunk, y| {
        let (skipped, mut start) = (chunk.start % row, 0);
        let (first_row, later_rows) = y.split_at_mut(y.len().min(row - skipped));
        for x in xs.iter().filter(|x| !x.is_empty()) {
            let (mut elements, width) = (x.iter(), x.shape()[axis] * inner);
            let before_chunk = chunk.start / row * width + skipped.saturating_sub(start).min(width);
            if before_chunk > 0 {
                elements.nth(before_chunk - 1);
            }
            let [from, to] = [start, start + width].map(|end| end.saturating_sub(skipped).min(first_row.len()));
            elements.read(&mut first_row[from..to]);
            let mut whole_rows = later_rows.chunks_exact_mut(row);
            whole_rows.by_ref().for_each(|y| elements.read(&mut y[start..start + width]));
            let last_row = whole_rows.into_remainder();
            let [from, to] = [start, start + width].map(|end| end.min(last_row.len()));
            elements.read(&mut last_row[from..to]);
            start += width;
        }
    })
}
