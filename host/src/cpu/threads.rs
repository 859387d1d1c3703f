//! The one thread pool that all plugins share.
//!
//! It is not rayon's, whose caller sleeps while the workers compute and whose size is fixed. Here the caller takes part,
//! so a loop that is over before a worker wakes has lost nothing.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::tasks::Tasks;
use super::{spin_for, spin_within};
use crate::{linux::fork::PerProcess, lock};

const MOST_THREADS: usize = 1024;

/// How long a thread with nothing left to do stays awake for a loop's last tasks. If it slept, the next loop would begin
/// without it, and its share would move to another core's cache.
const LAST_TASKS: Duration = Duration::from_micros(500);

/// Zero until it is first read or set.
static LIMIT: AtomicUsize = AtomicUsize::new(0);
static POOL: PerProcess<Pool> = PerProcess::new();

thread_local! {
    /// This thread is already counted in [`Pool::computing`].
    static COMPUTING: Cell<bool> = const { Cell::new(false) };
}

/// Sets how many threads may work on the kernels' parallel loops, callers included, up to 1,024.
///
/// It may be called at any time. Zero restores the default, one for each available core.
pub fn set_num_threads(threads: usize) {
    LIMIT.store(threads.min(MOST_THREADS), Ordering::Relaxed);
}

/// How many threads may work on the kernels' parallel loops, callers included.
pub fn num_threads() -> usize {
    match LIMIT.load(Ordering::Relaxed) {
        0 => {
            let cores = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
            LIMIT.compare_exchange(0, cores, Ordering::Relaxed, Ordering::Relaxed).err().unwrap_or(cores)
        }
        limit => limit,
    }
}

/// Runs `task` for each index below `count`, on this thread and on any workers that the limit leaves free.
///
/// `task` must not unwind: it is a call into a plugin, which catches its own panics.
pub(crate) fn parallel_for(count: usize, task: &(dyn Fn(usize) + Sync)) {
    let helpers = count.min(num_threads()).saturating_sub(1);
    if helpers == 0 {
        return (0..count).for_each(task);
    }
    let pool = POOL.get();
    let job = Job { tasks: Tasks::new(count, helpers + 1, task), helpers: AtomicUsize::new(0) };
    let _posted = pool.post(&job, helpers);
    while job.tasks.run_one(0) {}
}

struct Job<'a> {
    tasks: Tasks<'a>,
    /// Workers that hold a reference to this job. It changes only under the pool's lock.
    helpers: AtomicUsize,
}

#[derive(Default)]
struct Pool {
    state: Mutex<State>,
    /// Rises whenever there may be new work, for spinning workers to watch.
    posts: AtomicUsize,
    /// Callers inside a parallel loop, and workers that help them. It changes only under the lock.
    computing: AtomicUsize,
    work_posted: Condvar,
    helper_left: Condvar,
}

#[derive(Default)]
struct State {
    /// Each lives on its caller's stack, for as long as its [`Posted`] does.
    jobs: Vec<&'static Job<'static>>,
    workers: usize,
    sleeping_workers: usize,
    sleeping_callers: usize,
}

/// Withdraws a job when dropped, and waits until no worker refers to it.
struct Posted<'a> {
    pool: &'static Pool,
    job: &'a Job<'a>,
    nested: bool,
}

