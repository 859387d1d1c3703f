//! Python's fast path: a few plain NumPy arrays or torch tensors on the CPU, lent with nothing on the heap.
//!
//! The host's `call/fast_paths.rs` says what a front end may skip: converting a tensor that can be viewed where it lies.
//! The host checks such a call like any other. Where an argument needs more, this declines, and `Call` takes over.

use opdock_host::manifest::{ArgSchema, OpSchema};
use opdock_host::{Argument, BoundOp, CallOptions, Device, Input, Tensor, TensorView};
use pyo3::prelude::*;

use super::lend::{borrow, may_be_sparse};
use super::results::{is_one_array, visible_outputs};
use crate::copies;
use crate::error::{Culprit, Refusal, raise};
use crate::interop::{Geometry, numpy, torch::Torch};

pub const MOST_INPUTS: usize = 6;

type Outcome<'py> = PyResult<Bound<'py, PyAny>>;

/// Whether this op's arguments and results have a form that [`take`] or [`take_mutating`] handles.
pub fn suits(schema: &OpSchema) -> bool {
    let inputs = &schema.inputs;
    let are_few_and_dense = (1..=MOST_INPUTS).contains(&inputs.len()) && !inputs.iter().any(may_be_sparse);
    // An input that stays on the CPU does not say where the call runs, so another must always be there to say it.
    let tells_device = |input: &ArgSchema| !input.on_cpu && !input.optional;
    let device_is_known = inputs.iter().all(|input| !input.on_cpu) || inputs.iter().any(tells_device);
    let only_mutates = schema.mutates() && visible_outputs(schema).is_empty();
    are_few_and_dense && device_is_known && (is_one_array(schema) || only_mutates)
}

/// Runs a call of an op that [suits] and mutates nothing, or declines.
#[inline(always)]
pub fn take<'py, const N: usize>(
    py: Python<'py>,
    op: &BoundOp,
    inputs: [Option<&Bound<'py, PyAny>>; N],
    out: Option<&Bound<'py, PyAny>>,
) -> Option<Outcome<'py>> {
    let libraries = Libraries::of(&inputs, out)?;
    let mut geometries = [Geometry::default(); N];
    let mut out_geometry = Geometry::default();
    let mut views = [const { None }; N];
    libraries.lend_all(&inputs, &mut geometries, &mut views)?;
    let inputs = views.each_ref().map(|view| Input::from(view.as_ref()));
    let options = libraries.call_options();

    let Some(out) = out else {
        let outcome = py.detach(|| op.call_single_with(&inputs, &options));
        return Some(libraries.finish(py, [], outcome).and_then(|output| libraries.wrap(py, op, output)));
    };
    let mut view = libraries.lend(out, &mut out_geometry)?;
    let outcome = py.detach(|| op.call_into_with(&inputs, &mut [view.output()], &options));
    Some(libraries.finish(py, [out], outcome).map(|()| out.clone()))
}

/// Runs a call with no `out=` of an op that [suits] and mutates an input, or declines.
#[inline(never)]
pub fn take_mutating<'py, const N: usize>(
    py: Python<'py>,
    op: &BoundOp,
    objects: [Option<&Bound<'py, PyAny>>; N],
) -> Option<Outcome<'py>> {
    let libraries = Libraries::of(&objects, None)?;
    let schemas = op.schema().inputs.first_chunk::<N>()?;
    let mut geometries = [Geometry::default(); N];
    let mut views = [const { None }; N];
    libraries.lend_all(&objects, &mut geometries, &mut views)?;
    let mut inputs = [const { Argument::Absent }; N];
    for (at, view) in views.iter_mut().enumerate() {
        if let Some(view) = view {
            inputs[at] = Argument::One(borrow(view, &schemas[at]));
        }
    }
    let options = libraries.call_options();

    let outcome = py.detach(|| op.call_mut_with(&mut inputs, &mut [], &options));
    let mutated = (0..N).filter(|&at| schemas[at].mutated).filter_map(|at| objects[at]);
    Some(libraries.finish(py, mutated, outcome).and_then(|mut outputs| match outputs.take(0) {
        Argument::One(output) => libraries.wrap(py, op, output),
        _ => Ok(py.None().into_bound(py)),
    }))
}

