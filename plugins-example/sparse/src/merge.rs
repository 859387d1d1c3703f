//! The sum of two CSR matrices whose entries are in order, and do not repeat.
//!
//! How many entries it has is known only once they are merged. So blocks of rows are merged into scratch memory with room
//! for all, and then copied together, which is quicker than a pass that only counts.

use std::ops::Range;

use opdock_sdk::prelude::*;

use crate::entries::ENTRY_COST;

/// Some rows of the sum.
struct Block<'a, T, I> {
    rows: Range<usize>,
    /// Where each row ends, among these entries.
    ends: &'a mut [usize],
    columns: &'a mut [I],
    values: &'a mut [T],
}

impl<T, I> Block<'_, T, I> {
    fn entries(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }
}

pub fn merge<T: Real, A: IndexElement, B: IndexElement, C: IndexElement>(
    cx: &CpuContext,
    a: In<T, Csr<A>>,
    b: In<T, Csr<B>>,
    c: Alloc<T, Csr<C>>,
) -> Result<()> {
    let (height, most) = (a.shape()[0], a.len() + b.len());
    let (mut columns, mut values) = (cx.scratch::<C>(most)?, cx.scratch::<T>(most)?);
    let rows_per_block = 4 * grain((most / height.max(1) + 1) * ENTRY_COST);
    let mut blocks = Vec::new();
    for (ends, first) in cx.scratch::<usize>(height)?.chunks_mut(rows_per_block).zip((0..).step_by(rows_per_block)) {
        let rows = first..first + ends.len();
        let room = entries_in(a, &rows)? + entries_in(b, &rows)?;
        let (columns, values) = (take(&mut columns, room)?, take(&mut values, room)?);
        memory::push(&mut blocks, Block { rows, ends, columns, values })?;
    }
    cx.parallel_each(&mut blocks, |block| merge_block(cx, a, b, block))?;

    let mut c = c.allocate(a.dims(), blocks.iter().map(Block::entries).sum())?;
    take(&mut c.offsets, 1)?.fill(C::default());
    let (mut parts, mut before) = (memory::with_capacity(blocks.len())?, 0);
    for block in &blocks {
        let (columns, values) = (take(&mut c.columns, block.entries())?, take(&mut c.values, block.entries())?);
        parts.push((block, before, take(&mut c.offsets, block.ends.len())?, columns, values));
        before += block.entries();
    }
    cx.parallel_each(parts, |(block, before, offsets, columns, values)| {
        offsets.iter_mut().zip(&*block.ends).for_each(|(offset, end)| *offset = C::from_usize(before + end));
        columns.copy_from_slice(&block.columns[..block.entries()]);
        values.copy_from_slice(&block.values[..block.entries()]);
    })
}

fn entries_in<T, I: IndexElement>(x: In<T, Csr<I>>, rows: &Range<usize>) -> Result<usize> {
    Ok(x.structure().row(rows.end - 1)?.end.saturating_sub(x.structure().row(rows.start)?.start))
}

fn take<'a, T>(from: &mut &'a mut [T], count: usize) -> Result<&'a mut [T]> {
    from.split_off_mut(..count).context("the row offsets go backwards")
}

fn merge_block<T: Real, A: IndexElement, B: IndexElement, C: IndexElement>(
    cx: &CpuContext,
    a: In<T, Csr<A>>,
    b: In<T, Csr<B>>,
    block: &mut Block<T, C>,
) -> Result<()> {
    let (mut count, mut meter) = (0, cx.work_meter());
    for (row, end) in block.rows.clone().zip(&mut *block.ends) {
        let (a, b) = (a.row(row)?, b.row(row)?);
        meter.add((a.0.len() + b.0.len() + 1) * ENTRY_COST)?;
        count += merge_row(a, b, &mut block.columns[count..], &mut block.values[count..]);
        *end = count;
    }
    Ok(())
}

/// Writes the sum of two rows, and returns how many entries it has.
#[inline(always)]
fn merge_row<T: Real, A: IndexElement, B: IndexElement, C: IndexElement>(
    (a_columns, a_values): (&[A], &[T]),
    (b_columns, b_values): (&[B], &[T]),
    columns: &mut [C],
    values: &mut [T],
) -> usize {
    let (mut left, mut right, mut count) = (0, 0, 0);
    let mut push = |column: usize, value: T| {
        columns[count] = C::from_usize(column);
        values[count] = value;
        count += 1;
    };
    // Which of the two comes next is as good as random, so it is looked up: a choice between floats would be a branch.
    while left < a_columns.len() && right < b_columns.len() {
        let (a_column, b_column) = (a_columns[left].to_usize(), b_columns[right].to_usize());
        let (takes_a, takes_b) = (a_column <= b_column, b_column <= a_column);
        let choices = [T::ZERO, a_values[left], b_values[right], a_values[left] + b_values[right]];
        push(a_column.min(b_column), choices[usize::from(takes_a) + 2 * usize::from(takes_b)]);
        left += usize::from(takes_a);
        right += usize::from(takes_b);
    }
    (left..a_columns.len()).for_each(|entry| push(a_columns[entry].to_usize(), a_values[entry]));
    (right..b_columns.len()).for_each(|entry| push(b_columns[entry].to_usize(), b_values[entry]));
    count
}
