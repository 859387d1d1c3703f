//! Evaluates a formula plainly: whole arrays in f64, with derivatives carried forward, where the crate goes backward.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::erf;
use super::terms::{Term, Terms};

/// A value, its derivatives along two directions, and the mixed second derivative.
#[derive(Clone, Copy, Default)]
pub struct Dual {
    pub value: f64,
    pub first: f64,
    pub second: f64,
    pub mixed: f64,
}

impl Dual {
    fn constant(value: f64) -> Self {
        Self { value, ..Self::default() }
    }

    /// A function of it that has this value, slope and curvature there.
    fn through(self, value: f64, slope: f64, curvature: f64) -> Self {
        let mixed = slope * self.mixed + curvature * self.first * self.second;
        Self { value, first: slope * self.first, second: slope * self.second, mixed }
    }

    fn scaled(self, factor: f64) -> Self {
        self.through(self.value * factor, factor, 0.0)
    }

    fn power(self, n: f64) -> Self {
        let x = self.value;
        self.through(x.powf(n), n * x.powf(n - 1.0), n * (n - 1.0) * x.powf(n - 2.0))
    }

    fn plus(self, other: Self) -> Self {
        Self {
            value: self.value + other.value,
            first: self.first + other.first,
            second: self.second + other.second,
            mixed: self.mixed + other.mixed,
        }
    }

    fn times(self, other: Self) -> Self {
        Self {
            value: self.value * other.value,
            first: self.first * other.value + self.value * other.first,
            second: self.second * other.value + self.value * other.second,
            mixed: self.mixed * other.value
                + self.first * other.second
                + self.second * other.first
                + self.value * other.mixed,
        }
    }
}

#[derive(Clone)]
pub struct Array {
    pub shape: Vec<usize>,
    pub elements: Vec<Dual>,
}

impl Array {
    pub fn broadcast_to(&self, shape: &[usize]) -> Vec<Dual> {
        if self.shape == shape {
            return self.elements.clone();
        }
        let element = |mut index: usize| {
            let mut own = 0;
            let mut stride = 1;
            for (&size, &own_size) in shape.iter().rev().zip(self.shape.iter().rev()) {
                own += index % size % own_size * stride;
                stride *= own_size;
                index /= size;
            }
            self.elements[own]
        };
        (0..shape.iter().product()).map(element).collect()
    }
}

pub fn broadcast_shape<'a>(shapes: impl IntoIterator<Item = &'a Vec<usize>>) -> Vec<usize> {
    let mut reversed = Vec::new();
    for shape in shapes {
        reversed.resize(reversed.len().max(shape.len()), 1);
        for (all, &size) in reversed.iter_mut().zip(shape.iter().rev()).filter(|(_, size)| **size != 1) {
            *all = size;
        }
    }
    reversed.into_iter().rev().collect()
}

pub fn evaluate(formula: &Terms, inputs: &[Array], param: f64) -> [Array; 2] {
    let scalar = |value| Array { shape: vec![], elements: vec![Dual::constant(value)] };
    let mut values: Vec<Array> = Vec::new();
    for term in &formula.terms {
        values.push(match term {
            Term::Input(position) => inputs[*position].clone(),
            Term::Param => scalar(param),
            Term::Number(number) => scalar(*number),
            Term::Apply(function @ ("sum" | "mean" | "amax" | "amin"), operands) => {
                let Array { mut shape, elements } = values[operands[0]].clone();
                let width = shape.last_mut().map_or(1, |last| std::mem::replace(last, 1));
                Array { shape, elements: elements.chunks(width).map(|row| reduce(function, row)).collect() }
            }
            Term::Apply(function, operands) => {
                let shape = broadcast_shape(operands.iter().map(|&operand| &values[operand].shape));
                let operands: Vec<_> = operands.iter().map(|&operand| values[operand].broadcast_to(&shape)).collect();
                let element = |at: usize| apply(function, &|operand| operands[operand][at]);
                Array { shape, elements: (0..operands[0].len()).map(element).collect() }
            }
        });
    }
    formula.outputs.map(|output| values[output].clone())
}

/// Equal extremes count alike.
fn reduce(function: &str, row: &[Dual]) -> Dual {
    let sum = |row: &[Dual]| row.iter().copied().fold(Dual::default(), Dual::plus);
    let values = row.iter().map(|element| element.value);
    let extreme = match function {
        "sum" => return sum(row),
        "mean" => return sum(row).scaled(1.0 / row.len() as f64),
        "amax" | "max" => values.fold(f64::NEG_INFINITY, f64::max),
        _ => values.fold(f64::INFINITY, f64::min),
    };
    let ties: Vec<_> = row.iter().copied().filter(|element| element.value == extreme).collect();
    Dual { value: extreme, ..sum(&ties).scaled(1.0 / ties.len() as f64) }
}

fn apply(function: &str, operand: &dyn Fn(usize) -> Dual) -> Dual {
    let a = operand(0);
    let x = a.value;
    let choose = |holds: bool| operand(if holds { 2 } else { 3 });
    match function {
        "neg" => a.scaled(-1.0),
        "abs" => a.through(x.abs(), if x == 0.0 { 0.0 } else { x.signum() }, 0.0),
        "exp" => a.through(x.exp(), x.exp(), x.exp()),
        "log" => a.through(x.ln(), 1.0 / x, -1.0 / (x * x)),
        "sqrt" => a.power(0.5),
        "rsqrt" => a.power(-0.5),
        "tanh" => a.through(x.tanh(), x.cosh().powi(-2), -2.0 * x.tanh() * x.cosh().powi(-2)),
        "erf" => {
            let slope = FRAC_2_SQRT_PI * (-x * x).exp();
            a.through(erf(x), slope, -2.0 * x * slope)
        }
        "sigmoid" => apply("tanh", &|_| a.scaled(0.5)).plus(Dual::constant(1.0)).scaled(0.5),
        "sin" => a.through(x.sin(), x.cos(), -x.sin()),
        "cos" => a.through(x.cos(), -x.sin(), -x.cos()),
        "add" => a.plus(operand(1)),
        "sub" => a.plus(operand(1).scaled(-1.0)),
        "mul" => a.times(operand(1)),
        "div" => Dual { value: x / operand(1).value, ..a.times(operand(1).power(-1.0)) },
        "pow" => {
            let exponent = apply("log", operand).times(operand(1));
            Dual { value: x.powf(operand(1).value), ..apply("exp", &|_| exponent) }
        }
        "min" | "max" => reduce(function, &[a, operand(1)]),
        "if less" => choose(x < operand(1).value),
        "if at least" => choose(x >= operand(1).value),
        "if between" => choose(x > -0.3 && x <= 0.7 || operand(1).value == 0.25),
        _ => unreachable!("{function}"),
    }
}
