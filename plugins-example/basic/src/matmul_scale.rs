//! Shape patterns, and a kernel that calls another crate.

use opdock_sdk::prelude::*;

use crate::gemm::{Gemm, add_product, multiply};

opdock_sdk::register!(matmul_scale, matmul_scale_backward, matmul_scale_double_backward);

params! {
    struct MatmulParams {
        /// The factor of the product.
        scale: f64 = 1.0,
    }
}

fn matmul_scale() -> CustomOp {
    CustomOp::new("matmul_scale")
        .description("Multiplies two matrices, and scales the product.")
        .input(Arg::new("a").shape("[m, k]").any_strides())
        .input(Arg::new("b").dtype_of("a").shape("[k, n]").any_strides())
        .output(Arg::new("c").dtype_of("a").shape("[m, n]").summed())
        .params::<MatmulParams>()
        .independent_along(["m", "n", "k"])
        .autocast(Autocast::Lower)
        .compute(Cpu, kernels!(matmul_scale_cpu: f32, f64))
        .compute(Cuda, kernels!(matmul_scale_cuda))
        .backward("matmul_scale_backward")
}

fn matmul_scale_cpu<T: Gemm>(
    cx: &CpuContext,
    a: In<T, Strided>,
    b: In<T, Strided>,
    c: Out<T>,
    p: &MatmulParams,
) -> Result<()> {
    multiply(cx, p.scale, a.matrix(), b.matrix(), c)
}

fn matmul_scale_cuda(
    cx: &CudaContext,
    a: CudaIn<f32>,
    b: CudaIn<f32>,
    c: CudaOut<f32>,
    p: &MatmulParams,
) -> Result<()> {
    static PTX: &[u8] = include_bytes!("../cuda/matmul_scale.ptx");
    const TILE: usize = 64;
    let ([m, k], [_, n]) = (a.dims(), b.dims());
    let grid = Grid::new([m.div_ceil(TILE) * n.div_ceil(TILE)], [16, 16]);
    // SAFETY: the patterns give the three these sizes, which the kernel stays within on this grid.
    unsafe { cx.launch(PTX, "matmul_scale", grid, (a, b, c, m, k, n, p.scale as f32)) }
}

fn matmul_scale_backward() -> CustomOp {
    CustomOp::new("matmul_scale_backward")
        .description("The gradients of `matmul_scale`.")
        .input(Arg::new("grad_c").shape("[m, n]").any_strides())
        .input(Arg::new("a").dtype_of("grad_c").shape("[m, k]").any_strides())
        .input(Arg::new("b").dtype_of("grad_c").shape("[k, n]").any_strides())
        .output(Arg::new("grad_a").like("a").optional().summed())
        .output(Arg::new("grad_b").like("b").optional().summed())
        .params::<MatmulParams>()
        .independent_along(["m", "n", "k"])
        .compute(Cpu, kernels!(matmul_scale_backward_cpu: f32, f64))
        .backward("matmul_scale_double_backward")
}

fn matmul_scale_backward_cpu<T: Gemm>(
    cx: &CpuContext,
    grad_c: In<T, Strided>,
    a: In<T, Strided>,
    b: In<T, Strided>,
    grad_a: Option<Out<T>>,
    grad_b: Option<Out<T>>,
    p: &MatmulParams,
) -> Result<()> {
    if let Some(grad_a) = grad_a {
        multiply(cx, p.scale, grad_c.matrix(), b.matrix().transposed(), grad_a)?;
    }
    if let Some(grad_b) = grad_b {
        multiply(cx, p.scale, a.matrix().transposed(), grad_c.matrix(), grad_b)?;
    }
    Ok(())
}

fn matmul_scale_double_backward() -> CustomOp {
    let gradient = |name, of, like| Arg::new(name).gradient_of(of).like(like).optional();
    CustomOp::new("matmul_scale_double_backward")
        .description("The gradients of `matmul_scale_backward`.")
        .input(Arg::new("grad_c").shape("[m, n]").any_strides())
        .input(Arg::new("a").dtype_of("grad_c").shape("[m, k]").any_strides())
        .input(Arg::new("b").dtype_of("grad_c").shape("[k, n]").any_strides())
        .input(gradient("d_grad_a", "grad_a", "a").any_strides())
        .input(gradient("d_grad_b", "grad_b", "b").any_strides())
        .output(gradient("d_grad_c", "grad_c", "grad_c").summed())
        .output(gradient("d_a", "a", "a").summed())
        .output(gradient("d_b", "b", "b").summed())
        .params::<MatmulParams>()
        .independent_along(["m", "n", "k"])
        .compute(Cpu, kernels!(matmul_scale_double_backward_cpu: f32, f64))
}

#[allow(clippy::too_many_arguments, reason = "a kernel takes each of its op's tensors")]
fn matmul_scale_double_backward_cpu<T: Gemm>(
    cx: &CpuContext,
    grad_c: In<T, Strided>,
    a: In<T, Strided>,
    b: In<T, Strided>,
    d_grad_a: Option<In<T, Strided>>,
    d_grad_b: Option<In<T, Strided>>,
    d_grad_c: Option<Out<T>>,
    d_a: Option<Out<T>>,
    d_b: Option<Out<T>>,
    p: &MatmulParams,
) -> Result<()> {
    let [grad_c, a, b] = [grad_c, a, b].map(|input| input.matrix());
    let [u, v] = [d_grad_a, d_grad_b].map(|gradient| gradient.map(|input| input.matrix()));
    // Each output is a sum of products, less those of a gradient that is absent.
    for (output, products) in [
        (d_grad_c, [u.map(|u| (u, b)), v.map(|v| (a, v))]),
        (d_a, [v.map(|v| (grad_c, v.transposed())), None]),
        (d_b, [u.map(|u| (u.transposed(), grad_c)), None]),
    ] {
        let Some(mut output) = output else { continue };
        cx.parallel_chunks(4 * GRAIN, &mut output, |_, output| output.fill(T::ZERO))?;
        for (left, right) in products.into_iter().flatten() {
            add_product(cx, p.scale, left, right, output.reborrow())?;
        }
    }
    Ok(())
}
