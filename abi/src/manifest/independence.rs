//! The axes along which an op is independent, so that a framework can batch it and shard it.

use super::{ArgSchema, Axis, Expr, Hook, Invalid, OpSchema, Pattern, require};
use crate::MAX_RANK;

const ELLIPSIS: &str = "...";

/// Where one independent axis is in each argument of a call. All tensors of a list have it in the same place.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub struct IndependentAxis {
    /// For each input, the axis. One with none is needed whole by each piece of the call.
    pub inputs: Vec<Option<usize>>,
    /// For each output, the axis. One with none is the sum of the pieces'.
    pub outputs: Vec<Option<usize>>,
}

/// An op's [`independent`](OpSchema::independent) axes, resolved against its patterns. Only dense tensors can be cut.
///
/// Its methods take `ranks`, with the rank of each input that is present, and `axis`, the value of the op's
/// [`dependent_axis`](OpSchema::dependent_axis) param.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Independence {
    names: Vec<String>,
    inputs: Vec<Pattern>,
    outputs: Vec<Pattern>,
    has_dependent_axis: bool,
    ranks_are_free: bool,
    broadcasts: Option<usize>,
    /// For each output, the input whose shape it has.
    followed: Vec<Option<usize>>,
}

impl Independence {
    /// Fails if the op's declarations contradict each other, which in a manifest that was read they do not.
    pub fn new(op: &OpSchema) -> Result<Self, Invalid> {
        let mut inputs = Vec::new();
        for input in &op.inputs {
            inputs.push(pattern_of(input, op, &inputs, None)?);
        }
        let unsaid = inputs.first().filter(|_| !op.hooks.contains(&Hook::Shape));
        let outputs = op.outputs.iter().map(|output| pattern_of(output, op, &inputs, unsaid));
        let outputs = outputs.collect::<Result<Vec<_>, _>>()?;

        let mut args = op.inputs.iter().chain(&op.outputs).zip(inputs.iter().chain(&outputs));
        let ranks_are_free = args.all(|(arg, pattern)| arg.rank.is_none() || !pattern.has_ellipsis());
        let (names, has_dependent_axis) = (op.independent.clone(), op.dependent_axis.is_some());
        let broadcasts = op.broadcasts.map(|dependent| dependent as usize);
        let followed = op.outputs.iter().map(|output| op.input_index(output.shape_of.as_deref()?)).collect();
        let independence = Self { names, inputs, outputs, has_dependent_axis, ranks_are_free, broadcasts, followed };
        for name in &independence.names {
            independence.check(op, name).map_err(|error| error.within(format_args!("independent along `{name}`")))?;
        }
        independence.check_dependent_axis(op)?;
        check_broadcasting(op)?;
        Ok(independence)
    }

    /// Each axis along which a call can be cut into pieces.
    pub fn axes(&self, ranks: &[Option<usize>], axis: Option<i64>) -> Vec<IndependentAxis> {
        let spare = self.ellipsis_rank(ranks);
        let mut axes = Vec::new();
        for name in self.names.iter().filter(|name| self.is_given(name, ranks)) {
            if name != ELLIPSIS {
                axes.push(self.locate(name, spare.unwrap_or(0), 0));
            } else if let Some(spare) = spare {
                let steps = (0..spare).filter(|&step| self.is_free(step, spare, axis));
                axes.extend(steps.map(|step| self.locate(name, spare, step)));
            }
        }
        axes
    }

    /// The same for an op that [`broadcasts`](OpSchema::broadcasts). `are_ones` says, for each axis of each input that is
    /// present, whether its size is 1. An input is needed whole along such an axis.
    pub fn broadcast_axes(&self, are_ones: &[Option<Vec<bool>>]) -> Vec<IndependentAxis> {
        let rank = are_ones.iter().flatten().map(Vec::len).max().unwrap_or(0);
        let locate = |axis: usize| {
            let own = |are_ones: &Vec<bool>| (axis + are_ones.len()).checked_sub(rank).filter(|&own| !are_ones[own]);
            let inputs: Vec<_> = are_ones.iter().map(|are_ones| own(are_ones.as_ref()?)).collect();
            let outputs =
                self.followed.iter().map(|followed| followed.map_or(Some(axis), |input| *inputs.get(input)?));
            IndependentAxis { outputs: outputs.collect(), inputs }
        };
        let count = self.broadcasts.map_or(0, |dependent| rank.saturating_sub(dependent));
        (0..count).map(locate).filter(|axis| axis.inputs.iter().any(Option::is_some)).collect()
    }

    /// Where one more axis can be put, so that a single call serves a batch of calls with these ranks. The `dependent_axis`
    /// param must then have the value that comes with it.
    pub fn new_axis(&self, ranks: &[Option<usize>], axis: Option<i64>) -> Option<(IndependentAxis, Option<i64>)> {
        let is_declared = self.ranks_are_free && self.names.iter().any(|name| name == ELLIPSIS);
        let spare = self.ellipsis_rank(ranks).filter(|_| is_declared)?;
        let mut moved = None;
        if self.has_dependent_axis {
            moved = Some(resolve(axis?, spare)? as i64 + 1);
        }
        Some((self.locate(ELLIPSIS, spare + 1, 0), moved))
    }

