//! Each thread's recent outlines, which spare a call with new sizes or new params most of its planning.

use std::cell::Cell;

use super::fast_paths;
use crate::error::Result;
use crate::plan::{Outline, Plan, Request};
use crate::tensor::{Algebra, Key};
use crate::{BoundOp, Describe};

const SLOT_BITS: u32 = 8;

thread_local! {
    static OUTLINES: [Cell<Option<Box<Outline>>>; 1 << SLOT_BITS] = const { [const { Cell::new(None) }; 1 << SLOT_BITS] };
}

/// As [`Plan::remake`], from an outline if this thread has one. If not, it keeps one for the next time.
#[inline]
pub(super) fn remake<I: Describe, O: Describe>(
    plan: &mut Plan,
    op: &BoundOp,
    request: Request<'_, I, O>,
) -> Result<()> {
    let Some(id) = op.outline_id().filter(|_| fast_paths::fast_paths_are_on()) else {
        return plan.remake(op, request, &mut Algebra::concrete());
    };
    let mut digest = request.omitted as u64;
    request.all_keys(|key| {
        digest = digest.rotate_left(7).wrapping_add(key.digest_of_kind());
        true
    });
    let slot = Key::slot(digest, SLOT_BITS).wrapping_add(id as usize) % (1 << SLOT_BITS);

    // A thread that is exiting has none.
    let mut outline = OUTLINES.try_with(|outlines| outlines[slot].take()).ok().flatten();
    let mut outcome = Ok(());
    if !outline.as_ref().is_some_and(|outline| outline.fill(op, request, plan)) {
        outcome = plan.remake(op, request, &mut Algebra::concrete());
        if outcome.is_ok() {
            outline = Outline::new(op, request).map(Box::new).or(outline);
        }
    }
    _ = OUTLINES.try_with(|outlines| outlines[slot].set(outline));
    outcome
}
