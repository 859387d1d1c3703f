//! Quantized dtypes, whose scale and zero point a dtype hook sets.

use opdock_sdk::bytemuck::cast_slice_mut;
use opdock_sdk::prelude::*;
use opdock_simd::fearless_simd::{Bytes as _, i32x16};
use opdock_simd::prelude::*;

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
        .input(Arg::new("x").any_strides())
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

fn quantize_cpu(cx: &CpuContext, x: In<f32, Strided>, q: Out<QUInt8>) -> Result<()> {
    let (scale, zero_point) = (q.scale() as f32, q.zero_point());
    let q: &mut [u8] = cast_slice_mut(q.into_slice());
    cx.parallel_pieces(GRAIN, [x], q, move |[x], q| {
        vectorize!(simd => {
            let (whole, rest) = x.as_chunks::<{ f32::LANES }>();
            let (for_whole, for_rest) = q.as_chunks_mut::<{ f32::LANES }>();
            let (scale, zero_point) = (f32::splat(simd, scale.into()), i32x16::splat(simd, zero_point));
            for (q, x) in for_whole.iter_mut().zip(whole) {
                lanes::store(simd, rounded(lanes::load(simd, x) / scale) + zero_point, q);
            }
            lanes::store(simd, rounded(lanes::load(simd, rest) / scale) + zero_point, for_rest);
        });
    })
}

/// The nearest integer, or for a huge value one that is large and has its sign. NaN gives zero.
#[inline(always)]
fn rounded<S: Simd>(steps: Vector<f32, S>) -> i32x16<S> {
    let bits = (steps + ROUNDER).bitcast::<i32x16<S>>().max(0);
    steps.simd_eq(steps).select(bits - ROUNDER.to_bits().cast_signed(), i32x16::splat(steps.simd, 0))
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
