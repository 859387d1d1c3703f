//! Root mean square normalization: `y = x / sqrt(mean(x²) + eps) * weight`, over the last axis.

mod backward;
mod cuda;
mod double_backward;
mod forward;

use opdock_sdk::prelude::*;

opdock_sdk::register!(rms_norm, rms_norm_backward, rms_norm_double_backward);

params! {
    struct RmsParams {
        /// Added to the mean square, so that a row of zeros stays finite.
        #[range(0.0..)]
        eps: f64 = 1e-5,
    }
}

fn rms_norm() -> CustomOp {
    CustomOp::new("rms_norm")
        .description("Scales each row to unit root mean square, then by a weight for each column.")
        .input(Arg::new("x").dtypes(FLOATS).shape("[..., d]").description("The rows, along the last axis."))
        .input(Arg::new("weight").dtype_of("x").shape("[d]").optional().description("A factor for each column."))
        .output(Arg::new("y").shape("[..., d]").dtype_of("x"))
        .output(Arg::new("rstd").shape("[...]").intermediate().description("What each row was multiplied by."))
        .params::<RmsParams>()
        .infer_dtype(output_dtypes)
        .independent_along(["..."])
        .autocast(Autocast::Widest)
        .compute(Cpu, kernels!(forward::cpu: f32, f64, f16, bf16))
        .compute(Cuda, kernels!(cuda::forward: f32, f16, bf16))
        .backward("rms_norm_backward")
}

/// `rstd` keeps the precision that the kernel computes in.
fn output_dtypes(cx: &Infer) -> Result<Vec<DType>> {
    let x = cx.input("x")?.dtype();
    Ok(vec![x, if x == DType::F64 { DType::F64 } else { DType::F32 }])
}

/// A weight for each of `length` elements of short rows.
fn repeated_weight<T: Float>(weight: Option<&[T]>, length: usize) -> Result<Vec<T>> {
    let mut weights = memory::filled(length, T::ONE)?;
    if let Some(weight) = weight {
        weights.iter_mut().zip(weight.iter().cycle()).for_each(|(repeated, weight)| *repeated = *weight);
    }
    Ok(weights)
}

fn rms_norm_backward() -> CustomOp {
    CustomOp::new("rms_norm_backward")
        .description("The gradients of rms_norm.")
        .input(Arg::new("grad_y").dtypes(FLOATS).shape("[..., d]"))
        .input(Arg::new("x").dtype_of("grad_y").shape("[..., d]"))
        .input(Arg::new("weight").dtype_of("x").shape("[d]").optional())
        .input(Arg::new("rstd").dtypes([DType::F32, DType::F64]).shape("[...]").derived())
        .output(Arg::new("grad_x").like("x").optional())
        .output(Arg::new("grad_weight").dtype_of("x").shape("[d]").optional().summed())
        .params::<RmsParams>()
        .independent_along(["..."])
        .compute(Cpu, kernels!(backward::cpu: f32, f64, f16, bf16))
        .compute(Cuda, kernels!(cuda::backward: f32, f16, bf16))
        .backward("rms_norm_double_backward")
}

fn rms_norm_double_backward() -> CustomOp {
    let rows = |name| Arg::new(name).shape("[..., d]");
    let columns = |name| Arg::new(name).shape("[d]").optional();
    CustomOp::new("rms_norm_double_backward")
        .description("The gradients of rms_norm_backward.")
        .input(rows("d_grad_x").gradient_of("grad_x").optional())
        .input(columns("d_grad_weight").gradient_of("grad_weight"))
        .input(rows("grad_y"))
        .input(rows("x").dtype_of("grad_y"))
        .input(columns("weight").dtype_of("x"))
        .input(Arg::new("rstd").shape("[...]").derived())
        .output(Arg::new("d_grad_y").gradient_of("grad_y").like("grad_y").optional())
        .output(Arg::new("d_x").gradient_of("x").like("x").optional())
        .output(columns("d_weight").gradient_of("weight").dtype_of("x").summed())
        .independent_along(["..."])
        .compute(Cpu, kernels!(double_backward::cpu: f32, f64, f16, bf16))
}
