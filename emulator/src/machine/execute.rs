//! The interpreter's loop.

use super::Running;
use super::launch::Limits;
use super::warp::{Group, State};
use crate::fault::{Fault, FaultKind, Result};
use crate::program::{Instruction, Op};
use crate::registers::{Lanes, Register, each, first};

/// After this many atomic or volatile reads, a loop is taken to be waiting for someone.
const POLLS_IN_A_TURN: u32 = 64;

/// Steps measure the emulator's own work, so that an endless kernel is stopped after about the same time whatever it does.
pub(super) const STEPS_OF_A_SYNCHRONIZATION: u64 = 32;

/// Where the lanes that ran an instruction go.
enum Flow {
    Next,
    Jump(usize),
    /// They have been parked, or have exited.
    Gone,
}

impl Running<'_, '_> {
    /// Runs the warp until all of its lanes wait or have exited. Gives whether some are polling.
    pub(super) fn run(&mut self) -> Result<bool> {
        let program = self.grid.program;
        loop {
            let outcome = match self.warp.take_ready(program) {
                Some((group, rival_turn)) => self.run_group(group, rival_turn).map(|()| true),
                None => self.complete_collectives(),
            };
            if !outcome.map_err(|fault| fault.at_line(program.instructions[self.at].line))? {
                return Ok(self.warp.wake_pollers());
            }
        }
    }

    fn run_group(&mut self, mut group: Group, rival_turn: u64) -> Result<()> {
        let program = self.grid.program;
        let gone = loop {
            self.at = group.at;
            self.grid.steps += 1;
            let instruction = &program.instructions[group.at];
            let lanes = self.guarded(instruction, group.lanes);
            let flow = if lanes == 0 { Flow::Next } else { self.execute(&instruction.op, Group { lanes, ..group })? };
            match flow {
                Flow::Next => group.at += 1,
                Flow::Jump(target) => {
                    self.check_deadline(lanes)?;
                    let gives_way =
                        self.warp.polls >= POLLS_IN_A_TURN && program.instructions[target].rank <= instruction.rank;
                    if gives_way {
                        self.warp.polls = 0;
                        self.warp.park(Group { state: State::Polling, ..group.part(lanes, target) });
                        break lanes;
                    }
                    if lanes != group.lanes {
                        self.warp.park(group.part(lanes, target));
                        break lanes;
                    }
                    group.at = target;
                }
                Flow::Gone => break lanes,
            }
            if rival_turn != u64::MAX && group.turn(program) >= rival_turn {
                self.warp.park(group);
                return Ok(());
            }
        };
        self.warp.park(group.part(group.lanes & !gone, group.at + 1));
        Ok(())
    }

    /// Those of `lanes` that run the instruction.
    #[inline]
    fn guarded(&mut self, instruction: &Instruction, lanes: Lanes) -> Lanes {
        let Some(guard) = instruction.guard else { return lanes };
        let values = &mut self.warp.values;
        let unsure = values.undefined_lanes(guard.register, lanes, 1);
        if let (Op::Compute(steps), 1..) = (&instruction.op, unsure)
            && let Some(undefined) = values.undefined(guard.register, first(unsure), 1)
        {
            steps.iter().for_each(|step| values.spoil(step.destination, unsure, undefined.origin));
            return values.holding(guard) & lanes & !unsure;
        }
        self.require_defined(guard.register, 1, unsure, "branches on");
        self.warp.values.holding(guard) & lanes
    }

    pub(super) fn check_deadline(&self, lanes: Lanes) -> Result<()> {
        if self.grid.steps <= self.grid.deadline {
            return Ok(());
        }
        let steps = self.grid.launch.limits.steps;
        let detail = format!(
            "for {steps} steps, no block has ended or used new memory; if it needs more, set {}",
            Limits::STEPS_VARIABLE
        );
        Err(self.blame(first(lanes), Fault::new(FaultKind::Endless, detail)))
    }

    #[inline]
    fn execute(&mut self, op: &Op, group: Group) -> Result<Flow> {
        let lanes = group.lanes;
        match op {
            Op::Compute(steps) => steps.iter().for_each(|step| self.warp.values.compute(step, lanes)),
            Op::ActiveMask(destination) => self.warp.values.set_all(*destination, lanes, lanes.into()),
            Op::Clock(destination) => self.warp.values.set_all(*destination, lanes, self.grid.steps),
            &Op::LoadParameter { destination, ty, parameter, offset } => {
                let bytes = &self.grid.launch.arguments[parameter].bytes()[offset..offset + ty.bytes()];
                self.warp.values.set_all(destination, lanes, ty.extend(super::access::from_bytes(bytes)));
            }
            Op::Load(transfer) => self.load(transfer, lanes)?,
            Op::Store(transfer) => self.store(transfer, lanes)?,
            Op::Atomic(atomic) => self.atomic(atomic, lanes)?,
            Op::Fence(reach) => self.release(Some(*reach), lanes),
            Op::CopyAsync(copy) => self.start_copies(copy, lanes)?,
            Op::CommitCopies => self.warp.copies.commit(lanes),
            &Op::WaitForCopies { pending_groups, commits } => self.wait_for_copies(pending_groups, commits, lanes)?,
            Op::Branch(target) => return Ok(Flow::Jump(*target)),
            _ => return self.leave(op, group).map(|()| Flow::Gone),
        }
        Ok(Flow::Next)
    }

    /// Runs an instruction that parks its lanes or ends them.
    fn leave(&mut self, op: &Op, group: Group) -> Result<()> {
        match op {
            Op::BranchTable { index, targets } => return self.branch_by_index(*index, targets, group),
            Op::Call(call) => return self.call(call, group),
            Op::Return if group.depth > 0 => self.return_from_call(group),
            Op::Return | Op::Exit => self.warp.live &= !group.lanes,
            Op::Barrier(barrier) => return self.arrive_at_barrier(barrier, group),
            Op::Exchange(exchange) => return self.offer(exchange, group),
            Op::Matrix(_) => self.warp.park(Group { state: State::AtCollective, ..group }),
            _ => return Err(self.blame(first(group.lanes), Fault::new(FaultKind::Trap, "the kernel ran `trap`"))),
        }
        Ok(())
    }

    fn branch_by_index(&mut self, index: Register, targets: &[usize], group: Group) -> Result<()> {
        self.check_deadline(group.lanes)?;
        self.require_defined(index, u32::MAX.into(), group.lanes, "branches on");
        self.grid.steps += STEPS_OF_A_SYNCHRONIZATION;
        for lane in each(group.lanes) {
            let index = self.warp.values.get(index, lane) as u32;
            let Some(&target) = targets.get(index as usize) else {
                let detail = format!("a branch to target {index} of {}", targets.len());
                return Err(self.blame(lane, Fault::new(FaultKind::OutOfBounds, detail)));
            };
            self.warp.park(group.part(1 << lane, target));
        }
        Ok(())
    }
}
