//! The check of a sparse matrix's indices.
//!
//! Each call with a sparse argument pays for it, so its loops have no branch. They compare by the sign of a difference,
//! which vectorizes for both index types on any CPU. They only tell whether something is wrong; plain loops then find what.

use std::ops::{BitOr, Range};
use std::sync::atomic::{AtomicU32, Ordering};

use opdock_abi::{Format, raw};

use crate::error::{Error, Result, ensure, error};

/// How many indices one task checks.
const PIECE: usize = 1 << 14;

/// The steps between this many columns stay in the first cache.
const RUN: usize = 1 << 10;

/// Fewer pieces are over before another thread could help, or a caller could miss them.
const SHARED_FROM: usize = 4;

/// Runs a task for each number below a count, on any threads. If it gives up early, it says why.
pub(crate) type Share<'a> = &'a dyn Fn(usize, &(dyn Fn(usize) + Sync)) -> Result<()>;

/// Shares with nobody.
pub(crate) fn on_this_thread(count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
    (0..count).for_each(task);
    Ok(())
}

pub(super) trait Index: Copy + Default + Ord + Sync + Into<i64> + BitOr<Output = Self> {
    /// `number` must fit.
    fn new(number: i64) -> Self;

    /// It wraps around.
    fn minus(self, other: Self) -> Self;
}

macro_rules! indices {
    ($($type:ty),+) => {$(
        impl Index for $type {
            fn new(number: i64) -> Self {
                number as Self
            }

            fn minus(self, other: Self) -> Self {
                self.wrapping_sub(other)
            }
        }
    )+};
}

indices!(i32, i64);

/// What is true of some indices. Each grade implies those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Grade {
    Wrong,
    Valid,
    Sorted,
    Unique,
}

/// Checks the indices, and returns the descriptor's flags. The sizes, and the number of entries, must fit in an `I`.
pub(super) fn scan<I: Index>(format: Format, shape: &[usize], rows: &[I], columns: &[I], share: Share) -> Result<u32> {
    let last = [shape[0], shape[1]].map(|size| I::new(size as i64 - 1));
    let grade = if format == Format::Coo {
        lowest_grade(&Coo { rows, columns, last }, columns.len(), share)?
    } else if lowest_grade(&Offsets { offsets: rows, entries: columns.len() }, rows.len(), share)? == Grade::Wrong {
        Grade::Wrong
    } else {
        lowest_grade(&Csr { offsets: rows, columns, last_column: last[1] }, columns.len(), share)?
    };
    match grade {
        Grade::Wrong => Err(first_fault(format, shape, rows, columns)),
        Grade::Valid => Ok(0),
        Grade::Sorted => Ok(raw::TENSOR_SORTED),
        Grade::Unique => Ok(raw::TENSOR_SORTED | raw::TENSOR_UNIQUE),
    }
}

/// Indices that can be checked piece by piece.
trait Indices: Sync {
    /// Of the indices in `piece`, which is not empty. It need tell no higher grade than `best`.
    fn grade(&self, piece: Range<usize>, best: Grade) -> Grade;
}

/// Neighbouring pieces have one index in common, so that each pair of neighbours lies in a piece.
fn lowest_grade(indices: &impl Indices, length: usize, share: Share) -> Result<Grade> {
    const GRADES: [Grade; 4] = [Grade::Wrong, Grade::Valid, Grade::Sorted, Grade::Unique];

    let lowest = AtomicU32::new(Grade::Unique as u32);
    let so_far = || GRADES[lowest.load(Ordering::Relaxed) as usize];
    let task = |number: usize| {
        let (start, best) = (number * PIECE, so_far());
        let grade = grade_with_wide_vectors(indices, start..length.min(start + PIECE + 1), best);
        if grade < best {
            lowest.fetch_min(grade as u32, Ordering::Relaxed);
        }
    };
    match length.div_ceil(PIECE) {
        count @ ..SHARED_FROM => (0..count).for_each(task),
        count => share(count, &task)?,
    }
    Ok(so_far())
}

fn grade_with_wide_vectors(indices: &impl Indices, piece: Range<usize>, best: Grade) -> Grade {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(indices: &impl Indices, piece: Range<usize>, best: Grade) -> Grade {
            indices.grade(piece, best)
        }
        // SAFETY: the CPU has AVX2.
        return unsafe { with_avx2(indices, piece, best) };
    }
    indices.grade(piece, best)
}

struct Offsets<'a, I> {
    offsets: &'a [I],
    entries: usize,
}

impl<I: Index> Indices for Offsets<'_, I> {
    #[inline(always)]
    fn grade(&self, piece: Range<usize>, _: Grade) -> Grade {
        let offsets = &self.offsets[piece];
        let mut signs = offsets[0];
        for (&before, &offset) in offsets.iter().zip(&offsets[1..]) {
            signs = signs | offset | offset.minus(before);
        }
        let is_right = signs >= I::default() && ends(self.offsets) == [0, self.entries as i64];
        if is_right { Grade::Unique } else { Grade::Wrong }
    }
}

struct Coo<'a, I> {
    rows: &'a [I],
    columns: &'a [I],
    /// The last row and column.
    last: [I; 2],
}

