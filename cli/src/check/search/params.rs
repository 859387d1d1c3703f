//! Values for an op's params: within their ranges, and often related to the inputs' shapes.

use fastrand::Rng;
use opdock_host::{
    Device, Value,
    manifest::{KernelSchema, OpSchema, ParamSchema, ParamType},
};

use super::shapes::Shapes;

/// A declared bound beyond this is not tried, since it may be a size or a count of steps.
const LARGEST_BOUND: f64 = 1024.0;
/// Proposals for one param, before a value that its declaration names is taken.
const PROPOSALS: usize = 8;

/// What the params should go with.
pub struct Hints<'a> {
    pub kernel: &'a KernelSchema,
    pub device: Device,
    pub shapes: &'a Shapes,
    /// Picks the value of the first choice.
    pub turn: usize,
}

pub fn propose(op: &OpSchema, hints: &Hints, rng: &mut Rng) -> Vec<(String, Value)> {
    let first_choice = op.params.iter().find(|param| param.ty == ParamType::Choice);
    // With many params, only proposals that leave most of them alone stand a chance.
    let boldness = rng.f64().sqrt();
    let mut params = Vec::new();
    for param in &op.params {
        let value = match hints.shapes.named.get(&param.name) {
            Some(&size) => Some(size.into()),
            None if Some(param) == first_choice && !param.list => {
                Some(param.choices[hints.turn % param.choices.len()].as_str().into())
            }
            None if !param.is_required() && rng.f64() > boldness => None,
            None => {
                let mut proposals =
                    (0..PROPOSALS).map(|_| if param.list { list(param, hints, rng) } else { item(param, hints, rng) });
                proposals.find_map(|value| param.accept(value).ok()).or_else(|| declared(param))
            }
        };
        params.extend(value.map(|value| (param.name.clone(), value)));
    }
    params
}

fn declared(param: &ParamSchema) -> Option<Value> {
    let bound = param.min.clone().or(param.max.clone());
    param.default.clone().or(bound.map(|bound| if param.list { Value::List(vec![bound]) } else { bound }))
}

impl Hints<'_> {
    /// Mostly that of the first input.
    fn some_shape(&self, rng: &mut Rng) -> &[usize] {
        let shapes: Vec<_> = self.shapes.inputs.iter().flatten().collect();
        let chosen = if rng.usize(..4) > 0 { shapes.first().copied() } else { rng.choice(shapes) };
        chosen.unwrap_or(&self.shapes.spare)
    }

    fn some_size(&self, rng: &mut Rng) -> usize {
        let shape = self.some_shape(rng);
        rng.choice(shape).copied().unwrap_or(1)
    }
}

fn item(param: &ParamSchema, hints: &Hints, rng: &mut Rng) -> Value {
    let bounds = [&param.min, &param.max].into_iter().flatten();
    let bounds: Vec<_> =
        bounds.filter(|bound| bound.as_float().is_some_and(|bound| bound.abs() <= LARGEST_BOUND)).collect();
    if let Some(&bound) = rng.choice(&bounds).filter(|_| rng.usize(..6) == 0) {
        return bound.clone();
    }
    match param.ty {
        ParamType::Bool => rng.bool().into(),
        ParamType::F32 | ParamType::F64 => float(param, rng).into(),
        ParamType::Scalar if rng.bool() => float(param, rng).into(),
        ParamType::String => ["", "a", "two words", "größe"][rng.usize(..4)].into(),
        ParamType::Choice => param.choices[rng.usize(..param.choices.len())].as_str().into(),
        ParamType::DType => {
            let KernelSchema { inputs, outputs, .. } = hints.kernel;
            let keys = if outputs.is_empty() || rng.usize(..4) == 0 { inputs } else { outputs };
            rng.choice(keys).map(|key| key.dtype.storage()).unwrap_or_default().into()
        }
        ParamType::Device => hints.device.into(),
        _ => Value::Int(integer(param, hints, rng)),
    }
}

/// An axis, a size, a count of groups, or a small number.
fn integer(param: &ParamSchema, hints: &Hints, rng: &mut Rng) -> i128 {
    let (rank, size) = (hints.some_shape(rng).len().max(1) as i128, hints.some_size(rng));
    let divisors: Vec<_> = (1..=size.min(64)).filter(|divisor| size % divisor == 0).collect();
    match rng.usize(..8) {
        0..=2 => rng.i128(-rank..rank),
        3 => size as i128,
        4 => rng.choice(divisors).unwrap_or(1) as i128,
        5 => param.min.as_ref().and_then(Value::as_int).filter(|&min| min > 0).unwrap_or(0) + rng.i128(0..=8),
        _ => rng.i128(1..=3),
    }
}

/// With three digits at most, so that a finding is easy to read.
fn float(param: &ParamSchema, rng: &mut Rng) -> f64 {
    let bound = |bound: &Option<Value>| bound.as_ref().and_then(Value::as_float).filter(|bound| bound.abs() < 1e12);
    let fraction = f64::from(rng.u8(1..100)) / 100.0;
    let value = match (bound(&param.min), bound(&param.max), bound(&param.default)) {
        (Some(min), Some(max), _) if max - min <= LARGEST_BOUND => min + fraction * (max - min),
        (_, _, Some(default)) if default != 0.0 && rng.bool() => default * 4.0 * fraction,
        (Some(min), ..) if min >= 0.0 => min + 2.0 * fraction,
        (_, Some(max), _) if max <= 0.0 => max - 2.0 * fraction,
        _ => fraction * [1.0, 1.0, 3.0, -2.0][rng.usize(..4)],
    };
    format!("{value:.2e}").parse().unwrap_or(value)
}

/// A list of integers is often a shape, some axes, the pieces of an axis, or a number or two for each axis.
fn list(param: &ParamSchema, hints: &Hints, rng: &mut Rng) -> Value {
    let mut shape = hints.some_shape(rng).to_vec();
    let kind = if param.ty.integer_range().is_some() { rng.usize(..8) } else { usize::MAX };
    match kind {
        0 | 1 => {
            let size = hints.some_size(rng);
            let mut cuts: Vec<_> = (0..rng.usize(..3)).map(|_| rng.usize(..=size)).chain([0, size]).collect();
            cuts.sort_unstable();
            cuts.windows(2).map(|pair| pair[1] - pair[0]).collect::<Vec<_>>().into()
        }
        2 | 3 => {
            if kind == 3 {
                rng.shuffle(&mut shape);
            }
            shape.into()
        }
        4 | 5 => {
            let mut axes: Vec<_> = (0..shape.len()).collect();
            rng.shuffle(&mut axes);
            axes.truncate(if kind == 4 { shape.len() } else { rng.usize(..=shape.len()) });
            axes.into()
        }
        _ => {
            let usual = param.default.as_ref().and_then(Value::as_list).map_or(2, <[_]>::len);
            let lengths = [usual, usual, shape.len(), 2 * shape.len(), hints.some_size(rng).min(64), rng.usize(..4)];
            let length = lengths[rng.usize(..lengths.len())];
            Value::List(
                (0..length).map(|_| if kind == 6 { rng.i64(1..=3).into() } else { item(param, hints, rng) }).collect(),
            )
        }
    }
}
