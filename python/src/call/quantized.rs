//! The [shortcut](super::shortcut) for a call with `opdock.Quantized` inputs. It is apart, so that no dense call pays for it.

use opdock_host::{BoundOp, ElementType, Input};
use pyo3::prelude::*;

use super::shortcut::Libraries;
use crate::interop::{Geometry, quantized};

/// Runs a call with no `out=` of an op that [suits](super::shortcut::suits) and mutates nothing, or declines.
pub fn take<'py>(
    py: Python<'py>,
    op: &BoundOp,
    inputs: &[Option<Bound<'py, PyAny>>],
) -> Option<PyResult<Bound<'py, PyAny>>> {
    match inputs.len() {
        1 => take_up_to::<1>(py, op, inputs),
        _ => take_up_to::<{ super::shortcut::MOST_INPUTS }>(py, op, inputs),
    }
}

fn take_up_to<'py, const N: usize>(
    py: Python<'py>,
    op: &BoundOp,
    objects: &[Option<Bound<'py, PyAny>>],
) -> Option<PyResult<Bound<'py, PyAny>>> {
    let object = |at: usize| objects.get(at)?.as_ref();
    let opened: [_; N] = std::array::from_fn(|at| quantized::open(object(at)?));
    let arrays: [_; N] = std::array::from_fn(|at| opened[at].as_ref().map(|(array, _)| array).or(object(at)));

    let libraries = Libraries::of(&arrays, None)?;
    let mut geometries = [Geometry::default(); N];
    let mut views = [const { None }; N];
    libraries.lend_all(&arrays, &mut geometries, &mut views)?;
    for (view, opened) in views.iter_mut().zip(&opened) {
        if let Some((_, (scale, zero_point))) = *opened {
            let integers = view.take()?;
            let element = ElementType::quantized(integers.dtype(), scale, zero_point).ok()?;
            *view = Some(integers.with_element(element).ok()?);
        }
    }
    let inputs = views.each_ref().map(|view| Input::from(view.as_ref()));
    let (inputs, options) = (inputs.get(..objects.len())?, libraries.call_options());

    let outcome = py.detach(|| op.call_single_with(inputs, &options));
    Some(libraries.finish(py, [], outcome).and_then(|output| libraries.wrap(py, op, output)))
}