impl<I: Index> Indices for Coo<'_, I> {
    #[inline(always)]
    fn grade(&self, piece: Range<usize>, best: Grade) -> Grade {
        let (rows, columns) = (&self.rows[piece.clone()], &self.columns[piece]);
        let [last_row, last_column] = self.last;
        if best <= Grade::Valid {
            return if are_in_range(rows, last_row) && are_in_range(columns, last_column) {
                best
            } else {
                Grade::Wrong
            };
        }
        let mut signs = Signs { rooms: room(rows[0], last_row) | room(columns[0], last_column), ..Signs::default() };
        let pairs_of_rows = rows.iter().zip(&rows[1..]);
        let pairs_of_columns = columns.iter().zip(&columns[1..]);
        for ((&row_before, &row), (&column_before, &column)) in pairs_of_rows.zip(pairs_of_columns) {
            signs.rooms = signs.rooms | room(row, last_row) | room(column, last_column);
            signs.add_step(if row == row_before { column.minus(column_before) } else { row.minus(row_before) });
        }
        signs.grade()
    }
}

/// Its offsets have been checked.
struct Csr<'a, I> {
    offsets: &'a [I],
    columns: &'a [I],
    last_column: I,
}

impl<I: Index> Indices for Csr<'_, I> {
    #[inline(always)]
    fn grade(&self, piece: Range<usize>, best: Grade) -> Grade {
        let columns = &self.columns[piece.clone()];
        if best <= Grade::Valid {
            return if are_in_range(columns, self.last_column) { best } else { Grade::Wrong };
        }
        let mut signs = Signs { rooms: room(columns[0], self.last_column), ..Signs::default() };
        let mut row = self.offsets.partition_point(|&start| start.into() <= piece.start as i64);
        let mut steps = [I::default(); RUN];
        for first in (1..columns.len()).step_by(RUN) {
            let steps = &mut steps[..RUN.min(columns.len() - first)];
            for ((step, &before), &column) in steps.iter_mut().zip(&columns[first - 1..]).zip(&columns[first..]) {
                signs.rooms = signs.rooms | room(column, self.last_column);
                *step = column.minus(before);
            }
            // An entry that starts a row lies after the one before, whatever its column.
            while let Some(&start) = self.offsets.get(row)
                && let Some(step) = steps.get_mut((start.into() as usize).wrapping_sub(piece.start + first))
            {
                *step = I::new(1);
                row += 1;
            }
            for &step in &*steps {
                signs.add_step(step);
            }
        }
        signs.grade()
    }
}

/// Each field has the bits of many numbers, so it is negative if any of them is.
#[derive(Default)]
struct Signs<I> {
    /// The [`room`] of each index.
    rooms: I,
    /// How far each entry lies after the one before.
    steps: I,
    /// The same, less one.
    gaps: I,
}

impl<I: Index> Signs<I> {
    #[inline(always)]
    fn add_step(&mut self, step: I) {
        self.steps = self.steps | step;
        self.gaps = self.gaps | step.minus(I::new(1));
    }

    #[inline(always)]
    fn grade(self) -> Grade {
        if self.rooms < I::default() {
            Grade::Wrong
        } else if self.steps < I::default() {
            Grade::Valid
        } else if self.gaps < I::default() {
            Grade::Sorted
        } else {
            Grade::Unique
        }
    }
}

/// It is negative unless `index` is from zero to `last`.
#[inline(always)]
fn room<I: Index>(index: I, last: I) -> I {
    index | last.minus(index)
}

#[inline(always)]
fn are_in_range<I: Index>(indices: &[I], last: I) -> bool {
    let mut signs = I::default();
    for &index in indices {
        signs = signs | room(index, last);
    }
    signs >= I::default()
}

fn ends<I: Index>(offsets: &[I]) -> [i64; 2] {
    [offsets.first(), offsets.last()].map(|offset| offset.map_or(0, |&offset| offset.into()))
}

#[cold]
fn first_fault<I: Index>(format: Format, shape: &[usize], rows: &[I], columns: &[I]) -> Error {
    let checked = check_range("column", columns, shape[1]).and_then(|()| match format {
        Format::Coo => check_range("row", rows, shape[0]),
        _ => check_offsets(rows, columns.len()),
    });
    checked.err().unwrap_or_else(|| error!(WrongValue, "its indices changed while they were checked"))
}

fn check_range<I: Index>(what: &str, indices: &[I], size: usize) -> Result<()> {
    let mut numbered = indices.iter().map(|&index| index.into()).enumerate();
    let Some((entry, index)) = numbered.find(|(_, index)| !(0..size as i64).contains(index)) else { return Ok(()) };
    Err(error!(WrongValue, "sparse entry {entry} has {what} index {index}, out of range for {size} {what}s"))
}

fn check_offsets<I: Index>(offsets: &[I], entries: usize) -> Result<()> {
    if let Some(row) = offsets.windows(2).position(|pair| pair[0] > pair[1]) {
        let (start, end): (i64, i64) = (offsets[row].into(), offsets[row + 1].into());
        return Err(error!(WrongValue, "the row offsets go backwards at row {row}, from {start} to {end}"));
    }
    let [first, last] = ends(offsets);
    ensure!(
        (first, last) == (0, entries as i64),
        WrongValue,
        "the row offsets must run from 0 to {entries}, got {first} to {last}"
    );
    Ok(())
}

#[cfg(test)]
mod tests;
