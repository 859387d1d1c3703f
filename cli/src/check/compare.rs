//! Whether two sets of results agree, given that rounding may differ.

use std::{
    cell::OnceCell,
    time::{Duration, Instant},
};

use opdock_cli::scalar;
use opdock_host::{Layout, Tensor, TensorView, manifest::OpSchema};

use super::{
    Outcome, Progress,
    call::Call,
    numbers::{self, distance, flatten, show, tolerance},
    sensitivity,
    setup::Setup,
    threads::Crew,
};
use crate::{
    arguments::{Tensors, result_schemas},
    preview,
};

/// A result may be off by this many times what a slight change of the inputs moves it.
const SENSITIVITY_MARGIN: f64 = 4.0;

/// What may explain a difference.
#[derive(Clone, Copy)]
pub enum Allowance<'a> {
    /// The tolerance, relative to the output.
    Rounding,
    /// Also what adding the inputs in another order can change, as atomics do from run to run.
    Reordering,
    /// Also what a slight change of the inputs does. That takes more calls, and means nothing if runs differ.
    Conditioning(&'a Progress),
}

/// What is compared, and how closely.
#[derive(Clone, Copy)]
pub struct Comparison<'a> {
    /// The positions of results that are left out.
    pub skipped: &'a [usize],
    pub tolerance: f64,
}

/// The results that others are compared with.
pub struct Reference {
    pub call: Call,
    pub results: Tensors,
    /// Its position in the op's schema.
    pub kernel: usize,
    /// The host skipped the kernel, since it had nothing to write.
    pub is_idle: bool,
    /// The kernel asked about threads.
    pub is_parallel: bool,
    pub duration: Duration,
    /// For each output tensor, how far each element moves. Worked out only once something differs.
    sensitivity: OnceCell<Vec<Vec<f64>>>,
}

impl Reference {
    pub fn new(call: Call) -> Outcome<Self> {
        let start = Instant::now();
        let plan = call.plan()?;
        let crew = Crew::new(Setup::PLAIN.threads);
        Ok(Self {
            results: call.run_as_planned(&plan, Setup::PLAIN, &crew)?,
            call,
            kernel: plan.kernel,
            is_idle: plan.is_idle(),
            is_parallel: crew.was_used(),
            duration: start.elapsed(),
            sensitivity: OnceCell::new(),
        })
    }

    /// Whether the kernel had real work: it ran, and no input was empty.
    pub fn is_solid(&self) -> bool {
        !self.is_idle && flatten(&self.call.inputs).all(|tensor| !tensor.shape().contains(&0))
    }

    /// That of the coarsest float dtype in the call, since a kernel may compute in any of them.
    pub fn tolerance(&self) -> f64 {
        flatten(&self.call.inputs).chain(flatten(&self.results)).map(|each| tolerance(each.dtype())).fold(0.0, f64::max)
    }

    /// The first difference that `allowance` does not explain.
    pub fn difference(
        &self,
        results: &Tensors,
        comparison: Comparison,
        allowance: Allowance,
    ) -> Outcome<Option<String>> {
        let Comparison { skipped, tolerance } = comparison;
        let mut first = 0;
        for (at, output) in result_schemas(self.call.schema()).enumerate() {
            let (ours, theirs) = (self.results[at].as_slice(), results[at].as_slice());
            if !skipped.contains(&at) {
                if ours.len() != theirs.len() {
                    return Ok(Some(format!("`{}` has {} tensors, not {}", output.name, theirs.len(), ours.len())));
                }
                for (item, ((name, ours), theirs)) in
                    preview::labelled(output, &self.results[at]).zip(theirs).enumerate()
                {
                    if let Some(difference) = self.compare(first + item, [ours, theirs], tolerance, allowance)? {
                        return Ok(Some(format!("`{name}` {difference}")));
                    }
                }
            }
            first += ours.len();
        }
        Ok(None)
    }

