//! Compares a backward op with finite differences of its forward op.
//!
//! Each element gets several estimates of its slope: to the left and to the right, with a coarse step and a fine one.
//! They agree where the op is smooth. At a kink, at a jump or in noise they spread, and so widen what is accepted.

use fastrand::Rng;
use opdock_host::{
    DType, Layout, Tensor,
    manifest::{BackwardSource, BackwardWiring},
};

use super::{
    Fault, Outcome, Progress, Stop,
    call::{Call, Setup},
    compare::Reference,
    numbers::{self, flatten},
    unless_refused,
};
use crate::{
    arguments::{self, Tensors},
    preview,
};

/// The least relative tolerance, which allows for a kernel's approximations.
const TOLERANCE: f64 = 1e-3;
/// A slope beyond this is too near a pole, or to the largest f16, to be judged.
const STEEPEST: f64 = 1e4;
/// Where an op looks flat, steps grow to this, in case it only rounds coarsely inside.
const LONGEST_STEP: f64 = 0.5;

/// The call of a backward op that follows a forward call.
pub struct Backward {
    pub call: Call,
    wiring: BackwardWiring,
    /// The gradients of the forward outputs, which are random.
    weights: Tensors,
}

impl Backward {
    pub fn after(forward: &Reference, rng: &mut Rng) -> Outcome<Self> {
        let (op, wiring) = forward.call.op.backward_op()?;
        let mut weights = Vec::new();
        for (at, output) in forward.results.iter().enumerate() {
            let counts = wiring.sources.contains(&BackwardSource::Gradient(at));
            weights.push(output.clone().try_map(|tensor| {
                let mut values = numbers::spread(&tensor)?;
                for value in &mut values {
                    let is_there = tensor.layout() == Layout::Dense || *value != 0.0;
                    let weight = (0.25 + rng.f64()) * if rng.bool() { 1.0 } else { -1.0 };
                    *value = if counts && is_there && tensor.dtype().is_float() { weight } else { 0.0 };
                }
                numbers::tensor(tensor.shape(), tensor.element(), tensor.layout(), &values)
            })?);
        }
        // By the time that a host calls the backward op, a mutated input has its new value.
        let (schema, mut inputs) = (forward.call.schema(), forward.call.inputs.clone());
        for ((at, _), new) in schema.mutated_inputs().zip(&forward.results[schema.outputs.len()..]) {
            inputs[at] = new.clone();
        }
        let inputs = wiring.arguments(&inputs, &forward.results, &weights);
        let params = op.schema().params.iter().zip(&wiring.params).filter_map(|(param, &source)| {
            Some((param.name.clone(), forward.call.param(&schema.params[source].name)?.clone()))
        });
        let call = Call { params: params.collect(), inputs, device: forward.call.device, op };
        Ok(Self { call, wiring, weights })
    }

    /// Leaves out one of the gradients that it may go without, as a framework does for an output that was not used.
    pub fn drop_a_gradient(&mut self, rng: &mut Rng) {
        let is_optional = |&at: &usize| {
            self.call.schema().inputs[at].optional && matches!(self.wiring.sources[at], BackwardSource::Gradient(_))
        };
        if let Some(at) = rng.choice(Vec::from_iter((0..self.call.inputs.len()).filter(is_optional))) {
            self.call.inputs[at] = arguments::argument(&self.call.schema().inputs[at], Vec::new());
        }
    }
}