/// Whose arrays a call has.
#[derive(Clone, Copy)]
pub(super) struct Libraries {
    /// `None` if all are NumPy's.
    torch: Option<&'static Torch>,
}

impl Libraries {
    /// Declines if a torch tensor needs more than its memory.
    ///
    /// A `TorchFunctionMode` can run any code for these questions, so they come before any address is read.
    #[inline(always)]
    pub(super) fn of<'py>(inputs: &[Option<&Bound<'py, PyAny>>], out: Option<&Bound<'py, PyAny>>) -> Option<Self> {
        let mut libraries = Self { torch: None };
        let Some(torch) = Torch::known() else { return Some(libraries) };
        let objects = inputs.iter().copied().chain([out]).flatten();
        for tensor in objects.filter(|object| torch.is_plain(object)) {
            if torch.is_tracked(tensor).ok()? || torch.is_negated(tensor).ok()? {
                return None;
            }
            let is_first = libraries.torch.is_none();
            if is_first && torch.is_in_dispatch_mode(tensor.py()).ok()? {
                return None;
            }
            libraries.torch = Some(torch);
        }
        Some(libraries)
    }

    #[inline(always)]
    pub(super) fn call_options(self) -> CallOptions<'static> {
        self.torch.map_or(CallOptions::new(), Torch::call_options)
    }

    /// Declines a call with no tensor, since a param may choose its device.
    #[inline(always)]
    pub(super) fn lend_all<'a, const N: usize>(
        self,
        objects: &[Option<&'a Bound<'a, PyAny>>; N],
        geometries: &'a mut [Geometry; N],
        views: &mut [Option<TensorView<'a>>; N],
    ) -> Option<()> {
        for (at, geometry) in geometries.iter_mut().enumerate() {
            if let Some(object) = objects[at].filter(|object| !object.is_none()) {
                views[at] = Some(self.lend(object, geometry)?);
            }
        }
        views.iter().any(Option::is_some).then_some(())
    }

    #[inline(always)]
    fn lend<'a>(self, object: &'a Bound<'a, PyAny>, geometry: &'a mut Geometry) -> Option<TensorView<'a>> {
        let described = match self.torch.filter(|torch| torch.is_plain(object)) {
            None => numpy::describe(object).ok()??,
            Some(torch) => {
                let Ok(Some(tensor)) = torch.describe(object) else { return None };
                if tensor.device != Device::Cpu || torch.may_be_conjugated(object, tensor.dtype) {
                    return None;
                }
                tensor
            }
        };
        described.view(geometry)
    }

    /// What follows the host's call, and may run Python code again.
    #[inline(always)]
    pub(super) fn finish<'a, 'py: 'a, T>(
        self,
        py: Python<'py>,
        written: impl IntoIterator<Item = &'a Bound<'py, PyAny>>,
        outcome: opdock_host::Result<T>,
    ) -> PyResult<T> {
        if let Some(torch) = self.torch {
            torch.bump_versions(py, written)?;
        }
        copies::deliver(py)?;
        outcome.map_err(|error| raise(py, &error))
    }

    #[inline(always)]
    pub(super) fn wrap<'py>(self, py: Python<'py>, op: &BoundOp, output: Tensor) -> Outcome<'py> {
        let wrapped = match self.torch {
            Some(torch) => torch.wrap(py, output),
            None => numpy::wrap(py, output),
        };
        wrapped.map_err(|error| Refusal::from(error).blame(py, op.op(), Culprit::Output(&op.schema().outputs[0])))
    }
}
