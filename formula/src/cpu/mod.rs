//! The CPU kernel: cuts a sweep into units of work for the host's threads, and joins what they leave.
//!
//! The cuts depend on the shapes alone, so no result depends on the number of threads.

mod code;
mod functions;
mod loops;
mod machine;
mod prefetch;
mod transfer;
mod work;

use std::ops::Range;
use std::sync::OnceLock;

use opdock_sdk::cpu::WorkMeter;
use opdock_sdk::prelude::*;
use opdock_simd::raw::Fence;

use self::code::{Code, Step, Sum};
use self::functions::Lane;
use self::machine::{Machine, Tile};
use self::transfer::Patch;
use self::work::{Routines, Work};
use crate::cache::Cache;
use crate::call::Call;
use crate::program::{Program, Variant};
use crate::sweep::{Sweep, offset};

/// The columns of a unit, where rows are split.
const SEGMENT: usize = 8192;

/// A tile with fewer elements takes longer to begin than to compute.
const TINY_TILE: usize = 64;

/// Of this many tiles, a sum over rows is kept in the type of the lanes. Then it moves to an `f64`.
const TILES_PER_RUN: usize = 32;

/// By variant, and by whether rows are split.
pub type Codes = Cache<(Variant, bool), Code>;

pub fn run(cx: &CpuContext, codes: &Codes, call: &Call, sweep: &Sweep, program: &Program) -> Result<()> {
    let reordered = with_longer_tiles(sweep);
    let sweep = reordered.as_ref().unwrap_or(sweep);
    let units = Units::new(sweep, program);
    let split = units.segments > 1;
    let code = &codes.get_or_make((sweep.variant, split), || Ok(Code::new(program, sweep.variant, split)))?;
    let job = Job { cx, call, sweep, program, code, units };
    match call.dtype {
        DType::F32 => job.run(Routines::of::<f32>()),
        DType::F64 => job.run(Routines::of::<f64>()),
        DType::F16 => job.run(Routines::of::<f16>()),
        _ => job.run(Routines::of::<bf16>()),
    }
}

/// A tile ends with the innermost axis. Where that leaves it tiny, the longest axis had better be the innermost.
fn with_longer_tiles(sweep: &Sweep) -> Option<Sweep> {
    let (longest, _) = sweep.inner.iter().enumerate().max_by_key(|(_, axis)| axis.size)?;
    let last = sweep.inner.len() - 1;
    (longest != last && sweep.innermost().size.saturating_mul(sweep.width()) < TINY_TILE).then(|| {
        let mut reordered = sweep.clone();
        reordered.inner.swap(longest, last);
        reordered
    })
}

/// A unit is one segment of the rows in one part of a group.
#[derive(Clone, Copy)]
struct Units {
    parts: usize,
    rows: usize,
    segments: usize,
    columns: usize,
}

impl Units {
    fn new(sweep: &Sweep, program: &Program) -> Self {
        let width = sweep.width();
        // A whole row saves computing values again in each pass, but needs buffers of its length, and is for one thread.
        let suits_whole_rows = program.passes > 1 && sweep.groups() * sweep.rows() >= 16;
        let longest = if suits_whole_rows { 16 * SEGMENT } else { 2 * SEGMENT };
        let columns = if width > longest { SEGMENT } else { width };
        let segments = width.div_ceil(columns.max(1)).max(1);

        let mut rows = grain(4 * columns);
        if !sweep.variant.summed.is_empty() {
            // Each part leaves its own sums, so there are only as many as the threads could use.
            let parts = (32 / (sweep.groups() * segments)).max(1);
            rows = rows.max(16).max(sweep.rows().div_ceil(parts));
        }
        Self { parts: sweep.rows().div_ceil(rows).max(1), rows, segments, columns }
    }
}

/// What a unit leaves for others to join.
#[derive(Default)]
struct Leftovers {
    /// Where rows are split: for each of its rows, its share of each reduction.
    totals: Vec<f64>,
    /// Where a group has several parts: its share of each sum over rows.
    sums: Vec<Vec<f64>>,
}