    fn is_free(&self, step: usize, spare: usize, axis: Option<i64>) -> bool {
        !self.has_dependent_axis || axis.and_then(|axis| resolve(axis, spare)).is_some_and(|own| own != step)
    }

    fn is_given(&self, name: &str, ranks: &[Option<usize>]) -> bool {
        self.inputs.iter().zip(ranks).any(|(pattern, rank)| rank.is_some() && place(pattern, name).is_some())
    }

    /// How many axes `...` stands for, if the inputs tell and agree.
    fn ellipsis_rank(&self, ranks: &[Option<usize>]) -> Option<usize> {
        let telling = self.inputs.iter().zip(ranks).filter(|(pattern, _)| pattern.has_ellipsis());
        let mut spares = telling.filter_map(|(pattern, rank)| rank.map(|rank| rank.checked_sub(pattern.min_rank())));
        let first = spares.next()?;
        first.filter(|_| spares.all(|spare| spare == first))
    }

    /// The axis `step` places after the start of `name`, where `...` has `spare` axes.
    fn locate(&self, name: &str, spare: usize, step: usize) -> IndependentAxis {
        let position = |pattern: &Pattern| {
            let before = &pattern.axes()[..place(pattern, name)?];
            Some(before.iter().map(|axis| if *axis == Axis::Ellipsis { spare } else { 1 }).sum::<usize>() + step)
        };
        IndependentAxis {
            inputs: self.inputs.iter().map(position).collect(),
            outputs: self.outputs.iter().map(position).collect(),
        }
    }

    fn check(&self, op: &OpSchema, name: &str) -> Result<(), Invalid> {
        require!(op.param_index(name).is_none(), "that is a param, which would not change with the pieces");
        require!(self.inputs.iter().any(|pattern| place(pattern, name).is_some()), "no input has that axis");
        for (arg, pattern) in op.inputs.iter().chain(&op.outputs).zip(self.inputs.iter().chain(&self.outputs)) {
            let uses = pattern.names().into_iter().filter(|own| *own == name).count();
            let is_plain = uses == 0 || uses == 1 && place(pattern, name).is_some();
            require!(is_plain, "`{}` has it twice, or computes with it", arg.name);
        }
        for (input, pattern) in op.inputs.iter().zip(&self.inputs) {
            require!(!input.mutated || place(pattern, name).is_some(), "the mutated `{}` lacks that axis", input.name);
        }
        for (output, pattern) in op.outputs.iter().zip(&self.outputs) {
            let is_joined = output.summed || place(pattern, name).is_some();
            require!(is_joined, "`{}` lacks that axis, and is not `summed`", output.name);
            require!(!pattern.axes().contains(&Axis::Any), "the size of `{}` depends on the data", output.name);
        }
        Ok(())
    }

    fn check_dependent_axis(&self, op: &OpSchema) -> Result<(), Invalid> {
        let Some(name) = &op.dependent_axis else { return Ok(()) };
        let param = op.param_index(name).map(|position| &op.params[position]);
        let is_integer = param.is_some_and(|param| param.ty.integer_range().is_some() && !param.list);
        require!(is_integer, "its `dependent_axis` is `{name}`, which is no integer param");
        let mut patterns = self.inputs.iter().chain(&self.outputs);
        let is_unambiguous = patterns.all(|pattern| !pattern.has_ellipsis() || pattern.min_rank() == 0);
        require!(is_unambiguous, "it has a `dependent_axis`, so `...` must be the whole of a pattern");
        Ok(())
    }
}

/// A framework adds axes to such an op's arguments and cuts them, which a pattern or a rank might not survive.
fn check_broadcasting(op: &OpSchema) -> Result<(), Invalid> {
    let Some(dependent) = op.broadcasts else { return Ok(()) };
    require!(dependent as usize <= MAX_RANK, "it `broadcasts` but for {dependent} axes; the limit is {MAX_RANK}");
    require!(op.independent.is_empty(), "it `broadcasts`, so it can have no other independent axes");
    for arg in op.inputs.iter().chain(&op.outputs) {
        let is_plain = arg.shape.is_none() && arg.rank.is_none() && !arg.list && !arg.mutated;
        require!(is_plain, "it `broadcasts`, so `{}` can have no pattern or rank, and be no list or mutated", arg.name);
    }
    Ok(())
}

/// The pattern that an argument declares, or has through `shape_of`, or else `unsaid`, or else `[...]`.
fn pattern_of(
    arg: &ArgSchema,
    op: &OpSchema,
    inputs: &[Pattern],
    unsaid: Option<&Pattern>,
) -> Result<Pattern, Invalid> {
    let followed = arg.shape_of.as_deref().and_then(|name| inputs.get(op.input_index(name)?));
    match (&arg.shape, followed.or(unsaid)) {
        (Some(own), _) => own.parse(),
        (None, Some(other)) => Ok(other.clone()),
        (None, None) => "[...]".parse(),
    }
}

/// The place in a pattern that is just this name.
fn place(pattern: &Pattern, name: &str) -> Option<usize> {
    pattern.axes().iter().position(|axis| match axis {
        Axis::Ellipsis => name == ELLIPSIS,
        Axis::Size(Expr::Name(own)) => own == name,
        _ => false,
    })
}

fn resolve(axis: i64, rank: usize) -> Option<usize> {
    usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok().filter(|&axis| axis < rank)
}
