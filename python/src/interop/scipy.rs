//! SciPy's COO and CSR matrices, by their public attributes.

use opdock_host::Format;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use pyo3::{intern, prelude::*};

static CLASSES: PyOnceLock<Vec<(Py<PyType>, Format)>> = PyOnceLock::new();

/// Finds the classes, once a call has shown that the program uses SciPy.
pub fn learn(py: Python<'_>) -> PyResult<()> {
    let find = || {
        let module = py.import("scipy.sparse")?;
        let names = [
            ("csr_array", Format::Csr),
            ("csr_matrix", Format::Csr),
            ("coo_array", Format::Coo),
            ("coo_matrix", Format::Coo),
        ];
        let class = |name| Some(module.getattr(name).ok()?.cast_into().ok()?.unbind());
        PyResult::Ok(names.into_iter().filter_map(|(name, format)| Some((class(name)?, format))).collect())
    };
    CLASSES.get_or_try_init(py, find).map(drop)
}

/// The format of an object that is of one of those very classes.
pub fn format_of(object: &Bound<'_, PyAny>) -> Option<Format> {
    let classes = CLASSES.get(object.py())?;
    classes.iter().find(|(class, _)| class.as_ptr() == object.get_type_ptr().cast()).map(|(_, format)| *format)
}

/// The shape of a matrix, and its rows, columns and values.
pub fn fields<'py>(format: Format, matrix: &Bound<'py, PyAny>) -> PyResult<([usize; 2], [Bound<'py, PyAny>; 3])> {
    let py = matrix.py();
    let (height, width) = matrix.getattr(intern!(py, "shape"))?.extract()?;
    let (rows, columns) = match format {
        Format::Csr => (matrix.getattr(intern!(py, "indptr"))?, matrix.getattr(intern!(py, "indices"))?),
        _ => matrix.getattr(intern!(py, "coords"))?.extract()?,
    };
    Ok(([height, width], [rows, columns, matrix.getattr(intern!(py, "data"))?]))
}
