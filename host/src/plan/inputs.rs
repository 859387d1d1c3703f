//! Checks a call's inputs against the op's declarations.

use std::ops::Range;

use opdock_abi::manifest::ArgSchema;
use opdock_abi::{DType, Device, Dim, Layout, MAX_RANK};
use smallvec::SmallVec;

use super::{InputPlace, Origin, Takes, sizes::Sizes};
use crate::error::{Result, comma_list, ensure, error};
use crate::load::Rule;
use crate::tensor::SpecRef;
use crate::{Argument, BoundOp, Output};

/// A call's inputs, laid out as the places of a frame.
pub(super) struct Inputs<'a> {
    schemas: &'a [ArgSchema],
    pub(super) places: &'a mut Vec<InputPlace>,
    pub(super) specs: SmallVec<[Option<&'a SpecRef<'a>>; 8]>,
    pub(super) list_lengths: Vec<u32>,
    /// The places of each input.
    ranges: SmallVec<[Range<usize>; 8]>,
    /// The first tensor that is present, which outputs follow when nothing else is declared.
    pub(super) first: Option<Related<'a>>,
    /// The first tensor that is on the call's device, and so names it.
    pub(super) first_on_device: Option<Related<'a>>,
}

/// One tensor of an argument, with the argument's declarations.
#[derive(Clone, Copy)]
pub(super) struct Declared<'a> {
    pub(super) schema: &'a ArgSchema,
    pub(super) rule: &'a Rule,
    pub(super) item: usize,
}

/// The input that a declaration such as `dtype_of` refers to.
#[derive(Clone, Copy)]
pub(super) struct Related<'a> {
    pub(super) place: usize,
    pub(super) name: &'a str,
    pub(super) spec: &'a SpecRef<'a>,
}

impl<'a> Inputs<'a> {
    /// No inputs yet. `places` must be empty.
    #[inline(always)]
    pub(super) fn new(op: &'a BoundOp, places: &'a mut Vec<InputPlace>) -> Self {
        Self {
            schemas: &op.schema().inputs,
            places,
            specs: SmallVec::new(),
            list_lengths: Vec::new(),
            ranges: SmallVec::new(),
            first: None,
            first_on_device: None,
        }
    }

