//! A call in a few words: enough to make it again, to vary it and to shrink it.

use std::{collections::BTreeMap, fmt, str::FromStr};

use anyhow::{Context, Result, ensure};
use opdock_host::{
    Argument, DType, Device, ElementType, TensorSpec, Value,
    manifest::{DeviceKind, KernelSchema, OpSchema},
};
use serde::{Deserialize, Serialize};

use super::fill::{Fill, Floats, Integers};
use crate::{arguments, invent::InputShapes};

/// Of the text that `--case` takes.
const FORMAT_VERSION: u32 = 1;

pub type Params = BTreeMap<String, Value>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    /// Its position in the op's schema. It gives the device, dtypes and formats.
    pub kernel: usize,
    /// For each input.
    pub shapes: Vec<InputShapes>,
    /// For each input.
    pub fills: Vec<Fill>,
    /// Those that are given.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub params: Params,
    /// Decides the elements, and each choice that the trials make.
    pub seed: u32,
}

pub fn device_of(kernel: &KernelSchema) -> Device {
    if kernel.device == DeviceKind::Cpu { Device::Cpu } else { Device::Cuda(0) }
}

pub fn elements(shape: &[usize]) -> usize {
    shape.iter().copied().fold(1, usize::saturating_mul)
}

impl Recipe {
    pub fn specs(&self, op: &OpSchema) -> Vec<Argument<TensorSpec>> {
        let kernel = &op.kernels[self.kernel];
        let specs = op.inputs.iter().zip(&kernel.inputs).zip(&self.shapes).map(|((input, key), shapes)| {
            let device = arguments::device_of(input, device_of(kernel));
            let specs = shapes.iter().map(|shape| TensorSpec::new(shape.iter().copied(), self.element(key.dtype)));
            arguments::argument(input, specs.map(|spec| spec.with_layout(key.layout()).with_device(device)).collect())
        });
        specs.collect()
    }

    /// `dtype`, with a scale if it is quantized.
    pub fn element(&self, dtype: DType) -> ElementType {
        if !dtype.is_quantized() {
            return dtype.into();
        }
        let zero_point = if dtype == DType::QUInt8 { (self.seed % 256) as i32 } else { 0 };
        ElementType::quantized(dtype, 0.05, zero_point).unwrap_or(dtype.into())
    }

    /// In the order of the schema, which is how people know them.
    pub fn ordered_params(&self, op: &OpSchema) -> Vec<(String, Value)> {
        let mut params = Vec::from_iter(self.params.clone());
        params.sort_by_key(|(name, _)| op.param_index(name));
        params
    }

    /// The inputs' types and the params, for people.
    pub fn describe(&self, op: &OpSchema) -> String {
        let specs = self.specs(op);
        let inputs = op.inputs.iter().zip(&specs);
        let inputs =
            inputs.flat_map(|(input, specs)| specs.as_slice().iter().map(|spec| format!("{}: {spec}", input.name)));
        let params = self.ordered_params(op).into_iter().map(|(name, value)| format!("{name}={value}"));
        inputs.chain(params).collect::<Vec<_>>().join("; ")
    }

    /// The elements of its largest input.
    pub fn largest(&self) -> usize {
        self.shapes.iter().flatten().map(|shape| elements(shape)).max().unwrap_or(0)
    }

    pub fn is_wild(&self) -> bool {
        self.fills.iter().filter_map(Fill::integers).any(Integers::is_wild)
    }

    /// False with ties, infinities, NaN or wild indices, on which correct kernels may disagree.
    pub fn is_comparable(&self) -> bool {
        !self.is_wild() && !self.fills.contains(&Fill::Floats(Floats::Special))
    }

    /// Whether finite differences can tell its slopes.
    pub fn is_smooth(&self) -> bool {
        let is_rough = |fill: &Fill| matches!(fill, Fill::Floats(Floats::Repeated | Floats::Large | Floats::Clustered));
        self.is_comparable() && !self.fills.iter().any(is_rough)
    }
}

#[derive(Serialize)]
struct Versioned {
    version: u32,
    #[serde(flatten)]
    recipe: Recipe,
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = serde_json::to_string(&Versioned { version: FORMAT_VERSION, recipe: self.clone() });
        f.write_str(&text.map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Recipe {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        const EXPECTED: &str = "expected a number, or a case as a finding gives it";

        #[derive(Deserialize)]
        struct Preamble {
            version: u32,
        }
        let Preamble { version } = serde_json::from_str(text).context(EXPECTED)?;
        ensure!(version == FORMAT_VERSION, "the case has version {version}; this opdock reads {FORMAT_VERSION}");
        serde_json::from_str(text).context(EXPECTED)
    }
}
