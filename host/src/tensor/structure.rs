//! The check of a sparse matrix's indices.
//!
//! Each call with a sparse argument pays for it, so its loops have no branch. They compare by the sign of a difference,
//! which vectorizes for both index types on any CPU.

use std::ops::{Add, BitOr};

use opdock_abi::{Format, raw};

use crate::error::{Result, ensure, error};

pub(super) trait Index: Copy + Default + Ord + Into<i64> + Add<Output = Self> + BitOr<Output = Self> {
    /// `number` must fit.
    fn new(number: i64) -> Self;

    /// It wraps around.
    fn minus(self, other: Self) -> Self;

    /// One if it is negative, and else zero.
    fn sign(self) -> Self;
}

macro_rules! indices {
    ($($type:ty: $unsigned:ty),+) => {$(
        impl Index for $type {
            fn new(number: i64) -> Self {
                number as Self
            }

            fn minus(self, other: Self) -> Self {
                self.wrapping_sub(other)
            }

            fn sign(self) -> Self {
                (self as $unsigned >> (Self::BITS - 1)) as Self
            }
        }
    )+};
}

indices!(i32: u32, i64: u64);

/// Checks the indices, and returns the descriptor's flags. The sizes, and the number of entries, must fit in an `I`.
pub(super) fn scan<I: Index>(format: Format, shape: &[usize], rows: &[I], columns: &[I]) -> Result<u32> {
    check_range("column", columns, shape[1])?;
    let Order { descents, stalls } = if format == Format::Coo {
        check_range("row", rows, shape[0])?;
        Order::of_coo(rows, columns)
    } else {
        check_offsets(rows, columns.len())?;
        Order::of_csr(rows, columns)
    };
    Ok(match (descents.into(), stalls.into()) {
        (0, 0) => raw::TENSOR_SORTED | raw::TENSOR_UNIQUE,
        (0, _) => raw::TENSOR_SORTED,
        _ => 0,
    })
}

/// How many entries lie before the one that is stored before them, and how many do not lie after it.
#[derive(Default)]
struct Order<I> {
    descents: I,
    stalls: I,
}

impl<I: Index> Order<I> {
    /// Counts an entry that is this far past the one before.
    fn with_step(self, step: I) -> Self {
        Self { descents: self.descents + step.sign(), stalls: self.stalls + step.minus(I::new(1)).sign() }
    }

    fn of_coo(rows: &[I], columns: &[I]) -> Self {
        let step = |(down, across): (I, I)| if down == I::default() { across } else { down };
        steps(rows).zip(steps(columns)).map(step).fold(Self::default(), Self::with_step)
    }

    /// One pass over all neighbours, less the pairs that straddle two rows.
    fn of_csr(offsets: &[I], columns: &[I]) -> Self {
        if columns.len() < 2 {
            return Self::default();
        }
        let straddle = |row: &[I]| {
            let (start, end) = (row[0].into() as usize, row[1].into() as usize);
            let first = start.clamp(1, columns.len() - 1);
            let step = columns[first].minus(columns[first - 1]);
            std::hint::select_unpredictable((0 < start) & (start < end), step, I::new(1))
        };
        let all = steps(columns).fold(Self::default(), Self::with_step);
        let straddling = offsets.windows(2).map(straddle).fold(Self::default(), Self::with_step);
        Self { descents: all.descents.minus(straddling.descents), stalls: all.stalls.minus(straddling.stalls) }
    }
}

/// Each index minus the one before.
fn steps<I: Index>(indices: &[I]) -> impl Iterator<Item = I> {
    indices.iter().zip(indices.get(1..).unwrap_or_default()).map(|(&before, &after)| after.minus(before))
}

fn any_is_negative<I: Index>(numbers: impl Iterator<Item = I>) -> bool {
    numbers.fold(I::default(), I::bitor) < I::default()
}

fn check_range<I: Index>(what: &str, indices: &[I], size: usize) -> Result<()> {
    let last = I::new(size as i64 - 1);
    let room = |&index: &I| index | last.minus(index);
    if !any_is_negative(indices.iter().map(room)) {
        return Ok(());
    }
    let entry = indices.iter().position(|index| room(index) < I::default()).unwrap_or_default();
    let index: i64 = indices[entry].into();
    Err(error!(WrongValue, "sparse entry {entry} has {what} index {index}, out of range for {size} {what}s"))
}

fn check_offsets<I: Index>(offsets: &[I], entries: usize) -> Result<()> {
    let is_suspect = any_is_negative(offsets.iter().copied()) || any_is_negative(steps(offsets));
    if is_suspect && let Some(row) = offsets.windows(2).position(|pair| pair[0] > pair[1]) {
        let (start, end): (i64, i64) = (offsets[row].into(), offsets[row + 1].into());
        return Err(error!(WrongValue, "the row offsets go backwards at row {row}, from {start} to {end}"));
    }
    let [first, last] = [offsets.first(), offsets.last()].map(|offset| offset.map_or(0, |&offset| offset.into()));
    ensure!(
        (first, last) == (0, entries as i64),
        WrongValue,
        "the row offsets must run from 0 to {entries}, got {first} to {last}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_flags_say_whether_the_entries_are_in_order(mut entries in prop::collection::vec((0..5, 0..4), 0..6)) {
            let flags = |entries: &[(i32, i32)]| match (entries.is_sorted(), entries.is_sorted_by(|a, b| a < b)) {
                (_, true) => raw::TENSOR_SORTED | raw::TENSOR_UNIQUE,
                (true, _) => raw::TENSOR_SORTED,
                _ => 0,
            };
            let (rows, columns): (Vec<_>, Vec<_>) = entries.iter().copied().unzip();
            prop_assert_eq!(scan(Format::Coo, &[5, 4], &rows, &columns).unwrap(), flags(&entries));

            entries.sort_by_key(|&(row, _)| row);
            let offsets: Vec<_> = (0..=5).map(|end| rows.iter().filter(|&&row| row < end).count() as i64).collect();
            let columns: Vec<_> = entries.iter().map(|&(_, column)| i64::from(column)).collect();
            prop_assert_eq!(scan(Format::Csr, &[5, 4], &offsets, &columns).unwrap(), flags(&entries));
        }
    }

    #[test]
    fn the_extremes_are_out_of_range() {
        for size in [0, 1, i32::MAX as usize] {
            for index in [i32::MIN, -1, size as i32, i32::MAX] {
                assert!(check_range("row", &[index], size).is_err(), "{index} of {size}");
            }
        }
    }
}
