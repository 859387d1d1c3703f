//! Params: from Python's values to a bound op.

use std::borrow::Cow;
use std::collections::TryReserveError;

use opdock_host::adapter::{Bindings, Params, bind_params};
use opdock_host::manifest::{ParamSchema, ParamType};
use opdock_host::{BoundOp, Error, ErrorKind, Op, Value, check_list_length, fast_paths_are_on};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use smallvec::SmallVec;

use crate::error::{Culprit, Refusal, raise};
use crate::{interop::small_int, package::python_module};

/// The params that a caller gave, each with its position in the schema.
pub type Given<'a, 'py> = SmallVec<[(usize, &'a Bound<'py, PyAny>); 4]>;

/// The op with these params. `bindings` is only locked with the GIL held and no Python code running, so a fork never
/// finds it taken.
#[inline(always)]
pub fn bind<'a>(py: Python<'_>, bindings: &'a Bindings, op: &Op, given: &Given<'_, '_>) -> PyResult<Cow<'a, BoundOp>> {
    if let Some(defaults) = bindings.defaults().filter(|_| given.is_empty()) {
        return Ok(Cow::Borrowed(defaults));
    }
    // Numbers and flags that are given again need no conversion.
    let repeated = bindings.newest_if(|params| {
        let mut pairs = params.iter().zip(given);
        fast_paths_are_on()
            && params.len() == given.len()
            && pairs.all(|((known, value), (index, object))| known == index && is_same(value, object))
    });
    repeated.map_or_else(|| convert_and_bind(py, bindings, op, given), Ok).map(Cow::Owned)
}

#[inline(never)]
fn convert_and_bind(py: Python<'_>, bindings: &Bindings, op: &Op, given: &Given<'_, '_>) -> PyResult<BoundOp> {
    let mut params = Params::new();
    for (index, object) in given {
        let schema = &op.schema().params[*index];
        if !(schema.optional && object.is_none()) {
            let blame = |refusal: Refusal| refusal.blame(py, op, Culprit::Param(&schema.name));
            params.push((*index, value_of(schema, object).map_err(blame)?));
        }
    }
    bindings.get(&mut params, |params| py.detach(|| bind_params(op, params))).map_err(|error| raise(py, &error))
}

/// It runs under the lock, so it must make no exception: allocating one can start the garbage collector.
#[inline(always)]
fn is_same(value: &Value, object: &Bound<'_, PyAny>) -> bool {
    match *value {
        Value::Float(known) => object.cast_exact::<PyFloat>().is_ok_and(|new| new.value().to_bits() == known.to_bits()),
        Value::Int(known) => small_int(object).is_some_and(|new| i128::from(new) == known),
        Value::Bool(known) => object.is(PyBool::new(object.py(), known)),
        _ => false,
    }
}

#[inline(always)]
fn value_of(schema: &ParamSchema, object: &Bound<'_, PyAny>) -> Result<Value, Refusal> {
    // A dtype has many spellings, some of them strings.
    if schema.ty != ParamType::DType
        && let Some(value) = plain_value(object)?
    {
        return Ok(value);
    }
    convert_in_python(schema, object)
}

#[inline(never)]
fn convert_in_python(schema: &ParamSchema, object: &Bound<'_, PyAny>) -> Result<Value, Refusal> {
    if schema.ty == ParamType::DType
        && !schema.list
        && let Some(name) = known_dtype(object)
        && let Some(value) = scalar(&name)?
    {
        return Ok(value);
    }
    // An array or a range, which is about to become a list.
    if schema.list
        && let Ok(length) = object.len()
    {
        check_list_length(length)?;
    }
    let plain = python_module!(object.py(), "_params")?.call_method1("simplify", (object, schema.ty.to_string()))?;
    plain_value(&plain)?.ok_or_else(|| {
        let list = if schema.list { "a list of " } else { "" };
        Refusal::wrong_type(format!("expected {list}{}, got {}", schema.ty, crate::package::type_name(object)))
    })
}

/// What `opdock._params` has made of this spelling of a dtype before.
fn known_dtype<'py>(spelling: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    static KNOWN: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let known = KNOWN.import(spelling.py(), "opdock._params", "KNOWN_DTYPES").ok()?;
    known.get_item(spelling).ok()?
}

/// The value of a bool, int, float or str, or of a list or tuple of them.
#[inline(always)]
fn plain_value(object: &Bound<'_, PyAny>) -> Result<Option<Value>, Refusal> {
    if let Some(value) = scalar(object)? {
        return Ok(Some(value));
    }
    if !(object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>()) {
        return Ok(None);
    }
    plain_list(object)
}

fn plain_list(list: &Bound<'_, PyAny>) -> Result<Option<Value>, Refusal> {
    let length = list.len()?;
    check_list_length(length)?;
    let mut items = Vec::new();
    items.try_reserve_exact(length).map_err(no_memory)?;
    for item in list.try_iter()?.take(length) {
        let Some(item) = scalar(&item?)? else { return Ok(None) };
        items.push(item);
    }
    Ok(Some(Value::List(items)))
}

fn copy_of(text: &str) -> Result<String, Refusal> {
    let mut copy = String::new();
    copy.try_reserve_exact(text.len()).map_err(no_memory)?;
    copy.push_str(text);
    Ok(copy)
}

fn no_memory(_: TryReserveError) -> Refusal {
    Error::new(ErrorKind::OutOfMemory, "cannot allocate a copy of it").into()
}

#[inline(always)]
fn scalar(object: &Bound<'_, PyAny>) -> Result<Option<Value>, Refusal> {
    Ok(Some(if let Ok(float) = object.cast_exact::<PyFloat>() {
        Value::Float(float.value())
    } else if let Ok(flag) = object.cast::<PyBool>() {
        Value::Bool(flag.is_true())
    } else if object.is_instance_of::<PyInt>() {
        let integer = object.extract::<i64>().map(i128::from).or_else(|_| object.extract());
        Value::Int(integer.map_err(|_| Refusal::wrong_value("the integer is too large"))?)
    } else if let Ok(text) = object.cast::<PyString>() {
        Value::String(copy_of(text.to_str()?)?)
    } else {
        return Ok(None);
    }))
}
