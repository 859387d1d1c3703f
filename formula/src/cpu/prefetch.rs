//! Shares out among a formula's steps the fetching of what the next ones will need.
//!
//! Only a few steps touch the tensors. Left alone, the memory would idle during the others, and those few would wait for it.

use std::cmp::Reverse;

use opdock_simd::raw::prefetch_line;

use super::code::Step;
use crate::graph::Op;

/// What can be fetched in the time of one cheap op on a vector. Asking for more only makes the steps wait.
const BYTES_PER_COST: usize = 32;

/// What one step fetches: for each vector that it computes, `bytes` of the argument at `position`.
#[derive(Clone, Copy)]
pub struct Share {
    pub position: usize,
    /// What other steps fetch of that argument before this, in the same unit.
    pub start: usize,
    pub bytes: usize,
}

/// A share for each step that gets one, by its cost. A vector of each of `arguments` has `vector_bytes`.
pub fn shares(steps: &[&Step], arguments: &[usize], vector_bytes: usize) -> Vec<Option<Share>> {
    let mut dearest_first: Vec<usize> = (0..steps.len()).filter(|&at| prefetches(steps[at])).collect();
    if dearest_first.len() == 1 {
        // It touches the tensors itself, evenly, and the CPU's own prefetching keeps up with that.
        dearest_first.clear();
    }
    dearest_first.sort_by_key(|&at| Reverse(steps[at].cost()));
    let cost_of = |crew: &[usize]| crew.iter().map(|&at| steps[at].cost()).sum::<usize>();
    let affordable = cost_of(&dearest_first) * BYTES_PER_COST / vector_bytes;
    let mut crews: Vec<Vec<usize>> = vec![Vec::new(); arguments.len().min(affordable)];
    for at in dearest_first {
        if let Some(crew) = crews.iter_mut().min_by_key(|crew| cost_of(crew)) {
            crew.push(at);
        }
    }

    let mut shares = vec![None; steps.len()];
    for (crew, &position) in crews.iter().zip(arguments) {
        let fetched_by = |count: usize| vector_bytes * cost_of(&crew[..count]) / cost_of(crew);
        for (number, &at) in crew.iter().enumerate() {
            let start = fetched_by(number);
            shares[at] = Some(Share { position, start, bytes: fetched_by(number + 1) - start });
        }
    }
    shares
}

fn prefetches(step: &Step) -> bool {
    matches!(step, Step::Apply { .. } | Step::Reduce { op: Op::Dot, .. })
}

/// Where a loop prefetches. That may be any address.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub next: *const u8,
    pub step: usize,
}

impl Cursor {
    /// For a loop that has nothing to fetch. It stays on a line that is in the cache.
    pub const IDLE: Self = Self { next: &0, step: 0 };

    /// Prefetches a line, and moves on.
    #[inline(always)]
    #[must_use]
    pub fn fetch(self) -> Self {
        prefetch_line(self.next);
        Self { next: self.next.wrapping_add(self.step), ..self }
    }
}
