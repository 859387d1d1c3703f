//! Runs the steps of a [`Code`] on one tile after another.
//!
//! A tile is a few short rows, or one row, or a segment of a very long one. A pass goes through it in chunks. Every buffer
//! has room for the largest chunk or tile and a vector more, which is the reason for most `unsafe` below.

use std::ops::Range;
use std::slice;

use opdock_sdk::prelude::*;
use opdock_simd::raw::PIECE;

use super::code::{Code, Home, Slot, Step};
use super::functions::Lane;
use super::loops::{self, Operand, Target};
use super::transfer::{Patch, Transfer};
use crate::call::Call;
use crate::program::Program;
use crate::sweep::{Sweep, offset};

/// What all the tasks of a sweep share.
pub struct Work<'a, W> {
    pub call: &'a Call<'a>,
    pub sweep: &'a Sweep,
    pub program: &'a Program,
    pub code: &'a Code,
    pub transfer: Transfer<W>,
    /// The most elements in a chunk, which is a whole number of vectors.
    pub chunk: usize,
    /// The most that a tile has. If it can have several rows, they fit one chunk.
    pub tile_rows: usize,
    pub tile_columns: usize,
    /// The tensors are too large to stay in the cache.
    pub streams: bool,
    /// The input whose next tile is fetched from memory while this one's exponentials are computed.
    pub prefetched: Option<usize>,
}

/// Rows that follow each other along the sweep's innermost axis.
#[derive(Clone)]
pub struct Tile {
    pub group: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// Where a slot's values are.
#[derive(Clone, Copy)]
struct Buffer<W> {
    start: *mut W,
    step: usize,
    /// It has the whole tile, and not just the current chunk.
    is_whole: bool,
    /// What is written to it goes round the cache.
    streams: bool,
}

impl<W> Buffer<W> {
    fn at(self, column: usize) -> *mut W {
        self.start.wrapping_add(if self.is_whole { column } else { 0 })
    }
}

/// One chunk, or with `columns` of 1 the values of a tile's rows. `start` counts from the tile's first column.
#[derive(Clone, Copy)]
struct Chunk {
    rows: usize,
    start: usize,
    columns: usize,
}

struct Argument {
    first: *mut u8,
    /// Its part of the current tile.
    patch: Patch,
    /// Its slot is that very memory, or holds its values from the tile before.
    is_in_place: bool,
}

impl Argument {
    fn new<W>(Work { call, sweep, .. }: &Work<W>, position: usize) -> Option<Self> {
        let first = call.tensors[position].as_ref().filter(|_| sweep.variant.present.has(position))?.address;
        let row_stride = sweep.innermost().strides[position];
        let column_stride = sweep.columns.strides[position];
        let patch = Patch { address: first, rows: 0, columns: 0, row_stride, column_stride };
        Some(Self { first, patch, is_in_place: false })
    }
}

pub struct Machine<'a, W> {
    work: &'a Work<'a, W>,
    _memory: Vec<W>,
    homes: Vec<Buffer<W>>,
    /// The same, but a tensor that needs no conversion is read or written where it lies.
    sources: Vec<Buffer<W>>,
    arguments: Vec<Option<Argument>>,
    /// For each reduction, a total for each row of the tile.
    totals: Vec<f64>,
}

impl<'a, W: Lane> Machine<'a, W> {
    pub fn new(work: &'a Work<'a, W>) -> Result<Self> {
        let padded = |count: usize| count.next_multiple_of(W::LANES) + W::LANES;
        let tile = work.tile_rows * work.tile_columns.max(1);
        let chunk = padded(tile.min(work.chunk));
        let length = |home: &Home| match home {
            Home::Chunk(_) => 0,
            Home::Spread if work.tile_rows > 1 => chunk,
            Home::Number(_) | Home::Spread => W::LANES,
            Home::PerRow => padded(work.tile_rows),
            Home::Tile => padded(tile),
        };
        let shared = work.code.buffers * chunk;
        let mut memory =
            memory::filled(W::LANES + shared + work.code.homes.iter().map(length).sum::<usize>(), W::ZERO)?;

        let first = memory.as_ptr().addr().wrapping_neg() % 64 / size_of::<W>();
        let mut next = first + shared;
        let mut starts = Vec::with_capacity(work.code.homes.len());
        for home in &work.code.homes {
            starts.push(if let Home::Chunk(number) = home { first + number * chunk } else { next });
            if let Home::Number(number) = home {
                memory[next..][..W::LANES].fill(W::from_f64(number.unwrap_or(work.sweep.width() as f64)));
            }
            next += length(home);
        }
        let base = memory.as_mut_ptr();
        let buffer = |(home, start): (&Home, usize)| {
            let is_one_vector = matches!(home, Home::Number(_)) || *home == Home::Spread && work.tile_rows == 1;
            let step = if is_one_vector { 0 } else { W::LANES };
            Buffer { start: base.wrapping_add(start), step, is_whole: *home == Home::Tile, streams: false }
        };
        let homes: Vec<_> = work.code.homes.iter().zip(starts).map(buffer).collect();
        Ok(Self {
            work,
            _memory: memory,
            sources: homes.clone(),
            homes,
            arguments: (0..work.call.tensors.len()).map(|position| Argument::new(work, position)).collect(),
            totals: vec![0.0; work.program.reductions.len() * work.tile_rows],
        })
    }

