//! A list of inputs with any strides, and a shape hook.

use opdock_sdk::prelude::*;
use opdock_sdk::views::{Elements, Matrix};
use opdock_simd::Caches;

opdock_sdk::register!(concat);

/// Pieces with fewer elements are copied many at a time.
const SHORT_PIECE: usize = 32;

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
    let joint = Joint { xs, axis, inner, row: (size * inner).max(1) };
    let has_no_gaps = xs.iter().all(|x| x.as_contiguous().is_some());
    if has_no_gaps && joint.row >= SHORT_PIECE * xs.len() {
        return cx.parallel_chunks(2 * GRAIN, y, |chunk, y| joint.fill_in_order(chunk.start, y));
    }
    // Each input makes a pass over a block, which stays in the cache meanwhile.
    let block = (Caches::get().first / 2 / size_of::<T>()).max(4 * joint.row);
    // An element of a transposed input may cost a cache miss.
    cx.parallel_chunks(if has_no_gaps { GRAIN } else { GRAIN / 2 }, y, |chunk, y| {
        y.chunks_mut(block).zip(chunk.step_by(block)).try_for_each(|(y, first)| joint.fill_by_input(first, y))
    })
}

/// The result as rows, each with one piece of each input.
struct Joint<'a, T> {
    xs: &'a [In<'a, T, Strided>],
    axis: usize,
    /// The elements in one slice along the axis.
    inner: usize,
    row: usize,
}

impl<T: Element> Joint<'_, T> {
    /// Writes the elements of the result from position `first` on, front to back. No input may have gaps.
    fn fill_in_order(&self, first: usize, mut y: &mut [T]) {
        let (mut row, mut skipped) = (first / self.row, first % self.row);
        while !y.is_empty() {
            for x in self.xs {
                let width = x.shape()[self.axis] * self.inner;
                let piece = &x.as_contiguous().expect("it has no gaps")[row * width..][..width][skipped.min(width)..];
                let to;
                (to, y) = y.split_at_mut(y.len().min(piece.len()));
                to.copy_from_slice(&piece[..to.len()]);
                skipped = skipped.saturating_sub(width);
            }
            row += 1;
        }
    }

    /// The same, one input after another, which suits short pieces and any strides.
    fn fill_by_input(&self, first: usize, y: &mut [T]) -> Result<()> {
        let Self { xs, axis, inner, row } = *self;
        let (skipped, mut start) = (first % row, 0);
        let (first_row, later_rows) = y.split_at_mut(y.len().min(row - skipped));
        let rows = later_rows.len() / row;
        let (whole_rows, last_row) = later_rows.split_at_mut(rows * row);
        for x in xs.iter().filter(|x| !x.is_empty()) {
            let (mut elements, width) = (x.iter(), x.shape()[axis] * inner);
            skip(&mut elements, first / row * width + skipped.saturating_sub(start).min(width));
            let [from, to] = [start, start + width].map(|end| end.saturating_sub(skipped).min(first_row.len()));
            elements.read(&mut first_row[from..to]);
            if rows > 0 {
                copy_pieces(x, &mut elements, [rows, width], &mut whole_rows[start..], row)?;
            }
            let [from, to] = [start, start + width].map(|end| end.min(last_row.len()));
            elements.read(&mut last_row[from..to]);
            start += width;
        }
        Ok(())
    }
}

/// Copies the next pieces of `x` to the starts of rows that are `stride` apart.
fn copy_pieces<T: Element>(
    x: &In<T, Strided>,
    elements: &mut Elements<T>,
    shape @ [rows, width]: [usize; 2],
    to: &mut [T],
    stride: usize,
) -> Result<()> {
    if let Some(all) = x.as_contiguous() {
        Matrix::new(shape, &all[all.len() - elements.len()..][..rows * width]).read_with_stride(to, stride);
        skip(elements, rows * width);
    } else if width < SHORT_PIECE {
        let mut gathered = memory::filled(rows * width, T::zeroed())?;
        elements.read(&mut gathered);
        Matrix::new(shape, &gathered).read_with_stride(to, stride);
    } else {
        to.chunks_mut(stride).for_each(|to| elements.read(&mut to[..width]));
    }
    Ok(())
}

/// Passes `count` elements in one step.
pub fn skip<T: Element>(elements: &mut Elements<T>, count: usize) {
    if count > 0 {
        elements.nth(count - 1);
    }
}