impl Pool {
    fn post<'a>(&'static self, job: &'a Job<'a>, helpers: usize) -> Posted<'a> {
        let posted = Posted { pool: self, job, nested: COMPUTING.replace(true) };
        let mut state = lock(&self.state);
        self.computing.fetch_add(usize::from(!posted.nested), Ordering::Relaxed);
        // SAFETY: `posted` borrows the job, and its drop ends every use of this reference. The only caller never leaks it.
        state.jobs.push(unsafe { std::mem::transmute::<&Job<'_>, &'static Job<'static>>(job) });
        // A thread that cannot be started only leaves more work for the caller.
        while state.workers < helpers {
            let number = state.workers + 1;
            if thread::Builder::new().name("opdock-worker".into()).spawn(move || self.serve(number)).is_err() {
                break;
            }
            state.workers = number;
        }
        let awake = state.workers - state.sleeping_workers;
        // Workers that are awake come by themselves, unless another job has them.
        let missing = if state.jobs.len() == 1 { helpers.saturating_sub(awake) } else { helpers };
        let to_wake = missing.min(state.sleeping_workers);
        self.posts.fetch_add(1, Ordering::Relaxed);
        drop(state);
        (0..to_wake).for_each(|_| self.work_posted.notify_one());
        posted
    }

    /// Workers are numbered from 1, since a job's caller is its thread 0.
    fn serve(&self, number: usize) {
        COMPUTING.set(true);
        let mut state = lock(&self.state);
        let mut has_just_helped = false;
        loop {
            let has_room = self.computing.load(Ordering::Relaxed) < num_threads();
            let job = state.jobs.iter().copied().find(|job| has_room && job.tasks.any_left());
            let will_help = job.is_some();
            state = match job {
                Some(job) => self.help(state, job, number),
                None => self.idle(state, has_just_helped),
            };
            has_just_helped = will_help;
        }
    }

    fn help<'a>(&'a self, state: MutexGuard<'a, State>, job: *const Job<'_>, number: usize) -> MutexGuard<'a, State> {
        // SAFETY: the job is in `state.jobs`, and we hold the lock. Once counted in `helpers`, we keep it alive until the
        // decrement below, which is our last use.
        let job = unsafe { &*job };
        job.helpers.fetch_add(1, Ordering::Relaxed);
        self.computing.fetch_add(1, Ordering::Relaxed);
        drop(state);

        while job.tasks.run_one(number) && self.computing.load(Ordering::Relaxed) <= num_threads() {}

        let state = lock(&self.state);
        self.computing.fetch_sub(1, Ordering::Relaxed);
        job.helpers.fetch_sub(1, Ordering::Release);
        if state.sleeping_callers > 0 {
            self.helper_left.notify_all();
        }
        state
    }

    fn idle<'a>(&'a self, state: MutexGuard<'a, State>, has_just_helped: bool) -> MutexGuard<'a, State> {
        let seen = self.posts.load(Ordering::Relaxed);
        let has_news = || self.posts.load(Ordering::Relaxed) != seen;
        drop(state);
        if has_just_helped {
            spin_within(LAST_TASKS, || (has_news() || self.computing.load(Ordering::Relaxed) == 0).then_some(()));
        }
        spin_for(|| has_news().then_some(()));

        let mut state = lock(&self.state);
        if !has_news() {
            state.sleeping_workers += 1;
            state = self.work_posted.wait(state).unwrap_or_else(PoisonError::into_inner);
            state.sleeping_workers -= 1;
        }
        state
    }
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        let Self { pool, job, nested } = *self;
        let mut state = lock(&pool.state);
        state.jobs.retain(|other| !std::ptr::addr_eq(*other, job));
        pool.computing.fetch_sub(usize::from(!nested), Ordering::Relaxed);
        COMPUTING.set(nested);
        if state.jobs.iter().any(|other| other.tasks.any_left()) {
            // Our place under the limit is free for a worker now.
            pool.posts.fetch_add(1, Ordering::Relaxed);
            pool.work_posted.notify_one();
        }
        drop(state);

        let is_helped = || job.helpers.load(Ordering::Acquire) > 0;
        if spin_within(LAST_TASKS, || (!is_helped()).then_some(())).is_none() {
            let mut state = lock(&pool.state);
            state.sleeping_callers += 1;
            state = pool.helper_left.wait_while(state, |_| is_helped()).unwrap_or_else(PoisonError::into_inner);
            state.sleeping_callers -= 1;
        }
    }
}
