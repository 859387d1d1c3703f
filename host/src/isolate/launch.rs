//! One launch in a worker: lending its tensors, taking back what the kernel wrote, and explaining a failure.

use std::fmt::Display;

use opdock_abi::{Layout, raw};

use super::loan::{Lender, Loan, Purpose};
use super::wire::{Failure, Launch, Lent, Spec};
use crate::error::{Error, ErrorKind, Result};
use crate::tensor::on_this_thread;
use crate::{Tensor, TensorSpec, TensorView, log_copy};

const INPUT: &str = "input";
const OUTPUT: &str = "output";

/// A launch, with what stands at each of its places.
pub(crate) struct Frame<'a> {
    /// For the log.
    pub(crate) op: &'a dyn Display,
    pub(crate) kernel: usize,
    pub(crate) threads: usize,
    pub(crate) list_lengths: &'a [u32],
    pub(crate) inputs: Vec<Input<'a>>,
    pub(crate) outputs: Vec<Output<'a>>,
}

pub(crate) struct Input<'a> {
    pub(crate) name: &'a str,
    pub(crate) view: Option<&'a TensorView<'a>>,
    pub(crate) mutated: bool,
}

/// With a spec and no view, it is one that the kernel will ask for.
pub(crate) struct Output<'a> {
    pub(crate) name: &'a str,
    pub(crate) view: Option<&'a TensorView<'a>>,
    pub(crate) spec: Option<&'a TensorSpec>,
    /// The place of the input that it may be.
    pub(crate) reuses: Option<usize>,
}

/// The tensors that a worker has for one launch.
pub(super) struct Loans<'a> {
    lender: Lender<'a>,
    frame: &'a Frame<'a>,
    arguments: Vec<Argument<'a>>,
    /// Why we did not allocate an output that the kernel asked for.
    refusal: Option<Error>,
    /// The region near which the worker crashed, and how far from its start.
    pub(super) fault: Option<(u64, isize)>,
}

struct Argument<'a> {
    role: &'static str,
    name: &'a str,
    tensor: Held<'a>,
    loan: Loan,
}

enum Held<'a> {
    Given(&'a TensorView<'a>),
    AskedFor(Tensor),
}

impl Held<'_> {
    fn view(&self) -> &TensorView<'_> {
        match self {
            Self::Given(view) => view,
            Self::AskedFor(tensor) => tensor,
        }
    }
}

impl Argument<'_> {
    fn blame(&self, failure: Error) -> Error {
        failure.about(self.role, self.name)
    }
}

impl<'a> Loans<'a> {
    pub(super) fn new(lender: Lender<'a>, frame: &'a Frame<'a>) -> Self {
        Self { lender, frame, arguments: Vec::new(), refusal: None, fault: None }
    }

    /// Lends the frame's tensors, and describes the launch for the bound op `instance`.
    pub(super) fn lend_all(&mut self, instance: u64) -> Result<Launch> {
        let frame = self.frame;
        let mut inputs: Vec<_> = frame.inputs.iter().map(|_| None).collect();
        let mut outputs = Vec::new();
        for output in &frame.outputs {
            let Some(view) = output.view else {
                outputs.push(output.spec.map(unallocated));
                continue;
            };
            let is_this_tensor = |&place: &usize| frame.inputs[place].view.is_some_and(|it| it.coincides_with(view));
            let reused = output.reuses.filter(is_this_tensor);
            let purpose = if reused.is_some() { Purpose::Update } else { Purpose::Write };
            let loan = self.lend(OUTPUT, output.name, Held::Given(view), purpose)?;
            outputs.push(Some(loan.describe(view)));
            if let Some(place) = reused {
                inputs[place] = frame.inputs[place].view.map(|input| loan.describe(input));
            }
        }
        for (input, lent) in frame.inputs.iter().zip(&mut inputs) {
            if let (Some(view), None) = (input.view, &lent) {
                let purpose = if input.mutated { Purpose::Update } else { Purpose::Read };
                *lent = Some(self.lend(INPUT, input.name, Held::Given(view), purpose)?.describe(view));
            }
        }
        let list_lengths = frame.list_lengths.into();
        Ok(Launch { instance, kernel: frame.kernel, threads: frame.threads, list_lengths, inputs, outputs })
    }

