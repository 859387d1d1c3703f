//! Typical calls of an op, from which `opdock check` and `opdock bench` start.

use serde::{Deserialize, Serialize};

use super::{ArgSchema, Invalid, OpSchema, Pattern, is_default, require};
use crate::{MAX_RANK, Value};

/// A typical call, for any of the op's kernels. What it leaves out is invented.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ExampleSchema {
    /// Sizes, by their names in the inputs' patterns.
    #[serde(with = "by_name", skip_serializing_if = "Vec::is_empty")]
    pub sizes: Vec<(String, usize)>,
    /// The values of params.
    #[serde(with = "by_name", skip_serializing_if = "Vec::is_empty")]
    pub params: Vec<(String, Value)>,
    /// What it says about single inputs.
    #[serde(with = "by_name", skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<(String, ExampleInput)>,
}

/// One input of an [`ExampleSchema`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ExampleInput {
    /// The shape of its tensor, or of each one in a list. With no shape in it, the input is absent.
    #[serde(skip_serializing_if = "is_default")]
    pub shapes: Option<Vec<Vec<usize>>>,
    /// Its numbers in row-major order, which repeat until the tensor is full.
    #[serde(skip_serializing_if = "is_default")]
    pub values: Vec<Value>,
    /// Its numbers are random, from the first of these up to, but not including, the second.
    #[serde(skip_serializing_if = "is_default")]
    pub range: Option<[Value; 2]>,
}

impl ExampleSchema {
    /// The op's own declarations must have been validated.
    pub(super) fn validate(&self, op: &OpSchema) -> Result<(), Invalid> {
        let patterns = op.inputs.iter().filter_map(|input| input.shape.as_deref());
        let patterns = patterns.map(str::parse).collect::<Result<Vec<Pattern>, _>>()?;
        let names: Vec<_> = patterns.iter().flat_map(Pattern::names).collect();
        for (name, _) in &self.sizes {
            require!(names.contains(&name.as_str()), "no input's pattern has the size `{name}`");
            require!(op.param_index(name).is_none(), "`{name}` is a param, so give it as one");
        }
        for (name, value) in &self.params {
            let at = op.param_index(name).ok_or_else(|| Invalid::new(format!("there is no param `{name}`")))?;
            op.params[at].accept(value.clone()).map_err(|error| error.within(format_args!("param `{name}`")))?;
        }
        for (name, input) in &self.inputs {
            let at = op.input_index(name).ok_or_else(|| Invalid::new(format!("there is no input `{name}`")))?;
            input.validate(&op.inputs[at]).map_err(|error| error.within(format_args!("input `{name}`")))?;
        }
        Ok(())
    }
}

impl ExampleInput {
    fn validate(&self, input: &ArgSchema) -> Result<(), Invalid> {
        if let Some(shapes) = &self.shapes {
            require!(input.optional || !shapes.is_empty(), "it is required, so it cannot be absent");
            require!(input.list || shapes.len() <= 1, "it is no list, so it has one shape");
            require!(shapes.iter().all(|shape| shape.len() <= MAX_RANK), "a shape has over {MAX_RANK} axes");
        }
        require!(self.values.iter().all(|value| value.as_float().is_some()), "its values must be numbers");
        if let Some([low, high]) = &self.range {
            require!(self.values.is_empty(), "it has both values and a range");
            let width = high.as_float().zip(low.as_float()).map(|(high, low)| high - low);
            let is_sound = width.is_some_and(|width| width > 0.0 && width.is_finite());
            require!(is_sound, "its range must be two finite numbers, the lower one first");
        }
        Ok(())
    }
}

/// Pairs as a JSON object. They are no map in memory, since that would add a map's code to every plugin.
mod by_name {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<T: Serialize, S: Serializer>(pairs: &[(String, T)], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(pairs.iter().map(|(name, value)| (name, value)))
    }

    pub fn deserialize<'de, T, D>(deserializer: D) -> Result<Vec<(String, T)>, D::Error>
    where
        T: Deserialize<'de>,
        D: Deserializer<'de>,
    {
        Ok(BTreeMap::deserialize(deserializer)?.into_iter().collect())
    }
}
