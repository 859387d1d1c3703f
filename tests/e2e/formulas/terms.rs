//! Random formulas of three inputs, one param and two outputs.

use opdock_formula::prelude::*;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Multiples of 1/64 from -2 to 2. Every dtype holds them, and some are equal.
    pub fn values(&mut self, count: usize) -> Vec<f64> {
        (0..count).map(|_| self.below(256) as f64 / 64.0 - 2.0).collect()
    }
}

/// A function's name, and the positions of earlier terms as its operands.
#[derive(Clone, Debug)]
pub enum Term {
    Input(usize),
    Param,
    Number(f64),
    Apply(&'static str, Vec<usize>),
}

#[derive(Clone, Debug)]
pub struct Terms {
    pub terms: Vec<Term>,
    pub outputs: [usize; 2],
}

impl Terms {
    pub fn random(random: &mut Random) -> Self {
        let mut formula =
            Self { terms: vec![Term::Input(0), Term::Input(1), Term::Input(2), Term::Param], outputs: [0; 2] };
        let mut results = vec![3, 2, 1, 0];
        for _ in 0..=random.below(9) {
            // Mostly the latest result, so that little of the formula is dead.
            let a = if random.below(4) > 0 { results[results.len() - 1] } else { random.pick(&results) };
            let b = random.pick(&results);
            let c = random.pick(&results);
            results.push(formula.step(random, a, b, c));
        }
        formula.outputs = [results[results.len() - 1], random.pick(&results[3..])];
        formula
    }

    fn add(&mut self, term: Term) -> usize {
        self.terms.push(term);
        self.terms.len() - 1
    }

    fn apply(&mut self, function: &'static str, operands: &[usize]) -> usize {
        self.add(Term::Apply(function, operands.to_vec()))
    }

    fn with_number(&mut self, function: &'static str, a: usize, number: f64) -> usize {
        let number = self.add(Term::Number(number));
        self.apply(function, &[a, number])
    }

    fn positive(&mut self, a: usize) -> usize {
        let magnitude = self.apply("abs", &[a]);
        self.with_number("add", magnitude, 0.5)
    }

    /// Keeps every operand in its function's domain, and results of a modest size.
    fn step(&mut self, random: &mut Random, a: usize, b: usize, c: usize) -> usize {
        match random.below(14) {
            0 | 1 => self.apply(random.pick(&["neg", "abs", "tanh", "erf", "sigmoid", "sin", "cos"]), &[a]),
            2..=5 => self.apply(random.pick(&["add", "sub", "mul", "mul", "min", "max"]), &[a, b]),
            6 => {
                let positive = self.positive(a);
                self.apply(random.pick(&["log", "sqrt", "rsqrt"]), &[positive])
            }
            7 => {
                let positive = self.positive(b);
                self.apply("div", &[a, positive])
            }
            8 => {
                let bounded = self.apply("sin", &[a]);
                let base = self.positive(b);
                match random.below(3) {
                    0 => self.apply("exp", &[bounded]),
                    1 => self.apply("pow", &[base, bounded]),
                    _ => self.with_number("pow", base, random.pick(&[0.0, 2.0, 3.0, 0.5, -0.5, -1.0, -2.0, 1.5])),
                }
            }
            9 => self.apply(random.pick(&["if less", "if at least", "if between"]), &[b, c, a, c]),
            10 | 11 => self.apply(random.pick(&["mean", "amax", "amin"]), &[a]),
            12 => {
                let sum = self.apply("sum", &[a]);
                self.with_number("mul", sum, 1.0 / 256.0)
            }
            _ => {
                // A softmax, a log-sum-exp, and one in which the maximum does not cancel.
                let largest = self.apply("amax", &[a]);
                let shifted = self.apply("sub", &[a, largest]);
                let weights = self.apply("exp", &[shifted]);
                let total = self.apply("sum", &[weights]);
                let log = self.apply("log", &[total]);
                match random.below(4) {
                    0 => self.apply("add", &[log, largest]),
                    1 => log,
                    _ => self.apply("div", &[weights, total]),
                }
            }
        }
    }

    pub fn formula(&self, inputs: [Expr; 3], param: f64) -> [Expr; 2] {
        let mut values: Vec<Expr> = Vec::new();
        for term in &self.terms {
            values.push(match term {
                Term::Input(position) => inputs[*position],
                Term::Param => param.into(),
                Term::Number(number) => (*number).into(),
                Term::Apply(function, operands) => {
                    apply(function, &operands.iter().map(|&operand| values[operand]).collect::<Vec<_>>())
                }
            });
        }
        self.outputs.map(|output| values[output])
    }
}

pub fn apply(function: &str, operands: &[Expr]) -> Expr {
    match (function, operands) {
        ("neg", &[a]) => -a,
        ("abs", &[a]) => a.abs(),
        ("exp", &[a]) => a.exp(),
        ("log", &[a]) => a.log(),
        ("sqrt", &[a]) => a.sqrt(),
        ("rsqrt", &[a]) => a.rsqrt(),
        ("tanh", &[a]) => a.tanh(),
        ("erf", &[a]) => a.erf(),
        ("sigmoid", &[a]) => a.sigmoid(),
        ("sin", &[a]) => a.sin(),
        ("cos", &[a]) => a.cos(),
        ("sum", &[a]) => a.sum(),
        ("mean", &[a]) => a.mean(),
        ("amax", &[a]) => a.amax(),
        ("amin", &[a]) => a.amin(),
        ("add", &[a, b]) => a + b,
        ("sub", &[a, b]) => a - b,
        ("mul", &[a, b]) => a * b,
        ("div", &[a, b]) => a / b,
        ("pow", &[a, b]) => a.pow(b),
        ("min", &[a, b]) => a.min(b),
        ("max", &[a, b]) => a.max(b),
        ("if less", &[a, b, then, otherwise]) => a.lt(b).select(then, otherwise),
        ("if at least", &[a, b, then, otherwise]) => a.ge(b).select(then, otherwise),
        ("if between", &[a, b, then, otherwise]) => (a.gt(-0.3) & a.le(0.7) | !b.ne(0.25)).select(then, otherwise),
        _ => unreachable!("{function}"),
    }
}
