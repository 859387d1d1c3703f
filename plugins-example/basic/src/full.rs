//! An op with no inputs, whose params decide all about its output.

use opdock_sdk::prelude::*;
use opdock_simd::vectorize;

use crate::cuda::elementwise;

opdock_sdk::register!(full);

params! {
    struct FullParams {
        /// The size of each axis.
        shape: Vec<usize>,
        /// The value of each element. An integer dtype must hold it exactly.
        value: Scalar = 0,
        /// The dtype of the result.
        dtype: DType = DType::F32,
        /// Where the result is.
        device: Device = Device::Cpu,
    }
}

fn full() -> CustomOp {
    CustomOp::new("full")
        .description("Makes a tensor whose elements all have one value.")
        .output(Arg::new("y"))
        .params::<FullParams>()
        .infer_device(|_: &Infer, p: &FullParams| Ok(p.device))
        .infer_shape(|_: &Infer, p: &FullParams| memory::collect(p.shape.iter().map(|&size| Dim::from(size))))
        .infer_dtype(|_: &Infer, p: &FullParams| Ok(p.dtype))
        .compute(Cpu, kernels!(full_cpu: f32, f64, f16, bf16, u8, u16, u32, u64, i8, i16, i32, i64))
        .compute(Cpu, kernels!(full_bool_cpu))
        .compute(Cuda, kernels!(full_cuda: f32, f64, f16, bf16, u8, u16, u32, u64, i8, i16, i32, i64))
        .compute(Cuda, kernels!(full_bool_cuda))
}

fn full_cpu<T: Number>(cx: &CpuContext, y: Out<T>, p: &FullParams) -> Result<()> {
    let value = T::from_scalar(p.value).context("`value`")?;
    cx.parallel_chunks(2 * GRAIN, y, |_, y| vectorize!(_ => y.fill(value)))
}

fn full_bool_cpu(cx: &CpuContext, y: Out<Bool>, p: &FullParams) -> Result<()> {
    let value = Bool::from(p.value.to_f64() != 0.0);
    cx.parallel_chunks(4 * GRAIN, y, |_, y| y.fill(value))
}

fn full_cuda<T: Number>(cx: &CudaContext, y: CudaOut<T>, p: &FullParams) -> Result<()> {
    fill(cx, y, T::from_scalar(p.value).context("`value`")?)
}

fn full_bool_cuda(cx: &CudaContext, y: CudaOut<Bool>, p: &FullParams) -> Result<()> {
    fill(cx, y, (p.value.to_f64() != 0.0).into())
}

fn fill<T: Element>(cx: &CudaContext, y: CudaOut<T>, value: T) -> Result<()> {
    static PTX: &[u8] = include_bytes!("../cuda/full.ptx");
    let (n, bits) = (y.len(), 8 * size_of::<T>());
    // SAFETY: the kernel writes `n` elements of this many bits to `y`.
    unsafe { cx.launch(PTX, format_args!("full_{bits}"), elementwise::<T>(n), (y, n, value)) }
}
