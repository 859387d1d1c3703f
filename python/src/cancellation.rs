//! The native side of `opdock.Cancellation`.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use pyo3::prelude::*;

use crate::error::raise;
use crate::package::python_module;

/// How many [`Scope`]s exist. While there is none, a call need not look for its own.
static SCOPES: AtomicUsize = AtomicUsize::new(0);

#[pyclass(frozen, module = "opdock._native")]
pub struct Cancellation(opdock_host::Cancellation);

#[pymethods]
impl Cancellation {
    #[new]
    fn new(seconds: f64) -> Self {
        let timeout = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        Self(opdock_host::Cancellation::new().with_timeout(timeout))
    }

    fn cancel(&self) {
        self.0.cancel();
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.0.check().map_err(|error| raise(py, &error))
    }

    /// The scope of a `with` statement, inside the `outer` one.
    fn scope(&self, outer: Option<&Scope>) -> Scope {
        SCOPES.fetch_add(1, Ordering::Relaxed);
        Scope(outer.map_or_else(|| self.0.clone(), |outer| self.0.or(&outer.0)))
    }
}

#[pyclass(frozen, module = "opdock._native")]
pub struct Scope(opdock_host::Cancellation);

impl Drop for Scope {
    fn drop(&mut self) {
        SCOPES.fetch_sub(1, Ordering::Relaxed);
    }
}

#[inline(always)]
pub fn is_in_use() -> bool {
    SCOPES.load(Ordering::Relaxed) > 0
}

/// What stops the calls of the current thread or task.
#[inline]
pub fn current(py: Python<'_>) -> PyResult<Option<opdock_host::Cancellation>> {
    if !is_in_use() {
        return Ok(None);
    }
    let scopes = python_module!(py, "_cancellation")?.getattr("SCOPES")?.call_method0("get")?;
    let scopes: Vec<Bound<'_, Scope>> = scopes.extract()?;
    Ok(scopes.last().map(|innermost| innermost.get().0.clone()))
}
