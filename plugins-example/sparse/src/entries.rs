//! Putting entries in order, and making matrices of them.

use std::ops::Range;

use opdock_sdk::cpu::WorkMeter;
use opdock_sdk::prelude::*;

/// Moving an entry costs about as much as this many cheap elements.
pub const ENTRY_COST: usize = 16;

/// A bucket of about this many entries is sorted within the cache.
const BUCKET: usize = 4096;

/// Filling many more buckets than this at once would miss the cache on each entry.
const MOST_BUCKETS: usize = 512;

/// How many entries are visited at once.
const BATCH: usize = 256;

/// Up to this many entries are sorted by insertion.
const FEW: usize = 16;

/// The standard stable sort needs no heap for this many entries.
const SHORT: usize = 128;

#[derive(Clone, Copy, Default)]
pub struct Entry<I, V> {
    pub row: I,
    pub column: I,
    pub value: V,
}

impl<I: IndexElement, V> Entry<I, V> {
    pub fn new(row: usize, column: usize, value: V) -> Self {
        Entry { row: I::from_usize(row), column: I::from_usize(column), value }
    }

    pub fn key(&self) -> u128 {
        key(self.row, self.column)
    }
}

/// A position as one number, which is compared with no branch.
#[inline(always)]
fn key<I: IndexElement>(row: I, column: I) -> u128 {
    let (row, column) = (row.to_usize() as u64, column.to_usize() as u64);
    if size_of::<I>() == 4 { u128::from(row << 32 | column) } else { u128::from(row) << 64 | u128::from(column) }
}

/// Takes some entries. It is `dyn`, so that the many kernels can share a few sorts.
pub type Visit<'a, I, V> = &'a mut dyn FnMut(&[Entry<I, V>]) -> Result<()>;

/// Shows `visit` the entries of `x` in their stored order, each with what `value` makes of its own.
pub fn visit_entries<T: Element, S: Sparse, I: IndexElement, V: Element>(
    x: In<T, S>,
    mut value: impl FnMut(T) -> V,
    visit: Visit<I, V>,
) -> Result<()> {
    let (mut batch, mut count) = ([Entry::default(); BATCH], 0);
    x.try_for_each_entry(|row, column, own| {
        batch[count] = Entry::new(row, column, value(own));
        count = (count + 1) % BATCH;
        if count == 0 { visit(&batch) } else { Ok(()) }
    })?;
    visit(&batch[..count])
}

/// The numbers of the entries in these rows, at most `size` at a time. Unless those are all rows, `x` must be sorted.
pub fn pieces_in_rows<T, I: IndexElement>(
    x: In<T, Coo<I>>,
    rows: &Range<usize>,
    size: usize,
) -> impl Iterator<Item = Range<usize>> + use<T, I> {
    let [first, end] = [rows.start, rows.end].map(|row| match row {
        0 => 0,
        _ if row == x.shape()[0] => x.len(),
        _ => x.structure().rows().partition_point(|other| other.to_usize() < row),
    });
    (first..end).step_by(size).map(move |start| start..end.min(start + size))
}

/// The C library writes zero bytes, with the best instructions that the CPU has.
pub fn zero<T: Real>(values: &mut [T], meter: &mut WorkMeter) -> Result<()> {
    values.chunks_mut(8 * GRAIN).try_for_each(|piece| {
        opdock_sdk::bytemuck::fill_zeroes(piece);
        meter.add(piece.len())
    })
}

/// Sorts `count` entries by row, then column, and keeps those at one position in their order.
///
/// `for_each` visits the entries, and is called twice: to size buckets of neighbouring rows, and to fill them. Time and
/// memory depend on the entries alone, however many rows are empty.
pub fn sorted<I: IndexElement, V: Element>(
    cx: &CpuContext,
    [height, width]: [usize; 2],
    count: usize,
    for_each: &dyn Fn(Visit<I, V>) -> Result<()>,
) -> Result<Vec<Entry<I, V>>> {
    I::try_from_usize(height.saturating_sub(1))?;
    let shift = (height / count.div_ceil(BUCKET).clamp(1, MOST_BUCKETS)).max(1).ilog2();
    let mut sizes = memory::filled((height >> shift) + 1, 0)?;
    let mut meter = cx.work_meter();
    for_each(&mut |batch| {
        batch.iter().for_each(|entry| sizes[entry.row.to_usize() >> shift] += 1);
        meter.add(batch.len() * ENTRY_COST)
    })?;

    let mut entries = memory::with_capacity(count)?;
    while entries.len() < count {
        meter.add(GRAIN * ENTRY_COST)?;
        entries.resize(count.min(entries.len() + GRAIN), Entry::default());
    }
    let mut slots = memory::collect(buckets(&mut entries, &sizes).map(<[_]>::iter_mut))?;
    for_each(&mut |batch| {
        for &entry in batch {
            *slots[entry.row.to_usize() >> shift].next().expect("each entry was counted") = entry;
        }
        meter.add(batch.len() * ENTRY_COST)
    })?;

    let column_bits = width.next_power_of_two().ilog2();
    cx.parallel_each(buckets(&mut entries, &sizes), |bucket| {
        sort_bucket(bucket, [shift, column_bits], &mut cx.work_meter())
    })?;
    Ok(entries)
}

