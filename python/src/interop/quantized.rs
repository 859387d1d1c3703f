//! `opdock.Quantized`, in both directions.

use opdock_host::Quantization;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyFloat, PyInt, PyString, PyType};
use pyo3::{ffi, intern, prelude::*};

use super::small_int;

fn class(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    CLASS.import(py, "opdock._arrays", "Quantized")
}

fn field_names(py: Python<'_>) -> [&Bound<'_, PyString>; 3] {
    [intern!(py, "array"), intern!(py, "scale"), intern!(py, "zero_point")]
}

/// The array, scale and zero point of an object of that very class, if the numbers are a plain `float` and a small `int`.
pub fn open<'py>(object: &Bound<'py, PyAny>) -> Option<(Bound<'py, PyAny>, (f64, i32))> {
    if object.get_type_ptr() != class(object.py()).ok()?.as_type_ptr() {
        return None;
    }
    let [array, scale, zero_point] = field_names(object.py()).map(|name| object.getattr(name).ok());
    let scale = scale?.cast_exact::<PyFloat>().ok()?.value();
    let zero_point = i16::try_from(small_int(&zero_point?)?).ok()?;
    Some((array?, (scale, zero_point.into())))
}

/// Does what the frozen dataclass's own constructor does, in a fraction of the time.
pub fn wrap<'py>(array: Bound<'py, PyAny>, quantization: Quantization) -> PyResult<Bound<'py, PyAny>> {
    let py = array.py();
    let object = py.get_type::<PyAny>().call_method1(intern!(py, "__new__"), (class(py)?,))?;
    let scale = PyFloat::new(py, quantization.scale).into_any();
    let zero_point = PyInt::new(py, quantization.zero_point).into_any();
    for (name, value) in field_names(py).into_iter().zip([array, scale, zero_point]) {
        // SAFETY: we hold the GIL, and all three are live. This is `object.__setattr__`.
        if unsafe { ffi::PyObject_GenericSetAttr(object.as_ptr(), name.as_ptr(), value.as_ptr()) } != 0 {
            return Err(PyErr::fetch(py));
        }
    }
    Ok(object)
}
