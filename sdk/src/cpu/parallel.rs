//! Parallel loops. Each task is handed its own part of the outputs, so all of this is safe code.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use anyhow::{Error, Result, anyhow};

use super::{Block, CpuContext, Split};
use crate::export::catch;
use crate::memory;

/// How many cheap elements are worth a task of their own.
pub const GRAIN: usize = 1 << 15;

/// More tasks than threads, so that one slow thread does not hold up the rest.
const TASKS_PER_THREAD: usize = 4;

/// A task of this many grains takes about a millisecond. A longer one would keep a cancelled call waiting.
pub(super) const MOST_GRAINS: usize = 32;

/// Bounds what tasks cost a loop whose grain is far too small.
const MOST_TASKS: usize = 1 << 14;

/// Chunks start at a multiple of this many elements, so that two tasks do not write to one cache line.
const CHUNK_MULTIPLE: usize = 64;

/// How many rows are worth a task of their own, if each costs as much as `row_cost` cheap elements.
#[inline]
pub const fn grain(row_cost: usize) -> usize {
    if row_cost == 0 { GRAIN } else { GRAIN.div_ceil(row_cost) }
}

/// What a task may return: nothing, or `Result<()>`.
#[diagnostic::on_unimplemented(message = "a task returns `()` or `Result<()>`, not `{Self}`")]
pub trait TaskResult: sealed::Sealed {
    /// The same as a `Result`.
    #[doc(hidden)]
    fn into_result(self) -> Result<()>;
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for () {}
    impl Sealed for anyhow::Result<()> {}
}

impl TaskResult for () {
    #[inline]
    fn into_result(self) -> Result<()> {
        Ok(())
    }
}

impl TaskResult for Result<()> {
    #[inline]
    fn into_result(self) -> Result<()> {
        self
    }
}

impl CpuContext {
    /// Runs `task` for each index below `count`. An index names a task, never a thread.
    ///
    /// Tasks share what they capture, so they cannot write to an output. The other loops hand out parts of one.
    pub fn parallel_for<R: TaskResult>(&self, count: usize, task: impl Fn(usize) -> R + Sync) -> Result<()> {
        self.run_tasks(count, &|index| task(index).into_result())
    }

    /// Runs `task` on each item of an iterator, for parts that the other loops cannot cut.
    ///
    /// ```
    /// # use opdock_sdk::prelude::*;
    /// fn sort_rows(cx: &CpuContext, x: InOut<i32>) -> Result<()> {
    ///     let [_, width] = x.dims();
    ///     cx.parallel_each(x.into_slice().chunks_mut(width), |row| row.sort_unstable())
    /// }
    /// ```
    pub fn parallel_each<I, R>(&self, items: I, task: impl Fn(I::Item) -> R + Sync) -> Result<()>
    where
        I: IntoIterator<IntoIter: ExactSizeIterator + Send>,
        R: TaskResult,
    {
        let items = items.into_iter();
        let (count, items) = (items.len(), Mutex::new(items));
        self.parallel_for(count, |_| {
            // The lock is poisoned only if the iterator panicked, which another task is reporting.
            let item = items.lock().ok().and_then(|mut items| items.next());
            item.map_or(Ok(()), |item| task(item).into_result())
        })
    }

    /// Cuts each of `parts` into `rows` equal rows, and runs `task` on blocks of them, with the rows' numbers.
    ///
    /// `parts` is a view or a slice, an `Option` of one, or a tuple of these; their rows may differ in length. A block has
    /// about `grain` rows or more, and small work runs as one block on this thread. A [`Rows`](crate::views::Rows) view is cut
    /// only between its own rows, so with `rows` tokens its block has all the heads of some tokens.
    ///
    /// ```
    /// # use opdock_sdk::prelude::*;
    /// fn row_sums(cx: &CpuContext, x: In<f32>, sums: Out<f32>) -> Result<()> {
    ///     let [rows, width] = x.dims();
    ///     cx.parallel_rows(rows, grain(width), (x, sums), |_, (x, sums)| {
    ///         for (row, sum) in sums.iter_mut().enumerate() {
    ///             *sum = x[row * width..][..width].iter().sum();
    ///         }
    ///     })
    /// }
    /// ```
    #[inline(always)]
    pub fn parallel_rows<P: Split, R: TaskResult>(
        &self,
        rows: usize,
        grain: usize,
        parts: P,
        task: impl Fn(Range<usize>, P::Block) -> R + Sync,
    ) -> Result<()> {
        let block = parts.into_block();
        if !block.has_rows(rows) {
            return Err(unequal_rows(rows));
        }
        if rows / 2 < grain { task(0..rows, block).into_result() } else { self.run_blocks(rows, grain, 1, block, task) }
    }

