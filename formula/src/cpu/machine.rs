//! Runs the steps of a formula's code on one tile after another.
//!
//! A tile is a few short rows, or one row, or a segment of a very long one. A pass goes through it in chunks. Every buffer
//! has room for the largest chunk or tile and a vector more, which is the reason for most `unsafe` below.

use std::ops::Range;
use std::{array, slice};

use opdock_sdk::prelude::*;
use opdock_simd::raw::PIECE;

use super::code::{Direct, Home, Slot, Step};
use super::functions::Lane;
use super::loops::{self, Loop, Operand, Reduction};
use super::prefetch::{Cursor, Share};
use super::transfer::Patch;
use super::work::Work;
use crate::sweep::offset;

/// Rows that follow each other along the sweep's innermost axis.
#[derive(Clone)]
pub struct Tile {
    pub group: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// How many rows follow those along that axis.
    pub rows_after: usize,
}

/// Where a slot's values are.
#[derive(Clone, Copy)]
struct Buffer {
    first: Operand,
    /// The bytes of an element if it has the whole tile, and 0 if it has just the current chunk.
    stride: usize,
    /// What is written to it goes round the cache.
    streams: bool,
}

impl Buffer {
    /// An argument's part of a tile, if the loops can use it where it lies.
    #[inline(always)]
    fn in_place<W: Lane>(work: &Work<W>, direct: Direct, patch: &Patch, rows_after: usize) -> Option<Self> {
        let size = work.routines.size;
        let is_narrow = size < size_of::<W>();
        let is_input = direct.position < work.call.inputs;
        // The loops work on whole vectors. The last may reach past the patch only to read the rows that follow it.
        let has_more = is_input && patch.row_stride == patch.columns as isize && rows_after * patch.columns >= W::LANES;
        let has_vectors = has_more || (patch.rows * patch.columns).is_multiple_of(W::LANES);
        let fits = has_vectors && patch.is_contiguous() && (direct.is_converted || !is_narrow);
        let streams = work.streams && patch.address.addr().is_multiple_of(PIECE);
        let first = Operand { next: patch.address, step: W::LANES * size, skip: 0, is_narrow };
        fits.then_some(Self { first, stride: size, streams })
    }

    fn at(&self, column: usize) -> Operand {
        Operand { next: self.first.next.wrapping_add(column * self.stride), ..self.first }
    }
}

/// One chunk, or with `columns` of 1 the values of a tile's rows. `start` counts from the tile's first column.
#[derive(Clone, Copy)]
struct Chunk {
    rows: usize,
    start: usize,
    columns: usize,
    /// The rows of its loops, and the vectors in each.
    loop_rows: usize,
    vectors: usize,
}

impl Chunk {
    fn new<W: Lane>(rows: usize, start: usize, columns: usize, by_rows: bool) -> Self {
        let (loop_rows, length) = if by_rows { (rows, columns) } else { (1, rows * columns) };
        Self { rows, start, columns, loop_rows, vectors: length.div_ceil(W::LANES) }
    }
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
    homes: Vec<Buffer>,
    /// The same, but with the tensors that are read or written where they lie.
    sources: Vec<Buffer>,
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
            Home::Number(_) => W::LANES,
            Home::Spread if work.goes_by_rows() => padded(work.tile_rows * W::LANES),
            Home::Spread => chunk,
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
            let vector = size_of::<W::Block>();
            let (step, skip) = match home {
                Home::Number(_) => (0, 0),
                Home::Spread if work.goes_by_rows() => (0, vector),
                _ => (vector, 0),
            };
            let first = Operand { next: base.wrapping_add(start).cast(), step, skip, is_narrow: false };
            Buffer { first, stride: if *home == Home::Tile { size_of::<W>() } else { 0 }, streams: false }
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
        let Work { sweep, program, code, routines, tile_rows, .. } = *self.work;
        for (position, argument) in self.arguments.iter_mut().enumerate() {
            let Some(Argument { first, patch, is_in_place }) = argument else { continue };
            let offset = offset(&sweep.outer, tile.group, position)
                + offset(&sweep.inner, tile.rows.start, position)
                + tile.columns.start as isize * patch.column_stride;
            let address = first.wrapping_offset(offset * routines.size as isize);
            let columns = if sweep.variant.wide.has(position) { tile.columns.len() } else { 1 };
            let is_same = patch.address == address && patch.rows == tile.rows.len() && patch.columns == columns;
            *is_in_place = is_same && sweep.variant.steady.has(position);
            patch.address = address;
            patch.rows = tile.rows.len();
            patch.columns = columns;
        }
        for &direct in &code.directs {
            let Some(Argument { patch, is_in_place, .. }) = &mut self.arguments[direct.position] else { continue };
            let in_place = Buffer::in_place(self.work, direct, patch, tile.rows_after);
            *is_in_place |= in_place.is_some();
            self.sources[direct.slot] = in_place.unwrap_or(self.homes[direct.slot]);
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
        let chunk = Chunk::new::<W>(tile.rows.len(), 0, 1, false);
        for step in &self.work.code.stages[pass] {
            // SAFETY: a stage's slots have a value for each row of the tile.
            unsafe { self.run(step, chunk, &Cursor::IDLE) };
        }
    }