    /// Turns to a tile, and resets the totals.
    ///
    /// # Safety
    /// It must lie within the sweep, and be no larger than the `Work` says. No other thread may write the same outputs.
    pub unsafe fn begin(&mut self, tile: &Tile) {
        let Work { sweep, program, code, transfer, tile_rows, streams, .. } = *self.work;
        for (position, argument) in self.arguments.iter_mut().enumerate() {
            let Some(Argument { first, patch, is_in_place }) = argument else { continue };
            let offset = offset(&sweep.outer, tile.group, position)
                + offset(&sweep.inner, tile.rows.start, position)
                + tile.columns.start as isize * patch.column_stride;
            let address = first.wrapping_offset(offset * transfer.size as isize);
            let columns = if sweep.variant.wide.has(position) { tile.columns.len() } else { 1 };
            let is_same = patch.address == address && patch.rows == tile.rows.len() && patch.columns == columns;
            *is_in_place = is_same && sweep.variant.steady.has(position);
            patch.address = address;
            patch.rows = tile.rows.len();
            patch.columns = columns;
        }
        for &(position, slot) in code.wide_inputs.iter().chain(&code.final_outputs) {
            let Some(Argument { patch, is_in_place, .. }) = &mut self.arguments[position] else { continue };
            // The loops work on whole vectors, which must not reach past the patch.
            let is_whole = (patch.rows * patch.columns).is_multiple_of(W::LANES);
            if transfer.size == size_of::<W>() && is_whole && patch.is_contiguous() {
                let streams = streams && patch.address.addr().is_multiple_of(PIECE);
                self.sources[slot] = Buffer { start: patch.address.cast(), step: W::LANES, is_whole: true, streams };
                *is_in_place = true;
            } else {
                self.sources[slot] = self.homes[slot];
            }
        }
        for (totals, &id) in self.totals.chunks_mut(tile_rows).zip(&program.reductions) {
            totals.fill(program.nodes[id].op.neutral());
        }
    }

    /// One for each reduction, if a tile is one row.
    pub fn totals(&mut self) -> &mut [f64] {
        &mut self.totals
    }

    /// Computes the values of the rows that are needed from this pass on.
    ///
    /// # Safety
    /// `tile` must be the one that it has begun.
    pub unsafe fn run_stage(&mut self, tile: &Tile, pass: usize) {
        let chunk = Chunk { rows: tile.rows.len(), start: 0, columns: 1 };
        for step in &self.work.code.stages[pass] {
            // SAFETY: a stage's slots have a value for each row of the tile.
            unsafe { self.run(step, chunk) };
        }
    }

    /// # Safety
    /// `tile` must be the one that it has begun.
    pub unsafe fn run_pass(&mut self, tile: &Tile, pass: usize) {
        let Work { code, chunk, .. } = self.work;
        let Some(steps) = code.passes.get(pass) else { return };
        for start in (0..tile.columns.len()).step_by(*chunk) {
            let chunk = Chunk { rows: tile.rows.len(), start, columns: (tile.columns.len() - start).min(*chunk) };
            for step in steps {
                // SAFETY: the chunk is part of the tile, and a tile of several rows is just one chunk.
                unsafe { self.run(step, chunk) };
            }
        }
    }

