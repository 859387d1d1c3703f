//! What all the tasks of a sweep share: the sizes of its tiles and chunks, and how they use the memory.

use opdock_simd::Caches;
use opdock_simd::VectorFloat;

use super::code::{Code, Home, Step};
use super::functions::Lane;
use super::loops::{self, Loop, Reduction};
use super::prefetch::{self, Share};
use super::transfer::{self, Patch};
use crate::call::Call;
use crate::graph::Op;
use crate::program::Program;
use crate::sweep::Sweep;

/// What a formula's buffers may take together. They spill into the L2 cache, which costs less than more and shorter loops.
const BUFFER_BYTES: usize = 64 << 10;

/// The most of a tensor that a chunk has in a single pass. With several it has twice that, since each tile costs more.
const CHUNK_BYTES: usize = 8 << 10;

const SHORTEST_CHUNK: usize = 512;

/// A larger tile that is fetched ahead would push the present one out of the cache.
const LARGEST_PREFETCHED_TILE: usize = 128 << 10;

/// The functions for one dtype, which is computed in `W`.
#[derive(Clone, Copy)]
pub struct Routines<W> {
    /// Of an element of the tensors.
    pub size: usize,
    pub read: unsafe fn(from: &Patch, to: *mut W),
    pub write: unsafe fn(from: *const W, to: &Patch, streams: bool),
    pub apply: unsafe fn(Op, &Loop),
    pub reduce: unsafe fn(Op, &Reduction, totals: &mut [f64]),
}

impl<W: Lane> Routines<W> {
    pub fn of<T: VectorFloat<Lane = W>>() -> Self {
        Self {
            size: size_of::<T>(),
            read: transfer::read::<T>,
            write: transfer::write::<T>,
            apply: loops::apply::<T>,
            reduce: loops::reduce::<T>,
        }
    }
}

pub struct Work<'a, W> {
    pub call: &'a Call<'a>,
    pub sweep: &'a Sweep,
    pub program: &'a Program,
    pub code: &'a Code,
    pub routines: Routines<W>,
    /// The most elements in a chunk, which is a whole number of vectors.
    pub chunk: usize,
    /// The most that a tile has. If it can have several rows, they fit one chunk.
    pub tile_rows: usize,
    pub tile_columns: usize,
    /// The tensors are too large to stay in the cache.
    pub streams: bool,
    /// Several passes go over a tile, so steps prefetch for the next tile. Otherwise they do for the next chunk.
    pub revisits_tiles: bool,
    /// For each step of each pass, what it prefetches. It is empty if none does.
    pub shares: Vec<Vec<Option<Share>>>,
}

impl<'a, W: Lane> Work<'a, W> {
    /// Rows are split if they have more than `tile_columns`.
    pub fn new(
        call: &'a Call<'a>,
        sweep: &'a Sweep,
        program: &'a Program,
        code: &'a Code,
        routines: Routines<W>,
        tile_columns: usize,
    ) -> Self {
        let revisits_tiles = program.passes > 1 && tile_columns == sweep.width();
        let tiles = code.homes.iter().filter(|&&home| home == Home::Tile).count();
        // An argument that is used where it lies leaves its buffer alone.
        let buffers = (code.buffers + tiles).saturating_sub(code.directs.len()).next_power_of_two();
        let of_tensor = if revisits_tiles { 2 * CHUNK_BYTES } else { CHUNK_BYTES };
        let longest = (BUFFER_BYTES / buffers / size_of::<W>()).clamp(SHORTEST_CHUNK, of_tensor / routines.size);
        // The chunks of a longer row are about equal.
        let chunk = match tile_columns.div_ceil(longest) {
            0 | 1 => longest,
            chunks => tile_columns.div_ceil(chunks).next_multiple_of(W::LANES),
        };

        let bytes = (sweep.groups() * sweep.rows()).saturating_mul(sweep.width() * routines.size);
        let mut work = Self {
            call,
            sweep,
            program,
            code,
            routines,
            chunk,
            tile_rows: (chunk / tile_columns.max(1)).min(sweep.innermost().size).max(1),
            tile_columns,
            streams: Caches::get().outgrow_all(bytes),
            revisits_tiles,
            shares: Vec::new(),
        };
        if Caches::get().outgrow_own(bytes) && tile_columns * routines.size <= LARGEST_PREFETCHED_TILE {
            work.shares = work.share_prefetching();
        }
        work
    }

    fn share_prefetching(&self) -> Vec<Vec<Option<Share>>> {
        let steady = self.sweep.variant.steady;
        let mut inputs = self.program.wide_arguments();
        inputs.retain(|&at| at < self.call.inputs && !steady.has(at) && self.sweep.columns.strides[at] == 1);

        let mut shares = Vec::new();
        let passes_at_once = if self.revisits_tiles { self.program.passes } else { 1 };
        for passes in self.code.passes.chunks(passes_at_once) {
            let steps: Vec<&Step> = passes.iter().flatten().collect();
            let mut all = prefetch::shares(&steps, &inputs, W::LANES * self.routines.size).into_iter();
            shares.extend(passes.iter().map(|steps| all.by_ref().take(steps.len()).collect()));
        }
        shares
    }

    /// Whether the loops go through a tile row by row, with one vector for each of a row's own values. Otherwise they take
    /// it as one row, along which those values are spread.
    pub fn goes_by_rows(&self) -> bool {
        self.tile_rows == 1 || self.tile_columns >= 4 * W::LANES && self.tile_columns.is_multiple_of(W::LANES)
    }
}