    /// # Safety
    /// `tile` must be the one that it has begun.
    pub unsafe fn run_pass(&mut self, tile: &Tile, pass: usize) {
        let Work { code, chunk, shares, .. } = self.work;
        let Some(steps) = code.passes.get(pass) else { return };
        for start in (0..tile.columns.len()).step_by(*chunk) {
            let columns = (tile.columns.len() - start).min(*chunk);
            let chunk = Chunk::new::<W>(tile.rows.len(), start, columns, self.work.goes_by_rows());
            for (at, step) in steps.iter().enumerate() {
                let share = shares.get(pass).and_then(|shares| shares[at]);
                let ahead = share.map_or(Cursor::IDLE, |share| self.cursor(share, chunk));
                // SAFETY: the chunk is part of the tile, and a tile of several rows is just one chunk.
                unsafe { self.run(step, chunk, &ahead) };
            }
        }
    }

    /// Adds what a sum over rows has gathered to `totals`, which has one for each of its columns, and starts it again.
    pub fn drain(&mut self, slot: Slot, totals: &mut [f64]) {
        let most = if self.homes[slot].stride > 0 { self.work.tile_columns } else { 1 };
        assert!(totals.len() <= most, "a tile has no more columns");
        // SAFETY: the slot's buffer has that many for each row of a tile, and nothing else refers to it now.
        let sums = unsafe {
            slice::from_raw_parts_mut(self.homes[slot].first.next.cast::<W>(), self.work.tile_rows * totals.len())
        };
        loops::drain(sums, totals);
    }

    /// The chunk's part of an argument, unless that needs no `Load` or `Store`.
    #[inline(always)]
    fn to_move(&self, position: usize, chunk: Chunk) -> Option<Patch> {
        self.arguments[position].as_ref().filter(|it| !it.is_in_place).map(|it| self.part(&it.patch, chunk))
    }

    #[inline(always)]
    fn part(&self, tile: &Patch, chunk: Chunk) -> Patch {
        let bytes = chunk.start as isize * tile.column_stride * self.work.routines.size as isize;
        Patch { address: tile.address.wrapping_offset(bytes), columns: chunk.columns, ..*tile }.flattened()
    }

    /// # Safety
    /// The chunk must lie in the tile that it has begun, and the step's slots must have room for it.
    #[inline(always)]
    unsafe fn run(&mut self, step: &Step, chunk: Chunk, ahead: &Cursor) {
        let Work { ref routines, tile_rows, streams, .. } = *self.work;
        let count = chunk.rows * chunk.columns;
        let operand = |slot: Slot| self.sources[slot].at(chunk.start);
        let source = |slot: Slot| operand(slot).next.cast::<W>();
        // SAFETY: each slot has `count` values, and up to the end of their last vector. A slot that a step reads and one
        // that it writes are never the same, except in `apply`. The patches are within their tensors, as the tile is.
        // Only an op that converts has a narrow slot.
        unsafe {
            match *step {
                Step::Load { position, to } => {
                    if let Some(patch) = self.to_move(position, chunk) {
                        (routines.read)(&patch, source(to));
                    }
                }
                Step::Apply { op, ref operands, to } => {
                    let last = operands.len() - 1;
                    let run = Loop {
                        operands: array::from_fn(|at| operand(operands[at.min(last)])),
                        result: operand(to),
                        streams: self.sources[to].streams,
                        rows: chunk.loop_rows,
                        vectors: chunk.vectors,
                        ahead: *ahead,
                    };
                    if run.result.is_narrow || run.operands.iter().any(|operand| operand.is_narrow) {
                        (routines.apply)(op, &run);
                    } else {
                        loops::apply::<W>(op, &run);
                    }
                }
                Step::Spread { from, to } => {
                    let width = if self.work.goes_by_rows() { W::LANES } else { self.work.tile_columns.max(1) };
                    let to = slice::from_raw_parts_mut(source(to), chunk.rows * width + W::LANES);
                    loops::spread(slice::from_raw_parts(source(from), chunk.rows), width, to);
                }
                Step::Reduce { op, ref operands, reduction } => {
                    let operands = [operand(operands[0]), operand(operands[operands.len() - 1])];
                    let totals = &mut self.totals[reduction * tile_rows..][..chunk.rows];
                    (routines.reduce)(op, &Reduction { operands, width: chunk.columns, ahead: *ahead }, totals);
                }
                Step::Total { reduction, to } => {
                    let to = slice::from_raw_parts_mut(source(to), chunk.rows);
                    let totals = &self.totals[reduction * tile_rows..];
                    to.iter_mut().zip(totals).for_each(|(to, &total)| *to = W::from_f64(total));
                }
                Step::Store { from, position } => {
                    if let Some(patch) = self.to_move(position, chunk) {
                        (routines.write)(source(from), &patch, streams);
                    }
                }
                Step::Accumulate { from, to } => {
                    let sums = slice::from_raw_parts_mut(source(to), count);
                    loops::accumulate(sums, slice::from_raw_parts(source(from), count));
                }
            }
        }
    }

    /// Where a step starts its share of fetching the next tile or chunk.
    #[inline(always)]
    fn cursor(&self, share: Share, chunk: Chunk) -> Cursor {
        let Some(Argument { patch, .. }) = &self.arguments[share.position] else { return Cursor::IDLE };
        let count = chunk.rows * chunk.columns;
        let distance = if self.work.revisits_tiles { patch.rows as isize * patch.row_stride } else { count as isize };
        let next = patch.address.wrapping_offset((distance + chunk.start as isize) * self.work.routines.size as isize);
        Cursor { next: next.wrapping_add(count.div_ceil(W::LANES) * share.start), step: share.bytes }
    }
}
