//! A plan with its kernel, and the steps that a call takes once it has one.

use opdock_abi::Device;

use super::context::{Asked, Call};
use super::place::Operands;
use super::shortcut::Shortcut;
use super::{cuda, fast_paths, outlines};
use crate::error::Result;
use crate::ffi::Launcher;
use crate::plan::{Plan, QuantizedInputs, Request};
use crate::plugin::Binding;
use crate::{BoundOp, CallOptions, Describe, Outputs, Tensor};

#[derive(Default)]
pub(super) struct Planned {
    pub(super) plan: Plan,
    quantized: QuantizedInputs,
    /// Both are made ready when the plan is first run, unless its plugin is isolated.
    launcher: Option<Launcher>,
    pub(super) shortcut: Option<Shortcut>,
    /// That of a plan which keys cannot tell. Only a call that is known to be the planned one may be offered to it.
    unkeyed_shortcut: Option<Shortcut>,
    is_ready: bool,
    /// What the launcher was made for. A new plan that agrees in this keeps it.
    launches: Launches,
}

#[derive(Default, PartialEq)]
struct Launches {
    op_id: u64,
    kernel: usize,
    device: Device,
    places: [usize; 2],
}

impl Planned {
    /// As [`Plan::remake`].
    #[inline]
    pub(super) fn remake(&mut self, op: &BoundOp, request: Request<'_, impl Describe, impl Describe>) -> Result<()> {
        self.is_ready = false;
        self.shortcut = None;
        self.unkeyed_shortcut = None;
        self.quantized.forget();
        outlines::remake(&mut self.plan, op, request)?;
        if !self.plan.is_reusable() {
            self.quantized.note(op, request);
        }
        Ok(())
    }

    /// Whether this can stand for a new plan of `request`.
    #[inline]
    pub(super) fn answers(&self, op: &BoundOp, request: Request<'_, impl Describe, impl Describe>) -> bool {
        fast_paths::fast_paths_are_on()
            && (self.plan.answers(op, request) || self.quantized.answer(&self.plan, op, request))
    }

    /// Gets the kernel ready, and builds the op's state, if this is the first time.
    #[inline]
    pub(super) fn make_ready(&mut self, op: &BoundOp, options: &CallOptions<'_>) -> Result<()> {
        if self.is_ready { Ok(()) } else { self.first_use(op, options) }
    }

    #[inline(never)]
    fn first_use(&mut self, op: &BoundOp, options: &CallOptions<'_>) -> Result<()> {
        let plan = &self.plan;
        let places = [plan.inputs.len(), plan.outputs.len()];
        let launches = Launches { op_id: op.id(), kernel: plan.kernel, device: plan.kernel_device, places };
        if self.launches != launches || plan.device != Device::Cpu {
            self.launcher = launcher(op, plan, places, options)?;
            self.launches = launches;
        }
        if let Some(launcher) = self.launcher.as_ref().filter(|_| plan.is_reusable()) {
            // SAFETY: the plan is reusable, and the launcher was made for its op and kernel.
            self.shortcut = unsafe { Shortcut::new(plan, plan.op_id, launcher) };
        }
        self.is_ready = true;
        Ok(())
    }

    /// Offers a call to the plan's shortcut. A plan that keys cannot tell gets one here.
    ///
    /// # Safety
    /// As for [`call`](Self::call).
    #[inline]
    pub(super) unsafe fn offer_shortcut(&mut self, asked: Asked<'_>) -> Option<Result<Outputs<Tensor>>> {
        let shortcut = if self.plan.is_reusable() {
            &mut self.shortcut
        } else {
            if self.unkeyed_shortcut.is_none() {
                // SAFETY: only this function runs it, and each caller vouches that its call is the planned one.
                self.unkeyed_shortcut = unsafe { Shortcut::new(&self.plan, asked.op.id(), self.launcher.as_ref()?) };
            }
            &mut self.unkeyed_shortcut
        };
        shortcut.as_mut()?.run(asked)
    }

    /// Places, runs and finishes a call.
    ///
    /// # Safety
    /// The plan must be ready, and have been made for the call's op, and for tensors of the very types and shapes of its own.
    #[inline]
    pub(super) unsafe fn call(&self, asked: Asked<'_>) -> Result<Outputs<Tensor>> {
        let call = Call { asked, plan: &self.plan, by_kernel: Default::default() };
        let steps = || {
            let mut operands = Operands::default();
            call.place(&mut operands)?;
            // SAFETY: the operands were just placed, and the launcher was made with the plan.
            unsafe { call.run(self.launcher.as_ref(), &operands) }?;
            call.finish(&mut operands)
        };
        if self.plan.device == Device::Cpu { steps() } else { call.on_cuda(steps) }
    }
}

/// A worker gets its kernels ready by itself, again after each restart, so an isolated op has none.
fn launcher(op: &BoundOp, plan: &Plan, places: [usize; 2], options: &CallOptions<'_>) -> Result<Option<Launcher>> {
    if let Binding::Isolated(_) = op.binding() {
        return Ok(None);
    }
    if plan.falls_back() {
        cuda::log_fallback(op);
    }
    let _context = (plan.kernel_device != Device::Cpu).then(|| cuda::begin(op, plan, options)).transpose()?;
    op.launcher(plan.kernel, plan.kernel_device, places, options).map(Some)
}
