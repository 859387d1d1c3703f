//! Ops that are one formula each. Their CPU and CUDA kernels, gradients and independent axes are all derived.

use std::f64::consts::FRAC_1_SQRT_2;

use opdock_formula::prelude::*;

opdock_sdk::plugin!();
opdock_sdk::register!(gelu, swiglu, lerp, softmax, layer_norm);

fn gelu() -> CustomOp {
    CustomOp::new("gelu")
        .description("Multiplies `x` by the chance that a standard normal variable is less than it.")
        .input(Arg::new("x"))
        .output(Arg::new("y").like("x"))
        .formula(FLOATS, |x: Expr| 0.5 * x * (1.0 + (x * FRAC_1_SQRT_2).erf()))
}

fn swiglu() -> CustomOp {
    CustomOp::new("swiglu")
        .description("Multiplies `up` by the SiLU of `gate`.")
        .input(Arg::new("gate"))
        .input(Arg::new("up").like("gate"))
        .output(Arg::new("y").like("gate"))
        .formula(FLOATS, |gate: Expr, up: Expr| gate * gate.sigmoid() * up)
}

fn lerp() -> CustomOp {
    CustomOp::new("lerp")
        .description("Goes the fraction `t` of the way from `a` to `b`. All three broadcast.")
        .input(Arg::new("a"))
        .input(Arg::new("b"))
        .input(Arg::new("t"))
        .output(Arg::new("y"))
        .formula(FLOATS, |a: Expr, b: Expr, t: Expr| a + t * (b - a))
}

fn softmax() -> CustomOp {
    CustomOp::new("softmax")
        .description("Turns scores into probabilities along the last axis.")
        .input(Arg::new("x"))
        .output(Arg::new("y").like("x"))
        .formula(FLOATS, |x: Expr| {
            let weights = (x - x.amax()).exp();
            weights / weights.sum()
        })
}

params! {
    struct Norm { #[range(0.0..)] eps: f64 = 1e-5 }
}

fn layer_norm() -> CustomOp {
    CustomOp::new("layer_norm")
        .description("Centers each row, divides it by `sqrt(variance + eps)`, and applies `weight` and `bias`.")
        .input(Arg::new("x").shape("[..., d]"))
        .input(Arg::new("weight").shape("[d]"))
        .input(Arg::new("bias").shape("[d]"))
        .output(Arg::new("y").like("x"))
        .formula(FLOATS, |x: Expr, weight: Expr, bias: Expr, p: &Norm| {
            let centered = x - x.mean();
            centered * ((centered * centered).mean() + p.eps).rsqrt() * weight + bias
        })
}
