//! Makes a call in two pieces along an independent axis, as a framework that shards it would.

use std::ops::Range;

use anyhow::Result;
use fastrand::Rng;
use opdock_host::{
    Argument, Layout, Tensor,
    manifest::{Axis, Expr, Independence, IndependentAxis},
};

use super::{
    Outcome,
    call::Call,
    compare::Reference,
    numbers::{self, flatten},
    setup::Setup,
};
use crate::{
    arguments::{self, Tensors},
    invent,
};

/// An independent axis of one call.
pub struct Cut {
    axis: IndependentAxis,
    size: usize,
    /// For people, such as "axis 1 of `x`".
    pub place: String,
    /// As the op declares it.
    pub name: String,
}

impl Cut {
    /// Each way to cut this call in two.
    pub fn all(reference: &Reference) -> Result<Vec<Self>> {
        let (call, schema) = (&reference.call, reference.call.schema());
        let param = schema.dependent_axis.as_deref().and_then(|name| call.param(name)?.as_int()?.try_into().ok());
        let ranks: Vec<_> = call.inputs.iter().map(|input| Some(input.as_slice().first()?.shape().len())).collect();
        let axes = Independence::new(schema)?.axes(&ranks, param);
        let cuts = axes.into_iter().chain(broadcast_axes(call)?).filter_map(|axis| {
            let inputs = schema.inputs.iter().zip(&call.inputs).zip(&axis.inputs);
            let mut cut =
                inputs.filter_map(|((input, tensors), at)| Some((input, tensors.as_slice().first()?, (*at)?)));
            let (input, tensor, at) = cut.next()?;
            let is_dense = |tensor: &Tensor| tensor.layout() == Layout::Dense;
            let can_be_cut = is_dense(tensor) && cut.all(|(_, tensor, _)| is_dense(tensor));
            let (size, place) = (tensor.shape()[at], format!("axis {at} of `{}`", input.name));
            let pattern = invent::pattern(input).ok()?;
            let name = match pattern.as_ref().map(|pattern| invent::axes_at_rank(pattern, tensor.shape().len())[at]) {
                Some(Axis::Size(Expr::Name(name))) => name.clone(),
                _ => "...".into(),
            };
            let applies = can_be_cut && size >= 2 && flatten(&reference.results).all(is_dense);
            applies.then_some(Self { axis, size, place, name })
        });
        Ok(cuts.collect())
    }

    /// Whether the pieces' results are added, which rounds.
    pub fn adds(&self) -> bool {
        self.axis.outputs.contains(&None)
    }

    /// The results of both pieces, joined. It is a refusal if the op refuses a piece, or the two do not fit together.
    pub fn run(&self, call: &Call, rng: &mut Rng) -> Outcome<Tensors> {
        let run = |range: Range<usize>| {
            let piece = call.map_inputs(|input, tensor| match self.axis.inputs[input] {
                Some(axis) => narrow(&tensor, axis, range.clone()),
                None => Ok(tensor),
            });
            piece?.run(Setup::PLAIN)
        };
        let middle = if rng.bool() { self.size / 2 } else { rng.usize(1..self.size) };
        let (front, back) = (run(0..middle)?, run(middle..self.size)?);

        let mutated = call.schema().mutated_inputs().map(|(input, _)| self.axis.inputs[input]);
        let axes = self.axis.outputs.iter().copied().chain(mutated);
        let join_all = |((schema, axis), (front, back)): (_, (&Argument<Tensor>, &Argument<Tensor>))| {
            let pairs = front.as_slice().iter().zip(back.as_slice());
            let tensors = pairs.map(|(front, back)| join(front, back, axis)).collect::<Result<Vec<_>>>();
            tensors.map(|tensors| arguments::argument(schema, tensors))
        };
        let results = arguments::result_schemas(call.schema()).zip(axes).zip(front.iter().zip(&back));
        Ok(results.map(join_all).collect::<Result<_>>()?)
    }
}

/// The independent axes of an op that says that it broadcasts.
pub fn broadcast_axes(call: &Call) -> Result<Vec<IndependentAxis>> {
    let are_ones = |tensor: &Tensor| tensor.shape().iter().map(|&size| size == 1).collect();
    let are_ones = Vec::from_iter(call.inputs.iter().map(|input| input.as_slice().first().map(are_ones)));
    Ok(Independence::new(call.schema())?.broadcast_axes(&are_ones))
}

/// The bytes of each run of a contiguous tensor that starts at `axis`, and the length of one step along it.
fn blocks(tensor: &Tensor, axis: usize) -> Result<(Vec<&[u8]>, usize)> {
    let (bytes, shape) = (tensor.bytes()?, tensor.shape());
    let step = shape[axis + 1..].iter().product::<usize>() * tensor.dtype().size();
    let (count, length) = (shape[..axis].iter().product(), shape[axis] * step);
    Ok(((0..count).map(|block: usize| &bytes[block * length..][..length]).collect(), step))
}

/// A tensor like `model`, but for its size along `axis`.
fn assemble<'a>(model: &Tensor, axis: usize, size: usize, parts: impl Iterator<Item = &'a [u8]>) -> Result<Tensor> {
    let mut shape = model.shape().to_vec();
    shape[axis] = size;
    let mut tensor = Tensor::zeros(&shape, model.element())?;
    tensor.bytes_mut()?.copy_from_slice(&parts.collect::<Vec<_>>().concat());
    Ok(tensor)
}

fn narrow(tensor: &Tensor, axis: usize, range: Range<usize>) -> Result<Tensor> {
    anyhow::ensure!(tensor.shape().get(axis) >= Some(&range.end), "the inputs differ along an independent axis");
    let (blocks, step) = blocks(tensor, axis)?;
    assemble(tensor, axis, range.len(), blocks.into_iter().map(|block| &block[range.start * step..range.end * step]))
}

/// The first slice of a dense tensor along an axis, `count` times.
pub fn repeated(tensor: &Tensor, axis: usize, count: usize) -> Result<Tensor> {
    let (blocks, step) = blocks(tensor, axis)?;
    assemble(tensor, axis, count, blocks.into_iter().flat_map(|block| std::iter::repeat_n(&block[..step], count)))
}

/// A dense tensor, back to front along an axis.
pub fn reversed(tensor: &Tensor, axis: usize) -> Result<Tensor> {
    anyhow::ensure!(tensor.layout() == Layout::Dense, "a sparse tensor cannot be reversed");
    let (blocks, step) = blocks(tensor, axis)?;
    assemble(tensor, axis, tensor.shape()[axis], blocks.into_iter().flat_map(|block| block.rchunks(step.max(1))))
}

/// Joins two results along an axis, or with none adds them.
fn join(front: &Tensor, back: &Tensor, axis: Option<usize>) -> Result<Tensor> {
    let others = |tensor: &Tensor| {
        let sizes = tensor.shape().iter().enumerate().map(|(at, &size)| (Some(at) != axis).then_some(size));
        (tensor.element(), sizes.collect::<Vec<_>>())
    };
    anyhow::ensure!(
        others(front) == others(back) && axis < Some(front.shape().len()),
        "the results of the pieces do not fit together"
    );
    let Some(axis) = axis else {
        let sums: Vec<_> = numbers::stored(front)?.iter().zip(numbers::stored(back)?).map(|(a, b)| a + b).collect();
        return numbers::tensor(front.shape(), front.element(), Layout::Dense, &sums);
    };
    let parts = blocks(front, axis)?.0.into_iter().zip(blocks(back, axis)?.0).flat_map(<[_; 2]>::from);
    assemble(front, axis, front.shape()[axis] + back.shape()[axis], parts)
}
