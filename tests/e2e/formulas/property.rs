//! Random formulas, on random shapes and strides, against a plain evaluation: results and two orders of gradients.

use opdock_formula::prelude::*;
use opdock_host::{Argument, BoundOp, CallOptions, Host, Output, Plugin, Tensor};
use opdock_tests::quick_or;

use super::reference::{Array, Dual, broadcast_shape, evaluate};
use super::terms::{Random, Terms};
use super::{numbers, rounded};

opdock_sdk::plugin!(name = "random", export = false);
opdock_sdk::register!(all);

params! {
    struct Knob { k: f64 = DEFAULT }
}

const DEFAULT: f64 = 0.375;

/// Rows that share a tile or a warp, that take several, that need shared memory or are split, and groups of many parts.
const SHAPES: &[&[usize]] = &[
    &[],
    &[5],
    &[3, 1],
    &[0, 4],
    &[4, 7],
    &[2, 3, 16],
    &[3, 2, 40],
    &[2, 3, 2, 5],
    &[70, 33],
    &[2, 150, 8],
    &[5, 77],
    &[3, 600],
    &[66, 136],
    &[2, 1031],
    &[3, 4200],
    &[2, 4201],
    &[4500, 2],
    &[2, 16_500],
];

fn count() -> u64 {
    quick_or(60, 600)
}

/// Every third has arguments of one shape and no params, so that its backward op may take outputs for inputs.
fn is_plain(seed: u64) -> bool {
    seed.is_multiple_of(3)
}

fn declare(seed: u64) -> CustomOp {
    let terms = Terms::random(&mut Random(seed));
    let arg = |name| if is_plain(seed) { Arg::new(name).like("x0") } else { Arg::new(name) };
    let op = CustomOp::new(&format!("f{seed}")).input(Arg::new("x0")).input(arg("x1")).input(arg("x2"));
    let op = op.output(arg("y0")).output(arg("y1"));
    if is_plain(seed) {
        op.formula(FLOATS, move |a: Expr, b: Expr, c: Expr| terms.formula([a, b, c], DEFAULT))
    } else {
        op.formula(FLOATS, move |a: Expr, b: Expr, c: Expr, p: &Knob| terms.formula([a, b, c], p.k))
    }
}

fn all() -> CustomOp {
    (1..count()).map(declare).fold(declare(0), CustomOp::companion)
}

/// A tensor's values, and the same somewhere in a larger buffer on the device.
struct Placed {
    shape: Vec<usize>,
    values: Vec<f64>,
    buffer: Tensor,
    strides: Vec<isize>,
    offset: usize,
}

struct Case<'a> {
    plugin: &'a Plugin,
    seed: u64,
    random: Random,
    device: Device,
    dtype: DType,
    param: f64,
    /// Whether its tensors lie in any way, or start this many elements into their buffers.
    start: Option<usize>,
}

