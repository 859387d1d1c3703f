use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

type Entries = Vec<(i32, i32)>;

/// The flags by their definition.
fn flags(entries: &Entries) -> u32 {
    match (entries.is_sorted(), entries.is_sorted_by(|a, b| a < b)) {
        (_, true) => raw::TENSOR_SORTED | raw::TENSOR_UNIQUE,
        (true, _) => raw::TENSOR_SORTED,
        _ => 0,
    }
}

fn backwards(count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
    (0..count).rev().for_each(task);
    Ok(())
}

fn scan_as_coo(shape: [usize; 2], entries: &Entries, share: Share) -> Result<u32> {
    let (rows, columns): (Vec<_>, Vec<_>) = entries.iter().copied().unzip();
    scan(Format::Coo, &shape, &rows, &columns, share)
}

/// The entries must be in order of their rows.
fn scan_as_csr(shape: [usize; 2], entries: &Entries, share: Share) -> Result<u32> {
    let start = |row: usize| entries.partition_point(|entry| entry.0 < row as i32) as i64;
    let offsets: Vec<_> = (0..=shape[0]).map(start).collect();
    let columns: Vec<_> = entries.iter().map(|&(_, column)| i64::from(column)).collect();
    scan(Format::Csr, &shape, &offsets, &columns, share)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_flags_say_whether_the_entries_are_in_order(mut entries in prop::collection::vec((0..5, 0..4), 0..6)) {
        prop_assert_eq!(scan_as_coo([5, 4], &entries, &on_this_thread).unwrap(), flags(&entries));
        entries.sort_by_key(|&(row, _)| row);
        prop_assert_eq!(scan_as_csr([5, 4], &entries, &on_this_thread).unwrap(), flags(&entries));
    }
}

/// A row starts at the first seam, after an empty one, and goes across the second.
fn long_matrix() -> ([usize; 2], Entries) {
    let row_of = |entry: usize| if entry < PIECE { 0 } else { 2 + (entry - PIECE) / 1000 };
    let column_of = |entry: usize| if entry < PIECE { entry } else { (entry - PIECE) % 1000 };
    let entries = (0..3 * PIECE + 1).map(|entry| (row_of(entry) as i32, column_of(entry) as i32 + 1));
    ([100, PIECE + 1], entries.collect())
}

#[test]
fn nothing_hides_at_a_seam_between_pieces() {
    let (shape, tidy) = long_matrix();
    for at in [RUN, RUN + 1, PIECE, PIECE + 1, 2 * PIECE, 2 * PIECE + 1, 3 * PIECE] {
        for column in [tidy[at].1, tidy[at - 1].1, 0, -1] {
            let mut entries = tidy.clone();
            entries[at].1 = column;
            let fault = format!("sparse entry {at} has column index -1, out of range for {} columns", shape[1]);
            let expected = if column < 0 { Err(fault) } else { Ok(flags(&entries)) };
            for found in [scan_as_coo(shape, &entries, &on_this_thread), scan_as_csr(shape, &entries, &backwards)] {
                assert_eq!(found.map_err(|error| error.message().to_owned()), expected, "column {column} at {at}");
            }
        }
    }
}

#[test]
fn the_range_is_still_checked_once_the_order_is_lost() {
    let (shape, mut entries) = long_matrix();
    entries[5].1 = 0;
    entries[2 * PIECE + 5].1 = shape[1] as i32;
    assert!(scan_as_coo(shape, &entries, &on_this_thread).is_err());
    assert!(scan_as_csr(shape, &entries, &on_this_thread).is_err());
}

#[test]
fn offsets_that_go_backwards_at_a_seam_are_found() {
    for row in [PIECE - 1, PIECE] {
        let mut offsets = vec![1; 2 * PIECE];
        offsets[0] = 0;
        offsets[row + 1] = 0;
        let error = scan(Format::Csr, &[2 * PIECE - 1, 1], &offsets, &[0], &on_this_thread).unwrap_err();
        assert_eq!(error.message(), format!("the row offsets go backwards at row {row}, from 1 to 0"));
    }
}

#[test]
fn a_check_that_is_given_up_has_no_verdict() {
    let (shape, entries) = long_matrix();
    let give_up: Share = &|_, _| Err(error!(Cancelled, "enough"));
    assert_eq!(scan_as_csr(shape, &entries, give_up).unwrap_err().message(), "enough");
}

#[test]
fn the_extremes_are_out_of_range() {
    for size in [0, 1, i32::MAX as usize] {
        for index in [i32::MIN, -1, size as i32, i32::MAX] {
            assert!(scan_as_coo([size, 1], &vec![(index, 0)], &on_this_thread).is_err(), "{index} of {size}");
            assert!(scan(Format::Csr, &[1, size], &[0, 1], &[index], &on_this_thread).is_err(), "{index} of {size}");
        }
    }
}
