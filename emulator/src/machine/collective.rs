//! Instructions that a warp's lanes run together: shuffles, votes and the like.

use super::Running;
use super::execute::STEPS_OF_A_SYNCHRONIZATION;
use super::values::{Origin, Undefined};
use super::warp::{Group, State};
use crate::fault::{Fault, FaultKind, Result};
use crate::program::{Exchange, ExchangeKind, Op, Poll, Shuffle};
use crate::registers::{ALL_LANES, Lanes, Row, WARP, each, first, those};

/// Those that a shuffle reads of its bounds, and so of its lane too.
const SELECTOR_BITS: u64 = 0x1f1f;

/// What the lanes that wait at an exchange have brought to it.
#[derive(Default)]
pub(super) struct Offers {
    values: Row,
    members: [Lanes; WARP],
    undefined: [Option<Undefined>; WARP],
}

impl Poll {
    pub(super) fn result(self, in_favour: u32, voters: u32, ballot: Lanes) -> u64 {
        match self {
            Self::All => (in_favour == voters).into(),
            Self::Any => (in_favour > 0).into(),
            Self::Uniform => (in_favour == 0 || in_favour == voters).into(),
            Self::Count => in_favour.into(),
            Self::Ballot => ballot.into(),
        }
    }
}

impl Shuffle {
    /// The lane that `lane` reads, if that is in range.
    fn source(self, lane: usize, selector: u64, bounds: u64) -> Option<usize> {
        let lane = lane as i32;
        let [selector, clamp, segment] = [selector, bounds, bounds >> 8].map(|bits| bits as i32 & 31);
        let limit = lane & segment | clamp & !segment;
        let source = match self {
            Self::Up => return (lane - selector >= limit).then(|| (lane - selector) as usize),
            Self::Down => lane + selector,
            Self::Butterfly => lane ^ selector,
            Self::Index => lane & segment | selector & !segment,
        };
        (source <= limit).then_some(source as usize)
    }
}

impl Running<'_, '_> {
    pub(super) fn offer(&mut self, exchange: &Exchange, group: Group) -> Result<()> {
        self.require_defined(exchange.members, ALL_LANES.into(), group.lanes, "takes a mask from");
        for lane in each(group.lanes) {
            let members = self.warp.values.get(exchange.members, lane) as Lanes;
            if members >> lane & 1 == 0 {
                let detail = format!("the thread is lane {lane}, which is not in its own mask {members:#010x}");
                return Err(self.blame(lane, Fault::new(FaultKind::Barrier, detail)));
            }
            self.warp.offers.members[lane] = members;
            self.warp.offers.values[lane] = self.warp.values.get(exchange.offered, lane) ^ exchange.flip;
            self.warp.offers.undefined[lane] =
                self.warp.values.undefined(exchange.offered, lane, exchange.offered_bits);
        }
        self.warp.park(Group { state: State::AtCollective, ..group });
        // Lanes that meet go on at once, ahead of others that wait for them further on.
        self.complete_collectives().map(drop)
    }

    /// Finishes each collective instruction that all of its lanes have reached. Gives whether there was one.
    pub(super) fn complete_collectives(&mut self) -> Result<bool> {
        let mut unchecked = self.warp.lanes_where(|group| group.state == State::AtCollective);
        let mut any = false;
        while unchecked != 0 {
            let (arrived, wanted) = self.attendance(first(unchecked));
            unchecked &= !arrived;
            if wanted & !arrived == 0 {
                self.complete(arrived)?;
                any = true;
            }
        }
        Ok(any)
    }

    /// For the collective instruction at which `lane` waits: the lanes that are there, and those that must be.
    pub(super) fn attendance(&self, lane: usize) -> (Lanes, Lanes) {
        let warp = &*self.warp;
        let instructions = &self.grid.program.instructions;
        let at = warp.groups.iter().find(|group| group.lanes >> lane & 1 == 1).map_or(0, |group| group.at);
        let Op::Exchange(own) = &instructions[at].op else {
            return (warp.lanes_where(|group| group.state == State::AtCollective && group.at == at), ALL_LANES);
        };
        // Lanes may meet from different lines, if those do the same.
        let alike = warp.lanes_where(|group| {
            group.state == State::AtCollective
                && matches!(&instructions[group.at].op, Op::Exchange(other) if other.kind == own.kind)
        });
        let members = warp.offers.members[lane];
        (those(alike & members, |other| warp.offers.members[other] == members), members & warp.live)
    }