    fn compare(
        &self,
        place: usize,
        [ours, theirs]: [&Tensor; 2],
        tolerance: f64,
        allowance: Allowance,
    ) -> Outcome<Option<String>> {
        if is_identical(ours, theirs) {
            return Ok(None);
        }
        let leeway = |at| match allowance {
            Allowance::Conditioning(progress) => self.leeway(place, at, progress),
            _ => Ok(0.0),
        };
        let (expected, dtype) = (numbers::spread(ours)?, ours.dtype());
        if (ours.shape(), ours.element()) != (theirs.shape(), theirs.element()) {
            let is_stable = ours.element() != theirs.element() || leeway(expected.len())? == 0.0;
            return Ok(is_stable.then(|| format!("is {}, not {}", preview::summary(theirs), preview::summary(ours))));
        }

        let got = numbers::spread(theirs)?;
        let scale = self.scale(&expected, allowance)?;
        let mut wrong = Vec::new();
        for (at, (&expected, &got)) in expected.iter().zip(&got).enumerate() {
            let gap = distance(expected, got);
            let is_explained = if scalar::is_inexact(dtype) {
                let step = numbers::narrow_step(dtype, expected.abs().min(got.abs()));
                let allowed = if gap.is_finite() { tolerance * (expected.abs() + scale) + step } else { 0.0 };
                // Between two NaNs, `allowed` is NaN too.
                gap == 0.0 || gap <= allowed || gap <= allowed + leeway(at)?
            } else {
                // An integer that moves at all, such as an index at a tie, may move anywhere.
                gap <= f64::from(dtype.is_quantized()) && !differ_in_low_bits(ours, theirs, at) || leeway(at)? > 0.0
            };
            if !is_explained {
                wrong.push(at);
            }
        }
        Ok(wrong.first().map(|&at| {
            let (place, count) = (numbers::coordinates(&numbers::shape(ours.shape(), dtype), at), wrong.len());
            let [got, wanted] = [got[at], expected[at]].map(|number| show(number, dtype));
            format!("at {place:?} is {got}, not {wanted} ({count} of {} elements differ)", expected.len())
        }))
    }

    /// The magnitude that the rounding errors of a result are relative to, besides each element's own.
    fn scale(&self, expected: &[f64], allowance: Allowance) -> Outcome<f64> {
        let count = expected.len() as f64;
        let mut scale = numbers::typical(expected);
        // A few results may all happen to be tiny, though they were computed from ordinary numbers.
        let mut least_input = 1.0_f64;
        if scale * count < least_input || matches!(allowance, Allowance::Reordering) {
            for input in flatten(&self.call.inputs).filter(|input| scalar::is_inexact(input.dtype())) {
                let typical = numbers::typical(&numbers::stored(input)?);
                least_input = if typical > 0.0 { least_input.min(typical) } else { least_input };
                if let Allowance::Reordering = allowance {
                    scale = scale.max(typical * (input.len() as f64 / count).max(1.0).sqrt());
                }
            }
        }
        Ok(scale.max(least_input / count))
    }

    /// How much further than its tolerance one element of an output tensor may be off.
    ///
    /// Just past the last element, it is infinite if the tensor's shape is itself sensitive.
    pub fn leeway(&self, place: usize, at: usize, progress: &Progress) -> Outcome<f64> {
        if self.sensitivity.get().is_none() {
            _ = self.sensitivity.set(sensitivity::measure(&self.call, &self.results, progress)?);
        }
        Ok(self.sensitivity.get().map_or(0.0, |moves| SENSITIVITY_MARGIN * moves[place][at]))
    }
}

/// An element that held the fill of each of two calls after it.
pub fn unwritten(op: &OpSchema, [a, b]: [(&Tensors, u8); 2]) -> Outcome<Option<String>> {
    for (at, output) in op.outputs.iter().enumerate() {
        for ((name, first), second) in preview::labelled(output, &a.0[at]).zip(b.0[at].as_slice()) {
            let (size, [first_bytes, second_bytes]) = (first.dtype().size(), [first.bytes()?, second.bytes()?]);
            if first_bytes == second_bytes {
                continue;
            }
            let is_fill = |bytes: &[u8], fill| bytes.iter().all(|&byte| byte == fill);
            let pairs = first_bytes.chunks(size).zip(second_bytes.chunks(size)).enumerate();
            let mut left = pairs.filter(|(_, (first, second))| is_fill(first, a.1) && is_fill(second, b.1));
            if let Some((at, _)) = left.next() {
                let place = match first.layout() {
                    Layout::Dense => format!("{:?}", numbers::coordinates(first.shape(), at)),
                    _ => format!("entry {at}"),
                };
                let (count, all) = (1 + left.count(), first.len());
                return Ok(Some(format!("output `{name}` is never written at {place} ({count} of {all} elements)")));
            }
        }
    }
    Ok(None)
}

fn is_identical(a: &Tensor, b: &Tensor) -> bool {
    let indices = |tensor| scalar::sparse_parts(tensor).ok();
    let same_bytes = |(a, b): (&TensorView, &TensorView)| a.bytes().ok() == b.bytes().ok();
    (a.shape(), a.element(), a.layout(), a.bytes().ok()) == (b.shape(), b.element(), b.layout(), b.bytes().ok())
        && indices(a).iter().flatten().zip(indices(b).iter().flatten()).all(same_bytes)
}

/// A 64-bit integer has more bits than an f64 holds.
fn differ_in_low_bits(a: &Tensor, b: &Tensor, at: usize) -> bool {
    let is_wide = a.dtype().size() == 8 && [a, b].iter().all(|tensor| tensor.layout() == Layout::Dense);
    is_wide && matches!((a.bytes(), b.bytes()), (Ok(a), Ok(b)) if a[8 * at..][..8] != b[8 * at..][..8])
}
