//! Makes one call again in each way that should give the same results.

mod broadcast;
mod formats;

use std::{cell::RefCell, collections::BTreeSet};

use fastrand::Rng;
use opdock_host::{DType, Device, Tensor, manifest::KernelSchema};

use super::{
    Fault, Outcome, Progress, Stop,
    call::Call,
    compare::{self, Allowance, Comparison, Reference},
    guard::Placement,
    numbers::{self, flatten},
    oracle::{Answer, Oracle},
    pieces::Cut,
    progress::Event,
    recipe::Recipe,
    setup::{Arrangement, Setup},
    threads::Threads,
    unless_refused,
};
use crate::arguments::{self, Tensors, result_schemas};

/// NaN in each float dtype, and -1 in each signed integer.
const OTHER_FILL: u8 = 0xff;
/// Huge in each dtype.
const OTHER_INPUT_FILL: u8 = 0x7f;
const THREAD_COUNTS: [usize; 2] = [2, 7];
/// How often a call is repeated, before a difference is blamed on anything but chance.
const REPEATS: usize = 4;
/// Above this many elements, a call gets only the trials whose outcome its size may change.
const SMALL: usize = 8192;
/// A kernel of a narrow dtype may round more than its results, so it gets this many times the tolerance beside a wider one.
const DTYPE_SLACK: f64 = 4.0;

pub struct Trials<'a> {
    reference: &'a Reference,
    kernel: &'a KernelSchema,
    /// False for inputs on which correct kernels may disagree.
    is_comparable: bool,
    /// The kinds of faults that earlier cases showed.
    known: &'a BTreeSet<Fault>,
    progress: &'a Progress,
    /// The kinds of faults that were looked for.
    checks: RefCell<BTreeSet<Fault>>,
}

impl<'a> Trials<'a> {
    pub fn new(reference: &'a Reference, recipe: &Recipe, known: &'a BTreeSet<Fault>, progress: &'a Progress) -> Self {
        Self {
            reference,
            kernel: &reference.call.schema().kernels[reference.kernel],
            is_comparable: recipe.is_comparable(),
            known,
            progress,
            checks: RefCell::new([Fault::Unwritten, Fault::OutOfBounds, Fault::InputChanged, Fault::Repeat].into()),
        }
    }

    /// Stops at the first fault, since later ones would mostly follow from it. It gives the axis that it cut the call along.
    ///
    /// For the same reason, an op that is known to mistake strides gets no more of them.
    pub fn run(&self, rng: &mut Rng) -> Outcome<Option<String>> {
        self.other_fill()?;
        self.threads()?;
        // With a generator of their own, the later trials choose alike whether these run or not.
        let layouts = &mut rng.fork();
        if !self.known.contains(&Fault::Strides) {
            self.placements(layouts)?;
            self.fences(layouts)?;
        }
        self.in_place()?;
        self.skipped_outputs()?;
        let axis = self.pieces(rng)?;
        self.broadcast(rng)?;
        self.formats(rng)?;
        self.entry_orders(rng)?;
        if self.call().device == Device::Cpu {
            self.wider_dtype()?;
        } else {
            if self.is_comparable {
                self.if_accepted(Fault::Device, "on the CPU", &self.call().on_cpu(), Setup::PLAIN)?;
            }
            self.capture(rng)?;
        }
        Ok(axis)
    }

    pub fn checks(self) -> BTreeSet<Fault> {
        self.checks.into_inner()
    }

    /// Compares the op with the user's reference function.
    pub fn against(&self, oracle: &mut Oracle) -> Outcome<()> {
        if !self.is_comparable || self.known.contains(&Fault::Reference) {
            return Ok(());
        }
        self.progress.send(&Event::Waiting);
        let answer = oracle.ask(self.reference)?;
        self.progress.step("beside the reference");
        let (results, skipped, tolerance) = match answer {
            Answer::Results { results, skipped, tolerance } => (results, skipped, tolerance),
            Answer::Skipped => return Ok(()),
            Answer::Failed(message) => return Err(Stop::Found(Fault::Reference, message)),
        };
        self.checks.borrow_mut().insert(Fault::Reference);
        let comparison = Comparison { skipped: &skipped, tolerance: tolerance.unwrap_or(self.reference.tolerance()) };
        match self.difference(&results, comparison)? {
            Some(difference) => {
                Err(Stop::Found(Fault::Reference, format!("the reference disagrees: its {difference}")))
            }
            None => Ok(()),
        }
    }