impl Case<'_> {
    fn place(&mut self, shape: &[usize], values: Vec<f64>) -> Placed {
        let mut order: Vec<usize> = (0..shape.len()).rev().collect();
        let mut offset = self.start.unwrap_or_else(|| self.random.below(3));
        let manner = if self.start.is_some() { 0 } else { self.random.below(5) };
        if manner == 1 {
            order.reverse();
        }
        let mut strides = vec![0; shape.len()];
        let mut length = 1;
        for axis in order {
            strides[axis] = length as isize;
            length *= shape[axis].max(1) + if manner == 2 { 8 } else { 0 };
        }
        let mut buffer = vec![f64::NAN; offset + length];
        if let Some(&size) = shape.first().filter(|&&size| manner == 3 && size > 0) {
            offset += (size - 1) * strides[0] as usize;
            strides[0] *= -1;
        }
        for (mut index, &value) in values.iter().enumerate() {
            let mut at = offset as isize;
            for (&size, stride) in shape.iter().zip(&strides).rev() {
                at += (index % size) as isize * stride;
                index /= size;
            }
            buffer[at as usize] = value;
        }
        let buffer = rounded(&[buffer.len()], &buffer, self.dtype).to_device(self.device).unwrap();
        Placed { shape: shape.to_vec(), values, buffer, strides, offset }
    }

    fn noise(&mut self, shape: &[usize]) -> Placed {
        let values = self.random.values(shape.iter().product());
        self.place(shape, values)
    }

    fn bind(&self, suffix: &str) -> BoundOp {
        let op = self.plugin.op(&format!("f{}{suffix}", self.seed)).unwrap();
        if is_plain(self.seed) { op.bind([]) } else { op.bind([("k", self.param.into())]) }.unwrap()
    }

    /// Gives an op those of the named tensors that it takes, and returns its outputs by name.
    fn call(&mut self, suffix: &str, tensors: &[(String, &Placed)], skipped: &str) -> Vec<(String, Placed)> {
        let op = self.bind(suffix);
        let view = |name: &String| {
            let (_, placed) = tensors.iter().find(|(own, _)| own == name)?;
            Some(placed.buffer.strided(&placed.shape, &placed.strides, placed.offset).unwrap())
        };
        let views: Vec<_> = op.schema().inputs.iter().map(|input| view(&input.name)).collect();
        let inputs: Vec<Argument<_>> = views.iter().map(|view| view.as_ref().into()).collect();
        let names = op.schema().outputs.iter().map(|output| output.name.clone());
        let mut requests: Vec<_> =
            names.clone().map(|name| if name == skipped { Output::Skip } else { Output::Allocate }).collect();
        let outputs = op.call_with(&inputs, &mut requests, &CallOptions::new()).unwrap().into_vec();
        let outputs = outputs.iter().map(|output| self.place(output.shape(), numbers(output)));
        names.filter(|name| name != skipped).zip(outputs).collect()
    }

    fn input_shape(&mut self, whole: &[usize]) -> Vec<usize> {
        if is_plain(self.seed) || self.random.below(2) == 0 {
            return whole.to_vec();
        }
        let dropped = self.random.below(whole.len() + 1).saturating_sub(self.random.below(2));
        whole[dropped..].iter().map(|&size| if self.random.below(3) == 0 { 1 } else { size }).collect()
    }

    /// `scale` is the size of the terms that made the result.
    #[track_caller]
    fn assert_close(&self, actual: f64, expected: f64, scale: f64, what: &dyn Fn() -> String) {
        let tolerance = match self.dtype {
            DType::F64 => 1e-9,
            DType::F32 => 2e-4,
            DType::F16 => 4e-3,
            _ => 3e-2,
        };
        let is_close = (actual - expected).abs() <= tolerance * (scale + expected.abs());
        assert!(is_close, "{} is {actual}, not {expected}", what());
    }

    fn run(&mut self) {
        let terms = Terms::random(&mut Random(self.seed));
        let mut whole = self.random.pick(SHAPES);
        // Inputs of one shape must have a last axis, if the formula reduces over it.
        if whole.is_empty() && self.bind("").schema().inputs[0].shape.as_deref() == Some("[..., d]") {
            whole = &[1];
        }
        let shapes = [(); 3].map(|()| self.input_shape(whole));
        let context = format!("seed {}, {} {shapes:?}, {terms:?}", self.seed, self.dtype);
        let inputs = shapes.each_ref().map(|shape| self.noise(shape));
        let mut tensors = named("x", &inputs);
        let outputs = self.call("", &tensors, "");
        let grad_outputs = [0, 1].map(|at| self.noise(&outputs[at].1.shape));
        tensors.extend(outputs.iter().map(|(name, output)| (name.clone(), output)));
        tensors.extend(named("grad_y", &grad_outputs));

        // One gradient may be left out, so that it has no gradient of its own either.
        let skipped = self.random.below(6);
        let gradients = self.call("_backward", &tensors, &format!("grad_x{skipped}"));
        let directions = shapes.each_ref().map(|shape| self.noise(shape));
        tensors.extend(
            named("d_grad_x", &directions).into_iter().filter(|(name, _)| *name != format!("d_grad_x{skipped}")),
        );
        let seconds = self.call("_double_backward", &tensors, "");

        // What comes back for a saved output reaches the inputs through the backward op, as it does in a framework.
        let zeros = [0, 1].map(|at| self.place(&outputs[at].1.shape, vec![0.0; outputs[at].1.values.len()]));
        tensors.retain(|(name, _)| !name.starts_with("grad_y"));
        tensors.extend(
            (0..2).map(|at| (format!("grad_y{at}"), find(&seconds, &format!("d_y{at}")).unwrap_or(&zeros[at]))),
        );
        let saves_outputs = seconds.iter().any(|(name, _)| name.starts_with("d_y"));
        let indirect = if saves_outputs { self.call("_backward", &tensors, "") } else { Vec::new() };

        // The first direction is the double backward op's. The second probes one input's gradients: all at once, or one.
        for (input, is_dense) in [(0, true), (1, true), (2, true), (self.random.below(3), false)] {
            let mut probe = self.random.values(inputs[input].values.len());
            if !is_dense {
                let chosen = self.random.below(probe.len().max(1));
                (0..).zip(&mut probe).for_each(|(at, weight)| *weight = if at == chosen { 1.0 } else { 0.0 });
            }
            let array = |own: usize| {
                let element = |(at, &value): (usize, &f64)| Dual {
                    value,
                    first: if own == skipped { 0.0 } else { directions[own].values[at] },
                    second: if own == input { probe[at] } else { 0.0 },
                    mixed: 0.0,
                };
                Array {
                    shape: shapes[own].clone(),
                    elements: inputs[own].values.iter().enumerate().map(element).collect(),
                }
            };
            let results = evaluate(&terms, &[0, 1, 2].map(array), self.param);

            let mut first = Total::default();
            let mut second = Total::default();
            for (at, result) in results.iter().enumerate() {
                let (name, output) = &outputs[at];
                let mut shape = broadcast_shape(&shapes);
                if output.shape != shape && result.shape.last().is_none_or(|&last| last == 1) {
                    shape.last_mut().into_iter().for_each(|last| *last = 1);
                }
                assert_eq!(output.shape, shape, "{context}");
                let expected = result.broadcast_to(&shape);
                for (element, weight) in expected.iter().zip(&grad_outputs[at].values) {
                    first.add(element.second * weight);
                    second.add(element.mixed * weight);
                }
                let changes = &find(&seconds, &format!("d_grad_{name}")).unwrap().values;
                let largest = expected.iter().map(|element| element.first.abs()).fold(1.0, f64::max);
                for (index, element) in expected.iter().enumerate().filter(|_| input == 0) {
                    self.assert_close(output.values[index], element.value, 1.0, &|| {
                        format!("{context}: {name}[{index}]")
                    });
                    self.assert_close(changes[index], element.first, largest, &|| {
                        format!("{context}: d_grad_{name}[{index}]")
                    });
                }
            }

            let gradient = format!("grad_x{input}");
            let orders = [
                (first, vec![find(&gradients, &gradient)], input != skipped),
                (second, vec![find(&seconds, &format!("d_x{input}")), find(&indirect, &gradient)], true),
            ];
            for (order, (expected, shares, _)) in (1..).zip(orders).filter(|(_, (.., is_computed))| *is_computed) {
                let mut actual = Total::default();
                for share in shares.into_iter().flatten() {
                    assert_eq!(share.shape, shapes[input], "{context}");
                    share.values.iter().zip(&probe).for_each(|(value, weight)| actual.add(value * weight));
                }
                let scale = 1.0 + actual.squares.sqrt() + expected.squares.sqrt();
                self.assert_close(actual.sum, expected.sum, scale, &|| format!("{context}: order {order} of x{input}"));
            }
        }
    }
}

