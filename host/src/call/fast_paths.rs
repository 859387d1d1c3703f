//! What a fast path may skip. This is the one statement of it, for the host and for every front end.
//!
//! A fast path recognizes a call for which a step has nothing left to decide, and leaves that step out:
//!
//! | Step | May be skipped when | Used by |
//! |---|---|---|
//! | describe, in part | a tensor can be viewed where it lies, with nothing converted | a front end |
//! | describe, in part | a DLPack tensor differs from an earlier one only in its address | `adapter/template.rs`, for `adapters/c` |
//! | plan | the op and every argument's key equal those of an earlier plan | `cache.rs`, `kept.rs`, `Prepared` |
//! | plan | an input is quantized, and the inputs' whole types equal those of an earlier plan | `plan/quantized.rs` |
//! | plan, in part | the call differs from an earlier one only in sizes and params, and the op's declarations ask no more of those than that some sizes be equal | `outlines.rs` |
//! | inferring an output's shape | the inputs' shapes are those of an earlier call; the call then checks it | a front end |
//! | place, finish | the keys say that every tensor suits the kernel as it is | `shortcut.rs` |
//!
//! A key does not show the right to write, nor where a tensor lies, so those two are checked in every call. It does show
//! that a tensor does not overlap itself. Memory that is used again (`tensor/spares.rs`) skips no step.
//!
//! A fast path decides nothing, and refuses nothing. When in doubt it declines, having changed nothing, and the general
//! steps take the call. So results and errors are the same with fast paths and without, which the tests check.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use tracing::{Level, level_filters::LevelFilter};

/// Why calls must take every step. One word has them all, so that a call pays for one load.
static OBSTACLES: AtomicU8 = AtomicU8::new(0);

#[derive(Clone, Copy)]
pub(super) enum Obstacle {
    SwitchedOff = 1,
    Statistics = 2,
}

impl Obstacle {
    pub(super) fn set(self, stands: bool) {
        if stands {
            OBSTACLES.fetch_or(self as u8, Relaxed);
        } else {
            OBSTACLES.fetch_and(!(self as u8), Relaxed);
        }
    }

    #[inline(always)]
    pub(super) fn stands(self) -> bool {
        OBSTACLES.load(Relaxed) & self as u8 != 0
    }
}

/// For tests: turns every fast path in this process off, or on again.
#[doc(hidden)]
pub fn set_fast_paths(on: bool) {
    Obstacle::SwitchedOff.set(!on);
}

/// Whether a front end may take a fast path of its own.
#[doc(hidden)]
#[inline(always)]
pub fn fast_paths_are_on() -> bool {
    !Obstacle::SwitchedOff.stands()
}

/// Whether a call may go straight to its kernel, where neither statistics nor a trace would see it.
#[inline(always)]
pub(super) fn is_way_clear() -> bool {
    OBSTACLES.load(Relaxed) == 0 && !is_traced()
}

#[inline(always)]
pub(super) fn is_traced() -> bool {
    #[cold]
    fn has_subscriber() -> bool {
        tracing::span_enabled!(Level::TRACE)
    }

    LevelFilter::current() == LevelFilter::TRACE && has_subscriber()
}
