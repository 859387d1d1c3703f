//! A kernel's one parameter: an array of 64-bit words, each with a meaning that its text and its launch agree on.

use crate::graph::Id;

/// The most that fit the 4 KiB of a launch's parameters.
pub const MOST_WORDS: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub enum Word {
    /// The address of the argument at this position, or where its parts' sums go.
    Address(usize),
    /// Of an axis. The outer ones come first, and then the inner.
    Size(usize),
    /// Of an argument along an axis, in bytes.
    Stride(usize, usize),
    /// Of an argument along a row, in bytes.
    Step(usize),
    Width,
    Teams,
    Segments,
    Parts,
    /// The most rows in a part.
    Turns,
    RowsInGroup,
    StashColumns,
    /// The value of a node. It is no literal, so that other params need no other module.
    Number(Id),
    /// Where rows are split: the address of a reduction's totals, or in the pass that finds them, of the segments' shares.
    Totals(usize),
}

/// The length of the array that holds this many.
pub fn room_for(count: usize) -> usize {
    [32, 128].into_iter().find(|&room| count <= room).unwrap_or(MOST_WORDS)
}
