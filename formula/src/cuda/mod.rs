//! The CUDA kernel: writes a PTX module for each layout that a sweep needs, and launches it.

mod access;
mod entry;
mod fold;
mod place;
mod plan;
mod stash;
mod team;
mod text;
mod words;

use std::sync::{Mutex, PoisonError};

use opdock_sdk::bytemuck::Pod;
use opdock_sdk::cuda::ByValue;
use opdock_sdk::prelude::*;

use self::entry::Entry;
use self::fold::{Fold, Shares};
use self::plan::{Layout, Plan, Storage};
use self::words::{MOST_WORDS, Word, room_for};
use crate::cache::Cache;
use crate::call::Call;
use crate::graph::Op;
use crate::program::Program;
use crate::sweep::Sweep;

pub type Modules = Cache<Layout, Module>;

pub struct Module {
    text: &'static str,
    /// In the order in which they run.
    entries: Vec<Entry>,
}

impl Module {
    fn new(cx: &CudaContext, program: &Program, layout: Layout) -> Result<Self> {
        let launches = match layout.is_split() {
            true => program.busy_passes().map(|pass| (format!("formula_pass_{pass}"), pass..pass + 1)).collect(),
            false => vec![("formula".into(), 0..program.passes + 1)],
        };
        let mut entries = Vec::new();
        let mut kernels = String::new();
        if layout.storage == Storage::Shared {
            kernels += stash::DECLARATION;
        }
        let mut with_math = false;
        for (name, passes) in launches {
            let (entry, text, calls_math) = entry::write(program, layout, name, passes);
            require!(
                entry.words.len() <= MOST_WORDS,
                "the tensors have too many strides for a launch; make them contiguous"
            );
            entries.push(entry);
            kernels += &text;
            with_math |= calls_math;
        }
        if layout.has_parts || layout.is_split() && !program.reductions.is_empty() {
            kernels.extend(Fold::ALL.map(|fold| fold.write(layout.dtype)));
        }
        Ok(Self { text: intern(cx, text::preamble(with_math) + &kernels), entries })
    }
}

/// A host loads a module once for each address, and for good. So equal texts, as other params give, share one.
fn intern(cx: &CudaContext, text: String) -> &'static str {
    static TEXTS: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    let mut texts = TEXTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = texts.iter().find(|&&known| known == text) {
        return known;
    }
    let text: &str = text.leak();
    texts.push(text);
    drop(texts);
    cx.log(Level::Trace, text);
    text
}

pub fn run(cx: &CudaContext, modules: &Modules, call: &Call, sweep: &Sweep, program: &Program) -> Result<()> {
    let plan = Plan::new(cx, call, sweep, program);
    let module = modules.get_or_make(plan.layout, || Module::new(cx, program, plan.layout))?;
    let mut launcher = Launcher {
        cx,
        call,
        sweep,
        program,
        plan,
        text: module.text,
        sums: vec![None; call.tensors.len()],
        totals: vec![std::ptr::null_mut(); program.reductions.len()],
    };
    module.entries.iter().try_for_each(|entry| launcher.run(entry))
}

struct Launcher<'a> {
    cx: &'a CudaContext,
    call: &'a Call<'a>,
    sweep: &'a Sweep,
    program: &'a Program,
    plan: Plan,
    text: &'static str,
    /// By position, where the parts of a group leave their shares of a sum over rows.
    sums: Vec<Option<Shares>>,
    /// What [`Word::Totals`] is for each reduction.
    totals: Vec<*mut u8>,
}

impl Launcher<'_> {
    fn run(&mut self, entry: &Entry) -> Result<()> {
        let Self { cx, call, sweep, program, text, .. } = *self;
        let Plan { layout, parts, segments, .. } = self.plan;
        let rows = sweep.groups() * sweep.rows();
        let mut folds = Vec::new();
        for output in entry.passes.clone().flat_map(|pass| program.outputs_in(pass)) {
            if layout.has_parts && layout.variant.summed.has(output.position) {
                let shares = Shares::new(cx, call.dtype, [sweep.groups(), parts, sweep.width_of(output.position)])?;
                self.sums[output.position] = Some(shares);
                folds.push((Fold::Output, shares, call.address(output.position)));
            }
        }
        let mut found = Vec::new();
        for (reduction, id) in program.reductions_in(entry.passes.start).filter(|_| layout.is_split()) {
            let shares = Shares::new(cx, call.dtype, [rows, segments, 1])?;
            let totals = Shares::new(cx, call.dtype, [rows, 1, 1])?.address;
            self.totals[reduction] = shares.address;
            folds.push((if program.nodes[id].op == Op::RowMax { Fold::Max } else { Fold::Sum }, shares, totals));
            found.push((reduction, totals));
        }

        match room_for(entry.words.len()) {
            32 => self.launch::<32>(entry),
            128 => self.launch::<128>(entry),
            _ => self.launch::<MOST_WORDS>(entry),
        }?;
        for (fold, shares, to) in folds {
            // SAFETY: that launch writes all the shares. An output that is summed is `[groups, width]` with no gaps.
            unsafe { fold.run(cx, text, call.dtype, shares, to) }?;
        }
        found.into_iter().for_each(|(reduction, totals)| self.totals[reduction] = totals);
        Ok(())
    }

    fn launch<const ROOM: usize>(&self, entry: &Entry) -> Result<()>
    where
        [u64; ROOM]: Pod,
    {
        let Plan { layout, parts, stash_bytes, .. } = self.plan;
        // What comes after the last pass is done once for each row.
        let segments = if entry.passes.start < self.program.passes { self.plan.segments } else { 1 };
        let teams = self.sweep.groups() * parts * if layout.is_split() { segments } else { 1 };
        let mut words = [0; ROOM];
        for (value, &word) in words.iter_mut().zip(&entry.words) {
            *value = self.value_of(word, teams, segments);
        }
        let grid = Grid::covering(teams.saturating_mul(layout.team), layout.block()).shared_bytes(stash_bytes);
        // SAFETY: the kernel was written for this layout. It follows the sweep's strides to the rows and columns that exist,
        // writes only outputs, and has scratch memory of the sizes that `run` gave it.
        unsafe { self.cx.launch(self.text.as_bytes(), &entry.name, grid, (ByValue(words),)) }
    }

    fn value_of(&self, word: Word, teams: usize, segments: usize) -> u64 {
        let Self { call, sweep, program, .. } = *self;
        let axis = |axis: usize| sweep.outer.get(axis).unwrap_or_else(|| &sweep.inner[axis - sweep.outer.len()]);
        let bytes = |stride: isize| (stride * call.dtype.size() as isize) as usize;
        let value = match word {
            Word::Address(position) => {
                self.sums[position].map_or_else(|| call.address(position), |it| it.address).addr()
            }
            Word::Size(at) => axis(at).size,
            Word::Stride(position, at) => bytes(axis(at).strides[position]),
            Word::Step(position) => bytes(sweep.columns.strides[position]),
            Word::Width => sweep.width(),
            Word::Teams => teams,
            Word::Segments => segments,
            Word::Parts => self.plan.parts,
            Word::Turns => sweep.rows().div_ceil(self.plan.parts).max(1),
            Word::StashColumns => self.plan.stash_columns,
            Word::RowsInGroup => sweep.rows(),
            Word::Totals(reduction) => self.totals[reduction].addr(),
            Word::Number(id) => {
                let number = program.nodes[id].number().unwrap_or_default();
                return if call.dtype == DType::F64 { number.to_bits() } else { (number as f32).to_bits().into() };
            }
        };
        value as u64
    }
}
