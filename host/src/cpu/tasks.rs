//! Hands out each index below a count exactly once.
//!
//! The indices are cut into one share for each thread, and a thread goes on to the others' shares only when its own is
//! done. So from one loop to the next, a part of a tensor mostly goes to the core that has it in its cache.

use std::sync::atomic::{AtomicUsize, Ordering};

use smallvec::SmallVec;

pub(crate) struct Tasks<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    shares: SmallVec<[Share; 8]>,
}

/// It has a cache line to itself.
#[repr(align(64))]
struct Share {
    next: AtomicUsize,
    end: usize,
}

impl<'a> Tasks<'a> {
    pub(crate) fn new(count: usize, threads: usize, task: &'a (dyn Fn(usize) + Sync)) -> Self {
        let (each, extra) = (count / threads, count % threads);
        let start = |share: usize| share * each + share.min(extra);
        let share = |share| Share { next: AtomicUsize::new(start(share)), end: start(share + 1) };
        Self { task, shares: (0..threads).map(share).collect() }
    }

    /// Runs the next task for the thread with this number, if one is left.
    pub(crate) fn run_one(&self, thread: usize) -> bool {
        let (before, from_own) = self.shares.split_at(thread % self.shares.len());
        from_own.iter().chain(before).find_map(Share::claim).map(self.task).is_some()
    }

    pub(super) fn any_left(&self) -> bool {
        self.shares.iter().any(|share| share.next.load(Ordering::Relaxed) < share.end)
    }
}

impl Share {
    fn claim(&self) -> Option<usize> {
        self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |next| (next < self.end).then(|| next + 1)).ok()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::Tasks;

    #[test]
    fn a_thread_begins_with_its_own_share_and_then_does_all_others() {
        let seen = Mutex::new(Vec::new());
        let task = |index| seen.lock().unwrap().push(index);
        let tasks = Tasks::new(8, 3, &task);
        assert!(tasks.run_one(0) && tasks.run_one(2));
        while tasks.run_one(4) {}
        assert!(!tasks.any_left());
        assert_eq!(*seen.lock().unwrap(), [0, 6, 3, 4, 5, 7, 1, 2]);
    }
}
