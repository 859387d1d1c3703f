//! Finite differences of a forward op.
//!
//! Each element gets several estimates of its slope: to the left and to the right, with a coarse step and a fine one.
//! They agree where the op is smooth. At a kink, at a jump or in noise they spread, and so widen what is accepted.

use fastrand::Rng;
use opdock_host::{DType, manifest::BackwardSource};

use crate::{
    arguments::{self, Tensors},
    check::{
        Outcome, Progress, Stop,
        call::Call,
        compare::Reference,
        numbers::{self, flatten},
        setup::Setup,
        unless_refused,
    },
};

/// A slope beyond this is too near a pole, or to the largest f16, to be judged.
const STEEPEST: f64 = 1e4;
/// Where an op looks flat, steps grow to this, in case it only rounds coarsely inside.
const LONGEST_STEP: f64 = 0.5;

/// The weighted sum of an op's outputs, whose gradient the backward op should give.
pub struct Objective<'a> {
    /// In the widest floats that the op takes, where differences are least noisy.
    call: Call,
    origin: Option<&'a Call>,
    outputs: Vec<f64>,
    weights: Vec<f64>,
    pub typical_output: f64,
    /// The coarsest float dtype in the call.
    dtype: DType,
}

/// What a backward op gives as the gradient of one input tensor.
pub struct Claim<'a> {
    pub input: usize,
    pub item: usize,
    pub gradient: &'a [f64],
    pub tolerance: f64,
}

/// The range of the estimates of one slope.
pub struct Slope {
    lowest: f64,
    highest: f64,
    /// What the rounding of the outputs could add to any of them.
    noise: f64,
}

impl Slope {
    pub fn middle(&self) -> f64 {
        self.lowest.midpoint(self.highest)
    }

    pub fn doubt(&self) -> f64 {
        2.0 * (self.highest - self.lowest) + self.noise
    }
}

impl<'a> Objective<'a> {
    /// There is none where an output is not finite.
    pub fn new(
        forward: &Reference,
        origin: Option<&'a Call>,
        weights: &Tensors,
        progress: &Progress,
    ) -> Outcome<Option<Self>> {
        let own = all_numbers(&forward.results)?;
        let allowed = |expected: f64| 4.0 * forward.tolerance() * (expected.abs() + numbers::typical(&own));
        let (mut call, mut results) = (forward.call.clone(), forward.results.clone());
        for dtype in [DType::F64, DType::F32] {
            progress.step("for finite differences");
            let wide = forward.call.on_cpu().widened(dtype)?;
            let dtypes = |call: &Call| Vec::from_iter(flatten(&call.inputs).map(|tensor| tensor.dtype()));
            if dtypes(&wide) == dtypes(&call) && wide.device == call.device && origin.is_none() {
                break;
            }
            let Some(wide_results) = unless_refused(run(wide.clone(), origin))? else { continue };
            // The wider kernel stands in only if it computes the same function.
            let theirs = all_numbers(&wide_results)?;
            let limit = allowed(own.iter().fold(0.0, |most, value| value.abs().max(most)));
            if theirs.len() == own.len() && own.iter().zip(&theirs).all(|(ours, theirs)| (ours - theirs).abs() <= limit)
            {
                call = wide;
                results = wide_results;
                break;
            }
        }

        let dtypes = flatten(&call.inputs).chain(flatten(&results)).map(|tensor| tensor.dtype());
        let coarsest = dtypes
            .filter(|dtype| dtype.is_float())
            .max_by(|a, b| numbers::epsilon(*a).total_cmp(&numbers::epsilon(*b)));
        let (outputs, weights) = (all_numbers(&results)?, all_numbers(weights)?);
        let counted: Vec<_> = outputs.iter().zip(&weights).map(|(output, weight)| output * weight).collect();
        let dtype = coarsest.filter(|_| outputs.iter().all(|output| output.is_finite()));
        Ok(dtype.map(|dtype| Self {
            call,
            origin,
            outputs,
            weights,
            typical_output: numbers::typical(&counted),
            dtype,
        }))
    }

    /// A coarse one and a fine one, for numbers up to 1.
    fn steps(&self) -> [f64; 2] {
        let exponents = match self.dtype {
            DType::F64 => [-12, -18],
            DType::F32 => [-8, -11],
            _ => [-3, -5],
        };
        exponents.map(|exponent| 2_f64.powi(exponent))
    }