    pub(super) fn check(
        &mut self,
        op: &'a BoundOp,
        given: &'a [Argument<SpecRef<'a>>],
        outputs: &'a [Output<SpecRef<'a>>],
        sizes: &mut Sizes<'a, '_>,
    ) -> Result<()> {
        let (schema, rules) = (op.schema(), op.op().rules());
        for (role, given, declared) in
            [("input", given.len(), &schema.inputs), ("output", outputs.len(), &schema.outputs)]
        {
            ensure!(
                given <= declared.len(),
                WrongType,
                "it has {} {role}s ({}), got {given}",
                declared.len(),
                comma_list(declared)
            );
        }
        for (argument, (input, rule)) in schema.inputs.iter().zip(&rules.inputs).enumerate() {
            let in_place = outputs.iter().zip(&rules.outputs).enumerate().find_map(|(position, output)| match output {
                (Output::InPlace(spec), rule) if rule.reuses == Some(argument) => Some((position, spec)),
                _ => None,
            });
            let added = self.add(argument, given.get(argument).unwrap_or(&Argument::Absent), in_place);
            added
                .and_then(|()| self.check_argument(argument, rule, sizes))
                .map_err(|e| e.about("input", &input.name))?;
        }
        // Arithmetic may need a size that only a later input has named.
        for (argument, (input, rule)) in schema.inputs.iter().zip(&rules.inputs).enumerate() {
            if rule.computes {
                self.check_argument(argument, rule, sizes).map_err(|failure| failure.about("input", &input.name))?;
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        argument: usize,
        given: &'a Argument<SpecRef<'a>>,
        in_place: Option<(usize, &'a SpecRef<'a>)>,
    ) -> Result<()> {
        let (schema, start) = (&self.schemas[argument], self.places.len());
        let mut push = |origin, spec: Option<_>| {
            let ArgSchema { mutated, on_cpu, .. } = *schema;
            if self.first_on_device.is_none() {
                let related = spec.map(|spec| Related { place: self.places.len(), name: &schema.name, spec });
                self.first = self.first.or(related);
                self.first_on_device = related.filter(|_| !on_cpu);
            }
            self.places.push(InputPlace { argument, origin, takes: Takes::default(), mutated, on_cpu });
            self.specs.push(spec);
        };
        match (given, in_place) {
            (Argument::Absent, Some((output, spec))) => push(Origin::InPlace(output), Some(spec)),
            (_, Some(_)) => {
                return Err(error!(WrongType, "an output in place stands for it, so it must be left absent"));
            }
            (Argument::One(_), _) if schema.list => {
                return Err(error!(WrongType, "expected a list of tensors, got one tensor"));
            }
            (Argument::List(_), _) if !schema.list => return Err(error!(WrongType, "expected one tensor, got a list")),
            (Argument::Absent, _) if !schema.optional => return Err(error!(WrongType, "it is required")),
            (Argument::Absent, _) if !schema.list => push(Origin::Absent, None),
            _ => given.as_slice().iter().enumerate().for_each(|(item, spec)| push(Origin::Item(item), Some(spec))),
        }
        let range = start..self.places.len();
        if schema.list {
            ensure!(
                schema.optional || !range.is_empty(),
                WrongValue,
                "expected at least one tensor, got an empty list"
            );
            self.list_lengths.push(range.len() as u32);
        }
        self.ranges.push(range);
        Ok(())
    }

    fn check_argument(&self, argument: usize, rule: &'a Rule, sizes: &mut Sizes<'a, '_>) -> Result<()> {
        let (schema, own) = (&self.schemas[argument], &self.specs[self.ranges[argument].clone()]);
        if let Some(other) = rule.shape_of.filter(|&other| schema.list && self.schemas[other].list) {
            let (wanted, name) = (self.length(other), &self.schemas[other].name);
            let fits = own.len() == wanted || own.is_empty() || wanted == 0;
            ensure!(fits, WrongValue, "expected {wanted} tensors, as `{name}` has, got {}", own.len());
        }
        for (item, spec) in own.iter().flatten().enumerate() {
            let checked = self.check_tensor(Declared { schema, rule, item }, spec, own[0].unwrap_or(spec), sizes);
            checked
                .map_err(|failure| if schema.list { failure.within(format_args!("item {item}")) } else { failure })?;
        }
        Ok(())
    }

    fn check_tensor(
        &self,
        declared: Declared<'a>,
        spec: &SpecRef<'_>,
        first: &SpecRef<'_>,
        sizes: &mut Sizes<'a, '_>,
    ) -> Result<()> {
        if declared.schema.on_cpu {
            let device = spec.device;
            ensure!(device == Device::Cpu, WrongValue, "expected device cpu, where the op reads it, got {device}");
        } else if let Some(leader) = self.first_on_device {
            let (wanted, name) = (leader.spec.device, leader.name);
            ensure!(
                spec.device == wanted,
                WrongValue,
                "expected device {wanted}, as `{name}` has, got {}",
                spec.device
            );
        }
        self.check_dtype(declared, spec.dtype())?;
        if let Some(Related { name, spec: other, .. }) = self.related(declared, declared.rule.dtype_of) {
            let (wanted, given) = (other.element, spec.element);
            ensure!(given == wanted, WrongType, "expected dtype {wanted}, as `{name}` has, got {given}");
        }
        self.check_layout(declared, spec.layout)?;
        let alike = (spec.element, spec.layout) == (first.element, first.layout);
        ensure!(alike, WrongType, "expected the dtype and format of item 0, which is {first}, got {spec}");
        ensure!(spec.dims.iter().all(|&dim| sizes.algebra.is_size(dim)), WrongValue, "{:?} is no shape", spec.dims());
        if let Some(pattern) = declared.rule.pattern.as_ref().filter(|_| declared.rule.computes) {
            sizes.require_exact_divisions(pattern)?;
        }
        self.check_shape(declared, spec.dims(), sizes)
    }

    #[inline(always)]
    pub(super) fn check_dtype(&self, declared: Declared<'_>, dtype: DType) -> Result<()> {
        let allowed = &declared.schema.dtypes;
        if let Some(Related { name, spec, .. }) = self.related(declared, declared.rule.dtype_of) {
            ensure!(dtype == spec.dtype(), WrongType, "expected dtype {}, as `{name}` has, got {dtype}", spec.dtype());
        }
        ensure!(lists(allowed, dtype), WrongType, "expected dtype {}, got {dtype}", one_of(allowed));
        Ok(())
    }

    #[inline(always)]
    pub(super) fn check_layout(&self, declared: Declared<'_>, layout: Layout) -> Result<()> {
        let allowed = &declared.schema.formats;
        if let Some(Related { name, spec, .. }) = self.related(declared, declared.rule.format_of) {
            ensure!(layout == spec.layout, WrongType, "expected format {}, as `{name}` has, got {layout}", spec.layout);
        }
        ensure!(
            lists(allowed, layout.format()),
            WrongType,
            "expected format {}, got {}",
            one_of(allowed),
            layout.format()
        );
        Ok(())
    }

    pub(super) fn check_shape(&self, declared: Declared<'a>, shape: &[Dim], sizes: &mut Sizes<'a, '_>) -> Result<()> {
        ensure!(shape.len() <= MAX_RANK, Limit, "it has rank {}; the limit is {MAX_RANK}", shape.len());
        if let Some(rank) = declared.schema.rank {
            ensure!(shape.len() == rank as usize, WrongValue, "expected rank {rank}, got shape {shape:?}");
        }
        if let Some(Related { name, spec, .. }) = self.related(declared, declared.rule.shape_of) {
            let same = sizes.algebra.require_same_shape(spec.dims(), shape)?;
            ensure!(same, WrongValue, "expected shape {:?}, as `{name}` has, got {shape:?}", spec.dims());
        }
        declared.rule.pattern.as_ref().map_or(Ok(()), |pattern| sizes.fit(&declared.schema.name, pattern, shape))
    }

    /// The tensor of input `argument` that `declared` follows: the same item between two lists, else the first.
    #[inline(always)]
    pub(super) fn related(&self, declared: Declared<'_>, argument: Option<usize>) -> Option<Related<'a>> {
        let argument = argument?;
        let places = self.ranges.get(argument).filter(|places| !places.is_empty())?;
        let has_same_item = declared.schema.list && declared.item < places.len();
        let place = places.start + if has_same_item { declared.item } else { 0 };
        Some(Related { place, name: &self.schemas[argument].name, spec: self.specs[place]? })
    }

    pub(super) fn length(&self, argument: usize) -> usize {
        self.ranges[argument].len()
    }
}

/// As `contains`, whose loop is made for long lists.
#[inline(always)]
#[allow(clippy::manual_contains, reason = "it is slower here")]
fn lists<T: Copy + PartialEq>(allowed: &[T], wanted: T) -> bool {
    allowed.iter().any(|&each| each == wanted)
}

fn one_of(allowed: &[impl ToString]) -> String {
    match allowed {
        [most @ .., last] if !most.is_empty() => {
            format!("{} or {}", comma_list(most.iter().map(ToString::to_string)), last.to_string())
        }
        _ => comma_list(allowed.iter().map(ToString::to_string)),
    }
}
