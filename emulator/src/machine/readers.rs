//! A block's readers of a word beyond the two that its shadow remembers.
//!
//! Two are enough while only whole warps and whole blocks meet: a writer that follows both follows all. So these are
//! kept only for a kernel that has masks or counted barriers, and only until the block's next barrier.

use std::collections::HashMap;

use super::buffer::{ByteSet, all_bytes};
use super::order::{Stamp, Viewpoint};
use super::shadow::Conflict;
use crate::registers::{Lanes, each};

const WORD: u64 = 4;
/// Keeps the memory bounded. It is more words than shared memory has.
const MAX_WORDS: usize = 1 << 16;

/// Some lanes' reads in one instruction. The stamp is that of lane 0.
struct Reading {
    stamp: Stamp,
    lanes: Lanes,
    bytes: ByteSet,
}

/// By the word's generic address.
#[derive(Default)]
pub(super) struct Readers(HashMap<u64, Vec<Reading>>);

/// The words of an aligned access, each with the bytes of it that are used.
fn words(address: u64, bytes: usize) -> impl Iterator<Item = (u64, ByteSet)> {
    let used = all_bytes(bytes.min(WORD as usize)) << (address % WORD);
    (address / WORD..(address + bytes as u64).div_ceil(WORD)).map(move |word| (word, used))
}

impl Readers {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    #[cold]
    pub(super) fn add(&mut self, address: u64, bytes: usize, stamp: Stamp) {
        if self.0.len() >= MAX_WORDS {
            self.clear();
        }
        let lane = 1 << stamp.lane();
        let stamp = stamp.of_lane(0);
        for (word, bytes) in words(address, bytes) {
            let readings = self.0.entry(word).or_default();
            // A thread's read stands for its earlier ones.
            readings.retain_mut(|earlier| {
                if earlier.stamp.thread() == stamp.thread() && earlier.bytes == bytes {
                    earlier.lanes &= !lane;
                }
                earlier.lanes != 0
            });
            match readings.last_mut().filter(|last| last.stamp == stamp && last.bytes == bytes) {
                Some(last) => last.lanes |= lane,
                None => readings.push(Reading { stamp, lanes: lane, bytes }),
            }
        }
    }

    /// A read that races with this write.
    #[cold]
    pub(super) fn conflict(&self, address: u64, bytes: usize, view: &Viewpoint) -> Option<Conflict> {
        let overlapping = words(address, bytes).flat_map(|(word, bytes)| {
            self.0.get(&word).into_iter().flatten().filter(move |reading| reading.bytes & bytes != 0)
        });
        let mut stamps = overlapping.flat_map(|reading| each(reading.lanes).map(|lane| reading.stamp.of_lane(lane)));
        stamps.find(|&stamp| view.races_with(stamp)).map(|stamp| Conflict { stamp, wrote: false })
    }
}
