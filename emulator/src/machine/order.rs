//! Whether one access is ordered before another.
//!
//! One clock for the launch ticks at each synchronization, and an access is stamped with it. A barrier, or an exchange
//! in a warp, orders all that its threads did at earlier times. Between blocks, a fence publishes what its thread has
//! seen, and an atomic or volatile read acquires all that is published. That ignores which flag was read, so it can
//! miss a race.

use std::collections::HashMap;

use crate::program::Reach;
use crate::registers::{Lanes, WARP, each};

pub(super) type Time = u32;

/// Who made an access, where and when. Time starts at 1, so zeros mean that there was none.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Stamp(u64);

impl Stamp {
    pub(super) const MAX_INSTRUCTIONS: usize = 1 << 21;

    #[inline]
    pub(super) fn new(time: Time, instruction: usize, thread: u32, is_strong: bool) -> Self {
        Self(u64::from(time) << 32 | (instruction as u64) << 11 | u64::from(thread) << 1 | u64::from(is_strong))
    }

    pub(super) fn is_none(self) -> bool {
        self.0 == 0
    }

    pub(super) fn time(self) -> Time {
        (self.0 >> 32) as Time
    }

    pub(super) fn instruction(self) -> usize {
        (self.0 as u32 >> 11) as usize
    }

    pub(super) fn thread(self) -> u32 {
        self.0 as u32 >> 1 & 0x3ff
    }

    fn warp(self) -> u32 {
        self.thread() / WARP as u32
    }

    pub(super) fn lane(self) -> usize {
        self.thread() as usize % WARP
    }

    /// The same access by another lane of its warp.
    pub(super) fn of_lane(self, lane: usize) -> Self {
        Self::new(self.time(), self.instruction(), self.warp() * WARP as u32 + lane as u32, self.is_strong())
    }

    pub(super) fn is_strong(self) -> bool {
        self.0 & 1 == 1
    }
}

/// What some lanes had seen when they ran a fence.
struct Release {
    time: Time,
    reach: Reach,
    warp: u32,
    lanes: Lanes,
    block_synced_at: Time,
    warp_synced_at: Time,
    /// When the warp last acquired. It passes on what its block had released by then.
    acquired_at: Time,
}

impl Release {
    fn covers(&self, stamp: Stamp) -> bool {
        let seen_in_warp = self.lanes >> stamp.lane() & 1 == 1 || stamp.time() < self.warp_synced_at;
        stamp.time() < self.block_synced_at || (stamp.warp() == self.warp && seen_in_warp)
    }
}

#[derive(Default)]
pub(super) struct GridOrder {
    now: Time,
    /// When each turn began, and the block that took it.
    turns: Vec<(Time, u64)>,
    /// By block, oldest first.
    releases: HashMap<u64, Vec<Release>>,
}

#[derive(Default)]
pub(super) struct BlockOrder {
    pub number: u64,
    pub started_at: Time,
    pub turn_began_at: Time,
    pub synced_at: Time,
}

#[derive(Default)]
pub(super) struct WarpOrder {
    pub number: u32,
    /// When all of its lanes last met.
    synced_at: Time,
    /// For each lane, when it last met each of the others, directly or not.
    met_at: Vec<[Time; WARP]>,
    pub acquired_at: Time,
}

impl GridOrder {
    pub(super) fn now(&self) -> Time {
        self.now
    }

    pub(super) fn tick(&mut self) -> Time {
        self.now = self.now.saturating_add(1);
        self.now
    }

    pub(super) fn begin_turn(&mut self, block: &mut BlockOrder) {
        if self.turns.last().is_none_or(|&(_, last)| last != block.number) {
            block.turn_began_at = self.tick();
            self.turns.push((self.now, block.number));
        }
    }

    /// Forgets the block's releases, unless other blocks can acquire some.
    pub(super) fn end_block(&mut self, block: &BlockOrder) {
        let is_private = |releases: &Vec<Release>| releases.iter().all(|release| release.reach == Reach::Block);
        if self.releases.get(&block.number).is_some_and(is_private) {
            self.releases.remove(&block.number);
        }
    }

