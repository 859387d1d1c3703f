//! A plan with its sizes left open, from which a call with new sizes or new params gets its own.
//!
//! It decides nothing itself. The planner makes it, from tensors whose sizes are symbols, and it notes which of those the
//! planner required to be equal.

use opdock_abi::{Device, Dim, DimOp, ElementType, Layout};
use smallvec::SmallVec;

use super::{OutputPlace, Plan, Request};
use crate::error::{Result, error};
use crate::tensor::{Algebra, Keyed, SpecRef};
use crate::{Argument, BoundOp, Describe, Output, Symbols, TensorSpec};

pub(crate) struct Outline {
    /// As [`BoundOp::outline_id`] gives it.
    id: u64,
    arity: u32,
    /// One for each argument.
    kinds: Vec<Kind>,
    /// A symbol is the position of an axis among those of all arguments.
    equalities: Equalities,
    plan: Plan,
}

/// All of an argument but its sizes.
#[derive(PartialEq)]
enum Kind {
    Absent,
    Allocate,
    Tensor { rank: usize, element: ElementType, layout: Layout, device: Device, in_place: bool },
}

#[derive(Default)]
struct Equalities(Vec<[Dim; 2]>);

impl Outline {
    /// For requests like this one, which must have a plan. There is none for lists, nor for quantized tensors, whose scales
    /// seldom repeat.
    #[cold]
    pub(crate) fn new<I: Describe, O: Describe>(op: &BoundOp, request: Request<'_, I, O>) -> Option<Self> {
        let (id, mut kinds) = (op.outline_id()?, Vec::new());
        let is_suitable = all_kinds(request, |kind, _| {
            let is_quantized = matches!(kind, Kind::Tensor { element, .. } if element.dtype().is_quantized());
            kinds.push(kind);
            !is_quantized
        });
        if !is_suitable {
            return None;
        }
        let mut symbols = (0..).map(Dim::symbol);
        let mut open =
            |spec: TensorSpec| TensorSpec { shape: symbols.by_ref().take(spec.shape.len()).collect(), ..spec };
        let inputs: Vec<_> = request.inputs.iter().map(|input| input.map_ref(|tensor| open(tensor.spec()))).collect();
        let outputs: Vec<_> = request.outputs.iter().map(|given| given.map_ref(|tensor| open(tensor.spec()))).collect();

        let (mut plan, mut equalities) = (Plan::default(), Equalities::default());
        let open = Request { inputs: &inputs, outputs: &outputs, omitted: request.omitted };
        plan.decide(op, open, &mut Algebra::symbolic(&mut equalities)).ok()?;
        Some(Self { id, arity: request.arity(), kinds, equalities, plan })
    }

    /// Does what [`Plan::remake`] would, or says that it cannot.
    #[inline]
    pub(crate) fn fill<I: Describe, O: Describe>(
        &self,
        op: &BoundOp,
        request: Request<'_, I, O>,
        plan: &mut Plan,
    ) -> bool {
        let (mut kinds, mut sizes) = (self.kinds.iter(), SmallVec::<[Dim; 32]>::new());
        let is_alike = (Some(self.id), self.arity) == (op.outline_id(), request.arity())
            && all_kinds(
                request,
                #[inline(always)]
                |kind, dims| {
                    sizes.extend_from_slice(dims);
                    kinds.next() == Some(&kind)
                },
            );
        let is_filled = is_alike && self.fill_with(&sizes, plan);
        if is_filled {
            plan.answer(op, request);
        }
        is_filled
    }

    fn fill_with(&self, sizes: &[Dim], plan: &mut Plan) -> bool {
        let size_of = |dim: Dim| dim.as_symbol().map_or(dim, |axis| sizes[axis as usize]);
        let are_numbers = sizes.iter().fold(true, |all, size| all & size.as_size().is_some());
        if !are_numbers || self.equalities.0.iter().any(|&[a, b]| size_of(a) != size_of(b)) {
            return false;
        }
        let Plan { kernel, device, kernel_device, mutates, .. } = self.plan;
        (plan.kernel, plan.device, plan.kernel_device, plan.mutates) = (kernel, device, kernel_device, mutates);
        plan.inputs.clone_from(&self.plan.inputs);
        plan.list_lengths.clone_from(&self.plan.list_lengths);
        plan.outputs.clear();
        for open in &self.plan.outputs {
            plan.outputs.push(OutputPlace { spec: None, ..*open });
            if let (Some(open), Some(place)) = (&open.spec, plan.outputs.last_mut()) {
                let spec = place.spec.insert(open.clone());
                spec.shape.iter_mut().for_each(|dim| *dim = size_of(*dim));
                if !place.given {
                    place.key = spec.key();
                }
            }
        }
        true
    }
}

/// Visits each argument's kind and sizes, for as long as `visit` returns true and none is a list.
#[inline(always)]
fn all_kinds<I: Describe, O: Describe>(
    request: Request<'_, I, O>,
    mut visit: impl FnMut(Kind, &[Dim]) -> bool,
) -> bool {
    let kind = |spec: &SpecRef<'_>, in_place| {
        let SpecRef { element, layout, device, .. } = *spec;
        Kind::Tensor { rank: spec.dims.len(), element, layout, device, in_place }
    };
    for input in request.inputs {
        let goes_on = match input {
            Argument::Absent => visit(Kind::Absent, &[]),
            Argument::One(tensor) => {
                let spec = tensor.spec_ref();
                visit(kind(&spec, false), &spec.dims)
            }
            Argument::List(_) => false,
        };
        if !goes_on {
            return false;
        }
    }
    request.outputs.iter().all(|output| match output {
        Output::Skip => visit(Kind::Absent, &[]),
        Output::Allocate => visit(Kind::Allocate, &[]),
        Output::Given(tensor) | Output::InPlace(tensor) => {
            let spec = tensor.spec_ref();
            visit(kind(&spec, matches!(output, Output::InPlace(_))), &spec.dims)
        }
        Output::GivenList(_) => false,
    })
}

impl Symbols for Equalities {
    fn require_equal(&mut self, a: Dim, b: Dim) -> Result<bool> {
        self.0.push([a, b]);
        Ok(true)
    }

    fn apply(&mut self, _: DimOp, _: Dim, _: Dim) -> Result<Dim> {
        Err(error!(Unsupported, "an outline has no arithmetic"))
    }

    fn value(&mut self, _: Dim) -> Result<i64> {
        Err(error!(Unsupported, "an outline has no sizes"))
    }
}