/// Sorts entries whose rows and columns differ only in this many low bits.
///
/// Comparisons are slow, since their outcome cannot be foreseen. So the entries are counted into cells by the leading bits
/// of their position. With more cells than entries, few are then left to compare, unless they crowd together.
fn sort_bucket<I: IndexElement, V: Element>(
    bucket: &mut [Entry<I, V>],
    [row_bits, column_bits]: [u32; 2],
    meter: &mut WorkMeter,
) -> Result<()> {
    // Counting takes memory for a whole copy.
    if bucket.len() <= FEW || bucket.len() > GRAIN * 4 {
        return merge_sort(bucket, &mut memory::with_capacity(bucket.len() / 2)?, meter);
    }
    let cell_bits = (bucket.len().ilog2() + 2).min(row_bits + column_bits);
    let from_row = row_bits.min(cell_bits);
    let from_column = cell_bits - from_row;
    let cell_of = |entry: &Entry<I, V>| {
        let row = (entry.row.to_usize() & ((1 << row_bits) - 1)) >> (row_bits - from_row);
        row << from_column | entry.column.to_usize() >> (column_bits - from_column)
    };

    let mut places = memory::filled(1 << cell_bits, 0u32)?;
    bucket.iter().for_each(|entry| places[cell_of(entry)] += 1);
    let (mut total, mut fullest) = (0, 0);
    for place in &mut places {
        fullest = fullest.max(*place);
        total += std::mem::replace(place, total);
    }
    let mut spare = memory::collect(bucket.iter().copied())?;
    for entry in &spare {
        let place = &mut places[cell_of(entry)];
        bucket[*place as usize] = *entry;
        *place += 1;
    }
    if fullest as usize > FEW {
        let mut start = 0;
        for end in places.into_iter().map(|end| end as usize) {
            if end - start > FEW {
                merge_sort(&mut bucket[start..end], &mut spare, meter)?;
            }
            start = end;
        }
    }
    insertion_sort(bucket);
    meter.add(bucket.len() * ENTRY_COST)
}

/// A stable sort of entries that are all near their places.
fn insertion_sort<I: IndexElement, V: Element>(entries: &mut [Entry<I, V>]) {
    for next in 1..entries.len() {
        let entry = entries[next];
        let mut at = next;
        while at > 0 && entry.key() < entries[at - 1].key() {
            entries[at] = entries[at - 1];
            at -= 1;
        }
        entries[at] = entry;
    }
}

/// A stable sort whose buffer, `spare`, has room for half the entries. The standard one aborts if it cannot get its own.
fn merge_sort<I: IndexElement, V: Element>(
    entries: &mut [Entry<I, V>],
    spare: &mut Vec<Entry<I, V>>,
    meter: &mut WorkMeter,
) -> Result<()> {
    if entries.len() <= SHORT {
        entries.sort_by_key(Entry::key);
        return meter.add(entries.len() * ENTRY_COST);
    }
    let middle = entries.len() / 2;
    merge_sort(&mut entries[..middle], spare, meter)?;
    merge_sort(&mut entries[middle..], spare, meter)?;
    if entries[middle - 1].key() <= entries[middle].key() {
        return Ok(());
    }

    spare.clear();
    spare.extend_from_slice(&entries[..middle]);
    let (mut left, mut right, mut merged) = (0, middle, 0);
    while left < middle && right < entries.len() {
        let is_right_first = entries[right].key() < spare[left].key();
        entries[merged] = *if is_right_first { &entries[right] } else { &spare[left] };
        left += usize::from(!is_right_first);
        right += usize::from(is_right_first);
        merged += 1;
    }
    // What remains of the right half is already in its place.
    entries[merged..right].copy_from_slice(&spare[left..]);
    meter.add(entries.len() * ENTRY_COST)
}

