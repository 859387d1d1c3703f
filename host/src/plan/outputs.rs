//! Infers a call's outputs from hooks and declarations, and checks those that the caller gave.

use opdock_abi::manifest::{ArgSchema, Hook, OpSchema};
use opdock_abi::{DType, Device, Dim, ElementType, Format, Layout, MAX_RANK, MAX_TENSORS, Value};

use super::inputs::{Declared, Inputs};
use super::places::{OutputPlace, Takes, check_tensor_count};
use super::{Omitted, select, sizes::Sizes};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::ffi::HookAnswer;
use crate::load::Rule;
use crate::plugin::Binding;
use crate::tensor::{Key, Keyed, Shape, SpecRef};
use crate::{BoundOp, Output, TensorSpec};

fn check_request(schema: &ArgSchema, request: &Output<SpecRef<'_>>, length: usize) -> Result<()> {
    match request {
        Output::Allocate => {}
        Output::Skip => ensure!(schema.optional || schema.intermediate, WrongType, "it is required"),
        Output::Given(_) => ensure!(!schema.list, WrongType, "expected a list of tensors, got one tensor"),
        Output::InPlace(_) => ensure!(schema.reuses.is_some(), WrongType, "the op does not let it reuse an input"),
        Output::GivenList(items) => {
            ensure!(schema.list, WrongType, "expected one tensor, got a list");
            ensure!(items.len() == length, WrongValue, "expected {length} tensors, got {}", items.len());
        }
    }
    Ok(())
}

pub(super) struct Inference<'a, 'b, 'c> {
    op: &'a BoundOp,
    schema: &'a OpSchema,
    /// Of the outputs.
    rules: &'a [Rule],
    inputs: &'c Inputs<'a>,
    sizes: &'c mut Sizes<'a, 'b>,
}

/// What an op's hooks have said of a call. Each list has an answer for each place, or none.
#[derive(Default)]
struct Answers {
    shapes: Vec<HookAnswer>,
    elements: Vec<HookAnswer>,
    layouts: Vec<HookAnswer>,
    /// The length of a list of outputs that declares none.
    list_length: usize,
}

impl<'a, 'b, 'c> Inference<'a, 'b, 'c> {
    #[inline(always)]
    pub(super) fn new(op: &'a BoundOp, inputs: &'c Inputs<'a>, sizes: &'c mut Sizes<'a, 'b>) -> Self {
        Self { op, schema: op.schema(), rules: &op.op().rules().outputs, inputs, sizes }
    }

