//! An fp8 output, and a scale that is a tensor, so that it can change with no new binding.

use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use crate::{ACTIVATIONS, Activation, LANES, cuda};

opdock_sdk::register!(quantize_fp8);

fn quantize_fp8() -> CustomOp {
    CustomOp::new("quantize_fp8")
        .description("Stores `x / scale` as f8e4m3, with ties to even. It saturates at 448, and NaN stays NaN.")
        .input(Arg::new("x").dtypes(ACTIVATIONS))
        .input(Arg::new("scale").dtype(DType::F32).shape("[]").description("What a stored 1 stands for."))
        .output(Arg::new("q").shape_of("x").dtype(DType::F8E4M3))
        .independent_along(["..."])
        .compute(Cpu, kernels!(quantize_fp8_cpu: f32, f16, bf16))
        .compute(Cuda, kernels!(quantize_fp8_cuda: f32, f16, bf16))
}

fn quantize_fp8_cpu<T: Activation>(cx: &CpuContext, x: In<T, Rows>, scale: In<f32>, q: Out<F8E4M3>) -> Result<()> {
    let (scale, width) = (scale[0], x.width());
    if let Some(x) = x.rows().as_contiguous() {
        return cx.parallel_chunks(GRAIN, (x, q), |_, (x, q)| quantize(x, scale, q));
    }
    cx.parallel_rows(x.row_count(), grain(width), (x, q), |_, (x, q)| {
        if !(1..2 * LANES).contains(&width) {
            return x.iter().zip(q.chunks_mut(width.max(1))).for_each(|(x, q)| quantize(x, scale, q));
        }
        // Short rows are gathered, since each would leave most of a vector empty.
        let mut gathered = [T::ZERO; 2 * LANES * LANES];
        for (rows, q) in x.chunks(LANES).zip(q.chunks_mut(LANES * width)) {
            gathered.chunks_mut(width).zip(rows).for_each(|(copy, row)| copy.copy_from_slice(row));
            quantize(&gathered[..q.len()], scale, q);
        }
    })
}

/// It divides, since a product with the reciprocal would sometimes land on the other side of a tie.
fn quantize<T: Activation>(x: &[T], scale: f32, q: &mut [F8E4M3]) {
    vectorize!(simd => for (x, q) in x.chunks(LANES).zip(q.chunks_mut(LANES)) {
        lanes::store(simd, lanes::load(simd, x) / scale, q);
    });
}

fn quantize_fp8_cuda<T: Float>(
    cx: &CudaContext,
    x: CudaIn<T, Rows>,
    scale: CudaIn<f32>,
    q: CudaOut<F8E4M3>,
) -> Result<()> {
    static PTX: &[u8] = include_bytes!("../cuda/quantize_fp8.ptx");
    if x.is_empty() {
        return Ok(());
    }
    // Rows with no gaps between them are one long row, in which every pack is aligned.
    let is_gapless = x.row_stride() == Some(x.width() as isize);
    let (rows, width) = if is_gapless { (1, x.len()) } else { (x.row_count(), x.width()) };
    let grid = cuda::grid_of_packs::<T>(rows, width);
    // SAFETY: `x` and `q` have these rows of `width`, those of `q` with no gaps, and `scale` has one element.
    unsafe {
        cx.launch(PTX, format_args!("quantize_fp8_{}", T::DTYPE), grid, (x, cuda::row_axes(x), scale, q, rows, width))
    }
}
