//! The sum of two matrices whose entries are in order.
//!
//! How many entries it has is known only once they are merged. So they are merged into memory with room for all, and then
//! copied together, which is quicker than a pass that only counts.

use std::ops::Range;

use opdock_sdk::prelude::*;

use crate::entries::{ENTRY_COST, Entry};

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

/// Neither operand may have repeats. Blocks of rows are merged side by side.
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

/// The entries of both in order. Of those at one position, `a`'s come first.
pub fn interleave<T: Real, A: IndexElement, B: IndexElement, C: IndexElement>(
    cx: &CpuContext,
    a: In<T, Coo<A>>,
    b: In<T, Coo<B>>,
) -> Result<Vec<Entry<C, T>>> {
    let mut entries = memory::with_capacity(a.len() + b.len())?;
    let (of_a, of_b) = (entry_of(a), entry_of(b));
    let (mut left, mut right, mut meter) = (0, 0, cx.work_meter());
    // Neither operand can run out within this many steps.
    while let steps @ 1.. = GRAIN.min(a.len() - left).min(b.len() - right) {
        meter.add(steps * ENTRY_COST)?;
        entries.extend((0..steps).map(|_| {
            let next: [Entry<C, T>; 2] = [of_a(left), of_b(right)];
            let takes_b = usize::from(next[1].key() < next[0].key());
            left += 1 - takes_b;
            right += takes_b;
            next[takes_b]
        }));
    }
    for entry in (left..a.len()).map(of_a).chain((right..b.len()).map(of_b)) {
        meter.add(ENTRY_COST)?;
        entries.push(entry);
    }
    Ok(entries)
}

/// Gives the entry with a number. Its indices are only copied, and the host checks those of the sum.
fn entry_of<'a, T: Real, I: IndexElement, C: IndexElement>(x: In<'a, T, Coo<I>>) -> impl Fn(usize) -> Entry<C, T> + 'a {
    let (rows, columns, values) = (x.structure().rows(), x.structure().columns(), x.as_slice());
    move |number| Entry::new(rows[number].to_usize(), columns[number].to_usize(), values[number])
}
