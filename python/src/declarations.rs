//! What an op declares for a framework's transforms, as the manifest's own rules answer it.

use opdock_host::manifest::{DeviceKind, Independence, IndependentAxis};
use opdock_host::{DType, ErrorKind};
use pyo3::prelude::*;

use crate::error::raise_in;
use crate::op::Op;

/// The position of one independent axis in each input, and in each output.
type Positions = (Vec<Option<usize>>, Vec<Option<usize>>);

fn positions(axis: IndependentAxis) -> Positions {
    (axis.inputs, axis.outputs)
}

#[pyclass(frozen, module = "opdock._native")]
pub struct Declarations {
    op: opdock_host::Op,
    independence: Independence,
}

#[pymethods]
impl Declarations {
    #[new]
    fn new(py: Python<'_>, op: &Op) -> PyResult<Self> {
        let op = op.op.clone();
        match Independence::new(op.schema()) {
            Ok(independence) => Ok(Self { op, independence }),
            Err(error) => Err(raise_in(py, &op, ErrorKind::InvalidPlugin, &error.to_string())),
        }
    }

    fn axes(&self, ranks: Vec<Option<usize>>, dependent_axis: Option<i64>) -> Vec<Positions> {
        self.independence.axes(&ranks, dependent_axis).into_iter().map(positions).collect()
    }

    fn broadcast_axes(&self, are_ones: Vec<Option<Vec<bool>>>) -> Vec<Positions> {
        self.independence.broadcast_axes(&are_ones).into_iter().map(positions).collect()
    }

    fn new_axis(&self, ranks: Vec<Option<usize>>, dependent_axis: Option<i64>) -> Option<(Positions, Option<i64>)> {
        self.independence.new_axis(&ranks, dependent_axis).map(|(axis, moved)| (positions(axis), moved))
    }

    /// A name that is no dtype's counts as an absent input, and gives `None`.
    fn autocast_dtypes(&self, on_cuda: bool, lower: &str, inputs: Vec<Option<String>>) -> Vec<Option<&'static str>> {
        let inputs: Vec<Option<DType>> = inputs.iter().map(|name| name.as_ref()?.parse().ok()).collect();
        let device = if on_cuda { DeviceKind::Cuda } else { DeviceKind::Cpu };
        let has_kernel = |dtypes: &[Option<DType>]| {
            self.op.kernels_taking_dtypes(dtypes).iter().any(|kernel| kernel.device == device && !kernel.trimmed)
        };
        let dtypes = self.op.schema().autocast_dtypes(lower.parse().unwrap_or(DType::F32), &inputs, has_kernel);
        dtypes.into_iter().map(|dtype| dtype.map(DType::name)).collect()
    }
}