struct Job<'a> {
    cx: &'a CpuContext,
    call: &'a Call<'a>,
    sweep: &'a Sweep,
    program: &'a Program,
    code: &'a Code,
    units: Units,
}

/// One parallel loop over all units.
struct Round<'a> {
    passes: Range<usize>,
    /// Where rows are split: for each row, what earlier rounds found for each reduction.
    totals: &'a [f64],
    /// The sums over rows that these passes add to.
    sums: Vec<&'a Sum>,
    segments: usize,
}

impl Job<'_> {
    fn run<W: Lane>(&self, routines: Routines<W>) -> Result<()> {
        let Self { call, sweep, program, code, units, .. } = *self;
        let work = Work::new(call, sweep, program, code, routines, units.columns);
        if units.segments == 1 {
            return self.run_round(&work, 0..program.passes + 1, &[]).map(drop);
        }

        let rows = sweep.groups() * sweep.rows();
        let ops: Vec<_> = program.reductions.iter().map(|&id| program.nodes[id].op).collect();
        let mut totals = memory::collect(ops.iter().map(|&op| op.neutral()).cycle().take(rows * ops.len()))?;
        for pass in program.busy_passes() {
            for (unit, left) in self.run_round(&work, pass..pass + 1, &totals)?.iter().enumerate() {
                let Some(left) = left.get() else { continue };
                let tile = self.extent(unit, units.segments);
                let totals = &mut totals[(tile.group * sweep.rows() + tile.rows.start) * ops.len()..];
                for (reduction, _) in program.reductions_in(pass) {
                    for at in (reduction..left.totals.len()).step_by(ops.len()) {
                        totals[at] = loops::combine(ops[reduction], totals[at], left.totals[at]);
                    }
                }
            }
        }
        Ok(())
    }

    /// All the rows and columns of a unit.
    fn extent(&self, unit: usize, segments: usize) -> Tile {
        let Units { parts, rows, columns, .. } = self.units;
        let first_row = unit / segments % parts * rows;
        let first_column = unit % segments * columns;
        Tile {
            group: unit / segments / parts,
            rows: first_row..self.sweep.rows().min(first_row + rows),
            columns: first_column..self.sweep.width().min(first_column + columns),
            rows_after: 0,
        }
    }

    fn run_round<W: Lane>(
        &self,
        work: &Work<W>,
        passes: Range<usize>,
        totals: &[f64],
    ) -> Result<Vec<OnceLock<Leftovers>>> {
        let Units { parts, rows, columns, .. } = self.units;
        // What comes after the last pass is done once for each row.
        let segments = if passes.start < self.program.passes { self.units.segments } else { 1 };
        let sums = self.code.sums.iter().filter(|sum| passes.contains(&sum.pass)).collect();
        let round = Round { passes, totals, sums, segments };
        let count = self.sweep.groups() * parts * segments;
        let joins_sums = parts > 1 && !round.sums.is_empty();
        let kept = if joins_sums || !totals.is_empty() { count } else { 0 };
        let leftovers = memory::collect((0..kept).map(|_| OnceLock::new()))?;

        let cost: usize = self.code.passes.iter().flatten().map(Step::cost).sum();
        let unit_cost = rows.min(self.sweep.rows()) * columns.max(1) * cost.div_ceil(4).max(1);
        self.cx.parallel_rows(count, grain(unit_cost), &vec![(); count][..], |units, _| {
            let _fence = work.streams.then(|| Fence);
            let mut machine = Machine::new(work)?;
            let mut meter = self.cx.work_meter();
            for unit in units {
                let left = self.run_unit(work, &round, unit, &mut machine, &mut meter)?;
                if let Some(place) = leftovers.get(unit) {
                    place.get_or_init(|| left);
                }
            }
            Ok(())
        })?;
        if joins_sums {
            self.join_sums(work, &round, &leftovers);
        }
        Ok(leftovers)
    }

    fn run_unit<W: Lane>(
        &self,
        work: &Work<W>,
        round: &Round,
        unit: usize,
        machine: &mut Machine<W>,
        meter: &mut WorkMeter,
    ) -> Result<Leftovers> {
        let extent = self.extent(unit, round.segments);
        let zeros = |sum: &&Sum| vec![0.0; self.sweep.width_of(sum.position).min(extent.columns.len().max(1))];
        let mut left = Leftovers { totals: Vec::new(), sums: round.sums.iter().map(zeros).collect() };
        let run = self.sweep.innermost().size;
        let mut tile = Tile { rows: extent.rows.start..extent.rows.start, ..extent.clone() };
        let mut tiles = 0usize;
        while tile.rows.end < extent.rows.end {
            let start = tile.rows.end;
            let run_end = start + run - start % run;
            tile.rows = start..extent.rows.end.min(run_end).min(start + work.tile_rows);
            tile.rows_after = run_end - tile.rows.end;
            meter.add(tile.rows.len() * tile.columns.len())?;
            // SAFETY: the tile is part of the unit, which is within the sweep and shares no element of an output with another.
            unsafe { self.run_tile(round, &tile, machine) };
            if !round.totals.is_empty() {
                left.totals.extend_from_slice(machine.totals());
            }
            tiles += 1;
            if tiles.is_multiple_of(TILES_PER_RUN) || tile.rows.end == extent.rows.end {
                round.sums.iter().zip(&mut left.sums).for_each(|(sum, totals)| machine.drain(sum.slot, totals));
            }
        }
        if self.units.parts == 1 {
            for (sum, totals) in round.sums.iter().zip(std::mem::take(&mut left.sums)) {
                // SAFETY: a group has no other unit with these columns.
                unsafe { self.write_sum(work, sum, &extent, &totals) };
            }
        }
        Ok(left)
    }

    /// # Safety
    /// As for [`Machine::begin`].
    unsafe fn run_tile<W: Lane>(&self, round: &Round, tile: &Tile, machine: &mut Machine<W>) {
        // SAFETY: the caller vouches for the tile.
        unsafe { machine.begin(tile) };
        if !round.totals.is_empty() {
            let count = self.program.reductions.len();
            let row = tile.group * self.sweep.rows() + tile.rows.start;
            machine.totals().copy_from_slice(&round.totals[row * count..][..count]);
        }
        for pass in 0..round.passes.end {
            // SAFETY: it has begun this tile.
            unsafe {
                machine.run_stage(tile, pass);
                if round.passes.contains(&pass) {
                    machine.run_pass(tile, pass);
                }
            }
        }
    }

    fn join_sums<W: Lane>(&self, work: &Work<W>, round: &Round, leftovers: &[OnceLock<Leftovers>]) {
        let parts = self.units.parts;
        for first in (0..leftovers.len()).filter(|unit| (unit / round.segments).is_multiple_of(parts)) {
            for (number, sum) in round.sums.iter().enumerate() {
                let units = leftovers[first..].iter().step_by(round.segments).take(parts);
                let mut totals = Vec::new();
                for share in units.filter_map(OnceLock::get).map(|left| &left.sums[number]) {
                    totals.resize(share.len(), 0.0);
                    totals.iter_mut().zip(share).for_each(|(total, share)| *total += share);
                }
                // SAFETY: the tasks have ended.
                unsafe { self.write_sum(work, sum, &self.extent(first, round.segments), &totals) };
            }
        }
    }

    /// # Safety
    /// There must be a total for each of the unit's columns in that output, which no other thread may be writing.
    unsafe fn write_sum<W: Lane>(&self, work: &Work<W>, sum: &Sum, unit: &Tile, totals: &[f64]) {
        let values: Vec<W> = totals.iter().map(|&total| W::from_f64(total)).collect();
        let column_stride = self.sweep.columns.strides[sum.position];
        let offset = offset(&self.sweep.outer, unit.group, sum.position) + unit.columns.start as isize * column_stride;
        let address = self.call.address(sum.position).wrapping_offset(offset * work.routines.size as isize);
        let patch = Patch { address, rows: 1, columns: values.len(), row_stride: 0, column_stride };
        // SAFETY: the patch has the unit's columns of its group, for which the caller vouches.
        unsafe { (work.routines.write)(values.as_ptr(), &patch, false) };
    }
}