fn buckets<'a, E>(mut entries: &'a mut [E], sizes: &[usize]) -> impl ExactSizeIterator<Item = &'a mut [E]> {
    sizes.iter().map(move |&size| entries.split_off_mut(..size).expect("the sizes add up to the count"))
}

/// An entry at a position that an earlier one has.
pub struct Repeat {
    /// The number of the first entry there.
    pub first: usize,
    /// This one's.
    pub later: usize,
}

/// The repeats of `x`. Those of one position come in their stored order.
pub fn repeats<T: Element, S: Sparse>(cx: &CpuContext, x: In<T, S>) -> Result<Vec<Repeat>> {
    if x.is_unique() {
        return Ok(Vec::new());
    }
    let numbered = sorted::<S::Index, u64>(cx, x.dims(), x.len(), &|visit| {
        let mut numbers = 0..;
        visit_entries(x, |_| numbers.next().unwrap_or_default(), visit)
    })?;
    let (mut repeats, mut meter) = (Vec::new(), cx.work_meter());
    for group in numbered.chunk_by(|a, b| a.key() == b.key()) {
        meter.add(group.len() * ENTRY_COST)?;
        for entry in &group[1..] {
            memory::push(&mut repeats, Repeat { first: group[0].value as usize, later: entry.value as usize })?;
        }
    }
    Ok(repeats)
}

/// A sparse format that can be made from entries.
pub trait Build: Sparse + Sized {
    /// Allocates `matrix` and fills it with `count` entries, which are in order. The call can stop between their pieces.
    fn build<T: Real>(
        cx: &CpuContext,
        matrix: Alloc<T, Self>,
        shape: [usize; 2],
        count: usize,
        pieces: impl Iterator<Item: Iterator<Item = Entry<Self::Index, T>>>,
    ) -> Result<()>;

    /// The same from [`sorted`] entries, summing those at one position.
    fn build_summed<T: Real>(
        cx: &CpuContext,
        matrix: Alloc<T, Self>,
        shape: [usize; 2],
        mut entries: Vec<Entry<Self::Index, T>>,
    ) -> Result<()> {
        let (mut kept, mut meter) = (0, cx.work_meter());
        for at in 0..entries.len() {
            meter.add(ENTRY_COST)?;
            let entry = entries[at];
            if kept > 0 && entries[kept - 1].key() == entry.key() {
                entries[kept - 1].value += entry.value;
            } else {
                entries[kept] = entry;
                kept += 1;
            }
        }
        Self::build(cx, matrix, shape, kept, entries[..kept].chunks(GRAIN).map(|piece| piece.iter().copied()))
    }
}

/// Raises each number to the largest before it.
pub fn fill_gaps<I: IndexElement>(numbers: &mut [I]) {
    let mut largest = I::default();
    for number in numbers {
        largest = largest.max(*number);
        *number = largest;
    }
}

/// Calls `store` with each entry and its number. A piece has up to [`GRAIN`] entries.
fn store_each<E>(
    cx: &CpuContext,
    pieces: impl Iterator<Item: Iterator<Item = E>>,
    mut store: impl FnMut(usize, E),
) -> Result<()> {
    let (mut number, mut meter) = (0, cx.work_meter());
    for piece in pieces {
        meter.add(GRAIN * ENTRY_COST)?;
        for entry in piece {
            store(number, entry);
            number += 1;
        }
    }
    Ok(())
}

impl<I: IndexElement> Build for Csr<I> {
    fn build<T: Real>(
        cx: &CpuContext,
        matrix: Alloc<T, Self>,
        shape: [usize; 2],
        count: usize,
        pieces: impl Iterator<Item: Iterator<Item = Entry<I, T>>>,
    ) -> Result<()> {
        let csr = matrix.allocate(shape, count)?;
        // First each row's end, which stays zero for an empty row.
        csr.offsets.fill(I::default());
        store_each(cx, pieces, |number, entry| {
            csr.offsets[entry.row.to_usize() + 1] = I::from_usize(number + 1);
            (csr.columns[number], csr.values[number]) = (entry.column, entry.value);
        })?;
        fill_gaps(csr.offsets);
        Ok(())
    }
}

impl<I: IndexElement> Build for Coo<I> {
    fn build<T: Real>(
        cx: &CpuContext,
        matrix: Alloc<T, Self>,
        shape: [usize; 2],
        count: usize,
        pieces: impl Iterator<Item: Iterator<Item = Entry<I, T>>>,
    ) -> Result<()> {
        let coo = matrix.allocate(shape, count)?;
        store_each(cx, pieces, |number, entry| {
            (coo.rows[number], coo.columns[number], coo.values[number]) = (entry.row, entry.column, entry.value);
        })
    }
}