    /// Runs `task` on chunks of `parts`, which must have the same length, with the elements' positions.
    ///
    /// This is [`parallel_rows`](Self::parallel_rows) with one element in a row. [`GRAIN`] suits cheap arithmetic.
    ///
    /// ```
    /// # use opdock_sdk::prelude::*;
    /// fn add(cx: &CpuContext, a: In<f32>, b: In<f32>, sum: Out<f32>) -> Result<()> {
    ///     cx.parallel_chunks(GRAIN, (a, b, sum), |_, (a, b, sum)| {
    ///         sum.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum = a + b);
    ///     })
    /// }
    /// ```
    #[inline(always)]
    pub fn parallel_chunks<P: Split, R: TaskResult>(
        &self,
        grain: usize,
        parts: P,
        task: impl Fn(Range<usize>, P::Block) -> R + Sync,
    ) -> Result<()> {
        let block = parts.into_block();
        let length = block.length().unwrap_or(0);
        if !block.all_lengths(|own| own == length) {
            return Err(unequal_lengths());
        }
        self.run_chunks(length, grain, block, task)
    }

    #[inline(always)]
    pub(super) fn run_chunks<B: Block, R: TaskResult>(
        &self,
        length: usize,
        grain: usize,
        block: B,
        task: impl Fn(Range<usize>, B) -> R + Sync,
    ) -> Result<()> {
        if length < grain.saturating_mul(2) {
            return task(0..length, block).into_result();
        }
        self.run_blocks(length, grain, CHUNK_MULTIPLE.min(grain), block, task)
    }

    /// Out of line, so that small work pays for none of it.
    #[inline(never)]
    #[cold]
    pub(super) fn run_blocks<B: Block, R: TaskResult>(
        &self,
        rows: usize,
        grain: usize,
        multiple: usize,
        mut rest: B,
        task: impl Fn(Range<usize>, B) -> R + Sync,
    ) -> Result<()> {
        let block_rows = self.block_rows(rows, grain, multiple);
        // A block belongs to its task's index, since the host gives a core the same indices in each loop.
        let blocks = memory::collect((0..rows).step_by(block_rows).map(|start| {
            let end = rows.min(start + block_rows);
            Mutex::new(Some((start..end, rest.split_off(end - start, rows - start))))
        }))?;
        self.parallel_for(blocks.len(), |index| {
            let taken = blocks[index].lock().ok().and_then(|mut block| block.take());
            taken.map_or(Ok(()), |(range, block)| task(range, block).into_result())
        })
    }

    pub(super) fn block_rows(&self, rows: usize, grain: usize, multiple: usize) -> usize {
        let (threads, grains) = (self.thread_count(), rows / grain.max(1));
        let to_share = match (threads, grains) {
            (1, _) | (_, 0) => 1,
            (threads, worthwhile) if worthwhile < threads => worthwhile,
            (threads, worthwhile) => threads * TASKS_PER_THREAD.min(worthwhile / threads),
        };
        let to_stop_soon = (grains / MOST_GRAINS).min(MOST_TASKS).next_multiple_of(threads);
        let tasks = to_share.max(to_stop_soon);
        rows.div_ceil(tasks).max(1).next_multiple_of(multiple.max(1))
    }

    fn run_tasks(&self, count: usize, task: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<()> {
        let run = |index| self.check_cancelled().and_then(|()| catch(|| task(index)));
        if count <= 1 {
            return (0..count).try_for_each(run);
        }
        let failure = OnceLock::new();
        self.run_on_pool(count, &|index| {
            if failure.get().is_none()
                && let Err(error) = run(index)
                && let Err(later) = failure.set(error)
            {
                crate::export::discard(later);
            }
        })?;
        failure.into_inner().map_or(Ok(()), Err)
    }
}

#[cold]
#[inline(never)]
pub(super) fn unequal_rows(rows: usize) -> Error {
    anyhow!("a parallel loop cannot cut each of its parts into {rows} equal rows")
}

#[cold]
#[inline(never)]
pub(super) fn unequal_lengths() -> Error {
    anyhow!("the parts of a parallel loop differ in length")
}
