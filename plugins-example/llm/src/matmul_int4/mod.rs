//! A product with 4-bit weights: packed bytes, block scales, and arithmetic in shape patterns.
//!
//! The activations are not quantized. Each weight becomes an f32 in a register, and is multiplied there.

mod many_rows;
mod one_row;

use opdock_sdk::prelude::*;

use crate::{ACTIVATIONS, Activation};

opdock_sdk::register!(matmul_int4);

/// The weights that share a scale, and their bytes.
const GROUP: usize = 32;
const GROUP_BYTES: usize = GROUP / 2;

fn matmul_int4() -> CustomOp {
    let weight = Arg::new("weight").dtype(DType::U8).shape("[n, k / 2]");
    let scales = Arg::new("scales").dtype_of("x").shape("[n, k / 32]");
    CustomOp::new("matmul_int4")
        .description("Multiplies `x` by the transpose of a matrix of 4-bit weights.")
        .input(Arg::new("x").dtypes(ACTIVATIONS).shape("[m, k]"))
        .input(weight.description("Two to a byte, low nibble first. Each is its nibble minus 8, times its scale."))
        .input(scales.description("One for each 32 weights of a row."))
        .output(Arg::new("y").dtype_of("x").shape("[m, n]"))
        .independent_along(["m", "n"])
        .autocast(Autocast::Lower)
        .compute(Cpu, kernels!(matmul_int4_cpu: f32, f16, bf16))
}

/// Tasks share out the rows of `weight`, so each weight is read from memory once.
fn matmul_int4_cpu<T: Activation>(
    cx: &CpuContext,
    x: In<T, Rows>,
    weight: In<u8, Rows>,
    scales: In<T, Rows>,
    mut y: Out<T>,
) -> Result<()> {
    if x.is_empty() || y.is_empty() {
        y.fill(T::ZERO);
        return Ok(());
    }
    let (weight, scales) = (weight.rows(), scales.rows());
    // Storing the unpacked weights costs about as much as unpacking them again, but spares short rows their ends.
    if x.row_count() > 3 || x.width() < 128 * x.row_count().pow(2) {
        return many_rows::multiply(cx, x.rows(), weight, scales, &mut y);
    }
    let mut rows = x.rows().iter().zip(y.chunks_mut(weight.len()));
    rows.try_for_each(|(x, y)| one_row::multiply(cx, x, weight, scales, y))
}
