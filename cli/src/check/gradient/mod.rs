//! Compares a backward op with finite differences of its forward op.
//!
//! Each element takes several calls, so only a few are judged. One of them is a suspect, which is found by moving all
//! elements at once and then halves of them.

mod objective;

use fastrand::Rng;
use objective::{Claim, Objective};
use opdock_host::{
    DType, Layout, Tensor,
    manifest::{BackwardSource, BackwardWiring},
};

use super::{Fault, Outcome, Progress, Stop, call::Call, compare::Reference, numbers};
use crate::{
    arguments::{self, Tensors},
    preview,
};

/// The least relative tolerance, which allows for a kernel's approximations.
const TOLERANCE: f64 = 1e-3;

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

            let positions = positions(tensor, &values);
            let mut chosen = sample(positions.clone(), samples, rng);
            if chosen.len() < positions.len() {
                let claim = Claim { input, item, gradient: &claimed, tolerance: rounding.max(TOLERANCE) };
                chosen.extend(objective.suspect(&claim, &positions, rng, progress)?);
            }
            for at in chosen {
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

/// Of a sparse tensor, only its entries have a gradient.
fn positions(tensor: &Tensor, values: &[f64]) -> Vec<usize> {
    (0..values.len()).filter(|&at| tensor.layout() == Layout::Dense || values[at] != 0.0).collect()
}

/// The last position, where a wrong tail shows, and others at random.
fn sample(mut positions: Vec<usize>, count: usize, rng: &mut Rng) -> Vec<usize> {
    let mut chosen = Vec::from_iter(positions.pop());
    while chosen.len() < count && !positions.is_empty() {
        chosen.push(positions.swap_remove(rng.usize(..positions.len())));
    }
    chosen
}
