//! From the host's tensors to objects of the kind that the caller gave.

use opdock_host::manifest::OpSchema;
use opdock_host::{Argument, BoundOp, Device, Format, Layout, Output, Outputs, Tensor, TensorView};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::types::{PyList, PyTuple};
use pyo3::{intern, prelude::*};
use smallvec::SmallVec;

use super::lend::Lender;
use crate::error::{Culprit, Refusal};
use crate::interop::{cuda::TorchCuda, numpy, quantized, scipy};
use crate::package::python_module;

/// The positions of the outputs that a caller gets. Intermediates are left out.
pub fn visible_outputs(schema: &OpSchema) -> SmallVec<[usize; 4]> {
    (0..schema.outputs.len()).filter(|&index| !schema.outputs[index].intermediate).collect()
}

/// Whether every call returns the first output alone, as a plain array or tensor.
pub fn is_one_array(schema: &OpSchema) -> bool {
    let [0] = *visible_outputs(schema) else { return false };
    let output = &schema.outputs[0];
    let may_be_quantized = output.dtypes.iter().any(|dtype| dtype.is_quantized());
    output.formats == [Format::Dense] && !(output.list || output.optional || may_be_quantized)
}

/// A call that has run.
pub struct Results<'c, 'py> {
    pub py: Python<'py>,
    pub op: &'c BoundOp,
    pub lender: &'c Lender<'c, 'py>,
    pub torch_cuda: Option<&'c TorchCuda>,
    pub requested: &'c [Output<Bound<'py, PyAny>>],
    pub allocated: Outputs<Tensor>,
}

impl<'py> Results<'_, 'py> {
    /// What a Python caller gets: nothing, the one output, or a tuple.
    pub fn into_returned(mut self) -> PyResult<Bound<'py, PyAny>> {
        match *visible_outputs(self.op.schema()) {
            [] => Ok(self.py.None().into_bound(self.py)),
            [only] => self.take(only),
            ref several => {
                let outputs = several.iter().map(|&index| self.take(index)).collect::<PyResult<Vec<_>>>()?;
                PyTuple::new(self.py, outputs).map(Bound::into_any)
            }
        }
    }

    /// An entry for every output.
    pub fn into_list(mut self) -> PyResult<Bound<'py, PyList>> {
        let outputs = (0..self.requested.len()).map(|index| self.take(index)).collect::<PyResult<Vec<_>>>()?;
        PyList::new(self.py, outputs)
    }

    fn take(&mut self, index: usize) -> PyResult<Bound<'py, PyAny>> {
        let Self { py, op, .. } = *self;
        let taken = match &self.requested[index] {
            Output::Given(object) => return Ok(object.clone()),
            Output::GivenList(objects) => return objects.into_bound_py_any(py),
            _ => self.allocated.take(index),
        };
        let blame = |refusal: Refusal| refusal.blame(py, op.op(), Culprit::Output(&op.schema().outputs[index]));
        match taken.try_map(|tensor| self.wrap(tensor)).map_err(blame)? {
            Argument::One(object) => Ok(object),
            Argument::List(objects) => objects.into_bound_py_any(py),
            _ => Ok(py.None().into_bound(py)),
        }
    }

    fn wrap(&mut self, tensor: Tensor) -> Result<Bound<'py, PyAny>, Refusal> {
        let quantization = tensor.element().quantization();
        let object =
            if tensor.layout() == Layout::Dense { self.wrap_dense(tensor)? } else { self.wrap_sparse(&tensor)? };
        let Some(quantization) = quantization else { return Ok(object) };
        Ok(quantized::wrap(object, quantization)?)
    }

    fn wrap_dense(&mut self, tensor: Tensor) -> PyResult<Bound<'py, PyAny>> {
        let Self { py, lender, .. } = *self;
        if let Some(allocated) = self.torch_cuda.and_then(TorchCuda::next_output) {
            return Ok(allocated.into_bound(py));
        }
        if let Some(torch) = lender.torch {
            return torch.wrap(py, tensor);
        }
        let ours = |tensor| crate::tensor::Tensor(tensor);
        if let Some(origin) = lender.origin.as_ref().filter(|origin| scipy::format_of(origin).is_none()) {
            let theirs = python_module!(py, "_arrays")?.call_method1("dense_like", (origin, ours(tensor.clone())))?;
            if !theirs.is_none() {
                return Ok(theirs);
            }
        }
        if tensor.device() == Device::Cpu { numpy::wrap(py, tensor) } else { ours(tensor).into_bound_py_any(py) }
    }

    #[cold]
    fn wrap_sparse(&self, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
        let Self { py, lender, .. } = *self;
        let wrap_part = |part: TensorView<'_>| {
            // SAFETY: the part lies in `tensor`'s memory, which a clone keeps alive.
            let part = unsafe { Tensor::from_view(part, tensor.clone()) };
            match lender.torch {
                Some(torch) => torch.wrap(py, part),
                None if part.device() == Device::Cpu => numpy::wrap(py, part),
                None => Err(PyTypeError::new_err("a sparse result on CUDA needs torch tensors as arguments")),
            }
        };
        let parts = [tensor.rows(), tensor.columns(), tensor.values()].into_iter().flatten().map(wrap_part);
        let parts = parts.collect::<PyResult<Vec<_>>>()?;
        let is_canonical = tensor.has_sorted_entries() && tensor.has_unique_entries();
        let (format, shape) = (tensor.layout().format().to_string(), PyTuple::new(py, tensor.shape())?);
        if lender.torch.is_some() {
            let arguments = (format, shape, parts, is_canonical);
            return python_module!(py, "_torch_tensors")?.call_method1(intern!(py, "sparse"), arguments);
        }
        let arguments = (&lender.origin, format, shape, parts, is_canonical);
        python_module!(py, "_scipy_results")?.call_method1(intern!(py, "matrix"), arguments)
    }
}
