//! A kernel that Triton compiled. `cuda/log_sum_exp.py` writes its PTX, and says how to launch it.

use opdock_sdk::prelude::*;

opdock_sdk::register!(log_sum_exp);

// As in `cuda/log_sum_exp.py`.
const SHORT_WIDTH: usize = 128;
const SHORT_ROWS: usize = 8;

fn log_sum_exp() -> CustomOp {
    CustomOp::new("log_sum_exp")
        .description("The logarithm of each row's sum of exponentials.")
        .input(Arg::new("x").shape("[m, n]"))
        .output(Arg::new("y").shape("[m]").dtype_of("x"))
        .compute(Cpu, kernels!(on_cpu))
        .compute(Cuda, kernels!(on_cuda))
}

fn on_cpu(_: &CpuContext, x: In<f32>, mut y: Out<f32>) -> Result<()> {
    let [_, n] = x.dims();
    for (row, result) in y.iter_mut().enumerate() {
        let values = &x[row * n..][..n];
        let largest = values.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = values.iter().map(|value| f64::from(value - largest).exp()).sum();
        *result = largest + total.ln() as f32;
    }
    Ok(())
}

fn on_cuda(cx: &CudaContext, x: CudaIn<f32>, y: CudaOut<f32>) -> Result<()> {
    static PTX: &[u8] = include_bytes!("../cuda/log_sum_exp.ptx");
    let [m, n] = x.dims();
    // Triton adds two pointers to scratch memory, which this kernel does not use.
    let unused = std::ptr::null::<u8>();
    let blocks = if n <= SHORT_WIDTH { m.div_ceil(SHORT_ROWS) } else { m };
    let grid = Grid::new([blocks], [128]).shared_bytes(4096);
    // SAFETY: each block reads some of the `m` rows of `x`, and writes their elements of `y`.
    unsafe { cx.launch(PTX, "log_sum_exp", grid, (x, y, m, n, unused, unused)) }
}
