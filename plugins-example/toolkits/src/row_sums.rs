//! A reduction by CUB.

use opdock_sdk::prelude::*;

opdock_sdk::register!(row_sums);

// As in `cuda/row_sums.cu`.
const THREADS: usize = 128;
const SHORT_WIDTH: usize = 96;
const SHORT_ROWS: usize = 32;

fn row_sums() -> CustomOp {
    CustomOp::new("row_sums")
        .description("Sums each row.")
        .input(Arg::new("x").shape("[m, n]"))
        .output(Arg::new("y").shape("[m]").dtype_of("x"))
        .compute(Cpu, kernels!(on_cpu))
        .compute(Cuda, kernels!(on_cuda))
}

fn on_cpu(_: &CpuContext, x: In<f32>, mut y: Out<f32>) -> Result<()> {
    let [_, n] = x.dims();
    for (row, sum) in y.iter_mut().enumerate() {
        *sum = x[row * n..][..n].iter().map(|&value| f64::from(value)).sum::<f64>() as f32;
    }
    Ok(())
}

fn on_cuda(cx: &CudaContext, x: CudaIn<f32>, y: CudaOut<f32>) -> Result<()> {
    static PTX: &[u8] = include_bytes!("../cuda/row_sums.ptx");
    let [m, n] = x.dims();
    if n <= SHORT_WIDTH {
        let grid = Grid::new([m.div_ceil(SHORT_ROWS)], [THREADS]);
        // SAFETY: each block reads some of the `m` rows, which fit in its shared memory, and writes their part of `y`.
        return unsafe { cx.launch(PTX, "short_row_sums", grid, (x, y, m, n)) };
    }
    // SAFETY: each block reads a row of `x` and writes its element of `y`.
    unsafe { cx.launch(PTX, "row_sums", Grid::new([m], [THREADS]), (x, y, n)) }
}
