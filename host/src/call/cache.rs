//! Each thread's recent plans.
//!
//! A call whose arguments have the very types and shapes of an earlier one has passed the same checks, so comparing the
//! two is a whole check. Plans are per thread, so that threads which call one op share nothing that is written.

use std::cell::Cell;

use super::planned::Planned;
use crate::error::Result;
use crate::plan::Request;
use crate::tensor::Key;
use crate::{BoundOp, Describe};

const SLOT_BITS: u32 = 10;

thread_local! {
    /// A plan is taken out while it is in use, so a call from inside a kernel finds its slot empty.
    static PLANS: [Cell<Option<Box<Planned>>>; 1 << SLOT_BITS] = const { [const { Cell::new(None) }; 1 << SLOT_BITS] };
}

/// Where this thread keeps the plan for one request.
#[derive(Clone, Copy)]
pub(super) struct Slot(usize);

impl Slot {
    /// Ops that were bound one after another and get the same shapes, as a graph's nodes do, never share a slot.
    #[inline(always)]
    pub(super) fn of<I: Describe, O: Describe>(op: &BoundOp, request: Request<'_, I, O>) -> Self {
        let mut digest = request.omitted as u64;
        request.all_keys(
            #[inline(always)]
            |key| {
                digest = digest.rotate_left(7).wrapping_add(key.digest());
                true
            },
        );
        Self(Key::slot(digest, SLOT_BITS).wrapping_add(op.id() as usize) % (1 << SLOT_BITS))
    }

    /// The plan in this slot, which may be another request's. A thread that is exiting has none.
    #[inline(always)]
    pub(super) fn take(self) -> Option<Box<Planned>> {
        PLANS.try_with(|plans| plans[self.0 % (1 << SLOT_BITS)].take()).ok()?
    }

    #[inline(always)]
    pub(super) fn put(self, plan: Box<Planned>) {
        if let Ok(Some(displaced)) = PLANS.try_with(|plans| plans[self.0 % (1 << SLOT_BITS)].replace(Some(plan))) {
            discard(displaced);
        }
    }
}

#[cold]
#[inline(never)]
fn discard(_: Box<Planned>) {}

/// Runs `work` with the plan for `request`, which is made only if this thread does not remember it.
#[inline]
pub(super) fn with_planned<I: Describe, O: Describe, T>(
    op: &BoundOp,
    request: Request<'_, I, O>,
    work: impl FnOnce(&mut Planned) -> Result<T>,
) -> Result<T> {
    let slot = Slot::of(op, request);
    let mut plan = match slot.take() {
        Some(plan) if plan.answers(op, request) => plan,
        stale => replan(op, request, stale)?,
    };
    let outcome = work(&mut plan);
    slot.put(plan);
    outcome
}

#[inline(never)]
fn replan<I: Describe, O: Describe>(
    op: &BoundOp,
    request: Request<'_, I, O>,
    stale: Option<Box<Planned>>,
) -> Result<Box<Planned>> {
    let mut planned = stale.unwrap_or_default();
    planned.remake(op, request).map(|()| planned)
}
