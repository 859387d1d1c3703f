//! Calls the example ops by name, on tensors that live on the device.

use std::collections::BTreeMap;
use std::sync::Mutex;

use opdock_host::{Argument, DType, Plugin, Tensor, Value, bf16, f16};

use super::{noise, on_gpu};

pub fn floats(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    // Not the round numbers of `noise` alone, whose sums and products need no rounding.
    let data = noise(shape.iter().product(), seed).into_iter().map(|value| value * 0.731);
    match dtype {
        DType::F64 => on_gpu(shape, &data.collect::<Vec<_>>()),
        DType::F32 => on_gpu(shape, &data.map(|value| value as f32).collect::<Vec<_>>()),
        DType::F16 => on_gpu(shape, &data.map(f16::from_f64).collect::<Vec<_>>()),
        _ => on_gpu(shape, &data.map(bf16::from_f64).collect::<Vec<_>>()),
    }
}

/// A CSR matrix of f32 with this many entries in each row. Together they use every column, if they are enough.
pub fn scattered(shape @ [rows, columns]: [usize; 2], in_row: usize) -> Tensor {
    let offsets: Vec<_> = (0..=rows).map(|row| (row * in_row) as i32).collect();
    let used: Vec<_> = (0..rows * in_row).map(|entry| (entry * 7919 % columns) as i32).collect();
    Tensor::csr(
        shape,
        on_gpu(&[rows + 1], &offsets),
        on_gpu(&[used.len()], &used),
        floats(DType::F32, &[used.len()], 1),
    )
    .unwrap()
}

/// Calls `plugin::op`, and gives what it wrote: its outputs, and then its mutated inputs.
pub fn written_by(name: &str, params: &[(&str, Value)], inputs: Vec<Tensor>) -> Vec<Tensor> {
    static LOADED: Mutex<BTreeMap<String, Plugin>> = Mutex::new(BTreeMap::new());
    let (package, op) = name.split_once("::").unwrap();
    let op = LOADED.lock().unwrap().entry(package.into()).or_insert_with(|| opdock_tests::plugin(package)).op(op);
    let op = op.unwrap().bind(params.iter().cloned()).unwrap();

    let declared = &op.schema().inputs;
    let mut inputs: Vec<_> = inputs.into_iter().map(Argument::One).collect();
    let borrowed = declared.iter().zip(&mut inputs);
    let mut borrowed: Vec<_> =
        borrowed.map(|(it, input)| if it.mutated { input.mutated() } else { Argument::input(input).into() }).collect();
    let mut written = op.call_mut(&mut borrowed).unwrap().into_vec();
    let mutated = declared.iter().zip(&inputs).filter(|(it, _)| it.mutated);
    written.extend(mutated.flat_map(|(_, input)| input.as_slice()).cloned());
    written
}