    fn complete(&mut self, lanes: Lanes) -> Result<()> {
        self.grid.steps += STEPS_OF_A_SYNCHRONIZATION / 2;
        self.warp.order.meet(lanes, lanes == self.warp.live, self.grid.order.tick());
        for group in self.warp.unpark(lanes) {
            self.at = group.at;
            match &self.grid.program.instructions[group.at].op {
                Op::Exchange(exchange) => self.hand_out(exchange, group.lanes, lanes),
                Op::Matrix(matrix) if group.lanes == lanes => self.matrix(matrix)?,
                _ => return Err(Fault::new(FaultKind::Barrier, "the warp's lanes reach it from different calls")),
            }
            self.warp.park(group.part(group.lanes, group.at + 1));
        }
        Ok(())
    }

    /// Gives some of an exchange's members their results.
    fn hand_out(&mut self, exchange: &Exchange, lanes: Lanes, members: Lanes) {
        let offers = &self.warp.offers;
        let values = &mut self.warp.values;
        let [result, predicate] = exchange.results;
        let equal_to =
            |lane: usize, mask| those(members, |other| (offers.values[other] ^ offers.values[lane]) & mask == 0);
        match exchange.kind {
            ExchangeKind::Sync => return,
            ExchangeKind::Shuffle(shuffle) => {
                for lane in each(lanes) {
                    let [selector, bounds] = exchange.selectors.map(|register| values.get(register, lane));
                    let unsure = exchange.selectors.iter().find_map(|&it| values.undefined(it, lane, SELECTOR_BITS));
                    let in_range = shuffle.source(lane, selector, bounds);
                    let source = in_range.unwrap_or(lane);
                    values.set(result, lane, offers.values[source]);
                    values.set(predicate, lane, in_range.is_some().into());
                    if let Some(Undefined { origin, .. }) = unsure {
                        exchange.results.iter().for_each(|&register| values.spoil(register, 1 << lane, origin));
                    } else if members >> source & 1 == 0 {
                        values.spoil(result, 1 << lane, Origin::Shuffle { instruction: self.at });
                    } else if let Some(undefined) = offers.undefined[source] {
                        values.spoil_bits(result, lane, undefined);
                    }
                }
                return;
            }
            ExchangeKind::Vote(poll) => {
                let ballot = those(members, |lane| offers.values[lane] & 1 == 1);
                values.set_all(result, lanes, poll.result(ballot.count_ones(), members.count_ones(), ballot));
            }
            ExchangeKind::MatchAny(ty) => {
                each(lanes).for_each(|lane| values.set(result, lane, equal_to(lane, ty.mask()).into()));
            }
            ExchangeKind::MatchAll(ty) => {
                let agree = equal_to(first(lanes), ty.mask()) == members;
                values.set_all(result, lanes, if agree { members.into() } else { 0 });
                values.set_all(predicate, lanes, agree.into());
            }
            ExchangeKind::Reduce(reduction, ty) => {
                let reduced = each(members).map(|lane| offers.values[lane]).reduce(|a, b| reduction.apply(ty, a, b));
                values.set_all(result, lanes, reduced.unwrap_or_default());
            }
        }
        let Some(Undefined { origin, .. }) = each(members).find_map(|lane| offers.undefined[lane]) else { return };
        if exchange.kind == ExchangeKind::Vote(Poll::Ballot) {
            let bits = those(members, |lane| offers.undefined[lane].is_some()).into();
            each(lanes).for_each(|lane| values.spoil_bits(result, lane, Undefined { bits, origin }));
        } else {
            exchange.results.iter().for_each(|&register| values.spoil(register, lanes, origin));
        }
    }
}
