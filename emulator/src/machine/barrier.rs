//! A block's barriers.

use super::execute::STEPS_OF_A_SYNCHRONIZATION;
use super::warp::{Group, State, Warp};
use super::{Grid, Resident, Running};
use crate::fault::{Fault, FaultKind, Result};
use crate::program::{Barrier, Op, Program, Reach};
use crate::registers::{WARP, each, first};

pub(super) const BARRIERS: usize = 16;

fn barrier_at(program: &Program, at: usize) -> Option<&Barrier> {
    if let Op::Barrier(barrier) = &program.instructions[at].op { Some(barrier) } else { None }
}

impl Running<'_, '_> {
    pub(super) fn arrive_at_barrier(&mut self, barrier: &Barrier, group: Group) -> Result<()> {
        self.grid.steps += STEPS_OF_A_SYNCHRONIZATION / 4;
        for register in barrier.threads.into_iter().chain([barrier.number]) {
            self.require_defined(register, u32::MAX.into(), group.lanes, "chooses a barrier by");
        }
        let lane = first(group.lanes);
        let number = self.warp.values.get(barrier.number, lane) as u32;
        let threads = barrier.threads.map(|threads| self.warp.values.get(threads, lane) as u32);
        if number as usize >= BARRIERS || threads.is_some_and(|count| count == 0 || count % WARP as u32 != 0) {
            let detail = "barriers are numbered from 0 to 15, and count threads in whole warps";
            return Err(self.blame(lane, Fault::new(FaultKind::Barrier, detail)));
        }
        if let Some((_, _, vote)) = barrier.poll {
            self.require_defined(vote.register, 1, group.lanes, "votes with");
        }
        if threads.is_some() {
            self.release(Some(Reach::Block), group.lanes);
        }
        if barrier.waits {
            self.warp.park(Group { state: State::AtBarrier { number, threads }, ..group });
        } else {
            // A warp arrives once, even if its lanes come apart.
            if lane == first(self.warp.live) {
                self.block.arrivals[number as usize] += WARP as u32;
            }
            self.warp.park(group.part(group.lanes, group.at + 1));
        }
        Ok(())
    }
}

impl Warp {
    /// The barrier and its count, if all of the warp's live lanes wait at one.
    fn barrier(&self) -> Option<(u32, Option<u32>)> {
        let state = self.groups.first()?.state;
        let State::AtBarrier { number, threads } = state else { return None };
        self.groups.iter().all(|group| group.state == state).then_some((number, threads))
    }
}

