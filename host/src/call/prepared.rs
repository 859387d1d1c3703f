//! Calls that are planned once and run many times.

use std::fmt;

use super::context::{Asked, views_of};
use super::planned::Planned;
use crate::error::{Result, comma_list, ensure};
use crate::plan::{Omitted, Request};
use crate::{
    Argument, BoundOp, CallOptions, Describe, Input, InputMut, Output, Outputs, Tensor, TensorMut, TensorSpec,
};

/// A call whose params, shapes, dtypes and kernel are fixed.
///
/// Each run checks only that its tensors are as prepared, aligned and apart. It has a frame of its own to fill, so
/// each thread prepares its own.
///
/// ```
/// # mod my_ops { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/my_ops.rs")); }
/// # use opdock_host::{DType, Host, Tensor};
/// # let triple = Host::new().link(my_ops::PLUGIN)?.op("scale")?.bind([("factor", 3.0.into())])?;
/// let (x, mut y) = (Tensor::from_slice(&[2], &[1.0f32, 2.0])?, Tensor::zeros(&[2], DType::F32)?);
/// let mut prepared = triple.prepare(&[x.input()], &[y.output()])?;
/// prepared.run(&[x.input()], &mut [y.output()])?;
/// assert_eq!(y.as_slice::<f32>()?, [3.0, 6.0]);
/// # Ok::<(), opdock_host::Error>(())
/// ```
pub struct Prepared {
    op: BoundOp,
    planned: Planned,
    inputs: Vec<Argument<TensorSpec>>,
    outputs: Vec<Output<TensorSpec>>,
}

impl BoundOp {
    /// Plans a call of these tensors or [`TensorSpec`]s, and builds the op's state. Outputs not mentioned are skipped.
    pub fn prepare(&self, inputs: &[Argument<impl Describe>], outputs: &[Output<impl Describe>]) -> Result<Prepared> {
        let inputs: Vec<_> = inputs.iter().map(|input| input.map_ref(Describe::spec)).collect();
        let outputs: Vec<_> = outputs.iter().map(|output| output.map_ref(Describe::spec)).collect();
        let request = Request { inputs: &inputs, outputs: &outputs, omitted: Omitted::Skip };
        let mut planned = Planned::default();
        planned.remake(self, request).map_err(|failure| self.blame(failure))?;
        planned.make_ready(self, &CallOptions::DEFAULT).map_err(|failure| self.blame(failure))?;
        Ok(Prepared { op: self.clone(), planned, inputs, outputs })
    }
}

impl Prepared {
    /// Runs on this thread, into the given outputs, as [`BoundOp::call_into`] does.
    #[inline(always)]
    pub fn run(&mut self, inputs: &[Input<'_>], outputs: &mut [Output<TensorMut<'_>>]) -> Result<()> {
        let tensors = Request { inputs, outputs, omitted: Omitted::Skip };
        let asked = Asked { op: &self.op, tensors, borrows: &[], options: &CallOptions::DEFAULT };
        let outcome = match &mut self.planned.shortcut {
            // SAFETY: `prepare` made the plan for this op, and neither changes.
            Some(shortcut) => unsafe { shortcut.assume_op(&self.op) }.run_into(asked),
            None => None,
        };
        if let Some(outcome) = outcome {
            outcome
        } else {
            self.call(inputs, &[], outputs, &CallOptions::DEFAULT).map(drop)
        }
    }

    /// As [`run`](Self::run), with options. It returns the outputs that were prepared as [`Output::Allocate`].
    pub fn run_with(
        &mut self,
        inputs: &[Input<'_>],
        outputs: &mut [Output<TensorMut<'_>>],
        options: &CallOptions<'_>,
    ) -> Result<Outputs<Tensor>> {
        self.call(inputs, &[], outputs, options)
    }

    /// As [`run`](Self::run), for an op that writes into some of its inputs, as [`BoundOp::call_mut`] does.
    pub fn run_mut(&mut self, inputs: &mut [InputMut<'_>], outputs: &mut [Output<TensorMut<'_>>]) -> Result<()> {
        self.run_mut_with(inputs, outputs, &CallOptions::DEFAULT).map(drop)
    }

    /// As [`run_mut`](Self::run_mut), with options. It returns what [`run_with`](Self::run_with) does.
    pub fn run_mut_with(
        &mut self,
        inputs: &mut [InputMut<'_>],
        outputs: &mut [Output<TensorMut<'_>>],
        options: &CallOptions<'_>,
    ) -> Result<Outputs<Tensor>> {
        self.call(&views_of(inputs), inputs, outputs, options)
    }

    #[inline(never)]
    fn call(
        &mut self,
        inputs: &[Input<'_>],
        borrows: &[InputMut<'_>],
        outputs: &[Output<TensorMut<'_>>],
        options: &CallOptions<'_>,
    ) -> Result<Outputs<Tensor>> {
        let asked =
            Asked { op: &self.op, tensors: Request { inputs, outputs, omitted: Omitted::Skip }, borrows, options };
        if let Some(outcome) = self.planned.shortcut.as_mut().and_then(|shortcut| shortcut.run(asked)) {
            return outcome;
        }
        self.op.watched(options, || {
            if !self.planned.answers(&self.op, asked.tensors) {
                self.compare(asked)?;
            }
            // SAFETY: the tensors are as prepared, by their keys or by their specs.
            unsafe { self.planned.call(asked) }
        })
    }

    /// Strided, misaligned and quantized tensors get here though they match.
    fn compare(&self, Asked { tensors, .. }: Asked<'_>) -> Result<()> {
        let (prepared, given) =
            ((self.inputs.len(), self.outputs.len()), (tensors.inputs.len(), tensors.outputs.len()));
        ensure!(prepared == given, WrongType, "it was prepared for {prepared:?} inputs and outputs, got {given:?}");
        let schema = self.op.schema();
        for ((prepared, given), input) in self.inputs.iter().zip(tensors.inputs).zip(&schema.inputs) {
            let given = given.map_ref(Describe::spec);
            expect(*prepared == given, prepared.as_slice(), given.as_slice())
                .map_err(|e| e.about("input", &input.name))?;
        }
        for ((prepared, given), output) in self.outputs.iter().zip(tensors.outputs).zip(&schema.outputs) {
            let given = given.map_ref(Describe::spec);
            expect(*prepared == given, prepared.given(), given.given()).map_err(|e| e.about("output", &output.name))?;
        }
        Ok(())
    }
}

fn expect(same: bool, prepared: &[TensorSpec], given: &[TensorSpec]) -> Result<()> {
    let list = |specs: &[TensorSpec]| if specs.is_empty() { "no tensor".into() } else { comma_list(specs) };
    ensure!(same || prepared != given, WrongType, "it is passed in another way than was prepared");
    ensure!(same, WrongValue, "it was prepared for {}, got {}", list(prepared), list(given));
    Ok(())
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { op, inputs, outputs, .. } = self;
        f.debug_struct("Prepared").field("op", op).field("inputs", inputs).field("outputs", outputs).finish()
    }
}
