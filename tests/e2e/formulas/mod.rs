//! `opdock-formula`. The example plugin is compared with PyTorch in `python/tests/test_formula_kernels.py`.

mod declarations;
pub mod functions;
pub mod property;
mod reference;
mod terms;

use opdock_host::{DType, Device, Tensor};
use opdock_sdk::{Float, bf16, f16};
use opdock_tests::tensor;

/// The nearest values that the dtype has.
fn rounded(shape: &[usize], values: &[f64], dtype: DType) -> Tensor {
    fn each<T: Float>(values: &[f64]) -> Vec<T> {
        values.iter().map(|&value| T::from_f64(value)).collect()
    }
    match dtype {
        DType::F64 => tensor(shape, values),
        DType::F32 => tensor(shape, &each::<f32>(values)),
        DType::F16 => tensor(shape, &each::<f16>(values)),
        _ => tensor(shape, &each::<bf16>(values)),
    }
}

pub fn numbers(tensor: &Tensor) -> Vec<f64> {
    fn each<T: Float>(values: &[T]) -> Vec<f64> {
        values.iter().map(|value| value.to_f64()).collect()
    }
    let tensor = tensor.to_device(Device::Cpu).unwrap();
    match tensor.dtype() {
        DType::F64 => each::<f64>(tensor.as_slice().unwrap()),
        DType::F32 => each::<f32>(tensor.as_slice().unwrap()),
        DType::F16 => each::<f16>(tensor.as_slice().unwrap()),
        _ => each::<bf16>(tensor.as_slice().unwrap()),
    }
}

unsafe extern "C" {
    /// The C library's.
    safe fn erf(x: f64) -> f64;
}
