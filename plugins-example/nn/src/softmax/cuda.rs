//! The launches of `cuda/softmax.cu` and `cuda/softmax_backward.cu`.
//!
//! A line is read once if it fits in registers, or in the shared memory of a block or of a crew. If not, it is read twice.

use opdock_sdk::cuda::ByValue;
use opdock_sdk::prelude::*;

use super::SoftmaxParams;
use crate::cuda::columns::{self, Bands, Strips};
use crate::cuda::{room, rows};

/// The kernel whose blocks hold whole rows, by the end of its name, and its grid. `held` is the kernel's own.
fn for_rows<T>(cx: &CudaContext, [rows, n]: [usize; 2], tensors: usize, held: usize) -> Option<(&'static str, Grid)> {
    if rows::suit_registers::<T>(n, held) {
        return Some(("rows", rows::in_registers::<T>(rows, n, held)));
    }
    let tile = rows::Tile::fitting::<T>(cx, n, 1, |rows| tensors * room::<T>(rows * n))?;
    Some(("row_tiles", tile.covering(rows)))
}

pub fn forward<T: Float>(cx: &CudaContext, x: CudaIn<T>, mut y: CudaOut<T>, p: &SoftmaxParams) -> Result<()> {
    static PTX: &[u8] = include_bytes!("../../cuda/softmax.ptx");
    let shape @ [outer, n, inner] = p.fold(x)?;
    let dtype = T::DTYPE;
    if inner == 1
        && let Some((kernel, grid)) = for_rows::<T>(cx, [outer, n], 1, 4)
    {
        // SAFETY: both tensors have these rows.
        return unsafe { cx.launch(PTX, format_args!("softmax_{kernel}_{dtype}"), grid, (x, y, outer, n)) };
    }
    if inner > 1
        && let Some(tile) = columns::Tile::fitting::<T>(cx, shape, 1)
    {
        let arguments = (x, y, outer, n, inner, tile.width, tile.slabs);
        // SAFETY: both tensors have this shape.
        return unsafe { cx.launch(PTX, format_args!("softmax_column_tiles_{dtype}"), tile.grid, arguments) };
    }
    if let Some((strips, crews)) = Strips::for_crews::<T>(cx, shape, 1) {
        let arguments = (x, y.reborrow(), crews.board(cx)?, ByValue(strips));
        // SAFETY: both tensors have this shape, and the board is that of these crews.
        if unsafe { crews.launch(cx, PTX, format_args!("softmax_crews_{dtype}"), arguments) } {
            return Ok(());
        }
    }

    if inner == 1 {
        let grid = rows::in_registers::<T>(outer, n, 4);
        // SAFETY: both tensors have these rows.
        return unsafe { cx.launch(PTX, format_args!("softmax_rows_{dtype}"), grid, (x, y, outer, n)) };
    }
    let Bands { grid, count, lanes } = Bands::new(shape, &[x.as_ptr(), y.as_input().as_ptr()]);
    let lines = outer * inner;
    let mut maxima = cx.scratch::<f32>(count * lines)?;
    let mut sums = cx.scratch::<f32>(count * lines)?;
    // SAFETY: both tensors have this shape, and each scratch area has a value for each band of each line.
    unsafe {
        let arguments = (x, maxima.reborrow(), sums.reborrow(), outer, n, inner, lanes);
        cx.launch(PTX, format_args!("scan_bands_{dtype}"), grid, arguments)?;
        let arguments = (maxima.reborrow(), sums.reborrow(), count, lines);
        cx.launch(PTX, "join_bands", columns::of_partial_results(count, lines), arguments)?;
        cx.launch(PTX, format_args!("normalize_bands_{dtype}"), grid, (x, y, maxima, sums, outer, n, inner, lanes))
    }
}

pub fn backward<T: Float>(
    cx: &CudaContext,
    grad_y: CudaIn<T>,
    y: CudaIn<T>,
    grad_x: Option<CudaOut<T>>,
    p: &SoftmaxParams,
) -> Result<()> {
    static PTX: &[u8] = include_bytes!("../../cuda/softmax_backward.ptx");
    let shape @ [outer, n, inner] = p.fold(y)?;
    let dtype = T::DTYPE;
    let Some(mut grad_x) = grad_x.filter(|grad_x| !grad_x.is_empty()) else { return Ok(()) };
    if inner == 1
        && let Some((kernel, grid)) = for_rows::<T>(cx, [outer, n], 2, 2)
    {
        // SAFETY: all three tensors have these rows.
        return unsafe {
            cx.launch(PTX, format_args!("gradient_{kernel}_{dtype}"), grid, (grad_y, y, grad_x, outer, n))
        };
    }
    if inner > 1
        && let Some(tile) = columns::Tile::fitting::<T>(cx, shape, 2)
    {
        let arguments = (grad_y, y, grad_x, outer, n, inner, tile.width, tile.slabs);
        // SAFETY: all three tensors have this shape.
        return unsafe { cx.launch(PTX, format_args!("gradient_column_tiles_{dtype}"), tile.grid, arguments) };
    }
    if let Some((strips, crews)) = Strips::for_crews::<T>(cx, shape, 2) {
        let arguments = (grad_y, y, grad_x.reborrow(), crews.board(cx)?, ByValue(strips));
        // SAFETY: all three tensors have this shape, and the board is that of these crews.
        if unsafe { crews.launch(cx, PTX, format_args!("gradient_crews_{dtype}"), arguments) } {
            return Ok(());
        }
    }

    if inner == 1 {
        let grid = rows::in_registers::<T>(outer, n, 2);
        // SAFETY: all three tensors have these rows.
        return unsafe { cx.launch(PTX, format_args!("gradient_rows_{dtype}"), grid, (grad_y, y, grad_x, outer, n)) };
    }
    let Bands { grid, count, lanes } = Bands::new(shape, &[grad_y.as_ptr(), y.as_ptr(), grad_x.as_input().as_ptr()]);
    let lines = outer * inner;
    let mut dots = cx.scratch::<f32>(count * lines)?;
    // SAFETY: all three tensors have this shape, and `dots` has a value for each band of each line.
    unsafe {
        cx.launch(PTX, format_args!("dot_bands_{dtype}"), grid, (grad_y, y, dots.reborrow(), outer, n, inner, lanes))?;
        cx.launch(PTX, "join_bands", columns::of_partial_results(count, lines), (dots.reborrow(), count, lines))?;
        cx.launch(PTX, format_args!("gradient_bands_{dtype}"), grid, (grad_y, y, grad_x, dots, outer, n, inner, lanes))
    }
}
