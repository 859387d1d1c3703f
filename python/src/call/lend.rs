//! From a Python object to a tensor that the host can borrow, in two steps.
//!
//! Converting an argument can run any Python code, which may resize another. So all are [converted](Lender::convert)
//! before the first is [lent](Converted::lend), and lending runs no Python code.

use opdock_host::adapter::sparse_view;
use opdock_host::manifest::ArgSchema;
use opdock_host::{Borrowed, CallOptions, ElementType, Format, Op, TensorView};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::parts::{self, Details, FormatName, lend_part};
use crate::error::{Culprit, Refusal};
use crate::interop::{Dense, numpy, torch::Torch};

/// One tensor of a call, as plain arrays, plain tensors or DLPack capsules.
pub struct Converted<'a, 'py> {
    pub culprit: Culprit<'a>,
    pub values: Bound<'py, PyAny>,
    details: Option<Box<Details<'py>>>,
}

/// One tensor of a call, with the address of its memory.
pub struct Operand<'py> {
    pub values: Dense<'py>,
    structure: Option<Box<Structure<'py>>>,
}

struct Structure<'py> {
    format: Format,
    shape: [usize; 2],
    rows: Dense<'py>,
    columns: Dense<'py>,
}

/// Converts a call's tensors, and learns from them what kind its results should be.
#[derive(Default)]
pub struct Lender<'a, 'py> {
    /// Set once a torch tensor is seen.
    pub torch: Option<&'static Torch>,
    /// The first object of a library other than NumPy and torch.
    pub origin: Option<Bound<'py, PyAny>>,
    /// The first argument that autograd tracks.
    pub tracked: Option<Culprit<'a>>,
    pub ignores_autograd: bool,
}

impl<'a, 'py> Lender<'a, 'py> {
    #[inline]
    pub fn convert(&mut self, object: &Bound<'py, PyAny>, culprit: Culprit<'a>) -> Result<Converted<'a, 'py>, Refusal> {
        if numpy::is_plain(object)? || self.is_plain_tensor(object, culprit)? {
            return Ok(Converted { culprit, values: object.clone(), details: None });
        }
        self.take_apart(object, culprit)
    }

    /// Whether `object` is a dense torch tensor that DLPack can describe. Of any torch tensor, it asks autograd.
    fn is_plain_tensor(&mut self, object: &Bound<'py, PyAny>, culprit: Culprit<'a>) -> Result<bool, Refusal> {
        let Some(torch) = Torch::of(object)? else { return Ok(false) };
        self.torch = Some(torch);
        if self.tracked.is_none() && !self.ignores_autograd && torch.is_tracked(object)? {
            self.tracked = Some(culprit);
        }
        let is_special = !torch.is_plain(object)
            || culprit.schema().is_some_and(may_be_sparse) && !torch.is_strided(object)?
            || torch.is_negated(object)?;
        Ok(!is_special && torch.can_describe(object))
    }

    #[cold]
    fn take_apart(&mut self, object: &Bound<'py, PyAny>, culprit: Culprit<'a>) -> Result<Converted<'a, 'py>, Refusal> {
        let (values, details) = parts::take_apart(object, culprit.is_written())?;
        if !(numpy::is_plain(&values)? || values.is_instance_of::<PyCapsule>()) {
            self.torch = Torch::of(&values)?.or(self.torch);
        }
        self.origin = self.origin.take().or_else(|| details.origin.clone());
        Ok(Converted { culprit, values, details: Some(Box::new(details)) })
    }
}

/// Describing a sparse tensor fails by a C++ exception, which is slow. Asking every tensor first would slow dense ops.
pub fn may_be_sparse(schema: &ArgSchema) -> bool {
    schema.formats != [Format::Dense]
}

/// A tensor as the input that `schema` declares.
#[inline(always)]
pub fn borrow<'a>(view: &'a mut TensorView<'_>, schema: &ArgSchema) -> Borrowed<'a> {
    if schema.mutated { Borrowed::Exclusive(view.to_mut()) } else { Borrowed::Shared(view) }
}

impl<'py> Converted<'_, 'py> {
    #[inline]
    pub fn lend(&self) -> Result<Operand<'py>, Refusal> {
        let values = lend_part(&self.values)?;
        match &self.details {
            None => Ok(Operand { values, structure: None }),
            Some(details) => details.lend_with(values),
        }
    }

    /// Tells the host's log if converting it took a copy.
    #[inline]
    pub fn log_copy(&self, op: &Op) {
        if let Some((bytes, reason)) = self.details.as_ref().and_then(|details| details.copy.as_ref()) {
            let (role, name) = self.culprit.role_and_name();
            opdock_host::log_copy(op, role, name, *bytes, reason);
        }
    }

    /// Its values, and a sparse tensor's rows and columns.
    pub fn parts(&self) -> impl Iterator<Item = &Bound<'py, PyAny>> {
        let structure = self.details.iter().flat_map(|details| &details.structure);
        [&self.values].into_iter().chain(structure.flat_map(|(_, _, rows, columns)| [rows, columns]))
    }

    /// Whether its memory is of a library that does not know the stream on which the call runs.
    #[inline]
    pub fn is_foreign(&self) -> bool {
        let origin = self.details.as_ref().and_then(|details| details.origin.as_ref());
        origin.is_some_and(|origin| !origin.is_instance_of::<crate::tensor::Tensor>())
    }
}

impl<'py> Details<'py> {
    #[cold]
    fn lend_with(&self, mut values: Dense<'py>) -> Result<Operand<'py>, Refusal> {
        if let Some((scale, zero_point)) = self.quantization {
            let element = ElementType::quantized(values.element.dtype(), scale, zero_point);
            values.element = element.map_err(|error| Refusal::wrong_value(error.to_string()))?;
        }
        let Some((FormatName(format), shape, rows, columns)) = &self.structure else {
            return Ok(Operand { values, structure: None });
        };
        let structure =
            Structure { format: *format, shape: *shape, rows: lend_part(rows)?, columns: lend_part(columns)? };
        Ok(Operand { values, structure: Some(Box::new(structure)) })
    }
}

impl Operand<'_> {
    /// A sparse tensor's indices are checked here, as `options` say.
    pub fn view(&self, options: &CallOptions<'_>) -> opdock_host::Result<TensorView<'_>> {
        match self.structure.as_deref() {
            None => self.values.view(),
            Some(Structure { format, shape, rows, columns }) => {
                sparse_view(*format, shape, [rows.view()?, columns.view()?, self.values.view()?], options)
            }
        }
    }
}
