//! Quantized dtypes, whose scale and zero point a dtype hook sets.

use opdock_sdk::prelude::*;
use opdock_simd::vectorize;

opdock_sdk::register!(quantize, dequantize);

params! {
    struct QuantizeParams {
        /// The step between neighbouring stored values. It is positive.
        #[range(0.0..)]
        scale: f64,
        /// The stored value that stands for zero.
        #[range(0..=255)]
        zero_point: i32 = 0,
    }
}

fn quantize() -> CustomOp {
    CustomOp::new("quantize")
        .description("Stores `round(x / scale) + zero_point` as quint8, with ties to even. NaN becomes the zero point.")
        .input(Arg::new("x"))
        .output(Arg::new("q").shape_of("x"))
        .params::<QuantizeParams>()
        .infer_dtype(quantized_type)
        .independent_along(["..."])
        .compute(Cpu, kernels!(quantize_cpu))
}

fn quantized_type(_: &Infer, p: &QuantizeParams) -> Result<ElementType> {
    require!(
        (p.scale as f32).is_normal(),
        "`scale` must be positive and in the normal range of f32, but is {:?}",
        p.scale
    );
    ElementType::quantized(DType::QUInt8, p.scale, p.zero_point).map_err(invalid_argument)
}

/// Adding this to a small f32 rounds it with ties to even, and leaves the integer in the sum's low bits. Unlike
/// `round_ties_even` and `as`, that vectorizes on any CPU.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

fn quantize_cpu(cx: &CpuContext, x: In<f32>, q: Out<QUInt8>) -> Result<()> {
    let (scale, zero_point) = (q.scale() as f32, q.zero_point());
    cx.parallel_chunks(GRAIN, (x, q), move |_, (x, q)| {
        vectorize!(_ => for (q, x) in q.iter_mut().zip(x) {
            let steps = x / scale;
            let steps = if steps.is_nan() { 0.0 } else { steps.clamp(-256.0, 256.0) };
            let rounded = (steps + ROUNDER).to_bits().cast_signed() - ROUNDER.to_bits().cast_signed();
            *q = QUInt8::saturating_from(rounded + zero_point);
        });
    })
}

fn dequantize() -> CustomOp {
    CustomOp::new("dequantize")
        .description("Gives the real numbers that a quantized tensor stands for: `scale * (q - zero_point)`.")
        .input(Arg::new("q"))
        .output(Arg::new("y").shape_of("q").dtype(DType::F32))
        .independent_along(["..."])
        .compute(Cpu, kernels!(dequantize_cpu: QUInt8, QInt8, QInt16, QInt32))
}

fn dequantize_cpu<Q: Quantized>(cx: &CpuContext, q: In<Q>, y: Out<f32>) -> Result<()> {
    let (scale, zero_point) = (q.scale() as f32, q.zero_point());
    cx.parallel_chunks(GRAIN, (q, y), move |_, (q, y)| {
        vectorize!(_ => for (y, q) in y.iter_mut().zip(q) {
            *y = (q.stored() - zero_point) as f32 * scale;
        });
    })
}
