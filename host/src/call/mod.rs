//! Inline calls: the entry points here, and the steps from a plan to a result in `planned.rs`.

mod allocate;
mod backward;
mod cache;
mod conflicts;
mod context;
mod cuda;
mod fast_paths;
mod finish;
mod infer;
mod kept;
mod observe;
mod outlines;
mod place;
mod planned;
mod prepared;
mod run;
mod shortcut;

pub use fast_paths::{fast_paths_are_on, set_fast_paths};
pub use kept::KeptShortcut;
pub use observe::collect_statistics;
pub use prepared::Prepared;

use context::{Asked, views_of};
use shortcut::Shortcut;

use crate::error::Result;
use crate::plan::{Omitted, Request};
use crate::{BoundOp, CallOptions, Input, InputMut, Output, Outputs, Tensor, TensorMut};

impl BoundOp {
    /// Checks the inputs, allocates the outputs and runs the op on this thread.
    ///
    /// Inputs go in the schema's order, and optional ones at the end may be left out.
    pub fn call(&self, inputs: &[Input<'_>]) -> Result<Outputs<Tensor>> {
        self.call_with(inputs, &mut [], &CallOptions::DEFAULT)
    }

    /// As [`call`](Self::call), for an op that returns one tensor.
    #[inline(always)]
    pub fn call_single(&self, inputs: &[Input<'_>]) -> Result<Tensor> {
        self.call_single_with(inputs, &CallOptions::DEFAULT)
    }

    /// As [`call_single`](Self::call_single), with options.
    #[inline(always)]
    pub fn call_single_with(&self, inputs: &[Input<'_>], options: &CallOptions<'_>) -> Result<Tensor> {
        let tensors = Request { inputs, outputs: &[], omitted: Omitted::Allocate };
        let outcome = by_shortcut(
            Asked { op: self, tensors, borrows: &[], options },
            #[inline(always)]
            |shortcut, asked| shortcut.run_one(asked),
        );
        if let Some(outcome) = outcome { outcome } else { self.plan_and_call_single(inputs, options) }
    }

    /// Checks all tensors and runs the op on this thread, into the given outputs. Those not given are skipped.
    ///
    /// An input that overlaps an output is copied first. After an error, what the outputs hold is not specified. An
    /// [`Output::Allocate`] is computed but not returned, which suits an [`Allocator`](crate::Allocator) that keeps the memory.
    #[inline(always)]
    pub fn call_into(&self, inputs: &[Input<'_>], outputs: &mut [Output<TensorMut<'_>>]) -> Result<()> {
        self.call_into_with(inputs, outputs, &CallOptions::DEFAULT)
    }

    /// As [`call_into`](Self::call_into), with options.
    #[inline(always)]
    pub fn call_into_with(
        &self,
        inputs: &[Input<'_>],
        outputs: &mut [Output<TensorMut<'_>>],
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let tensors = Request { inputs, outputs, omitted: Omitted::Skip };
        let outcome = by_shortcut(
            Asked { op: self, tensors, borrows: &[], options },
            #[inline(always)]
            |shortcut, asked| shortcut.run_into(asked),
        );
        if let Some(outcome) = outcome { outcome } else { self.plan_and_call_into(inputs, outputs, options) }
    }

    /// The general call: each output is given, allocated or skipped, and those that were allocated are returned.
    ///
    /// Outputs at the end may be left out. They are allocated, unless they are intermediates.
    pub fn call_with(
        &self,
        inputs: &[Input<'_>],
        outputs: &mut [Output<TensorMut<'_>>],
        options: &CallOptions<'_>,
    ) -> Result<Outputs<Tensor>> {
        let tensors = Request { inputs, outputs, omitted: Omitted::Allocate };
        by_any_path(Asked { op: self, tensors, borrows: &[], options })
    }

    /// As [`call`](Self::call), for an op that writes into some of its inputs.
    ///
    /// Each of those needs an exclusive borrow, and must overlap no other argument.
    ///
    /// ```no_run
    /// # use opdock_host::{BoundOp, Tensor};
    /// # fn example(add_rms_norm: &BoundOp, mut x: Tensor, mut residual: Tensor, weight: Tensor) -> opdock_host::Result<()> {
    /// add_rms_norm.call_mut(&mut [x.mutated(), residual.mutated(), weight.input().into()])?;
    /// # Ok(()) }
    /// ```
    pub fn call_mut(&self, inputs: &mut [InputMut<'_>]) -> Result<Outputs<Tensor>> {
        self.call_mut_with(inputs, &mut [], &CallOptions::DEFAULT)
    }

    /// As [`call_mut`](Self::call_mut), with outputs and options as for [`call_with`](Self::call_with).
    pub fn call_mut_with(
        &self,
        inputs: &mut [InputMut<'_>],
        outputs: &mut [Output<TensorMut<'_>>],
        options: &CallOptions<'_>,
    ) -> Result<Outputs<Tensor>> {
        let tensors = Request { inputs: &views_of(inputs), outputs, omitted: Omitted::Allocate };
        by_any_path(Asked { op: self, tensors, borrows: inputs, options })
    }

    /// It takes plain slices, which tells the compiler that the caller's arguments stay as they are.
    #[inline(never)]
    fn plan_and_call_into(
        &self,
        inputs: &[Input<'_>],
        outputs: &[Output<TensorMut<'_>>],
        options: &CallOptions<'_>,
    ) -> Result<()> {
        let tensors = Request { inputs, outputs, omitted: Omitted::Skip };
        plan_and_call(Asked { op: self, tensors, borrows: &[], options }).map(drop)
    }

    #[inline(never)]
    fn plan_and_call_single(&self, inputs: &[Input<'_>], options: &CallOptions<'_>) -> Result<Tensor> {
        let tensors = Request { inputs, outputs: &[], omitted: Omitted::Allocate };
        let outputs = plan_and_call(Asked { op: self, tensors, borrows: &[], options })?;
        outputs.into_single().map_err(|failure| self.blame(failure))
    }
}

#[inline(always)]
fn by_any_path(asked: Asked<'_>) -> Result<Outputs<Tensor>> {
    by_shortcut(asked, Shortcut::run).unwrap_or_else(|| plan_and_call(asked))
}

/// Offers a call to the shortcut of the plan that this thread may remember for it.
///
/// `run` must be a closure that is always inlined. A method's name is called through a shim, which call sites share.
#[inline(always)]
fn by_shortcut<'a, T>(asked: Asked<'a>, run: impl FnOnce(&mut Shortcut, Asked<'a>) -> Option<T>) -> Option<T> {
    let slot = cache::Slot::of(asked.op, asked.tensors);
    let mut planned = slot.take()?;
    let outcome = if let Some(shortcut) = &mut planned.shortcut { run(shortcut, asked) } else { None };
    slot.put(planned);
    outcome
}

#[inline(never)]
fn plan_and_call(asked: Asked<'_>) -> Result<Outputs<Tensor>> {
    asked.op.watched(asked.options, || {
        cache::with_planned(asked.op, asked.tensors, |planned| {
            planned.make_ready(asked.op, asked.options)?;
            // SAFETY: the plan is the one for this op and these tensors.
            unsafe { planned.offer_shortcut(asked).unwrap_or_else(|| planned.call(asked)) }
        })
    })
}
