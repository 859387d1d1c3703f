//! How far an op's results move when its float inputs change slightly.
//!
//! That tells a badly conditioned or discontinuous result, on which correct kernels may disagree.

use fastrand::Rng;
use opdock_host::DType;

use super::{
    Outcome, Progress,
    call::Call,
    numbers::{self, distance, flatten, is_smooth, tolerance},
    setup::Setup,
    unless_refused,
};
use crate::arguments::Tensors;

const NUDGES: u64 = 12;
const SWINGS: u64 = 8;

/// The relative change for a tensor, from its dtype and its numbers.
type Step<'a> = dyn Fn(DType, &[f64]) -> f64 + 'a;

/// For each output tensor, the furthest that each element moved, and then infinity if the shape changed or else zero.
pub fn measure(call: &Call, results: &Tensors, progress: &Progress) -> Outcome<Vec<Vec<f64>>> {
    let expected = flatten(results).map(|tensor| numbers::spread(tensor)).collect::<Result<Vec<_>, _>>()?;
    let mut moves: Vec<_> = expected.iter().map(|numbers| vec![0.0; numbers.len() + 1]).collect();
    // For each output tensor, its numbers if it kept its shape. There are no tensors if the op refuses.
    let run = |round, step: &Step| -> Outcome<Vec<Option<Vec<f64>>>> {
        progress.step("with slightly changed inputs");
        let changed = unless_refused(scaled(call, round, step)?.run(Setup::PLAIN))?.unwrap_or_default();
        let pairs = flatten(results).zip(flatten(&changed));
        let each =
            pairs.map(|(ours, theirs)| (ours.shape() == theirs.shape()).then(|| numbers::spread(theirs)).transpose());
        Ok(each.collect::<Result<_, _>>()?)
    };
    let mut record = |place: usize, got: Option<Vec<f64>>| match got {
        None => moves[place].fill(f64::INFINITY),
        Some(got) => {
            for ((moved, &expected), got) in moves[place].iter_mut().zip(&expected[place]).zip(got) {
                *moved = distance(expected, got).max(*moved);
            }
        }
    };

    for round in 0..NUDGES {
        run(round, &|dtype, _| nudge(dtype))?.into_iter().enumerate().for_each(|(place, got)| record(place, got));
    }
    if !flatten(&call.inputs).any(|tensor| swings(tensor.dtype())) {
        return Ok(moves);
    }
    // A nudge is too small to make a long sum round differently. A larger step does, and the sum of one to each side
    // moves a smooth result no further than a nudge would.
    for round in NUDGES..NUDGES + SWINGS {
        // Steps of one length would give each element the same two values, and so the same rounding, in every round.
        let length = 0.5 + (round - NUDGES) as f64 / SWINGS as f64;
        let forth = run(round, &|dtype, values| length * swing(dtype, values))?;
        let back = run(round, &|dtype, values| -length * swing(dtype, values))?;
        for (place, (tensor, sides)) in flatten(results).zip(forth.into_iter().zip(back)).enumerate() {
            if is_smooth(tensor.dtype())
                && let (Some(forth), Some(back)) = sides
            {
                let sides = forth.into_iter().zip(back).zip(&expected[place]);
                record(place, Some(sides.map(|((forth, back), expected)| forth + back - expected).collect()));
            }
        }
    }
    Ok(moves)
}

/// A relative change that is a little more than rounding.
fn nudge(dtype: DType) -> f64 {
    numbers::epsilon(dtype).max(tolerance(dtype) / 8.0)
}

/// A long sum that is kept in a 16-bit float is a fault. To measure how it rounds would excuse it.
fn swings(dtype: DType) -> bool {
    is_smooth(dtype) && dtype.size() > 2
}

/// A larger change. It stays small beside the differences between the numbers, on which a result may depend steeply.
fn swing(dtype: DType, values: &[f64]) -> f64 {
    if !swings(dtype) {
        return 0.0;
    }
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    let deviation = numbers::typical(&Vec::from_iter(values.iter().map(|value| value - mean)));
    let share = if deviation > 0.0 { (4.0 * deviation / numbers::typical(values)).min(1.0) } else { 1.0 };
    (share * nudge(dtype).sqrt()).max(2.0 * nudge(dtype))
}

/// The first two rounds move all numbers one way, so that each crosses any threshold that it is near.
fn scaled(call: &Call, round: u64, step: &Step) -> Outcome<Call> {
    let mut rng = Rng::with_seed(round);
    call.map_inputs(|_, tensor| {
        if !is_smooth(tensor.dtype()) {
            return Ok(tensor);
        }
        let mut values = numbers::spread(&tensor)?;
        let step = step(tensor.dtype(), &values);
        for value in &mut values {
            *value *= if round == 0 || round > 1 && rng.bool() { 1.0 + step } else { 1.0 - step };
        }
        numbers::tensor(tensor.shape(), tensor.element(), tensor.layout(), &values)
    })
}