    /// Adds what a sum over rows has gathered to `totals`, which has one for each of its columns, and starts it again.
    pub fn drain(&mut self, slot: Slot, totals: &mut [f64]) {
        let most = if self.homes[slot].is_whole { self.work.tile_columns } else { 1 };
        assert!(totals.len() <= most, "a tile has no more columns");
        // SAFETY: the slot's buffer has that many for each row of a tile, and nothing else refers to it now.
        let sums = unsafe { slice::from_raw_parts_mut(self.homes[slot].start, self.work.tile_rows * totals.len()) };
        loops::drain(sums, totals);
    }

    /// The chunk's part of an argument, unless that needs no `Load` or `Store`.
    #[inline(always)]
    fn to_move(&self, position: usize, chunk: Chunk) -> Option<Patch> {
        self.arguments[position].as_ref().filter(|it| !it.is_in_place).map(|it| self.part(&it.patch, chunk))
    }

    #[inline(always)]
    fn part(&self, tile: &Patch, chunk: Chunk) -> Patch {
        let bytes = chunk.start as isize * tile.column_stride * self.work.transfer.size as isize;
        Patch { address: tile.address.wrapping_offset(bytes), columns: chunk.columns, ..*tile }.flattened()
    }

    /// # Safety
    /// The chunk must lie in the tile that it has begun, and the step's slots must have room for it.
    #[inline(always)]
    unsafe fn run(&mut self, step: &Step, chunk: Chunk) {
        let Work { ref transfer, tile_rows, streams, .. } = *self.work;
        let count = chunk.rows * chunk.columns;
        let source = |slot: Slot| self.sources[slot].at(chunk.start);
        // SAFETY: each slot has `count` values, and up to the end of their last vector. A slot that a step reads and one
        // that it writes are never the same, except in `apply`. The patches are within their tensors, as the tile is.
        unsafe {
            match *step {
                Step::Load { position, to } => {
                    if let Some(patch) = self.to_move(position, chunk) {
                        (transfer.read)(&patch, source(to));
                    }
                }
                Step::Apply { op, ref operands, to } => {
                    let operand = |at: usize| {
                        let slot = operands[at.min(operands.len() - 1)];
                        Operand { next: source(slot), step: self.sources[slot].step }
                    };
                    let to = Target { next: source(to), count, streams: self.sources[to].streams };
                    loops::apply(op, &[operand(0), operand(1), operand(2)], &to, &self.ahead(chunk));
                }
                Step::Spread { from, to } => {
                    let width = if tile_rows == 1 { 0 } else { self.work.tile_columns.max(1) };
                    let to = slice::from_raw_parts_mut(source(to), chunk.rows * width + W::LANES);
                    loops::spread(slice::from_raw_parts(source(from), chunk.rows), width.max(1), to);
                }
                Step::Reduce { op, ref operands, reduction } => {
                    let a = slice::from_raw_parts(source(operands[0]), count);
                    let b = slice::from_raw_parts(source(operands[operands.len() - 1]), count);
                    loops::reduce(op, a, b, chunk.columns, &mut self.totals[reduction * tile_rows..]);
                }
                Step::Total { reduction, to } => {
                    let to = slice::from_raw_parts_mut(source(to), chunk.rows);
                    let totals = &self.totals[reduction * tile_rows..];
                    to.iter_mut().zip(totals).for_each(|(to, &total)| *to = W::from_f64(total));
                }
                Step::Store { from, position } => {
                    if let Some(patch) = self.to_move(position, chunk) {
                        (transfer.write)(source(from), &patch, streams);
                    }
                }
                Step::Accumulate { from, to } => {
                    let sums = slice::from_raw_parts_mut(source(to), count);
                    loops::accumulate(sums, slice::from_raw_parts(source(from), count));
                }
            }
        }
    }

    /// Where the chunk's part of the next tile is in the input that is prefetched, and how far a vector moves it on.
    #[inline(always)]
    fn ahead(&self, chunk: Chunk) -> Operand<u8> {
        let size = self.work.transfer.size;
        let Some(Argument { patch, .. }) = self.work.prefetched.and_then(|position| self.arguments[position].as_ref())
        else {
            return Operand { next: self.homes.as_ptr().cast(), step: 0 };
        };
        let offset = patch.rows as isize * patch.row_stride + chunk.start as isize;
        Operand { next: patch.address.wrapping_offset(offset * size as isize), step: W::LANES * size }
    }
}