impl Grid<'_> {
    /// Lets go of the warps whose barriers are complete. Gives whether there were any.
    pub(super) fn release_barriers(&mut self, resident: &mut Resident) -> Result<bool> {
        let mut barriers: Vec<_> = resident.warps.iter().filter_map(Warp::barrier).collect();
        barriers.dedup();
        let mut any = false;
        for barrier @ (number, threads) in barriers {
            let warps = &resident.warps;
            let mut waiting: Vec<_> = (0..warps.len()).filter(|&at| warps[at].barrier() == Some(barrier)).collect();
            let arrivals = &mut resident.block.arrivals[number as usize];
            let has_all = waiting.len() == warps.iter().filter(|warp| warp.live != 0).count();
            match threads.map(|threads| threads as usize / WARP) {
                _ if waiting.is_empty() => continue,
                wanted if has_all && *arrivals == 0 && wanted.is_none_or(|wanted| wanted == warps.len()) => {
                    self.synchronize(resident)?;
                }
                Some(wanted) if waiting.len() + *arrivals as usize / WARP >= wanted => {
                    waiting.truncate(wanted);
                    *arrivals -= ((wanted - waiting.len()) * WARP) as u32;
                    let now = self.order.tick();
                    waiting.iter().for_each(|&at| resident.warps[at].order.acquired_at = now);
                }
                _ => continue,
            }
            self.let_go(&mut resident.warps, &waiting);
            any = true;
        }
        Ok(any)
    }

    /// All live threads of the block are at a barrier.
    fn synchronize(&mut self, resident: &mut Resident) -> Result<()> {
        let program = self.program;
        let places = resident.warps.iter().flat_map(|warp| warp.groups.iter().map(move |group| (warp, group)));
        let Some((_, &Group { at, .. })) = places.clone().next() else { return Ok(()) };
        let line = program.instructions[at].line;
        let is_aligned =
            |at| barrier_at(program, at).is_some_and(|barrier| barrier.is_aligned && barrier.threads.is_none());
        if let Some((warp, other)) =
            places.clone().find(|(_, other)| other.at != at && is_aligned(other.at) && is_aligned(at))
        {
            let detail =
                format!("the thread waits at another barrier, on line {}", program.instructions[other.at].line);
            return Err(absent(resident, warp, first(other.lanes), detail).at_line(line));
        }

        // A thread that has exited counts as arrived, which is what an early `return` relies on. But one that went on to
        // write results beyond the barrier has skipped it.
        for warp in &resident.warps {
            for lane in each(warp.present & !warp.live) {
                let Some(write) = warp.last_write[lane].map(|write| write as usize) else { continue };
                let mut leads =
                    |from, to: usize| self.beyond.entry(from).or_insert_with(|| program.reachable_from(from))[to];
                // In a loop, a write that comes before the barrier can be reached from it too.
                if leads(at, write) && !leads(write, at) {
                    let detail =
                        format!("the thread skipped it, and went on to line {}", program.instructions[write].line);
                    return Err(absent(resident, warp, lane, detail).at_line(line));
                }
            }
        }

        resident.block.order.synced_at = self.order.tick();
        resident.block.readers.clear();
        let acquired_at = resident.warps.iter().map(|warp| warp.order.acquired_at).max().unwrap_or(0);
        for warp in &mut resident.warps {
            warp.order.acquired_at = acquired_at;
        }
        Ok(())
    }

    fn let_go(&self, warps: &mut [Warp], waiting: &[usize]) {
        let poll_at = |group: &Group| barrier_at(self.program, group.at).and_then(|barrier| barrier.poll);
        let mut in_favour = 0;
        let mut voters = 0;
        for warp in waiting.iter().map(|&at| &warps[at]) {
            for (group, (_, _, vote)) in warp.groups.iter().filter_map(|group| Some((group, poll_at(group)?))) {
                in_favour += (warp.values.holding(vote) & group.lanes).count_ones();
                voters += group.lanes.count_ones();
            }
        }
        for &at in waiting {
            let warp = &mut warps[at];
            warp.last_write = [None; WARP];
            for group in warp.unpark(warp.live) {
                if let Some((poll, result, _)) = poll_at(&group) {
                    warp.values.set_all(result, group.lanes, poll.result(in_favour, voters, 0));
                }
                warp.park(group.part(group.lanes, group.at + 1));
            }
        }
    }

    /// Says who is missing, when every thread that is left waits for another.
    pub(super) fn deadlock(&mut self, resident: &mut Resident) -> Box<Fault> {
        let program = self.program;
        let line_of = |group: &Group| program.instructions[group.at].line;
        for number in 0..resident.warps.len() {
            let warp = &mut resident.warps[number];
            let Some(&group) = warp.groups.iter().find(|group| group.state == State::AtCollective) else { continue };
            let running = Running { grid: self, block: &mut resident.block, warp, at: group.at };
            let (arrived, wanted) = running.attendance(first(group.lanes));
            let lane = first(wanted & !arrived);
            let warp = &resident.warps[number];
            let whereabouts = match warp.groups.iter().find(|other| other.lanes >> lane & 1 == 1) {
                Some(other) if other.at == group.at => "gives it another mask".into(),
                Some(other) => format!("waits on line {}", line_of(other)),
                None => "is not running".into(),
            };
            let detail = format!("its warp waits here for the thread, which {whereabouts}");
            return absent(resident, warp, lane, detail).at_line(line_of(&group));
        }
        let mut waiters = resident.warps.iter().flat_map(|warp| warp.groups.iter().map(move |group| (warp, group)));
        let Some((warp, group)) = waiters.next() else { return Fault::new(FaultKind::Barrier, "no thread can run") };
        match waiters.find(|(_, other)| other.state != group.state) {
            Some((warp, other)) => {
                let detail = format!("the thread waits at another barrier, on line {}", line_of(other));
                absent(resident, warp, first(other.lanes), detail)
            }
            None => absent(resident, warp, first(group.lanes), "fewer threads arrive than it counts".into()),
        }
        .at_line(line_of(group))
    }
}

fn absent(resident: &Resident, warp: &Warp, lane: usize, detail: String) -> Box<Fault> {
    Fault::new(FaultKind::Barrier, detail).in_thread(resident.block.thread(warp.thread(lane)))
}
