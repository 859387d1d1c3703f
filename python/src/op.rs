//! The callable behind `opdock.Op`, and the matching of a call's arguments to the schema.

use std::borrow::Cow;
use std::collections::BTreeMap;

use opdock_host::adapter::{Bindings, python_keywords};
use opdock_host::{BoundOp, ErrorKind};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use smallvec::{SmallVec, smallvec};

use crate::backward::Backward;
use crate::call::{Call, quantized, shortcut};
use crate::error::{Culprit, Refusal, raise, raise_in};
use crate::params::{self, Given};
use crate::plugin::Plugin;
use crate::{infer, package::python_module};

/// What a keyword argument stands for.
#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Input(usize),
    Param(usize),
    Out,
}

/// The name and value of an argument that is given by name.
pub type Keyword<'a, 'py> = (Borrowed<'a, 'py, PyAny>, &'a Bound<'py, PyAny>);

/// A call's arguments, each at its place in the schema.
struct Arguments<'py> {
    inputs: SmallVec<[Option<Bound<'py, PyAny>>; 4]>,
    params: SmallVec<[(usize, Bound<'py, PyAny>); 4]>,
    out: Option<Bound<'py, PyAny>>,
}

type Arranged<'a, 'py> = (Arguments<'py>, Cow<'a, BoundOp>);

/// One version of one op.
#[pyclass(frozen, subclass, module = "opdock._native")]
pub struct Op {
    pub op: opdock_host::Op,
    /// Interned, as the names in a call's source text are, so that comparing addresses nearly always finds them.
    keywords: Vec<(Py<PyString>, Slot)>,
    bindings: Bindings,
    /// How many inputs it has, if it suits the shortcut.
    shortcut_inputs: Option<usize>,
    mutates: bool,
    /// Whether it suits the shortcut, mutates nothing, and may have a quantized input.
    takes_quantized: bool,
}

#[pymethods]
impl Op {
    #[new]
    fn new(py: Python<'_>, plugin: &Plugin, name: &str, version: Option<u32>) -> PyResult<Self> {
        crate::interop::numpy::import(py);
        let op = version.map_or_else(|| plugin.0.op(name), |version| plugin.0.op_version(name, version));
        let op = op.map_err(|error| raise(py, &error))?;
        let inputs = op.schema().inputs.iter().enumerate().map(|(index, input)| (&input.name, Slot::Input(index)));
        let params = op.schema().params.iter().enumerate().map(|(index, param)| (&param.name, Slot::Param(index)));
        let (names, slots): (Vec<_>, Vec<_>) = inputs.chain(params).unzip();

        // `out` comes first, so that it means the same for every op. An argument of that name is `out_`.
        let mut keywords = vec![(PyString::intern(py, "out").unbind(), Slot::Out)];
        let spelled = python_keywords(names.iter().copied());
        for ((name, keyword), slot) in names.into_iter().zip(&spelled).zip(slots) {
            let spellings = [keyword].into_iter().chain((name != keyword).then_some(name));
            keywords.extend(spellings.map(|spelling| (PyString::intern(py, spelling).unbind(), slot)));
        }
        let shortcut_inputs = shortcut::suits(op.schema()).then_some(op.schema().inputs.len());
        let mutates = op.schema().mutates();
        let mut dtypes = op.schema().inputs.iter().flat_map(|input| &input.dtypes);
        let takes_quantized = shortcut_inputs.is_some() && !mutates && dtypes.any(|dtype| dtype.is_quantized());
        Ok(Self { op, keywords, bindings: Bindings::default(), shortcut_inputs, mutates, takes_quantized })
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        slf: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        unpack(args, kwargs, |positional, keywords| Self::call_in_general(slf, positional, keywords))
    }

    /// Computes the `wanted` outputs as torch tensors, unseen by autograd, and returns an entry for every output.
    fn _compute<'py>(
        &self,
        inputs: &Bound<'py, PyTuple>,
        params: &Bound<'py, PyDict>,
        wanted: Vec<bool>,
    ) -> PyResult<Bound<'py, PyList>> {
        let (arguments, bound) = self.arrange_packed(inputs, params)?;
        let mut call = Call::below_autograd(inputs.py(), &bound)?;
        call.convert_inputs(&arguments.inputs)?;
        call.request(&wanted);
        call.run()?.into_list()
    }

    /// As `_compute`, on descriptions of tensors whose sizes may be symbols.
    fn _infer<'py>(
        &self,
        inputs: &Bound<'py, PyTuple>,
        params: &Bound<'py, PyDict>,
        wanted: Vec<bool>,
        algebra: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyList>> {
        let (arguments, bound) = self.arrange_packed(inputs, params)?;
        infer::infer(&bound, &arguments.inputs, &wanted, algebra)
    }

    /// An entry for each input of a call, and its params as JSON: checked, with the defaults, by their names in the manifest.
    #[pyo3(signature = (*args, **kwargs))]
    fn _arrange<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<(Vec<Option<Bound<'py, PyAny>>>, String)> {
        let py = args.py();
        let refuse = |message: &str| raise_in(py, &self.op, ErrorKind::WrongType, message);
        let (arguments, bound) = unpack(args, kwargs, |positional, keywords| self.arrange(py, positional, keywords))?;
        if arguments.out.is_some() {
            return Err(refuse("only a direct call takes `out`"));
        }
        let params = serde_json::to_string(&bound.params().collect::<BTreeMap<_, _>>());
        Ok((arguments.inputs.into_vec(), params.map_err(|error| refuse(&error.to_string()))?))
    }

    /// Its backward op, and how it feeds that.
    fn _backward(&self, py: Python<'_>) -> PyResult<Backward> {
        Backward::of(&self.op).map_err(|error| raise(py, &error))
    }

    /// The schema as the host completed it.
    fn _schema_json(&self, py: Python<'_>) -> PyResult<String> {
        serde_json::to_string(self.op.schema())
            .map_err(|error| raise_in(py, &self.op, ErrorKind::InvalidPlugin, &error.to_string()))
    }
}