    /// The position that does most to make a claim miss, if it misses when all of `positions` move.
    pub fn suspect(
        &self,
        claim: &Claim,
        mut positions: &[usize],
        rng: &mut Rng,
        progress: &Progress,
    ) -> Outcome<Option<usize>> {
        let [step, _] = self.steps();
        let values = numbers::spread(&self.call.inputs[claim.input].as_slice()[claim.item])?;
        let mut draw =
            |value: &f64| step * value.abs().max(1.0) * (0.5 + rng.f64()) * if rng.bool() { 1.0 } else { -1.0 };
        let moves = Vec::from_iter(values.iter().map(&mut draw));

        // How much further the objective rises between a step back and a step forth than the claim says.
        let miss = |moved: &[usize]| -> Outcome<Option<f64>> {
            let mut miss = 0.0;
            for sign in [1.0, -1.0] {
                progress.step("for finite differences");
                let mut changed = values.clone();
                moved.iter().for_each(|&at| changed[at] += sign * moves[at]);
                let Some((rounded, outputs)) = self.with_input(claim.input, claim.item, &changed)? else {
                    return Ok(None);
                };
                let rise: f64 = outputs.iter().zip(&self.weights).map(|(output, weight)| output * weight).sum();
                let claimed: f64 = moved.iter().map(|&at| claim.gradient[at] * (rounded[at] - values[at])).sum();
                miss += sign * (rise - claimed);
            }
            Ok(Some(miss))
        };

        let size = positions.iter().map(|&at| (claim.gradient[at] * moves[at]).powi(2)).sum::<f64>().sqrt();
        if !size.is_finite() {
            return Ok(positions.iter().copied().find(|&at| !claim.gradient[at].is_finite()));
        }
        let Some(mut whole) = miss(positions)?.filter(|miss| miss.abs() > claim.tolerance * size) else {
            return Ok(None);
        };
        while positions.len() > 1 {
            let (front, back) = positions.split_at(positions.len() / 2);
            let Some(part) = miss(front)? else { return Ok(None) };
            if part.abs() >= (whole - part).abs() {
                positions = front;
                whole = part;
            } else {
                positions = back;
                whole -= part;
            }
        }
        Ok(positions.first().copied())
    }

    /// There is none if the op refuses a step, or answers it with another shape or with numbers that are not finite.
    pub fn slope(&self, input: usize, item: usize, at: usize, progress: &Progress) -> Outcome<Option<Slope>> {
        let [coarse, fine] = self.steps();
        let mut slope = Slope { lowest: f64::INFINITY, highest: f64::NEG_INFINITY, noise: 0.0 };
        let longer = std::iter::successors(Some(4.0 * coarse), |step| Some(4.0 * step));
        for step in [fine, coarse].into_iter().chain(longer.take_while(|&step| step <= LONGEST_STEP)) {
            if step > coarse && (slope.lowest, slope.highest) != (0.0, 0.0) {
                break;
            }
            for step in [step, -step] {
                progress.step("for finite differences");
                let Some((estimate, noise)) = self.difference(input, item, at, step)? else { return Ok(None) };
                (slope.lowest, slope.highest) = (slope.lowest.min(estimate), slope.highest.max(estimate));
                slope.noise = slope.noise.max(noise);
            }
        }
        Ok(Some(slope))
    }

    /// One estimate of the slope, and its noise.
    fn difference(&self, input: usize, item: usize, at: usize, step: f64) -> Outcome<Option<(f64, f64)>> {
        let mut values = numbers::spread(&self.call.inputs[input].as_slice()[item])?;
        let start = values[at];
        values[at] += step * start.abs().max(1.0);
        let Some((rounded, outputs)) = self.with_input(input, item, &values)? else { return Ok(None) };
        let step = rounded[at] - start;

        let (mut rise, mut changed, mut largest) = (0.0, 0.0, 0.0_f64);
        for ((after, before), weight) in outputs.iter().zip(&self.outputs).zip(&self.weights) {
            rise += weight * (after - before);
            changed += if after == before { 0.0 } else { (weight * before).abs() };
            largest = largest.max((weight * before).abs());
        }
        let (estimate, noise) = (rise / step, numbers::epsilon(self.dtype) * (changed + largest) / step.abs());
        Ok((estimate.abs() <= STEEPEST).then_some((estimate, noise)))
    }

    /// Gives one input tensor these values, and returns them as they were rounded, and then the outputs.
    ///
    /// There is nothing if the op refuses them, or the outputs change their size.
    fn with_input(&self, input: usize, item: usize, values: &[f64]) -> Outcome<Option<(Vec<f64>, Vec<f64>)>> {
        let mut tensors = self.call.inputs[input].clone().into_vec();
        let tensor = &tensors[item];
        tensors[item] = numbers::tensor(tensor.shape(), tensor.element(), tensor.layout(), values)?;
        let rounded = numbers::spread(&tensors[item])?;

        let mut call = self.call.clone();
        call.inputs[input] = arguments::argument(&self.call.schema().inputs[input], tensors);
        let Some(results) = unless_refused(run(call, self.origin))? else { return Ok(None) };
        let outputs = all_numbers(&results)?;
        Ok((outputs.len() == self.outputs.len()).then_some((rounded, outputs)))
    }
}

/// Makes a call whose inputs have changed. Its derived inputs must change with them, so `origin` runs again first.
fn run(mut call: Call, origin: Option<&Call>) -> Outcome<Tensors> {
    let derived: Vec<_> = (0..call.inputs.len()).filter(|&at| call.schema().inputs[at].derived).collect();
    if derived.is_empty() {
        return call.run(Setup::PLAIN);
    }
    let unknown = || Stop::Refused("no forward op gives its derived input".into());
    let mut origin = Call { device: call.device, ..origin.ok_or_else(unknown)?.clone() };
    let (_, wiring) = origin.op.backward_op()?;
    for (source, input) in wiring.sources.iter().zip(&call.inputs) {
        if let BackwardSource::Input(at) = *source {
            origin.inputs[at] = input.clone();
        }
    }
    let results = origin.run(Setup::PLAIN)?;
    for at in derived {
        let BackwardSource::Output(output) = wiring.sources[at] else { return Err(unknown()) };
        call.inputs[at] = results[output].clone();
    }
    call.run(Setup::PLAIN)
}

fn all_numbers(tensors: &Tensors) -> Outcome<Vec<f64>> {
    Ok(flatten(tensors).map(|tensor| numbers::spread(tensor)).collect::<Result<Vec<_>, _>>()?.concat())
}