/// Tests `samples` elements of each input, and returns how many of them could be judged.
///
/// If `forward` is itself a call of a backward op, `origin` is the call that it follows.
pub fn check(
    forward: &Reference,
    origin: Option<&Call>,
    samples: usize,
    rng: &mut Rng,
    progress: &Progress,
) -> Outcome<usize> {
    let Backward { call, wiring, weights } = Backward::after(forward, rng)?;
    let name = call.schema().name.clone();
    let how = format!("in the backward op `{name}`");
    progress.step(&how);
    let backward = Reference::new(call).map_err(|stop| stop.during(&how))?;
    let Some(objective) = Objective::new(forward, origin, &weights, progress)? else { return Ok(0) };

    let (mut judged, mut first_place) = (0, 0);
    for (output, &input) in wiring.targets.iter().enumerate() {
        let inputs = preview::labelled(&forward.call.schema().inputs[input], &forward.call.inputs[input]);
        let gradients = backward.results[output].as_slice();
        for (item, ((label, tensor), gradient)) in
            inputs.zip(gradients).enumerate().filter(|(_, ((_, x), _))| x.dtype().is_float())
        {
            if gradient.shape() != tensor.shape() {
                let shapes = format!("shape {:?}, but `{label}` has {:?}", gradient.shape(), tensor.shape());
                return Err(Stop::Found(
                    Fault::Gradient,
                    format!("the backward op `{name}` gives a gradient of {shapes}"),
                ));
            }
            let (values, claimed) = (numbers::spread(tensor)?, numbers::spread(gradient)?);
            let rounding = backward.tolerance().max(forward.tolerance());
            // Terms of about this size may cancel in a gradient, and leave their rounding errors.
            let terms = objective.typical_output / numbers::typical(&values).max(f64::MIN_POSITIVE);
            let typical_claim = numbers::typical(&claimed);

            for at in sample(tensor, &values, samples, rng) {
                let Some(slope) = objective.slope(input, item, at, progress)? else { continue };
                let size = slope.middle().abs() + typical_claim;
                let allowed = rounding.max(TOLERANCE) * size + rounding * terms + slope.doubt();
                let gap = numbers::distance(claimed[at], slope.middle());
                if gap > allowed && gap > allowed + backward.leeway(first_place + item, at, progress)? {
                    let place = numbers::coordinates(tensor.shape(), at);
                    let [claimed, measured] =
                        [claimed[at], slope.middle()].map(|number| numbers::show(number, DType::F32));
                    let message = format!(
                        "the backward op `{name}` gives {claimed} as the gradient of `{label}` at {place:?}, but finite \
                         differences give {measured}"
                    );
                    return Err(Stop::Found(Fault::Gradient, message));
                }
                judged += usize::from(allowed <= size / 4.0);
            }
        }
        first_place += gradients.len();
    }
    Ok(judged)
}

/// The last position, where a wrong tail shows, and others at random. Of a sparse tensor, only its entries.
fn sample(tensor: &Tensor, values: &[f64], count: usize, rng: &mut Rng) -> Vec<usize> {
    let mut positions: Vec<_> =
        (0..values.len()).filter(|&at| tensor.layout() == Layout::Dense || values[at] != 0.0).collect();
    let mut chosen = Vec::from_iter(positions.pop());
    while chosen.len() < count && !positions.is_empty() {
        chosen.push(positions.swap_remove(rng.usize(..positions.len())));
    }
    chosen
}

/// The weighted sum of an op's outputs, whose gradient the backward op should give.
struct Objective<'a> {
    /// In the widest floats that the op takes, where differences are least noisy.
    call: Call,
    origin: Option<&'a Call>,
    outputs: Vec<f64>,
    weights: Vec<f64>,
    typical_output: f64,
    /// The coarsest float dtype in the call.
    dtype: DType,
}

/// The range of the estimates of one slope.
struct Slope {
    lowest: f64,
    highest: f64,
    /// What the rounding of the outputs could add to any of them.
    noise: f64,
}

impl Slope {
    fn middle(&self) -> f64 {
        self.lowest.midpoint(self.highest)
    }

    fn doubt(&self) -> f64 {
        2.0 * (self.highest - self.lowest) + self.noise
    }
}

impl<'a> Objective<'a> {
    /// There is none where an output is not finite.
    fn new(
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

    /// There is none if the op refuses a step, or answers it with another shape or with numbers that are not finite.
    fn slope(&self, input: usize, item: usize, at: usize, progress: &Progress) -> Outcome<Option<Slope>> {
        let exponents = match self.dtype {
            DType::F64 => [-12, -18],
            DType::F32 => [-8, -11],
            _ => [-3, -5],
        };
        let [coarse, fine] = exponents.map(|exponent| 2_f64.powi(exponent));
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
        let mut tensors = self.call.inputs[input].clone().into_vec();
        let tensor = &tensors[item];
        let mut values = numbers::spread(tensor)?;
        let start = values[at];
        values[at] += step * start.abs().max(1.0);
        tensors[item] = numbers::tensor(tensor.shape(), tensor.element(), tensor.layout(), &values)?;
        let step = numbers::spread(&tensors[item])?[at] - start;

        let mut call = self.call.clone();
        call.inputs[input] = arguments::argument(&self.call.schema().inputs[input], tensors);
        let Some(results) = unless_refused(run(call, self.origin))? else { return Ok(None) };
        let outputs = all_numbers(&results)?;

        let (mut rise, mut changed, mut largest) = (0.0, 0.0, 0.0_f64);
        for ((after, before), weight) in outputs.iter().zip(&self.outputs).zip(&self.weights) {
            rise += weight * (after - before);
            changed += if after == before { 0.0 } else { (weight * before).abs() };
            largest = largest.max((weight * before).abs());
        }
        let (estimate, noise) = (rise / step, numbers::epsilon(self.dtype) * (changed + largest) / step.abs());
        Ok((outputs.len() == self.outputs.len() && estimate.abs() <= STEEPEST).then_some((estimate, noise)))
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
