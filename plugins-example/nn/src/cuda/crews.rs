//! The launches of `crew.cuh`, in which several blocks share each line.

use std::fmt::Display;

use opdock_sdk::cuda::{DeviceSliceMut, LaunchArguments, LaunchOptions};
use opdock_sdk::prelude::*;

use super::sizes::{PACK_BYTES, most_shared_bytes, room};

pub const THREADS: usize = 512;
/// What the reductions declare, at most.
const REDUCTION_BYTES: usize = 4096;
/// Smaller pieces are not worth the wait for the other blocks.
const LEAST_PIECE_BYTES: usize = 32 << 10;

const WARP: usize = 32;
const MOST_ROWS: usize = 8;
/// A row is cut at multiples of this many elements, which are whole cache lines.
const CUT: usize = 64;

/// At most one block for each multiprocessor, so that all can run at once.
pub struct Crews {
    pub count: usize,
    /// How far along the lines each block's piece goes.
    pub piece: usize,
    blocks_each: usize,
    threads: [usize; 2],
    lines: usize,
    shared_bytes: usize,
}

/// What crews are wanted for.
pub struct Work {
    pub length: usize,
    /// A piece is a multiple of this.
    pub cut: usize,
    /// Of one tensor, in the lines that a crew holds at once.
    pub tile_bytes: usize,
    pub most_crews: usize,
    /// Unless the lines need more to fit.
    pub most_blocks_each: usize,
    pub threads: [usize; 2],
    pub lines: usize,
}

impl Crews {
    /// None if the lines do not fit in the shared memory of all multiprocessors together.
    pub fn fitting(cx: &CudaContext, work: Work, bytes_for_piece: impl Fn(usize) -> usize) -> Option<Self> {
        let Work { length, threads, lines, .. } = work;
        let multiprocessors = cx.multiprocessors().ok()?;
        let most_bytes = most_shared_bytes(cx) - REDUCTION_BYTES;
        let piece_among = |blocks| length.div_ceil(blocks).next_multiple_of(work.cut);
        let least = (1..=multiprocessors).find(|&blocks| bytes_for_piece(piece_among(blocks)) <= most_bytes)?;

        let count = (multiprocessors / least).min(work.most_crews).max(1);
        let worthwhile = work.most_blocks_each.min(work.tile_bytes / LEAST_PIECE_BYTES);
        let piece = piece_among((multiprocessors / count).min(worthwhile).max(least));
        let blocks_each = length.div_ceil(piece);
        Some(Self { count, piece, blocks_each, threads, lines, shared_bytes: bytes_for_piece(piece) })
    }

    /// For `RowPiece`s of this many tensors. A block keeps `kept_bytes` for its columns throughout, so a crew should
    /// have `rows_each` to make up for reading or writing those.
    pub fn for_rows<T>(
        cx: &CudaContext,
        [rows, length]: [usize; 2],
        tensors: usize,
        rows_each: usize,
        kept_bytes: impl Fn(usize) -> usize,
    ) -> Option<Self> {
        let even_rows = rows.div_ceil(rows.div_ceil(MOST_ROWS).max(1));
        (1..=even_rows).rev().find_map(|lines| {
            let work = Work {
                length,
                cut: CUT,
                tile_bytes: lines * length * size_of::<T>(),
                most_crews: rows.div_ceil(lines).min(rows / rows_each),
                most_blocks_each: usize::MAX,
                threads: [THREADS / lines / WARP * WARP, lines],
                lines,
            };
            // Each row may be padded by up to eight elements, and may have a float of its own.
            let tile = |piece| tensors * lines * room::<T>(piece + PACK_BYTES / 2) + room::<f32>(lines);
            Self::fitting(cx, work, |piece| kept_bytes(piece) + 2 * tile(piece))
        })
    }

    pub fn board<'a>(&self, cx: &'a CudaContext) -> Result<DeviceSliceMut<'a, f32>> {
        const SHEETS: usize = 4;
        cx.scratch(SHEETS * self.count * self.blocks_each * self.lines)
    }

    /// Gives whether the kernel is queued. An older host refuses a cooperative launch, and so does a context that has
    /// only a part of the device. Any other failure will meet the launch that takes this one's place too.
    ///
    /// # Safety
    /// As for [`CudaContext::launch`].
    #[must_use]
    pub unsafe fn launch(
        &self,
        cx: &CudaContext,
        module: &'static [u8],
        name: impl Display,
        arguments: impl LaunchArguments,
    ) -> bool {
        let grid = Grid::new([self.blocks_each, self.count], self.threads).shared_bytes(self.shared_bytes);
        // SAFETY: by the contract.
        unsafe { cx.launch_with(module, name, grid, arguments, LaunchOptions::new().cooperative()) }.is_ok()
    }
}
