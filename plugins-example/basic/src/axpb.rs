//! Params, and an output that may be written over an input.

use opdock_sdk::prelude::*;

use crate::cuda::elementwise;

opdock_sdk::register!(axpb);

params! {
    struct AxpbParams {
        /// The factor of `x`.
        alpha: f32 = 1.0,
        /// Added to each element.
        k: i64 = 0,
    }
}

fn axpb() -> CustomOp {
    CustomOp::new("axpb")
        .description("Computes `alpha * x + z + k`.")
        .input(Arg::new("x"))
        .input(Arg::new("z").like("x").any_strides())
        .output(Arg::new("y").like("x").reuses("x"))
        .params::<AxpbParams>()
        .independent_along(["..."])
        .compute(Cpu, kernels!(axpb_cpu))
        .compute(Cuda, kernels!(axpb_cuda))
}

fn axpb_cpu(cx: &CpuContext, x: InOut<f32>, z: In<f32, Strided>, p: &AxpbParams) -> Result<()> {
    let (alpha, k) = (p.alpha, p.k as f32);
    cx.parallel_pieces(GRAIN, [z], x, move |[z], x| x.zip_map(z, |x, z| alpha * x + z + k))
}

fn axpb_cuda(cx: &CudaContext, x: CudaInOut<f32>, z: CudaIn<f32>, p: &AxpbParams) -> Result<()> {
    static PTX: &[u8] = include_bytes!("../cuda/axpb.ptx");
    let (n, (x, y)) = (x.len(), x.split());
    // SAFETY: the kernel uses `n` elements of each of the three, which have one shape, and writes only `y`.
    unsafe { cx.launch(PTX, "axpb", elementwise::<f32>(n), (x, z, y, n, p.alpha, p.k as f32)) }
}
