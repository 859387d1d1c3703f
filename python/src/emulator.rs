//! What `opdock.cuda` calls.

use opdock_host::{Device, cuda};
use pyo3::prelude::*;

use crate::call::parts::lend_part;
use crate::error::{Refusal, raise};
use crate::interop::numpy;
use crate::package::python_module;
use crate::tensor::Tensor;

#[pyfunction]
pub fn emulate_cuda(py: Python<'_>) -> PyResult<()> {
    cuda::emulate().map_err(|error| raise(py, &error))
}

#[pyfunction]
pub fn cuda_is_emulated() -> bool {
    cuda::is_emulated()
}

/// Each launch's kernel, and its counts in the order of `opdock.cuda.Traffic`.
#[pyfunction]
pub fn take_cuda_traffic(py: Python<'_>) -> PyResult<Vec<(String, [u64; 5])>> {
    let launches = py.detach(cuda::take_traffic).map_err(|error| raise(py, &error))?;
    let counts = |it: &cuda::Traffic| {
        [it.sectors_read, it.sectors_written, it.distinct_sectors_read, it.distinct_sectors_written, it.bank_conflicts]
    };
    Ok(launches.iter().map(|launch| (launch.kernel.clone(), counts(launch))).collect())
}

#[pyfunction]
pub fn copy_to_device(array: &Bound<'_, PyAny>, device: &str) -> PyResult<Tensor> {
    let py = array.py();
    let copy = || -> Result<_, Refusal> {
        let device = device.parse::<Device>().map_err(|unknown| Refusal::wrong_value(unknown.to_string()))?;
        let parts = python_module!(py, "_arrays")?.call_method1("take_apart", (array, false))?;
        if !parts.getattr("structure")?.is_none() || !parts.getattr("quantization")?.is_none() {
            return Err(Refusal::wrong_type("only a dense array with no quantization can be copied to a device"));
        }
        let values = parts.getattr("values")?;
        // This learns a dtype of `ml_dtypes`.
        numpy::is_plain(&values)?;
        Ok(lend_part(&values)?.view()?.to_device(device)?)
    };
    copy().map(Tensor).map_err(|refusal| refusal.raise(py))
}
