//! Stopping early, when the caller has cancelled the call or its deadline has passed.

use std::cmp::Ordering;
use std::ptr;

use anyhow::Result;
use opdock_abi::raw;

use super::CpuContext;
use super::parallel::{GRAIN, MOST_GRAINS};
use crate::error::host_status;
use crate::services::service;

impl CpuContext {
    /// Fails if the call should stop. Return that error, and the caller learns that it was cancelled, or timed out.
    ///
    /// The parallel loops ask this before each task. It takes about 50 ns, so a tight loop should use a
    /// [`work_meter`](Self::work_meter). Under a host that cannot cancel, it never fails.
    pub fn check_cancelled(&self) -> Result<()> {
        if self.0.raw().flags & raw::CALL_CAN_CHECK_CANCELLED == 0 {
            return Ok(());
        }
        let no_task = raw::Task { data: ptr::null(), run: None };
        // SAFETY: the call is in progress, and with this flag a loop of no tasks only asks.
        host_status(unsafe { service!(self.0.host(), parallel_for)(self.0.raw(), 0, no_task) }, "let the call go on")
    }

    /// Lets a long serial loop stop when the call is cancelled, at next to no cost for a short one.
    ///
    /// ```
    /// # use opdock_sdk::prelude::*;
    /// fn running_sums(cx: &CpuContext, x: Mut<f32>) -> Result<()> {
    ///     let (mut meter, mut sum) = (cx.work_meter(), 0.0);
    ///     for chunk in x.into_slice().chunks_mut(GRAIN) {
    ///         meter.add(chunk.len())?;
    ///         for x in chunk {
    ///             sum += *x;
    ///             *x = sum;
    ///         }
    ///     }
    ///     Ok(())
    /// }
    /// ```
    #[inline]
    pub fn work_meter(&self) -> WorkMeter<'_> {
        WorkMeter { cx: self, work: 0 }
    }

    /// As a slice's own `sort_unstable_by`, on this thread, but a long sort fails if the call should stop.
    pub fn sort_unstable_by<T>(&self, items: &mut [T], compare: impl Fn(&T, &T) -> Ordering + Copy) -> Result<()> {
        if items.len() <= GRAIN {
            items.sort_unstable_by(compare);
            return Ok(());
        }
        self.check_cancelled()?;
        let (lower, _, upper) = items.select_nth_unstable_by(items.len() / 2, compare);
        self.sort_unstable_by(lower, compare)?;
        self.sort_unstable_by(upper, compare)
    }
}

/// Counts a loop's work, and [asks whether to stop](CpuContext::check_cancelled) about once a millisecond.
#[derive(Debug)]
pub struct WorkMeter<'a> {
    cx: &'a CpuContext,
    work: usize,
}

impl WorkMeter<'_> {
    /// Counts work that costs as much as this many cheap elements. Fails if the call should stop.
    #[inline]
    pub fn add(&mut self, cost: usize) -> Result<()> {
        self.work = self.work.saturating_add(cost);
        if self.work < MOST_GRAINS * GRAIN {
            return Ok(());
        }
        self.work = 0;
        self.cx.check_cancelled()
    }
}