    fn call(&self) -> &Call {
        &self.reference.call
    }

    fn is_small(&self) -> bool {
        flatten(&self.call().inputs).chain(flatten(&self.reference.results)).all(|each| each.len() <= SMALL)
    }

    /// Of all results, with the usual tolerance.
    fn whole(&self) -> Comparison<'static> {
        Comparison { skipped: &[], tolerance: self.reference.tolerance() }
    }

    fn other_fill(&self) -> Outcome<()> {
        let outputs_only = Setup { output_fill: OTHER_FILL, ..Setup::PLAIN };
        let results =
            self.must_run(Fault::Repeat, "a second time", Setup { input_fill: OTHER_INPUT_FILL, ..outputs_only })?;
        let both = [(&self.reference.results, Setup::PLAIN.output_fill), (&results, OTHER_FILL)];
        if let Some(message) = compare::unwritten(self.call().schema(), both)? {
            return Err(Stop::Found(Fault::Unwritten, message));
        }
        let Some(difference) = self.difference(&results, self.whole())? else { return Ok(()) };

        let results = self.must_run(Fault::Repeat, "a second time", outputs_only)?;
        Err(match self.difference(&results, self.whole())? {
            Some(difference) => {
                let message =
                    format!("it reads an output or scratch before writing it: with other bytes there, {difference}");
                Stop::Found(Fault::Unwritten, message)
            }
            None => {
                let message = format!("it reads out of bounds: with other bytes around the inputs, {difference}");
                Stop::Found(Fault::OutOfBounds, message)
            }
        })
    }

    /// A difference that neither chance nor the op's conditioning explains. Chance is a fault of its own.
    fn difference(&self, results: &Tensors, comparison: Comparison) -> Outcome<Option<String>> {
        if self.reference.difference(results, comparison, Allowance::Rounding)?.is_none() {
            return Ok(None);
        }
        for _ in 0..REPEATS {
            let results = self.must_run(Fault::Repeat, "a second time", Setup::PLAIN)?;
            if let Some(difference) = self.reference.difference(&results, self.whole(), Allowance::Reordering)? {
                return Err(Stop::Found(Fault::Repeat, format!("results differ between runs: {difference}")));
            }
        }
        self.reference.difference(results, comparison, Allowance::Conditioning(self.progress))
    }

    fn threads(&self) -> Outcome<()> {
        if !self.reference.is_parallel {
            // It cannot depend on what it never asks about.
            return Ok(());
        }
        for count in THREAD_COUNTS {
            let setup = Setup { threads: Threads::InTurn(count), ..Setup::PLAIN };
            self.same(Fault::Threads, &format!("on {count} threads"), setup)?;
        }
        self.same(Fault::Threads, "with its tasks running at once", Setup { threads: Threads::Racing, ..Setup::PLAIN })
    }

    /// Each case gets gaps between rows, one more way in which all tensors lie alike, and one in which each lies its own.
    fn placements(&self, rng: &mut Rng) -> Outcome<()> {
        let keys = || self.kernel.inputs.iter().chain(&self.kernel.outputs);
        let takes_strides = keys().any(|key| key.strided);
        let takes_rows = takes_strides || keys().any(|key| key.rows);
        let is_on_cpu = self.call().device == Device::Cpu;
        if takes_rows && self.is_small() {
            self.same(Fault::Strides, "with gaps between rows", Setup::placed(Placement::SpacedRows { gap: 16 }))?;
        }
        let alike = [
            (Placement::OffsetByAnElement, true, "with tensors that are not aligned for vectors"),
            (Placement::OffsetByAByte, is_on_cpu && rng.usize(..8) == 0, "with tensors at odd addresses"),
            (Placement::ColumnMajor, takes_strides || rng.usize(..8) == 0, "with column-major strides"),
            (Placement::Reversed, takes_strides, "with negative strides"),
            (Placement::Gapped, takes_strides, "with strides that leave gaps"),
            (Placement::SpacedRows { gap: 1 }, takes_rows, "with gaps between rows, which are not aligned for vectors"),
            (Placement::ReversedRows, takes_rows, "with rows in reverse order"),
            (Placement::SwappedRows, takes_rows, "with the axes before the last in column-major order"),
        ];
        let alike = Vec::from_iter(alike.into_iter().filter(|(_, applies, _)| *applies));
        let (placement, _, how) = alike[if self.is_small() { rng.usize(..alike.len()) } else { 0 }];
        self.same(Fault::Strides, how, Setup::placed(placement))?;
        if takes_rows && flatten(&self.call().inputs).any(repeats_its_first_slice) {
            self.same(Fault::Strides, "with stride 0", Setup::placed(Placement::Broadcast))?;
        }
        if takes_rows || self.is_small() && is_on_cpu {
            let setup = Setup { arrangement: Arrangement::Mixed(rng.u64(..)), ..Setup::PLAIN };
            self.same(Fault::Strides, "with other strides or another alignment for each tensor", setup)?;
        }
        Ok(())
    }

    /// A read out of bounds whose value is thrown away shows only where it faults.
    fn fences(&self, rng: &mut Rng) -> Outcome<()> {
        if !self.is_small() || rng.bool() {
            return Ok(());
        }
        let at_end = rng.usize(..4) > 0;
        let how = format!("with no memory {} its tensors", if at_end { "after" } else { "before" });
        self.progress.send(&Event::FencedStep(how.clone()));
        let results = self.call().run(Setup::placed(Placement::Fenced { at_end })).map_err(|stop| stop.during(&how))?;
        self.judge(Fault::Strides, &how, &results, self.whole())
    }

    fn in_place(&self) -> Outcome<()> {
        if self.call().schema().outputs.iter().all(|output| output.reuses.is_none()) {
            return Ok(());
        }
        // The host refuses it where the output is of another type than the input.
        self.if_accepted(Fault::InPlace, "in place", self.call(), Setup { in_place: true, ..Setup::PLAIN })
    }

    /// Without each output that may be left out, and then without all of them.
    fn skipped_outputs(&self) -> Outcome<()> {
        let outputs = &self.call().schema().outputs;
        let optional: Vec<_> =
            (0..outputs.len()).filter(|&at| outputs[at].optional || outputs[at].intermediate).collect();
        let all = (optional.len() > 1).then_some(&optional[..]);
        for skipped in optional.chunks(1).chain(all) {
            let names: Vec<_> = skipped.iter().map(|&at| format!("`{}`", outputs[at].name)).collect();
            let how = format!("without output {}", names.join(" and "));
            self.if_accepted(Fault::SkippedOutput, &how, self.call(), Setup { skipped, ..Setup::PLAIN })?;
        }
        Ok(())
    }

    /// In two pieces, along one of the axes that the op calls independent.
    fn pieces(&self, rng: &mut Rng) -> Outcome<Option<String>> {
        let cuts = Vec::from_iter(Cut::all(self.reference)?.into_iter().filter(|cut| self.is_small() || !cut.adds()));
        let Some(cut) = rng.choice(cuts).filter(|_| self.is_comparable) else { return Ok(None) };
        let how = format!("in two pieces along {}", cut.place);
        let results = self.must(Fault::Independence, &how, || cut.run(self.call(), rng))?;
        self.judge(Fault::Independence, &how, &results, self.whole())?;
        Ok(Some(cut.name))
    }

    /// The same numbers in the next wider float dtype. That shows an overflow, or a long sum that stops growing.
    fn wider_dtype(&self) -> Outcome<()> {
        let floats = flatten(&self.call().inputs).map(|tensor| tensor.dtype()).filter(|dtype| dtype.is_float());
        let dtype = match floats.map(DType::size).min() {
            Some(2) => DType::F32,
            Some(4) => DType::F64,
            _ => return Ok(()),
        };
        if !self.is_comparable || !self.call().schema().inputs.iter().any(|input| input.dtypes.contains(&dtype)) {
            return Ok(());
        }
        let how = format!("in {dtype}");
        self.progress.step(&how);
        let wide = match self.call().widened(dtype)?.run(Setup::PLAIN) {
            Ok(wide) => wide,
            Err(Stop::Refused(_)) => return Ok(()),
            Err(found) => return Err(found.during(&how)),
        };
        let mut results = Vec::new();
        for ((schema, ours), theirs) in result_schemas(self.call().schema()).zip(&self.reference.results).zip(wide) {
            let Some(own) = ours.as_slice().first().or(theirs.as_slice().first()).map(|tensor| tensor.element()) else {
                results.push(theirs);
                continue;
            };
            let is_alike =
                |tensor: &Tensor| tensor.element() == own || tensor.dtype().is_float() && own.dtype().is_float();
            if !theirs.as_slice().iter().all(is_alike) {
                return Ok(());
            }
            let rounded = theirs.into_vec().into_iter().map(|tensor| match tensor.element() == own {
                true => Ok(tensor),
                false => numbers::converted(&tensor, own.dtype()),
            });
            results.push(arguments::argument(schema, rounded.collect::<anyhow::Result<_>>()?));
        }
        let comparison = Comparison { tolerance: DTYPE_SLACK * self.reference.tolerance(), ..self.whole() };
        self.judge(Fault::Dtype, &how, &results, comparison)
    }

    /// Every third case, since it takes two more launches.
    fn capture(&self, rng: &mut Rng) -> Outcome<()> {
        if self.call().schema().uncapturable || rng.usize(..3) > 0 {
            return Ok(());
        }
        self.same(Fault::Capture, "as a replayed CUDA graph", Setup { replayed: true, ..Setup::PLAIN })
    }

    /// A change that the op has no reason to refuse.
    fn same(&self, fault: Fault, how: &str, setup: Setup) -> Outcome<()> {
        self.judge(fault, how, &self.must_run(fault, how, setup)?, self.whole())
    }

    /// A change that the op may refuse.
    fn if_accepted(&self, fault: Fault, how: &str, call: &Call, setup: Setup) -> Outcome<()> {
        self.progress.step(how);
        let results = unless_refused(call.run(setup).map_err(|stop| stop.during(how)))?;
        results.map_or(Ok(()), |results| {
            self.judge(fault, how, &results, Comparison { skipped: setup.skipped, ..self.whole() })
        })
    }

    fn must_run(&self, fault: Fault, how: &str, setup: Setup) -> Outcome<Tensors> {
        self.must(fault, how, || self.call().run(setup))
    }

    fn must(&self, fault: Fault, how: &str, run: impl FnOnce() -> Outcome<Tensors>) -> Outcome<Tensors> {
        self.progress.step(how);
        run().map_err(|stop| match stop {
            Stop::Refused(cause) => Stop::Found(fault, format!("a call that worked fails {how}: {cause}")),
            found => found.during(how),
        })
    }

    fn judge(&self, fault: Fault, how: &str, results: &Tensors, comparison: Comparison) -> Outcome<()> {
        if !self.is_comparable {
            return Ok(());
        }
        self.checks.borrow_mut().insert(fault);
        // Only the first of a kind is reported, so a later one is not worth the calls that make sure of it.
        let difference = if self.known.contains(&fault) {
            self.reference.difference(results, comparison, Allowance::Rounding)?
        } else {
            self.difference(results, comparison)?
        };
        match difference {
            Some(difference) => Err(Stop::Found(fault, format!("results differ {how}: {difference}"))),
            None => Ok(()),
        }
    }
}

fn repeats_its_first_slice(tensor: &Tensor) -> bool {
    let (Some(&count @ 2..), Ok(bytes)) = (tensor.shape().first(), tensor.bytes()) else { return false };
    let step = bytes.len() / count;
    step > 0 && bytes[step..] == bytes[..bytes.len() - step]
}
