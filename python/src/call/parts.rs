//! Taking apart an argument that is no plain array or tensor.
//!
//! `opdock._arrays.take_apart` has the rules, and all the refusals. The usual sparse and quantized arguments, which need
//! neither a copy nor a refusal, are read here instead, in a fraction of the time.

use opdock_host::{DType, Format, fast_paths_are_on};
use pyo3::types::PyCapsule;
use pyo3::{intern, prelude::*};

use crate::error::Refusal;
use crate::interop::{Dense, Described, Geometry, dlpack, numpy, quantized, scipy, torch::Torch};
use crate::package::python_module;

type Object<'py> = Bound<'py, PyAny>;

/// A sparse tensor's format, shape, rows and columns.
pub type Indices<'py> = (FormatName, [usize; 2], Object<'py>, Object<'py>);

#[derive(FromPyObject)]
pub struct FormatName(#[pyo3(from_py_with = parse_format)] pub Format);

fn parse_format(name: &Object<'_>) -> PyResult<Format> {
    let format = name.extract::<String>()?.parse::<Format>();
    format.map_err(|error| pyo3::exceptions::PyTypeError::new_err(error.to_string()))
}

/// `opdock._parts.Parts`, but for its values.
#[derive(Default, FromPyObject)]
pub struct Details<'py> {
    pub structure: Option<Indices<'py>>,
    pub quantization: Option<(f64, i32)>,
    pub origin: Option<Object<'py>>,
    pub copy: Option<(usize, String)>,
}

/// An argument's values, and the rest.
type Parts<'py> = (Object<'py>, Details<'py>);

pub fn take_apart<'py>(object: &Object<'py>, is_written: bool) -> PyResult<Parts<'py>> {
    if fast_paths_are_on()
        && let Some(parts) = read_usual(object)
    {
        return Ok(parts);
    }
    let py = object.py();
    let parts = python_module!(py, "_arrays")?.call_method1(intern!(py, "take_apart"), (object, is_written))?;
    let details = parts.extract::<Details<'py>>()?;
    if details.structure.is_some() && details.origin.is_some() {
        scipy::learn(py)?;
    }
    Ok((parts.getattr(intern!(py, "values"))?, details))
}

/// Whatever goes wrong here, `opdock._arrays` meets it again and reports it.
fn read_usual<'py>(object: &Object<'py>) -> Option<Parts<'py>> {
    if let Some(torch) = Torch::known().filter(|torch| torch.is_plain(object)) {
        read_torch_sparse(torch, object)
    } else if let Some(format) = scipy::format_of(object) {
        read_scipy(format, object)
    } else {
        read_quantized(object)
    }
}

fn read_quantized<'py>(object: &Object<'py>) -> Option<Parts<'py>> {
    let (array, quantization) = quantized::open(object)?;
    is_plain(&array).then(|| (array, Details { quantization: Some(quantization), ..Details::default() }))
}

fn read_scipy<'py>(format: Format, matrix: &Object<'py>) -> Option<Parts<'py>> {
    let (shape, [rows, columns, values]) = scipy::fields(format, matrix).ok()?;
    let [rows_part, columns_part, values_part] = [&rows, &columns, &values].map(|part| numpy::describe(part).ok()?);
    let (rows_part, columns_part) = (rows_part?, columns_part?);
    let entries = values_part?.packed_length()?;
    let is_usual = rows_part.dtype == columns_part.dtype
        && rows_part.packed_length().is_some()
        && columns_part.packed_length() == Some(entries)
        // SciPy allows spare room after the last entry.
        && (format == Format::Coo || last_offset(rows_part)? == entries as i64);
    let structure = Some((FormatName(format), shape, rows, columns));
    is_usual.then(|| (values, Details { structure, origin: Some(matrix.clone()), ..Details::default() }))
}

fn last_offset(offsets: Described<'_>) -> Option<i64> {
    let mut geometry = Geometry::default();
    let offsets = offsets.view(&mut geometry)?;
    match offsets.dtype() {
        DType::I32 => offsets.as_slice::<i32>().ok()?.last().copied().map(i64::from),
        _ => offsets.as_slice::<i64>().ok()?.last().copied(),
    }
}

fn read_torch_sparse<'py>(torch: &Torch, tensor: &Object<'py>) -> Option<Parts<'py>> {
    let py = tensor.py();
    let format = torch.sparse_format(tensor).ok()?.filter(|_| torch.requires_grad(tensor).is_ok_and(|it| !it))?;
    let (height, width) = tensor.getattr(intern!(py, "shape")).ok()?.extract().ok()?;
    let get = |name| tensor.call_method0(name).ok();
    let (rows, columns, values) = if format == Format::Csr {
        (get(intern!(py, "crow_indices"))?, get(intern!(py, "col_indices"))?, get(intern!(py, "values"))?)
    } else {
        // The public accessors insist on coalescing, which would copy.
        let indices = get(intern!(py, "_indices")).filter(|indices| lend_part(indices).is_ok())?;
        let (rows, columns) = indices.call_method0(intern!(py, "unbind")).ok()?.extract().ok()?;
        (rows, columns, get(intern!(py, "_values"))?)
    };
    let are_packed = [&rows, &columns, &values].into_iter().all(|part| is_packed_tensor(torch, part));
    let structure = Some((FormatName(format), [height, width], rows, columns));
    are_packed.then(|| (values, Details { structure, ..Details::default() }))
}

fn is_packed_tensor(torch: &Torch, part: &Object<'_>) -> bool {
    if !(torch.is_plain(part) && torch.is_negated(part).is_ok_and(|it| !it)) {
        return false;
    }
    let Ok(Some(described)) = torch.describe(part) else { return false };
    described.packed_length().is_some() && !torch.may_be_conjugated(part, described.dtype)
}

/// Whether it is an array or a tensor whose memory holds its values.
fn is_plain(object: &Object<'_>) -> bool {
    match Torch::known().filter(|torch| torch.is_plain(object)) {
        Some(torch) => torch.is_negated(object).is_ok_and(|it| !it) && torch.can_describe(object),
        None => matches!(numpy::describe(object), Ok(Some(_))),
    }
}

/// The memory of a plain array, a plain tensor or a DLPack capsule. It runs no Python code.
#[inline(always)]
pub fn lend_part<'py>(part: &Object<'py>) -> Result<Dense<'py>, Refusal> {
    if let Some(array) = numpy::describe(part)? {
        return Ok(array.keep(part.py()));
    }
    if let Some(torch) = Torch::known().filter(|torch| torch.is_plain(part)) {
        return torch.lend(part);
    }
    match part.cast::<PyCapsule>() {
        Ok(capsule) => Ok(dlpack::describe(capsule)?.keep(part.py())),
        Err(_) => Err(Refusal::wrong_type(format!("cannot read a {}", crate::package::type_name(part)))),
    }
}
