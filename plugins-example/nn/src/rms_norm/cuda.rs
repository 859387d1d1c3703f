//! The launches of `cuda/rms_norm.cu` and `cuda/rms_norm_backward.cu`.

use opdock_sdk::cuda::DeviceSliceMut;
use opdock_sdk::prelude::*;

use super::RmsParams;
use crate::cuda::crews::Crews;
use crate::cuda::rows::{self, Tile};
use crate::cuda::{columns, room};

/// With so many rows to each reading of the weight, that adds a sixth to the traffic.
const ROWS_FOR_A_WEIGHT: usize = 3;
/// A crew needs more, since its blocks also wait for each other through memory.
const ROWS_OF_A_CREW: usize = 6;
/// The weight's gradient is summed in this many bands of rows at most, which is enough to fill a device.
const MOST_BANDS: usize = 512;
/// So that the bands' sums stay small beside the tensors.
const LEAST_BAND_ROWS: usize = 16;

static BACKWARD: &[u8] = include_bytes!("../../cuda/rms_norm_backward.ptx");

pub fn forward<T: Float>(
    cx: &CudaContext,
    x: CudaIn<T>,
    weight: Option<CudaIn<T>>,
    mut y: CudaOut<T>,
    mut rstd: Option<CudaOut<f32>>,
    p: &RmsParams,
) -> Result<()> {
    static PTX: &[u8] = include_bytes!("../../cuda/rms_norm.ptx");
    let [rows, d, _] = x.around(x.rank() - 1);
    let of_weight = |columns| room::<T>(weight.map_or(0, |_| columns));
    let bytes = |rows| room::<T>(rows * d) + of_weight(d) + room::<f32>(rows);
    let wanted_rows = weight.map_or(1, |_| rows.min(ROWS_FOR_A_WEIGHT));
    let stays_in_registers = weight.is_none() && rows::suit_registers::<T>(d, 4);
    let tile = if stays_in_registers { None } else { Tile::fitting::<T>(cx, d, wanted_rows, bytes) };
    if !stays_in_registers
        && tile.is_none_or(|tile| tile.rows < wanted_rows)
        && let Some(crews) = Crews::for_rows::<T>(cx, [rows, d], 1, ROWS_OF_A_CREW, of_weight)
    {
        let rstd = rstd.as_mut().map(|rstd| rstd.reborrow());
        let arguments = (x, weight, y.reborrow(), rstd, crews.board(cx)?, rows, d, crews.piece, p.eps as f32);
        // SAFETY: as below, and the board is that of these crews.
        if unsafe { crews.launch(cx, PTX, format_args!("rms_norm_crews_{}", T::DTYPE), arguments) } {
            return Ok(());
        }
    }
    let (kernel, grid) = match tile {
        Some(tile) => ("rms_norm_tiles", tile.covering(rows)),
        None => ("rms_norm", rows::in_registers::<T>(rows, d, 4)),
    };
    // SAFETY: the patterns give `x` and `y` these rows of `d`, `weight` one row, and `rstd` an element for each row.
    unsafe { cx.launch(PTX, format_args!("{kernel}_{}", T::DTYPE), grid, (x, weight, y, rstd, rows, d, p.eps as f32)) }
}

pub fn backward<T: Float>(
    cx: &CudaContext,
    grad_y: CudaIn<T>,
    x: CudaIn<T>,
    weight: Option<CudaIn<T>>,
    rstd: CudaIn<f32>,
    mut grad_x: Option<CudaOut<T>>,
    grad_weight: Option<CudaOut<T>>,
) -> Result<()> {
    let [rows, d, _] = x.around(x.rank() - 1);
    let dtype = T::DTYPE;
    let total = grad_weight.as_ref().map_or(std::ptr::null(), |total| total.as_input().as_ptr());
    let partial_for = |bands| grad_weight.as_ref().map(|_| cx.scratch::<f32>(bands * d)).transpose();
    let add_up = |partial: Option<DeviceSliceMut<f32>>, bands| {
        let Some(partial) = partial else { return Ok(()) };
        let grid = columns::of_partial_results(bands, d);
        // SAFETY: `partial` has a row of `d` for each band, which has been written, and `total` has one row.
        unsafe { cx.launch(BACKWARD, format_args!("weight_gradient_{dtype}"), grid, (partial, total, bands, d)) }
    };

    let kept_bytes = |columns| room::<T>(columns) + room::<f32>(columns);
    let tile = Tile::fitting::<T>(cx, d, 1, |rows| kept_bytes(d) + 2 * room::<T>(rows * d) + room::<f32>(rows));
    if tile.is_none()
        && let Some(crews) = Crews::for_rows::<T>(cx, [rows, d], 2, LEAST_BAND_ROWS, kept_bytes)
    {
        let mut partial = if crews.count > 1 { partial_for(crews.count)? } else { None };
        let sums = partial.as_mut().map(DeviceSliceMut::reborrow);
        let grad_x = grad_x.as_mut().map(|grad_x| grad_x.reborrow());
        let arguments = (grad_y, x, weight, rstd, grad_x, total, sums, crews.board(cx)?, rows, d, crews.piece);
        // SAFETY: as below, with a band for each crew. The board is that of these crews.
        if unsafe { crews.launch(cx, BACKWARD, format_args!("both_by_crews_{dtype}"), arguments) } {
            return add_up(partial, crews.count);
        }
    }

    let band_rows = rows.div_ceil((rows / LEAST_BAND_ROWS).clamp(1, MOST_BANDS));
    let band_rows = band_rows.max(tile.map_or(1, |tile| tile.rows));
    let bands = rows.div_ceil(band_rows).max(1);
    let mut partial = if bands > 1 || tile.is_none() { partial_for(bands)? } else { None };
    let sums = partial.as_mut().map(DeviceSliceMut::reborrow);
    // SAFETY: the patterns give each tensor these rows of `d`, but `weight` and `grad_weight` one row, and `rstd` one
    // column. `partial` has a row for each band.
    unsafe {
        if let Some(tile) = tile {
            let arguments = (grad_y, x, weight, rstd, grad_x, total, sums, rows, d, band_rows);
            cx.launch(BACKWARD, format_args!("both_gradients_{dtype}"), tile.blocks(bands), arguments)?;
        } else {
            if let Some(grad_x) = grad_x {
                let grid = rows::in_registers::<T>(rows, d, 2);
                let arguments = (grad_y, x, weight, rstd, grad_x, rows, d);
                cx.launch(BACKWARD, format_args!("input_gradient_{dtype}"), grid, arguments)?;
            }
            if let Some(sums) = sums {
                let grid = Grid::new([d.div_ceil(128), bands], [128]);
                cx.launch(BACKWARD, format_args!("sum_bands_{dtype}"), grid, (grad_y, x, rstd, sums, rows, d))?;
            }
        }
    }
    add_up(partial, bands)
}
