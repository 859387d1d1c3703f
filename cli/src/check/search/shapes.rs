//! Shapes for an op's inputs: by their patterns, and by guessing where those leave sizes open.

use std::{collections::BTreeMap, ops::RangeInclusive};

use anyhow::Result;
use fastrand::Rng;
use opdock_host::manifest::{ArgSchema, Axis, OpSchema};

use crate::invent::{self, InputShapes, Sizes, Start};

/// How large the tensors of a case are.
pub struct Scale {
    /// Of `...`, and of an input that declares no shape.
    ranks: RangeInclusive<usize>,
    /// The range of most sizes.
    sizes: RangeInclusive<usize>,
    /// Sizes that each stand in some place.
    pub notable: &'static [usize],
    /// Large enough to be slow, or to be shared among threads.
    pub is_large: bool,
}

const fn small(ranks: RangeInclusive<usize>, sizes: RangeInclusive<usize>, notable: &'static [usize]) -> Scale {
    Scale { ranks, sizes, notable, is_large: false }
}

const fn large(ranks: RangeInclusive<usize>, sizes: RangeInclusive<usize>, notable: &'static [usize]) -> Scale {
    Scale { ranks, sizes, notable, is_large: true }
}

/// Small, but with no size of 1, which would pass an op's checks by chance.
pub const MODEST: &Scale = &small(1..=3, 2..=4, &[]);

/// Sizes on and just past the widths of vectors and tiles.
pub const SCALES: &[Scale] = &[
    small(1..=2, 1..=2, &[]),
    small(0..=0, 1..=1, &[]),
    small(1..=2, 2..=3, &[]),
    small(1..=3, 1..=3, &[0]),
    small(1..=3, 0..=2, &[0]),
    small(2..=4, 1..=4, &[]),
    small(1..=3, 2..=7, &[]),
    small(1..=2, 4..=4, &[8]),
    small(1..=5, 1..=3, &[9]),
    small(1..=3, 1..=3, &[17]),
    small(1..=2, 8..=8, &[16, 32]),
    small(2..=3, 1..=3, &[13, 35]),
    small(1..=3, 1..=4, &[67]),
    small(1..=2, 1..=4, &[128]),
    small(1..=2, 1..=3, &[259]),
    large(1..=2, 1..=4, &[1024]),
    large(2..=3, 1..=3, &[67, 70, 75]),
    large(1..=2, 1..=3, &[4096]),
    large(2..=2, 1..=2, &[263, 271]),
    large(2..=2, 1..=2, &[4099, 19]),
    large(1..=2, 1..=2, &[16_387]),
    large(1..=2, 1..=1, &[65_549]),
];

pub struct Shapes {
    /// For each input, the shape of each of its tensors. An absent input has none.
    pub inputs: Vec<InputShapes>,
    /// The named sizes, some of which are params.
    pub named: BTreeMap<String, usize>,
    /// A shape of this scale, which serves an op with no inputs.
    pub spare: Vec<usize>,
}

pub fn propose(op: &OpSchema, scale: &Scale, rng: &mut Rng) -> Result<Shapes> {
    let sizes = sizes(op, scale, rng)?;
    with_sizes(op, sizes, scale, rng)
}

/// The shapes of a start. Inputs that it leaves open are `as_declared`, which means present, or else guessed.
pub fn complete(op: &OpSchema, start: &Start, scale: &Scale, as_declared: bool, rng: &mut Rng) -> Result<Shapes> {
    let mut sizes = sizes(op, scale, rng)?;
    start.impose_on(&mut sizes);
    sizes.make_whole(op, &Vec::from_iter(start.named.keys().map(String::as_str)))?;
    let declared = sizes.shapes(op)?;
    let mut shapes = with_sizes(op, sizes, scale, rng)?;
    for (at, (known, declared)) in start.shapes.iter().zip(declared).enumerate() {
        let source = op.inputs[at].shape_of.as_deref().and_then(|name| op.input_index(name));
        shapes.inputs[at] = match (known, source.and_then(|source| shapes.inputs[source].first())) {
            (Some(known), _) => known.clone(),
            (None, Some(shape)) if !op.inputs[at].list => vec![shape.clone()],
            _ if as_declared => vec![declared],
            _ => continue,
        };
    }
    Ok(shapes)
}

