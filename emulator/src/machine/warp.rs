//! A warp's state, and which of its lanes go next.

use super::calls::Frame;
use super::collective::Offers;
use super::copies::Copies;
use super::order::WarpOrder;
use super::values::Values;
use crate::address;
use crate::program::{Position, Program};
use crate::registers::{ALL_LANES, Lanes, Register, WARP, each};

/// Lanes that are at one instruction, and run it together.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub lanes: Lanes,
    pub at: usize,
    /// How many calls deep.
    pub depth: usize,
    pub state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Ready,
    /// It keeps reading a flag, so all others get a turn first.
    Polling,
    /// It waits for other lanes of its warp.
    AtCollective,
    AtBarrier {
        number: u32,
        threads: Option<u32>,
    },
}

impl Group {
    /// Lower goes first: lanes inside a call, and then those that others may be waiting for further on.
    #[inline]
    pub(super) fn turn(&self, program: &Program) -> u64 {
        u64::from(!(self.depth as u32)) << 32 | u64::from(program.instructions[self.at].rank)
    }

    /// Some of its lanes, ready at an instruction.
    pub(super) fn part(self, lanes: Lanes, at: usize) -> Self {
        Self { lanes, at, state: State::Ready, ..self }
    }
}

pub(super) struct Warp {
    pub values: Values,
    pub order: WarpOrder,
    /// All lanes that have not exited, but for those that are running.
    pub groups: Vec<Group>,
    /// Those that the block has.
    pub present: Lanes,
    pub live: Lanes,
    /// For each lane, its calls in progress. The first is the kernel's.
    pub stacks: [Vec<Frame>; WARP],
    pub offers: Offers,
    pub copies: Copies,
    /// Atomic and volatile reads since it last gave way.
    pub polls: u32,
    /// For each lane, the last instruction that wrote shared or global memory since its last barrier.
    pub last_write: [Option<u32>; WARP],
}

impl Warp {
    pub(super) fn new(program: &Program, position: &Position, number: u32) -> Self {
        let first_thread = number * WARP as u32;
        let mut values = Values::new(program.rows as usize);
        for (&value, register) in &program.constants {
            values.rows[register.row()] = [value; WARP];
        }
        for (special, register) in program.specials.iter().filter(|(special, _)| !special.is_uniform()) {
            let value = |lane| special.value(position, first_thread + lane as u32).into();
            values.rows[register.row()] = std::array::from_fn(value);
        }
        let mut order = WarpOrder::default();
        order.number = number;
        Self {
            values,
            order,
            groups: Vec::new(),
            present: !ALL_LANES.unbounded_shl(position.threads.iter().product::<u32>() - first_thread),
            live: 0,
            stacks: Default::default(),
            offers: Offers::default(),
            copies: Copies::default(),
            polls: 0,
            last_write: [None; WARP],
        }
    }

    /// Readies it for a new block of the same launch.
    pub(super) fn start(&mut self, program: &Program, position: &Position) {
        let kernel = &program.routines[&program.kernel];
        self.values.unset(&kernel.unset, ALL_LANES);
        for (special, register) in program.specials.iter().filter(|(special, _)| special.is_uniform()) {
            self.values.rows[register.row()] = [special.value(position, 0).into(); WARP];
        }
        self.values.rows[Register::FRAME.row()] = [0; WARP];
        self.live = self.present;
        self.groups = vec![Group { lanes: self.live, at: 0, depth: 0, state: State::Ready }];
        for stack in &mut self.stacks {
            stack.resize_with(1, || Frame::of_kernel(program));
            stack[0].locals.reset(kernel.frame_bytes);
        }
        self.copies = Copies::default();
        self.order.acquired_at = 0;
        self.polls = 0;
        self.last_write = [None; WARP];
    }

    pub(super) fn thread(&self, lane: usize) -> u32 {
        self.order.number * WARP as u32 + lane as u32
    }

    pub(super) fn set_depth(&mut self, lanes: Lanes, depth: usize) {
        for lane in each(lanes) {
            self.values.set(Register::FRAME, lane, (depth as u64) << address::DEPTH_SHIFT);
        }
    }

    /// Sets lanes aside, with any others that are in the same place.
    pub(super) fn park(&mut self, group: Group) {
        let is_alike =
            |other: &&mut Group| (other.at, other.depth, other.state) == (group.at, group.depth, group.state);
        match self.groups.iter_mut().find(is_alike) {
            Some(alike) => alike.lanes |= group.lanes,
            None if group.lanes != 0 => self.groups.push(group),
            None => {}
        }
    }

    /// Takes these lanes out of their groups.
    pub(super) fn unpark(&mut self, lanes: Lanes) -> Vec<Group> {
        let parts = self.groups.iter().map(|group| Group { lanes: group.lanes & lanes, ..*group });
        let taken = parts.filter(|part| part.lanes != 0).collect();
        self.groups.retain_mut(|group| {
            group.lanes &= !lanes;
            group.lanes != 0
        });
        taken
    }

    pub(super) fn lanes_where(&self, holds: impl Fn(&Group) -> bool) -> Lanes {
        self.groups.iter().filter(|group| holds(group)).fold(0, |lanes, group| lanes | group.lanes)
    }

    /// The ready group whose turn it is, and the turn of the next one, at which it must give way.
    pub(super) fn take_ready(&mut self, program: &Program) -> Option<(Group, u64)> {
        let first_ready = |groups: &[Group]| {
            let ready = groups.iter().enumerate().filter(|(_, group)| group.state == State::Ready);
            ready.map(|(at, group)| (group.turn(program), at)).min()
        };
        let group = self.groups.swap_remove(first_ready(&self.groups)?.1);
        Some((group, first_ready(&self.groups).map_or(u64::MAX, |(turn, _)| turn)))
    }

    /// Whether any lanes were polling.
    pub(super) fn wake_pollers(&mut self) -> bool {
        let pollers = self.lanes_where(|group| group.state == State::Polling);
        for group in self.unpark(pollers) {
            self.park(group.part(group.lanes, group.at));
        }
        pollers != 0
    }
}