#[derive(Default)]
struct Total {
    sum: f64,
    squares: f64,
}

impl Total {
    fn add(&mut self, term: f64) {
        self.sum += term;
        self.squares += term * term;
    }
}

fn named<'a>(prefix: &str, tensors: &'a [Placed]) -> Vec<(String, &'a Placed)> {
    tensors.iter().enumerate().map(|(at, tensor)| (format!("{prefix}{at}"), tensor)).collect()
}

fn find<'a>(tensors: &'a [(String, Placed)], name: &str) -> Option<&'a Placed> {
    tensors.iter().find(|(own, _)| own == name).map(|(_, tensor)| tensor)
}

/// Tries each formula in f64, which shows any fault of logic, and in one other dtype.
pub fn check_on(device: Device) {
    let plugin = Host::new().link(PLUGIN).unwrap();
    for seed in 0..count() {
        let mut random = Random(!seed);
        for dtype in [DType::F64, random.pick(&[DType::F32, DType::F16, DType::BF16])] {
            let param = if is_plain(seed) { DEFAULT } else { random.pick(&[DEFAULT, 1.0, -0.75]) };
            let start = random.pick(&[Some(0), Some(0), Some(1), None, None]);
            let random = Random(random.below(1 << 32) as u64);
            Case { plugin: &plugin, seed, random, device, dtype, param, start }.run();
        }
    }
}

#[test]
fn random_formulas_agree_with_a_plain_evaluation() {
    check_on(Device::Cpu);
}