    pub(super) fn block_of(&self, stamp: Stamp) -> u64 {
        self.turns[self.turns.partition_point(|&(began, _)| began <= stamp.time()) - 1].1
    }

    pub(super) fn release(&mut self, reach: Reach, block: &BlockOrder, warp: &WarpOrder, lanes: Lanes) {
        let time = self.tick();
        let warp_synced_at =
            each(lanes).filter_map(|lane| warp.met_at.get(lane)).flatten().fold(warp.synced_at, |a, &b| a.max(b));
        let release = Release {
            time,
            reach,
            warp: warp.number,
            lanes,
            block_synced_at: block.synced_at,
            acquired_at: warp.acquired_at,
            warp_synced_at,
        };
        self.releases.entry(block.number).or_default().push(release);
    }
}

impl WarpOrder {
    pub(super) fn meet(&mut self, lanes: Lanes, are_all: bool, time: Time) {
        if are_all {
            self.synced_at = time;
            return;
        }
        self.met_at.resize(WARP, [0; WARP]);
        let mut known = [0; WARP];
        for lane in each(lanes) {
            known = std::array::from_fn(|other| known[other].max(self.met_at[lane][other]));
            known[lane] = time;
        }
        for lane in each(lanes) {
            self.met_at[lane] = known;
        }
    }
}

/// What the thread that is making an access knows of earlier ones.
pub(super) struct Viewpoint<'a> {
    pub grid: &'a GridOrder,
    pub block: &'a BlockOrder,
    pub warp: &'a WarpOrder,
    pub stamp: Stamp,
    pub writes: bool,
}

impl Viewpoint<'_> {
    #[inline]
    pub(super) fn is_of_this_block(&self, other: Stamp) -> bool {
        other.time() >= self.block.turn_began_at
            || (other.time() >= self.block.started_at && self.grid.block_of(other) == self.block.number)
    }

    pub(super) fn is_of_this_warp(&self, other: Stamp) -> bool {
        other.warp() == self.warp.number && self.is_of_this_block(other)
    }

    /// Whether the block's own barriers and exchanges order `other` before this access.
    #[inline]
    pub(super) fn follows(&self, other: Stamp) -> bool {
        let met_at = || self.warp.met_at.get(self.stamp.lane()).map_or(0, |row| row[other.lane()]);
        let is_ordered = other.is_none()
            || other.thread() == self.stamp.thread()
            || other.time() < self.block.synced_at
            || (other.warp() == self.warp.number && other.time() < self.warp.synced_at.max(met_at()));
        other.is_none() || (is_ordered && self.is_of_this_block(other))
    }

    /// Given that one of the two writes.
    #[inline]
    pub(super) fn races_with(&self, other: Stamp) -> bool {
        let are_strong = other.is_strong() && self.stamp.is_strong();
        !(self.follows(other) || are_strong || self.has_acquired(other))
    }

    #[cold]
    fn has_acquired(&self, other: Stamp) -> bool {
        let acquired_at = self.warp.acquired_at;
        // Whoever finds by an atomic that it is the last may reset the counter.
        if self.writes && other.is_strong() && other.time() <= acquired_at {
            return true;
        }
        let block = self.grid.block_of(other);
        let releases = self.grid.releases.get(&block).map_or(&[][..], Vec::as_slice);
        let later = &releases[releases.partition_point(|release| release.time <= other.time())..];
        let mut released_in_block_at = Time::MAX;
        later.iter().take_while(|release| release.time <= acquired_at).any(|release| {
            let covers = release.covers(other) || released_in_block_at <= release.acquired_at;
            if covers {
                released_in_block_at = released_in_block_at.min(release.time);
            }
            covers && (release.reach == Reach::Device || block == self.block.number)
        })
    }
}