    /// Adds the outputs' places, and the length of each list among them. Returns the call's device.
    pub(super) fn infer(
        &mut self,
        requests: &[Output<SpecRef<'_>>],
        omitted: Omitted,
        places: &mut Vec<OutputPlace>,
        list_lengths: &mut Vec<u32>,
    ) -> Result<Device> {
        let mut answers = Answers::default();
        let device = if self.schema.hooks.is_empty() {
            self.count_places()?;
            self.device_of_inputs()
        } else {
            self.ask_hooks(&mut answers)?
        };

        let mut answered = 0;
        for (argument, schema) in self.schema.outputs.iter().enumerate() {
            let unasked = schema.intermediate || omitted == Omitted::Skip;
            let request = requests.get(argument).unwrap_or(if unasked { &Output::Skip } else { &Output::Allocate });
            let length = self.declared_length(schema)?.unwrap_or(answers.list_length);
            let start = places.len();
            let mut add = || {
                check_request(schema, request, length)?;
                let skipped_list = schema.list && matches!(request, Output::Skip);
                for item in 0..if skipped_list { 0 } else { length } {
                    let at = answered + item;
                    let answers = [answers.shapes.get(at), answers.elements.get(at), answers.layouts.get(at)];
                    self.add_place(argument, item, request, answers, device, places)?;
                }
                Ok(())
            };
            add().map_err(|failure: Error| failure.about("output", &schema.name))?;
            if schema.list {
                list_lengths.push((places.len() - start) as u32);
            }
            answered += length;
        }
        Ok(device)
    }

    /// Returns the call's device.
    #[inline(never)]
    fn ask_hooks(&mut self, answers: &mut Answers) -> Result<Device> {
        self.ask(Hook::Validate, Some(0))?;
        let device = self.device()?;
        let (known, unknown_lists) = self.count_places()?;
        answers.shapes = self.ask(Hook::Shape, (unknown_lists == 0).then_some(known))?;
        let given = answers.shapes.len();
        let is_enough = unknown_lists == 0 || given >= known;
        ensure!(is_enough, Contract, "the shape hook gave {given} answers, where {known} are needed");
        check_tensor_count(self.inputs.places.len() + given)?;

        answers.list_length = given.saturating_sub(known);
        let count = known + unknown_lists * answers.list_length;
        answers.elements = self.ask(Hook::DType, Some(count))?;
        answers.layouts = self.ask(Hook::Format, Some(count))?;
        Ok(device)
    }

    /// The answers of a hook, or none if the op does not have it.
    #[inline(always)]
    fn ask(&mut self, hook: Hook, count: Option<usize>) -> Result<Vec<HookAnswer>> {
        if self.schema.hooks.contains(&hook) { self.run_hook(hook, count) } else { Ok(Vec::new()) }
    }

    fn run_hook(&mut self, hook: Hook, count: Option<usize>) -> Result<Vec<HookAnswer>> {
        let Inputs { specs, list_lengths, .. } = self.inputs;
        let (outputs, algebra) = (count.unwrap_or(0), &mut *self.sizes.algebra);
        let answers = match self.op.binding() {
            Binding::Native(instance) => instance.infer(hook, specs, list_lengths, outputs, algebra),
            Binding::Isolated(remote) => remote.infer(hook, specs, list_lengths, outputs, algebra),
        };
        // A hook sees nothing but the arguments, so its failure is about them.
        let blame = |failure: Error| {
            if failure.kind() == ErrorKind::Failed { failure.with_kind(ErrorKind::WrongValue) } else { failure }
        };
        let answers = answers.map_err(|failure| blame(failure).within(format_args!("the {hook} hook")))?;

        let wanted = count.unwrap_or(answers.len());
        ensure!(
            answers.len() == wanted,
            Contract,
            "the {hook} hook gave {} answers, where {wanted} are needed",
            answers.len()
        );
        ensure!(
            answers.iter().all(|answer| answer.hook() == hook),
            Contract,
            "the {hook} hook gave another hook's answer"
        );
        Ok(answers)
    }

    fn device_of_inputs(&self) -> Device {
        self.inputs.first_on_device.map_or(Device::Cpu, |first| first.spec.device)
    }

    fn device(&mut self) -> Result<Device> {
        let Some(&HookAnswer::Device(device)) = self.ask(Hook::Device, Some(1))?.first() else {
            return Ok(self.device_of_inputs());
        };
        match self.inputs.first_on_device.filter(|first| first.spec.device != device) {
            Some(first) => {
                Err(error!(WrongValue, "the device hook chose {device}, but it is on {}", first.spec.device)
                    .about("input", first.name))
            }
            None => Ok(device),
        }
    }

    /// How many places the outputs are declared to have, and how many lists leave their length to the shape hook.
    #[inline(always)]
    fn count_places(&self) -> Result<(usize, usize)> {
        let (mut known, mut unknown_lists) = (0, 0);
        for output in &self.schema.outputs {
            match self.declared_length(output)? {
                Some(length) => known += length,
                None => unknown_lists += 1,
            }
        }
        check_tensor_count(self.inputs.places.len() + known)?;
        Ok((known, unknown_lists))
    }

    #[inline(always)]
    fn declared_length(&self, output: &ArgSchema) -> Result<Option<usize>> {
        if output.list { self.declared_list_length(output) } else { Ok(Some(1)) }
    }

    fn declared_list_length(&self, output: &ArgSchema) -> Result<Option<usize>> {
        let schema = self.schema;
        let Some(name) = schema.length_source(output) else { return Ok(None) };
        let length = match (schema.input_index(name), self.op.param(name)) {
            (Some(input), _) => self.inputs.length(input) as i128,
            (_, Some(Value::List(items))) => items.len() as i128,
            (_, value) => value.and_then(Value::as_int).unwrap_or(0),
        };
        let kind = if length < 0 { ErrorKind::WrongValue } else { ErrorKind::Limit };
        let length = usize::try_from(length).ok().filter(|&length| length <= MAX_TENSORS).ok_or_else(|| {
            let message = format!("it asks for {length} tensors in `{}`; the limit is {MAX_TENSORS}", output.name);
            Error::new(kind, message).about("param", name)
        })?;
        Ok(Some(length))
    }

    /// An item of a list that turns out absent gets no place.
    fn add_place(
        &mut self,
        argument: usize,
        item: usize,
        request: &Output<SpecRef<'_>>,
        [shape, element, layout]: [Option<&HookAnswer>; 3],
        device: Device,
        places: &mut Vec<OutputPlace>,
    ) -> Result<()> {
        let (schema, rule) = (&self.schema.outputs[argument], &self.rules[argument]);
        let (declared, given) = (Declared { schema, rule, item }, request.given().get(item));
        let input_place = |input| self.inputs.related(declared, input).map(|related| related.place);
        let (reuses, structure_of) = (input_place(rule.reuses), input_place(rule.structure_of));

        places.push(OutputPlace {
            argument,
            item,
            spec: None,
            key: Key::ABSENT,
            given: given.is_some(),
            by_kernel: false,
            takes: Takes::default(),
            reuses,
            structure_of,
        });
        let Some(place) = places.last_mut().filter(|_| !matches!(request, Output::Skip)) else { return Ok(()) };

        // It is filled where it lies, since moving it would cost more than all the checks.
        let spec = place.spec.insert(TensorSpec {
            shape: Shape::new(),
            element: DType::F32.into(),
            layout: Layout::Dense,
            device,
        });
        if !self.shape(declared, shape, &mut spec.shape)? {
            let may_vanish = (schema.optional || schema.intermediate) && given.is_none();
            ensure!(may_vanish, WrongValue, "its shape comes from an input that is absent");
            place.spec = None;
            if schema.list {
                places.pop();
            }
            return Ok(());
        }
        spec.element = self.element(declared, element)?;
        spec.layout = self.layout(declared, argument, layout)?;
        let has_its_rank = spec.layout == Layout::Dense || spec.shape.len() == 2;
        ensure!(has_its_rank, WrongValue, "a sparse tensor has rank 2, not shape {:?}", spec.shape);
        match given {
            Some(given) => self
                .check_given(given, spec)
                .map_err(|e| if schema.list { e.within(format_args!("item {item}")) } else { e })?,
            None => place.key = spec.key(),
        }
        Ok(())
    }

    /// Fills the empty `shape`, and says whether it could. It cannot if that needs an input that is absent.
    #[inline(always)]
    fn shape(&mut self, declared: Declared<'a>, answer: Option<&HookAnswer>, shape: &mut Shape) -> Result<bool> {
        let source = self.inputs.related(declared, declared.rule.shape_of);
        if declared.rule.shape_of.is_some() && source.is_none() {
            return Ok(false);
        }
        if let Some(HookAnswer::Shape(answer)) = answer {
            let valid = answer.iter().all(|&dim| dim == Dim::DATA_DEPENDENT || self.sizes.algebra.is_size(dim));
            ensure!(valid, Contract, "the shape hook gave {answer:?}, which is no shape");
            let is_fixed = declared.rule.pattern.is_some() || source.is_some();
            self.inputs.check_shape(declared, answer, self.sizes).map_err(broken_by(Hook::Shape, is_fixed))?;
            shape.extend_from_slice(answer);
            return Ok(true);
        }
        match (&declared.rule.pattern, source.or(self.inputs.first)) {
            (Some(pattern), _) => {
                if !self.sizes.shape(pattern, shape)? {
                    return Ok(false);
                }
            }
            (None, Some(source)) => shape.extend_from_slice(source.spec.dims()),
            (None, None) => shape.push(1.into()),
        }
        ensure!(shape.len() <= MAX_RANK, Limit, "it would have rank {}; the limit is {MAX_RANK}", shape.len());
        let rank = declared.schema.rank.map_or(shape.len(), |rank| rank as usize);
        ensure!(shape.len() == rank, WrongValue, "it has rank {rank}, but its shape comes to {shape:?}");
        Ok(true)
    }

    fn element(&self, declared: Declared<'_>, answer: Option<&HookAnswer>) -> Result<ElementType> {
        if let Some(&HookAnswer::Element(element)) = answer {
            return self
                .inputs
                .check_dtype(declared, element.dtype())
                .map(|()| element)
                .map_err(broken_by(Hook::DType, declared.rule.dtype_of.is_some()));
        }
        let first = || self.inputs.first.map(|first| first.spec.element);
        Ok(match (self.inputs.related(declared, declared.rule.dtype_of), declared.schema.dtypes.as_slice()) {
            (Some(source), _) => source.spec.element,
            (None, &[only]) => first().filter(|first| first.dtype() == only).unwrap_or(only.into()),
            (None, _) => first().unwrap_or(DType::F32.into()),
        })
    }

    fn layout(&self, declared: Declared<'_>, argument: usize, answer: Option<&HookAnswer>) -> Result<Layout> {
        if let Some(&HookAnswer::Layout(layout)) = answer {
            return self
                .inputs
                .check_layout(declared, layout)
                .map(|()| layout)
                .map_err(broken_by(Hook::Format, declared.rule.format_of.is_some()));
        }
        Ok(match (self.inputs.related(declared, declared.rule.format_of), declared.schema.formats.as_slice()) {
            (Some(source), _) => source.spec.layout,
            (None, &[Format::Dense]) => Layout::Dense,
            // The format is declared, and its index dtype is that of the kernel for these inputs.
            (None, &[_]) => {
                let kernels = &self.schema.kernels;
                let kernel =
                    kernels.iter().find(|kernel| select::takes_inputs(kernel, self.inputs)).or(kernels.first());
                kernel.map_or(Layout::Dense, |kernel| kernel.outputs[argument].layout())
            }
            (None, _) => self.inputs.first.map_or(Layout::Dense, |first| first.spec.layout),
        })
    }

    fn check_given(&mut self, given: &SpecRef<'_>, wanted: &TensorSpec) -> Result<()> {
        ensure!(given.device == wanted.device, WrongValue, "expected device {}, got {}", wanted.device, given.device);
        ensure!(given.element == wanted.element, WrongType, "expected dtype {}, got {}", wanted.element, given.element);
        ensure!(given.layout == wanted.layout, WrongType, "expected format {}, got {}", wanted.layout, given.layout);
        let same = self.sizes.algebra.require_same_shape(given.dims(), wanted.dims())?;
        ensure!(same, WrongValue, "expected shape {:?}, got {:?}", wanted.dims(), given.dims());
        Ok(())
    }
}

/// A rank or a list of dtypes may be how an op limits a param. Where the declaration `is_fixed`, the op contradicts itself.
fn broken_by(hook: Hook, is_fixed: bool) -> impl Fn(Error) -> Error {
    move |failure| {
        let is_misfit = matches!(failure.kind(), ErrorKind::WrongValue | ErrorKind::WrongType);
        let failure = if is_fixed && is_misfit { failure.with_kind(ErrorKind::Contract) } else { failure };
        failure.within(format_args!("the {hook} hook's answer does not fit"))
    }
}
