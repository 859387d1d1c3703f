//! The gated activation of many transformers: `y = silu(gate) * up`, where `silu(x) = x / (1 + exp(-x))`.

use opdock_sdk::prelude::*;
use opdock_simd::prelude::*;

use crate::cuda::elementwise;

opdock_sdk::register!(swiglu, swiglu_backward, swiglu_double_backward);

fn swiglu() -> CustomOp {
    CustomOp::new("swiglu")
        .description("Multiplies `up` by the SiLU of `gate`.")
        .input(Arg::new("gate").dtypes(FLOATS).any_strides().description("What goes through the activation."))
        .input(Arg::new("up").like("gate").any_strides().description("What is gated."))
        .output(Arg::new("y").like("gate"))
        .independent_along(["..."])
        .autocast(Autocast::Widest)
        .compute(Cpu, kernels!(swiglu_cpu: f32, f64, f16, bf16))
        .compute(Cuda, kernels!(swiglu_cuda: f32, f16, bf16))
        .backward("swiglu_backward")
}

fn swiglu_backward() -> CustomOp {
    CustomOp::new("swiglu_backward")
        .description("The gradients of swiglu.")
        .input(Arg::new("grad_y").dtypes(FLOATS).any_strides())
        .input(Arg::new("gate").like("grad_y").any_strides())
        .input(Arg::new("up").like("gate").any_strides())
        .output(Arg::new("grad_gate").like("gate").optional())
        .output(Arg::new("grad_up").like("up").optional())
        .independent_along(["..."])
        .compute(Cpu, kernels!(swiglu_backward_cpu: f32, f64, f16, bf16))
        .compute(Cuda, kernels!(swiglu_backward_cuda: f32, f16, bf16))
        .backward("swiglu_double_backward")
}

fn swiglu_double_backward() -> CustomOp {
    let gradient = |name, of| Arg::new(name).gradient_of(of).like("grad_y").optional();
    CustomOp::new("swiglu_double_backward")
        .description("The gradients of swiglu_backward.")
        .input(Arg::new("grad_y").dtypes(FLOATS))
        .input(Arg::new("gate").like("grad_y"))
        .input(Arg::new("up").like("gate"))
        .input(gradient("d_grad_gate", "grad_gate"))
        .input(gradient("d_grad_up", "grad_up"))
        .output(gradient("d_grad_y", "grad_y"))
        .output(gradient("d_gate", "gate"))
        .output(gradient("d_up", "up"))
        .independent_along(["..."])
        .compute(Cpu, kernels!(swiglu_double_backward_cpu: f32, f64, f16, bf16))
}

fn swiglu_cpu<T: VectorFloat>(cx: &CpuContext, gate: In<T, Strided>, up: In<T, Strided>, y: Out<T>) -> Result<()> {
    let total = y.len();
    cx.parallel_pieces(GRAIN / 2, [gate, up], y, |[gate, up], y| write_swiglu(gate, up, y, total))
}

/// `y` is a part of an output of `total` elements.
fn write_swiglu<T: VectorFloat>(gate: &[T], up: &[T], y: &mut [T], total: usize) {
    Writer::scope(y, total, |y| {
        vectorize!(simd => map(simd, (gate, up), y, |(gate, up)| gate / (exp(-gate) + T::Wide::ONE) * up));
    });
}

fn swiglu_backward_cpu<T: VectorFloat>(
    cx: &CpuContext,
    grad_y: In<T, Strided>,
    gate: In<T, Strided>,
    up: In<T, Strided>,
    grad_gate: Option<Out<T>>,
    grad_up: Option<Out<T>>,
) -> Result<()> {
    let total = gate.len();
    cx.parallel_pieces(
        GRAIN / 4,
        [grad_y, gate, up],
        (grad_gate, grad_up),
        |[grad_y, gate, up], (grad_gate, grad_up)| {
            if let Some(grad_up) = grad_up {
                // The op is linear in `up`.
                write_swiglu(gate, grad_y, grad_up, total);
            }
            let Some(grad_gate) = grad_gate else { return };
            Writer::scope(grad_gate, total, |grad_gate| {
                vectorize!(simd => {
                    let one = T::splat(simd, 1.0);
                    map(simd, (grad_y, gate, up), grad_gate, |(grad_y, gate, up)| {
                        let sigmoid = one / (one + exp(-gate));
                        grad_y * up * sigmoid * (one + gate * (one - sigmoid))
                    });
                });
            });
        },
    )
}

/// `grad_gate` is `grad_y * up * silu'(gate)`, and `grad_up` is `grad_y * silu(gate)`. `u` and `v` are their gradients.
#[allow(clippy::too_many_arguments, reason = "a kernel takes each of its op's tensors")]
fn swiglu_double_backward_cpu<T: Float>(
    cx: &CpuContext,
    grad_y: In<T>,
    gate: In<T>,
    up: In<T>,
    u: Option<In<T>>,
    v: Option<In<T>>,
    d_grad_y: Option<Out<T>>,
    d_gate: Option<Out<T>>,
    d_up: Option<Out<T>>,
) -> Result<()> {
    cx.parallel_chunks(GRAIN / 16, (d_grad_y, d_gate, d_up), |positions, outputs| {
        let mut outputs = <[_; 3]>::from(outputs);
        for (offset, at) in positions.enumerate() {
            let [grad_y, gate, up] = [grad_y, gate, up].map(|input| input[at].to_f64());
            let [u, v] = [u, v].map(|input| input.map_or(0.0, |input| input[at].to_f64()));
            let sigmoid = 1.0 / (1.0 + (-gate).exp());
            let slope = sigmoid * (1.0 + gate * (1.0 - sigmoid));
            let curvature = sigmoid * (1.0 - sigmoid) * (2.0 + gate * (1.0 - 2.0 * sigmoid));
            let results =
                [u * up * slope + v * gate * sigmoid, grad_y * (u * up * curvature + v * slope), u * grad_y * slope];
            for (output, result) in outputs.iter_mut().zip(results) {
                if let Some(output) = output {
                    output[offset] = T::from_f64(result);
                }
            }
        }
    })
}

fn swiglu_cuda<T: Float>(cx: &CudaContext, gate: CudaIn<T>, up: CudaIn<T>, y: CudaOut<T>) -> Result<()> {
    static PTX: &[u8] = include_bytes!("../cuda/swiglu.ptx");
    let n = gate.len();
    // SAFETY: the kernel uses `n` elements of each tensor, which have one shape, and writes only `y`.
    unsafe { cx.launch(PTX, format_args!("swiglu_{}", T::DTYPE), elementwise::<T>(n), (gate, up, y, n)) }
}

fn swiglu_backward_cuda<T: Float>(
    cx: &CudaContext,
    grad_y: CudaIn<T>,
    gate: CudaIn<T>,
    up: CudaIn<T>,
    grad_gate: Option<CudaOut<T>>,
    grad_up: Option<CudaOut<T>>,
) -> Result<()> {
    static PTX: &[u8] = include_bytes!("../cuda/swiglu_backward.ptx");
    let (n, kernel) = (gate.len(), format_args!("swiglu_backward_{}", T::DTYPE));
    // SAFETY: the kernel uses `n` elements of each tensor, which have one shape, and writes the gradients that exist.
    unsafe { cx.launch(PTX, kernel, elementwise::<T>(n), (grad_y, gate, up, grad_gate, grad_up, n)) }
}
