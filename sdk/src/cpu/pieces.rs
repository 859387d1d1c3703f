//! A parallel loop over inputs with any strides.

use std::array;
use std::ops::Range;

use anyhow::Result;

use super::parallel::unequal_lengths;
use super::{Block, CpuContext, Split, TaskResult};
use crate::Element;
use crate::views::{Elements, In, Strided};

/// What a task gathers of all its inputs at a time. It stays in a core's own cache.
const GATHERED_BYTES: usize = 64 << 10;

/// The most elements of one input that it gathers, where rows are so wide that those bytes hold too few.
const MOST_GATHERED: usize = 1 << 20;

impl CpuContext {
    /// As [`parallel_chunks`](Self::parallel_chunks), for elementwise work on inputs with any strides.
    ///
    /// `task` gets a piece of each input as a slice, and the same elements of `parts`. A long run of neighbours is read
    /// where it lies, and the rest is gathered 64 KiB at a time, or for a wide transpose up to a million elements. For a
    /// [`Dense`](crate::views::Dense) view, the host would first copy the whole input.
    ///
    /// ```
    /// # use opdock_sdk::prelude::*;
    /// fn add(cx: &CpuContext, a: In<f32, Strided>, b: In<f32, Strided>, sum: Out<f32>) -> Result<()> {
    ///     cx.parallel_pieces(GRAIN, [a, b], sum, |[a, b], sum| {
    ///         sum.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum = a + b);
    ///     })
    /// }
    /// ```
    #[inline(always)]
    pub fn parallel_pieces<T: Element, const N: usize, P: Split, R: TaskResult>(
        &self,
        grain: usize,
        inputs: [In<T, Strided>; N],
        parts: P,
        task: impl Fn([&[T]; N], P::Block) -> R + Sync,
    ) -> Result<()> {
        const { assert!(N > 0, "there must be an input") };
        let block = parts.into_block();
        let length = inputs[0].len();
        let mut whole: [&[T]; N] = [&[]; N];
        let mut is_small_and_whole = length < grain.saturating_mul(2) && block.all_lengths(|own| own == length);
        for (whole, input) in whole.iter_mut().zip(inputs) {
            match input.without_strides() {
                Some(all) if all.len() == length => *whole = all,
                _ => is_small_and_whole = false,
            }
        }
        if is_small_and_whole { task(whole, block).into_result() } else { self.run_pieces(grain, inputs, block, task) }
    }

    /// Out of line, so that small work pays for none of it.
    #[inline(never)]
    #[cold]
    fn run_pieces<T: Element, const N: usize, B: Block, R: TaskResult>(
        &self,
        grain: usize,
        inputs: [In<T, Strided>; N],
        block: B,
        task: impl Fn([&[T]; N], B) -> R + Sync,
    ) -> Result<()> {
        let length = inputs[0].len();
        if inputs.iter().any(|input| input.len() != length) || !block.all_lengths(|own| own == length) {
            return Err(unequal_lengths());
        }
        // A task gets whole runs of a transposed input, and enough of them to use what it fetches of each cache line.
        let [runs, run] = inputs.iter().filter_map(|input| input.iter().runs_per_fetch()).max().unwrap_or([0, 0]);
        let (band, usual) = (runs.saturating_mul(run).min(MOST_GATHERED), GATHERED_BYTES / N / size_of::<T>());
        let in_pieces = |chunk: Range<usize>, block| {
            let sources = inputs.map(|input| input.iter_from(chunk.start));
            self.in_pieces(sources, chunk.len(), band.max(usual), block, &task)
        };
        if band <= usual || length / 2 < band {
            return self.run_chunks(length, grain.max(band), block, in_pieces);
        }
        self.run_blocks(length, grain.max(band), run.min(band), block, in_pieces)
    }

    /// Runs `task` on the next `left` elements of the sources, and on all of `rest`. It gathers up to `room` at a time.
    fn in_pieces<T: Element, const N: usize, B: Block, R: TaskResult>(
        &self,
        mut sources: [Elements<T>; N],
        mut left: usize,
        room: usize,
        mut rest: B,
        task: impl Fn([&[T]; N], B) -> R,
    ) -> Result<()> {
        let (room, mut meter) = (room.min(left), self.work_meter());
        let mut rooms: [&mut [T]; N] = array::from_fn(|_| Default::default());
        for (source, own) in sources.iter().zip(&mut rooms) {
            if !source.has_long_runs() {
                *own = self.scratch(room)?;
            }
        }
        while left > 0 {
            let count = sources.iter().map(|source| source.suitable_piece(room)).fold(left, usize::min);
            let mut pieces: [&[T]; N] = [&[]; N];
            for ((piece, source), room) in pieces.iter_mut().zip(&mut sources).zip(&mut rooms) {
                *piece = source.next_piece(count, room);
            }
            task(pieces, rest.split_off(count, left)).into_result()?;
            meter.add(count)?;
            left -= count;
        }
        Ok(())
    }
}
