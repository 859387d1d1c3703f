//! Asks `opdock.testing` what the user's reference function makes of a call.
//!
//! Each side sends a line of JSON, and then the numbers of the tensors that it lists, as f64 in this machine's byte order.
//! A pair of fp4 numbers travels as its byte, so that its tensor keeps its shape.

use std::{
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
};

use anyhow::{Context, Result};
use opdock_cli::scalar;
use opdock_host::{DType, Layout, Tensor};
use serde::Deserialize;
use serde_json::{Map, json};

use super::{
    compare::Reference,
    numbers::{self, flatten},
};
use crate::arguments::{self, Tensors, result_schemas};

const PROTOCOL_VERSION: u32 = 1;

pub struct Oracle(BufReader<UnixStream>);

pub enum Answer {
    /// Those at the positions in `skipped` are empty. `tolerance` is the user's own.
    Results {
        results: Tensors,
        skipped: Vec<usize>,
        tolerance: Option<f64>,
    },
    /// The reference does not cover this call.
    Skipped,
    Failed(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply {
    /// For each result that the reference gives, the shape of each of its tensors.
    Results {
        shapes: Vec<Option<Vec<Vec<usize>>>>,
        tolerance: Option<f64>,
    },
    Skipped,
    Failed(String),
}

impl Oracle {
    pub fn connect(socket: &Path) -> Result<Self> {
        Ok(Self(BufReader::new(UnixStream::connect(socket).context("cannot reach the reference")?)))
    }

    pub fn ask(&mut self, reference: &Reference) -> Result<Answer> {
        self.send(reference)?;
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        let (shapes, tolerance) = match serde_json::from_str(&line).context("the reference gave no answer")? {
            Reply::Results { shapes, tolerance } => (shapes, tolerance),
            Reply::Skipped => return Ok(Answer::Skipped),
            Reply::Failed(message) => return Ok(Answer::Failed(message)),
        };
        let skipped = (0..shapes.len()).filter(|&at| shapes[at].is_none()).collect();
        let mut results = Vec::new();
        for ((schema, ours), shapes) in result_schemas(reference.call.schema()).zip(&reference.results).zip(shapes) {
            let pairs = ours.as_slice().iter().zip(shapes.unwrap_or_default());
            let tensors = pairs.map(|(ours, shape)| self.receive(ours, &shape));
            results.push(arguments::argument(schema, tensors.collect::<Result<_>>()?));
        }
        Ok(Answer::Results { results, skipped, tolerance })
    }

    fn send(&mut self, Reference { call, results, .. }: &Reference) -> Result<()> {
        let describe = |tensor: &Tensor| {
            let quantization = tensor.element().quantization().map(|own| (own.scale, own.zero_point));
            json!({"shape": tensor.shape(), "dtype": tensor.dtype().storage(), "quantization": quantization})
        };
        let [inputs, results] = [&call.inputs, results].map(|side| {
            Vec::from_iter(side.iter().map(|tensors| Vec::from_iter(tensors.as_slice().iter().map(describe))))
        });
        let params = call.schema().params.iter().map(|param| (param.name.clone(), json!(call.param(&param.name))));
        let request = json!({"version": PROTOCOL_VERSION, "inputs": inputs, "params": Map::from_iter(params), "results": results});

        let mut message = format!("{request}\n").into_bytes();
        for tensor in flatten(&call.inputs) {
            let numbers = match tensor.dtype() {
                DType::F4E2M1x2 => tensor.bytes()?.iter().map(|&byte| byte.into()).collect(),
                _ => numbers::spread(tensor)?,
            };
            message.extend_from_slice(bytemuck::cast_slice(&numbers));
        }
        Ok(self.0.get_ref().write_all(&message)?)
    }

    /// One of the reference's tensors, rounded to the dtype of ours.
    fn receive(&mut self, ours: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let parts = if scalar::is_complex(ours.dtype()) { 2 } else { 1 };
        let mut numbers = vec![0.0; shape.iter().product::<usize>() * parts];
        self.0.read_exact(bytemuck::cast_slice_mut(&mut numbers))?;
        if ours.dtype() == DType::F4E2M1x2 {
            let mut packed = Tensor::zeros(shape, ours.element())?;
            packed.bytes_mut()?.iter_mut().zip(numbers).for_each(|(byte, number)| *byte = number as u8);
            return Ok(packed);
        }
        numbers::tensor(shape, ours.element(), Layout::Dense, &numbers)
    }
}