impl Op {
    /// Makes a call of the usual kind, or gives `None`.
    #[inline(always)]
    pub fn try_shortcut<'a, 'py>(
        &self,
        py: Python<'py>,
        positional: &'a [Bound<'py, PyAny>],
        keywords: impl Iterator<Item = Keyword<'a, 'py>>,
    ) -> Option<PyResult<Bound<'py, PyAny>>> {
        // One copy for each number of inputs, in which the loops over them fold away.
        match self.shortcut_inputs.filter(|_| shortcuts_are_open())? {
            1 => self.shortcut::<1>(py, positional, keywords),
            2 => self.shortcut::<2>(py, positional, keywords),
            3 => self.shortcut::<3>(py, positional, keywords),
            4 => self.shortcut::<4>(py, positional, keywords),
            5 => self.shortcut::<5>(py, positional, keywords),
            _ => self.shortcut::<{ shortcut::MOST_INPUTS }>(py, positional, keywords),
        }
    }

    #[inline(never)]
    fn shortcut<'a, 'py, const N: usize>(
        &self,
        py: Python<'py>,
        positional: &'a [Bound<'py, PyAny>],
        keywords: impl Iterator<Item = Keyword<'a, 'py>>,
    ) -> Option<PyResult<Bound<'py, PyAny>>> {
        let (mut inputs, mut params) = ([None; N], Given::new());
        let out = self.sort_arguments(py, positional, keywords, &mut inputs, &mut params).ok()?;
        match params::bind(py, &self.bindings, &self.op, &params) {
            Ok(bound) if !self.mutates => shortcut::take(py, &bound, inputs, out),
            Ok(_) if out.is_some() => None,
            Ok(bound) => shortcut::take_mutating(py, &bound, inputs),
            Err(error) => Some(Err(error)),
        }
    }

    #[inline(never)]
    pub fn call_in_general<'a, 'py>(
        slf: &Bound<'py, Self>,
        positional: &'a [Bound<'py, PyAny>],
        keywords: impl Iterator<Item = Keyword<'a, 'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, this) = (slf.py(), slf.get());
        let (arguments, bound) = this.arrange(py, positional, keywords)?;
        if this.takes_quantized
            && arguments.out.is_none()
            && shortcuts_are_open()
            && let Some(outcome) = quantized::take(py, &bound, &arguments.inputs)
        {
            return outcome;
        }
        let mut call = Call::new(py, &bound);
        call.convert_inputs(&arguments.inputs)?;
        call.convert_out(arguments.out.as_ref())?;
        if arguments.inputs.is_empty() && arguments.out.is_none() {
            arguments.params.iter().try_for_each(|(_, param)| call.take_kind_from(param))?;
        }
        call.refuse_tracers()?;
        match call.tracked_by_autograd() {
            None => call.run()?.into_returned(),
            Some(culprit) if arguments.out.is_some() => {
                let reason = "it requires a gradient, and a call with `out=` cannot be differentiated";
                Err(Refusal::wrong_value(reason).blame(py, &this.op, culprit))
            }
            Some(_) => {
                let params = PyDict::new(py);
                for (index, value) in &arguments.params {
                    params.set_item(this.keyword(Slot::Param(*index)), value)?;
                }
                let inputs = PyList::new(py, arguments.inputs.iter())?;
                python_module!(py, "_autograd")?.call_method1("call_directly", (slf, inputs, params))
            }
        }
    }

    fn arrange_packed<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Arranged<'_, 'py>> {
        unpack(args, Some(kwargs), |positional, keywords| self.arrange(args.py(), positional, keywords))
    }

    fn arrange<'a, 'py>(
        &self,
        py: Python<'py>,
        positional: &'a [Bound<'py, PyAny>],
        keywords: impl Iterator<Item = Keyword<'a, 'py>>,
    ) -> PyResult<Arranged<'_, 'py>> {
        let mut inputs: SmallVec<[_; 4]> = smallvec![None; self.op.schema().inputs.len()];
        let mut params = Given::new();
        let out = self.sort_arguments(py, positional, keywords, &mut inputs, &mut params)?.cloned();
        let bound = params::bind(py, &self.bindings, &self.op, &params)?;
        let params = params.iter().map(|&(index, value)| (index, value.clone())).collect();
        Ok((Arguments { inputs: inputs.iter().map(|input| input.cloned()).collect(), params, out }, bound))
    }

    /// Returns `out`. `inputs` has a place for each of the op's.
    #[inline(always)]
    fn sort_arguments<'a, 'py>(
        &self,
        py: Python<'py>,
        positional: &'a [Bound<'py, PyAny>],
        keywords: impl Iterator<Item = Keyword<'a, 'py>>,
        inputs: &mut [Option<&'a Bound<'py, PyAny>>],
        params: &mut Given<'a, 'py>,
    ) -> PyResult<Option<&'a Bound<'py, PyAny>>> {
        for (index, object) in positional.iter().enumerate() {
            *inputs.get_mut(index).ok_or_else(|| self.too_many(py, positional.len()))? = Some(object);
        }
        let mut out = None;
        for (name, object) in keywords {
            match self.slot(&name)? {
                Slot::Out => out = Some(object).filter(|out| !out.is_none()),
                Slot::Param(index) => params.push((index, object)),
                Slot::Input(index) => {
                    if inputs[index].replace(object).is_some() {
                        let culprit = Culprit::Input(&self.op.schema().inputs[index]);
                        return Err(Refusal::wrong_type("it is given twice").blame(py, &self.op, culprit));
                    }
                }
            }
        }
        Ok(out)
    }

    fn keyword(&self, slot: Slot) -> Option<&Py<PyString>> {
        self.keywords.iter().find(|(_, each)| *each == slot).map(|(keyword, _)| keyword)
    }

    #[inline]
    fn slot(&self, name: &Bound<'_, PyAny>) -> PyResult<Slot> {
        match self.keywords.iter().find(|(keyword, _)| keyword.is(name)) {
            Some((_, slot)) => Ok(*slot),
            None => self.slot_by_text(name),
        }
    }

    #[cold]
    fn slot_by_text(&self, name: &Bound<'_, PyAny>) -> PyResult<Slot> {
        let (py, text) = (name.py(), name.to_string());
        if let Some((_, slot)) = self.keywords.iter().find(|(keyword, _)| keyword.bind(py) == text.as_str()) {
            return Ok(*slot);
        }
        let known: Vec<_> = self.keywords.iter().map(|(keyword, _)| keyword).collect();
        let errors = python_module!(py, "_errors")?;
        Err(PyErr::from_value(errors.call_method1("unknown_argument", (self.op.to_string(), text, known))?))
    }

    #[cold]
    fn too_many(&self, py: Python<'_>, given: usize) -> PyErr {
        let (schema, taken) = (self.op.schema(), self.op.schema().inputs.len());
        let inputs = if taken == 1 { "input" } else { "inputs" };
        let message = format!("it takes {taken} {inputs} by position, got {given}; params go by name: {schema}");
        raise_in(py, &self.op, ErrorKind::WrongType, &message)
    }
}

#[inline(always)]
fn shortcuts_are_open() -> bool {
    opdock_host::fast_paths_are_on() && !crate::cancellation::is_in_use()
}

/// Gives `work` the arguments in a tuple and a dict as [`vectorcall`](crate::vectorcall) would.
fn unpack<'py, T>(
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
    work: impl for<'a> FnOnce(&'a [Bound<'py, PyAny>], &mut dyn Iterator<Item = Keyword<'a, 'py>>) -> T,
) -> T {
    crate::shutdown::protect_this_thread();
    let positional: SmallVec<[_; 4]> = args.iter().collect();
    let named: SmallVec<[_; 4]> = kwargs.into_iter().flatten().collect();
    work(&positional, &mut named.iter().map(|(name, value)| (name.as_borrowed(), value)))
}
