//! What is known of a valid call before anything is invented: a declared example, or the user's files.

use std::collections::BTreeMap;

use anyhow::Result;
use fastrand::Rng;
use opdock_cli::scalar::is_inexact;
use opdock_host::{
    DType, Value,
    manifest::{Axis, ExampleInput, ExampleSchema, Expr, OpSchema},
};
use serde::{Deserialize, Serialize};

use super::{Sizes, axes_at_rank, pattern};
use crate::arguments::{Tensors, are_whole, has_tensors};

/// The shape of each tensor of an input. An absent input has none.
pub type InputShapes = Vec<Vec<usize>>;

pub struct Start {
    /// The named sizes that it gives, by themselves or through a shape.
    pub named: BTreeMap<String, usize>,
    /// What `...` stands for, if a shape tells.
    pub ellipsis: Option<Vec<usize>>,
    pub params: Vec<(String, Value)>,
    /// For each input, its shapes if they are known.
    pub shapes: Vec<Option<InputShapes>>,
    /// For each input, its numbers if they are declared.
    pub numbers: Vec<Option<Declared>>,
}

/// The numbers that an example gives an input.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Declared {
    Values(Vec<Value>),
    Range(f64, f64),
}

impl Declared {
    fn of(input: &ExampleInput) -> Option<Self> {
        match &input.range {
            Some([low, high]) => Some(Self::Range(low.as_float()?, high.as_float()?)),
            None => (!input.values.is_empty()).then(|| Self::Values(input.values.clone())),
        }
    }

    /// The number at a row-major position.
    pub fn number(&self, position: usize, dtype: DType, rng: &mut Rng) -> f64 {
        match self {
            Self::Values(values) => values.get(position % values.len().max(1)).and_then(Value::as_float).unwrap_or(0.0),
            Self::Range(low, high) if is_inexact(dtype) => low + rng.f64() * (high - low),
            Self::Range(low, high) => (low + rng.f64() * (high - low)).floor(),
        }
    }
}

impl Start {
    pub fn of_example(op: &OpSchema, example: &ExampleSchema) -> Result<Self> {
        let declared = |name: &str| example.inputs.iter().find(|(own, _)| own == name).map(|(_, input)| input);
        let shapes = op.inputs.iter().map(|input| declared(&input.name)?.shapes.clone()).collect();
        let mut start = Self::of_shapes(op, shapes, example.params.clone())?;
        start.named.extend(example.sizes.iter().cloned());
        start.numbers = op.inputs.iter().map(|input| Declared::of(declared(&input.name)?)).collect();
        Ok(start)
    }

    /// If no required input is missing, the optional ones that are missing are meant to be absent.
    pub fn of_files(op: &OpSchema, files: &Tensors, params: Vec<(String, Value)>) -> Result<Self> {
        let is_whole = are_whole(op, files);
        let shapes = files.iter().map(|tensors| {
            let shapes = tensors.as_slice().iter().map(|tensor| tensor.shape().to_vec());
            (is_whole || has_tensors(tensors)).then(|| shapes.collect())
        });
        Self::of_shapes(op, shapes.collect(), params)
    }

    fn of_shapes(op: &OpSchema, shapes: Vec<Option<InputShapes>>, params: Vec<(String, Value)>) -> Result<Self> {
        let sizes = params.iter().filter_map(|(name, value)| Some((name.clone(), value.as_int()?.try_into().ok()?)));
        let mut named: BTreeMap<_, _> = sizes.collect();
        let mut ellipsis = None;
        for (input, shapes) in op.inputs.iter().zip(&shapes) {
            let Some(shape) = shapes.iter().flatten().next() else { continue };
            let Some(pattern) = pattern(input)? else {
                ellipsis.get_or_insert_with(|| shape.clone());
                continue;
            };
            let mut spare = Vec::new();
            for (axis, &size) in axes_at_rank(&pattern, shape.len()).into_iter().zip(shape) {
                match axis {
                    Axis::Size(Expr::Name(name)) => _ = named.entry(name.clone()).or_insert(size),
                    Axis::Ellipsis => spare.push(size),
                    _ => {}
                }
            }
            if pattern.has_ellipsis() {
                ellipsis = Some(spare);
            }
        }
        Ok(Self { named, ellipsis, params, numbers: vec![None; shapes.len()], shapes })
    }

    /// Puts its sizes in the place of invented ones.
    pub fn impose_on(&self, sizes: &mut Sizes) {
        sizes.named.extend(self.named.clone());
        if let Some(ellipsis) = &self.ellipsis {
            sizes.ellipsis.clone_from(ellipsis);
        }
    }
}