    /// Answers the kernel's request for the output at `place`. `tensor` must be an error if there is no such place.
    pub(super) fn lend_asked_for(&mut self, place: usize, tensor: Result<Tensor>) -> Result<Lent, Failure> {
        let lent = tensor.and_then(|tensor| {
            let name = self.frame.outputs[place].name;
            Ok(self.lend(OUTPUT, name, Held::AskedFor(tensor.clone()), Purpose::Build)?.describe(&tensor))
        });
        lent.inspect_err(|refusal| self.refusal = Some(refusal.clone())).map_err(Failure::from)
    }

    fn lend(&mut self, role: &'static str, name: &'a str, tensor: Held<'a>, purpose: Purpose) -> Result<Loan> {
        let loan = self.lender.lend(tensor.view(), purpose).map_err(|failure| failure.about(role, name))?;
        if let Some((bytes, reason)) = loan.copied() {
            log_copy(self.frame.op, role, name, bytes, reason);
        }
        self.arguments.push(Argument { role, name, tensor, loan: loan.clone() });
        Ok(loan)
    }

    /// Copies what the kernel wrote to stand-ins into the tensors. Mutated inputs change only if the call will succeed.
    ///
    /// # Safety
    /// The kernel must have returned, and the outputs and mutated inputs must be ours to write.
    pub(super) unsafe fn collect(&self) -> Result<()> {
        for argument in &self.arguments {
            // SAFETY: each loan is our lender's, and the kernel has returned.
            unsafe { self.lender.check_fences(&argument.loan) }.map_err(|failure| argument.blame(failure))?;
        }
        let collect = |role| {
            self.arguments.iter().filter(|argument| argument.role == role).try_for_each(|argument| {
                // SAFETY: each loan is our lender's for its tensor, and the caller vouches for the rest.
                let collected = unsafe { self.lender.collect(&argument.loan, argument.tensor.view()) };
                collected.map_err(|failure| argument.blame(failure))
            })
        };
        collect(OUTPUT)?;
        if self.frame.inputs.iter().any(|input| input.mutated) && self.outputs_are_whole() {
            collect(INPUT)?;
        }
        Ok(())
    }

    /// Whether the kernel has asked for each output that it should, and built it well. If not, our caller reports that.
    fn outputs_are_whole(&self) -> bool {
        let awaited = self.frame.outputs.iter().filter(|output| output.view.is_none() && output.spec.is_some());
        let is_whole = |argument: &&Argument<'_>| match &argument.tensor {
            Held::AskedFor(tensor) => {
                tensor.layout() == Layout::Dense || tensor.check_structure(&on_this_thread).is_ok()
            }
            Held::Given(_) => false,
        };
        self.arguments.iter().filter(is_whole).count() == awaited.count()
    }

    /// Adds what we know to the worker's failure: the argument at or near a fault, or our own error that it passed on.
    #[cold]
    pub(super) fn explain(&self, failure: Error) -> Error {
        let Some((region, displacement)) = self.fault.filter(|_| failure.kind() == ErrorKind::Crashed) else {
            return self.refusal.clone().filter(|ours| ours.message() == failure.message()).unwrap_or(failure);
        };
        let near = self.arguments.iter().filter_map(|it| Some((it.loan.distance(region, displacement)?, it)));
        let Some((distance, nearest)) = near.min_by_key(|&(distance, _)| distance) else { return failure };
        nearest.blame(failure.within(match (distance, nearest.role) {
            (0, INPUT) => "the kernel wrote to it",
            // They are the only part of an output that can be read-only.
            (0, _) => "the kernel wrote to its indices",
            _ => "the kernel reached outside it",
        }))
    }
}

fn unallocated(spec: &TensorSpec) -> Lent {
    Lent { spec: Spec(spec.clone()), strides: None, count: 0, flags: raw::TENSOR_UNALLOCATED, parts: [None; 3] }
}
