//! A residual connection and the norm after it, in one visit to each row. Both results replace inputs.

use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use crate::{ACTIVATIONS, Activation, LANES, cuda};

opdock_sdk::register!(add_rms_norm);

params! {
    struct NormParams {
        /// Added to the mean square, so that a row of zeros stays finite.
        #[range(0.0..)]
        eps: f64 = 1e-5,
    }
}

fn add_rms_norm() -> CustomOp {
    let x = Arg::new("x").dtypes(ACTIVATIONS).shape("[..., d]").mutated();
    let residual = Arg::new("residual").dtype_of("x").shape("[..., d]").mutated();
    CustomOp::new("add_rms_norm")
        .description("Adds `x` to `residual`, then sets `x` to `rms_norm(residual) * weight`.")
        .input(x.description("A layer's output. It becomes the next layer's input."))
        .input(residual.description("It becomes the sum, which is rounded to its dtype before the norm."))
        .input(Arg::new("weight").dtype_of("x").shape("[d]").description("A factor for each column."))
        .params::<NormParams>()
        .independent_along(["..."])
        .compute(Cpu, kernels!(add_rms_norm_cpu: f32, f16, bf16))
        .compute(Cuda, kernels!(add_rms_norm_cuda: f32, f16, bf16))
}

fn add_rms_norm_cpu<T: Activation>(
    cx: &CpuContext,
    x: Mut<T, Rows>,
    residual: Mut<T, Rows>,
    weight: In<T>,
    p: &NormParams,
) -> Result<()> {
    if x.is_empty() {
        return Ok(());
    }
    let (weight, width) = (weight.as_slice(), x.width());
    if width < LANES {
        return cx.parallel_rows(x.row_count(), grain(8 * LANES), (x, residual), |_, (x, residual)| {
            short_rows(x, residual, weight, p.eps)
        });
    }
    cx.parallel_rows(x.row_count(), grain(2 * width), (x, residual), |_, (x, residual)| {
        vectorize!(simd => for (x, residual) in x.into_iter().zip(residual) {
            update(simd, residual, &*x, |residual, x| residual + x);
            let factor = T::splat(simd, factor_of(sum(simd, &*residual, |value| value * value), width, p.eps));
            update(simd, x, (&*residual, weight), |_, (value, weight)| value * factor * weight);
        });
    })
}

#[inline(always)]
fn factor_of(squares: f64, width: usize, eps: f64) -> f64 {
    (squares / width as f64 + eps).sqrt().recip()
}

/// Rows that do not fill a vector are gathered, so that they can go through each step together.
fn short_rows<T: Activation>(
    mut x: RowSlicesMut<T>,
    mut residual: RowSlicesMut<T>,
    weight: &[T],
    eps: f64,
) -> Result<()> {
    let width = weight.len();
    let mut tile = Tile::<f32>::try_new([width, 1], x.len() * width)?;
    let weights = memory::collect(weight.iter().copied().cycle().take(tile.capacity()))?;
    let (mut xs, mut residuals) = (memory::filled(weights.len(), T::ZERO)?, memory::filled(weights.len(), T::ZERO)?);
    let rows = tile.capacity() / width;
    for (x, residual) in x.chunks_mut(rows).zip(residual.chunks_mut(rows)) {
        let length = x.len() * width;
        as_one_slice(x, &mut xs[..length], |x| {
            as_one_slice(residual, &mut residuals[..length], |residual| {
                vectorize!(simd => {
                    update(simd, residual, &*x, |residual, x| residual + x);
                    map(simd, &*residual, &mut Writer::cached(tile.refill(length)), |value| value * value);
                    tile.sums().iter_mut().for_each(|sum| *sum = factor_of((*sum).into(), width, eps) as f32);
                    let inputs = (&*residual, tile.spread().1, &weights[..length]);
                    update(simd, x, inputs, |_, (value, factor, weight)| value * factor * weight);
                });
            });
        });
    }
    Ok(())
}

/// Lets `change` have the rows with no gaps between them: where they lie, or else in `room`.
fn as_one_slice<T: Element>(mut rows: RowSlicesMut<T>, room: &mut [T], change: impl FnOnce(&mut [T])) {
    if let Some(all) = rows.as_contiguous_mut() {
        return change(all);
    }
    let width = rows.width();
    room.chunks_mut(width).zip(rows.as_rows()).for_each(|(copy, row)| copy.copy_from_slice(row));
    change(room);
    rows.into_iter().zip(room.chunks(width)).for_each(|(row, copy)| row.copy_from_slice(copy));
}

fn add_rms_norm_cuda<T: Float>(
    cx: &CudaContext,
    mut x: CudaMut<T, Rows>,
    mut residual: CudaMut<T, Rows>,
    weight: CudaIn<T>,
    p: &NormParams,
) -> Result<()> {
    static PTX: &[u8] = include_bytes!("../cuda/add_rms_norm.ptx");
    if x.is_empty() {
        return Ok(());
    }
    let (rows, d) = (x.row_count(), x.width());
    let (x_axes, residual_axes) = (cuda::row_axes(x.as_input()), cuda::row_axes(residual.as_input()));
    // Two rows to each reading of the weight make that an eighth of the traffic.
    let tile = cuda::rows::Tile::fitting::<T>(cx, d, rows.min(2), |rows| (2 * rows + 1) * cuda::room::<T>(d));
    if tile.is_none_or(|tile| tile.rows < rows.min(2))
        && let Some(crews) = cuda::crews::Crews::for_rows::<T>(cx, [rows, d], 2, 4, cuda::room::<T>)
    {
        let board = crews.board(cx)?;
        let eps = p.eps as f32;
        let arguments =
            (x.reborrow(), x_axes, residual.reborrow(), residual_axes, weight, board, rows, d, crews.piece, eps);
        // SAFETY: as below, and the board is that of these crews.
        if unsafe { crews.launch(cx, PTX, format_args!("add_rms_norm_crews_{}", T::DTYPE), arguments) } {
            return Ok(());
        }
    }
    let (kernel, grid) = match tile {
        Some(tile) => ("add_rms_norm_tiles", tile.covering(rows)),
        None => ("add_rms_norm", cuda::rows::in_registers::<T>(rows, d, 2)),
    };
    let arguments = (x, x_axes, residual, residual_axes, weight, rows, d, p.eps as f32);
    // SAFETY: the patterns give `x` and `residual` these rows of `d`, and `weight` one. Each goes with its own axes.
    unsafe { cx.launch(PTX, format_args!("{kernel}_{}", T::DTYPE), grid, arguments) }
}