fn with_sizes(op: &OpSchema, sizes: Sizes, scale: &Scale, rng: &mut Rng) -> Result<Shapes> {
    let declared = sizes.shapes(op)?;
    let pool: Vec<_> = declared.iter().flatten().copied().chain([1, sizes.other]).collect();
    let list_length = rng.usize(1..=3);

    let mut inputs: Vec<InputShapes> = Vec::new();
    for (input, mut shape) in op.inputs.iter().zip(declared) {
        let count = match input {
            ArgSchema { optional: true, .. } if rng.usize(..3) == 0 => 0,
            ArgSchema { list: true, .. } => list_length,
            _ => 1,
        };
        let source =
            input.shape_of.as_deref().and_then(|name| op.input_index(name)).filter(|&at| !inputs[at].is_empty());
        if let Some(at) = source {
            inputs.push((0..count).map(|item| inputs[at][if op.inputs[at].list { item } else { 0 }].clone()).collect());
            continue;
        }
        if input.shape.is_none() && !inputs.is_empty() {
            shape = related(shape, input.rank.is_some(), &pool, rng);
        }
        // The items of a list, or inputs with a `?`, may differ in an axis.
        let axis =
            rng.choice(open_axes(input, shape.len())?).filter(|_| (input.list || input.shape.is_some()) && rng.bool());
        let item = |item| {
            let mut shape = shape.clone();
            if let Some(axis) = axis.filter(|_| item > 0 || !inputs.is_empty()) {
                shape[axis] = rng.usize(scale.sizes.clone());
            }
            shape
        };
        inputs.push((0..count).map(item).collect());
    }
    Ok(Shapes { inputs, named: sizes.named, spare: sizes.ellipsis })
}

/// Sizes among which the scale's notable ones stand, if they can.
fn sizes(op: &OpSchema, scale: &Scale, rng: &mut Rng) -> Result<Sizes> {
    let mut draw = || rng.usize(scale.sizes.clone());
    let named = invent::size_names(op)?.into_iter().map(|name| (name, draw())).collect();
    let mut sizes = Sizes { named, other: draw(), ellipsis: Vec::new() };
    sizes.ellipsis = (0..rng.usize(scale.ranks.clone())).map(|_| rng.usize(scale.sizes.clone())).collect();

    let mut places: Vec<_> = (0..=sizes.named.len() + sizes.ellipsis.len()).collect();
    rng.shuffle(&mut places);
    for &size in scale.notable {
        while let Some(place) = places.pop() {
            let mut tried = sizes.clone();
            let mut listed = tried.named.values_mut().chain(&mut tried.ellipsis);
            *listed.nth(place).unwrap_or(&mut tried.other) = size;
            let shapes = if op.inputs.is_empty() { vec![tried.ellipsis.clone()] } else { tried.shapes(op)? };
            if shapes.concat().contains(&size) {
                sizes = tried;
                break;
            }
        }
    }

    for (name, size) in &mut sizes.named {
        let Some(param) = op.param_index(name).map(|at| &op.params[at]) else { continue };
        if param.accept((*size).into()).is_err() {
            let allowed = [&param.default, &param.min, &param.max].into_iter().flatten();
            *size = allowed.filter_map(|value| value.as_int()?.try_into().ok()).next().unwrap_or(*size);
        }
    }
    sizes.make_whole(op, &[])?;
    Ok(sizes)
}

/// What a later input with no pattern often is: like the first, but for one axis; a part of it; or all its own.
fn related(mut shape: Vec<usize>, has_rank: bool, pool: &[usize], rng: &mut Rng) -> Vec<usize> {
    let from_pool = |rng: &mut Rng| pool[rng.usize(..pool.len())];
    match rng.usize(..if has_rank { 6 } else { 8 }) {
        0 | 1 => {}
        2..=4 => {
            if let Some(axis) = rng.choice(0..shape.len()) {
                shape[axis] = from_pool(rng);
            }
        }
        5 => shape.fill_with(|| from_pool(rng)),
        6 => drop(shape.drain(..rng.usize(..=shape.len()))),
        _ => shape = (0..rng.usize(..=shape.len() + 1)).map(|_| from_pool(rng)).collect(),
    }
    shape
}

/// The axes whose size the input's pattern, if it has one, leaves free.
fn open_axes(input: &ArgSchema, rank: usize) -> Result<Vec<usize>> {
    let Some(pattern) = invent::pattern(input)? else {
        return Ok((0..rank).collect());
    };
    let axes = invent::axes_at_rank(&pattern, rank).into_iter().enumerate();
    Ok(axes.filter(|(_, axis)| **axis == Axis::Any).map(|(at, _)| at).collect())
}
