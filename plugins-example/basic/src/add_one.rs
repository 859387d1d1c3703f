//! The smallest op.

use opdock_sdk::prelude::*;

use crate::cuda::elementwise;

opdock_sdk::register!(add_one);

fn add_one() -> CustomOp {
    CustomOp::new("add_one")
        .description("Adds one to each element. Integers wrap around.")
        .input(Arg::new("x").any_strides())
        .output(Arg::new("y").like("x"))
        .independent_along(["..."])
        .compute(Cpu, kernels!(add_one_cpu: f32, i32, i64, u8))
        .compute(Cuda, kernels!(add_one_cuda: f32, i32, i64, u8))
}

fn add_one_cpu<T: Number>(cx: &CpuContext, x: In<T, Strided>, y: Out<T>) -> Result<()> {
    cx.parallel_pieces(GRAIN, [x], y, |[x], y| increment(x, y))
}

fn increment<T: Number>(x: &[T], y: &mut [T]) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y = x.wrapping_add(T::from_i64(1)));
}

fn add_one_cuda<T: Number>(cx: &CudaContext, x: CudaIn<T>, y: CudaOut<T>) -> Result<()> {
    static PTX: &[u8] = include_bytes!("../cuda/add_one.ptx");
    let n = y.len();
    // SAFETY: the kernel for `T` reads `n` elements of `x` and writes `n` of `y`, and the two have one shape.
    unsafe { cx.launch(PTX, format_args!("add_one_{}", T::DTYPE), elementwise::<T>(n), (x, y, n)) }
}
