//! Calls of device functions. Each lane has a stack of its own.

use super::Running;
use super::access::from_bytes;
use super::buffer::{Buffer, all_bytes};
use super::values::{Origin, Undefined};
use super::warp::{Group, State};
use crate::address;
use crate::fault::{Fault, FaultKind, Result};
use crate::program::{Call, Callee, Op, Program, Slot};
use crate::registers::{Register, each};

const MAX_DEPTH: usize = 256;

pub(super) struct Frame {
    pub routine: usize,
    /// Its local variables, parameters and results.
    pub locals: Buffer,
    /// The instruction that made the call.
    caller: usize,
    /// After a recursive call, the registers of the routine's earlier call.
    saved: Vec<(u64, Option<Undefined>)>,
}

impl Frame {
    pub(super) fn of_kernel(program: &Program) -> Self {
        Self { routine: program.kernel, locals: Buffer::default(), caller: 0, saved: Vec::new() }
    }
}

impl Running<'_, '_> {
    pub(super) fn call(&mut self, call: &Call, group: Group) -> Result<()> {
        self.check_deadline(group.lanes)?;
        for lane in each(group.lanes) {
            self.grid.steps += 4;
            let arguments: Vec<_> = call.arguments.iter().map(|slot| self.take(slot, lane)).collect();
            let word = |at: usize| from_bytes(arguments[at].bytes());
            let routine = match call.callee {
                Callee::Function(number) => number,
                Callee::Pointer(pointer) => {
                    self.require_defined(pointer, u64::MAX, 1 << lane, "calls");
                    self.warp.values.get(pointer, lane).wrapping_sub(address::FUNCTIONS) as usize
                }
                Callee::Printf => {
                    let count = Buffer::written(self.printf(lane, word(0), word(1))?.to_le_bytes().into());
                    call.results.iter().for_each(|slot| self.give(slot, lane, &count));
                    self.warp.park(group.part(1 << lane, group.at + 1));
                    continue;
                }
                Callee::FailedAssertion => {
                    let condition = self.string(lane, word(0))?;
                    let detail =
                        format!("the assertion `{condition}` at {}:{} failed", self.string(lane, word(1))?, word(2));
                    return Err(self.blame(lane, Fault::new(FaultKind::Trap, detail)));
                }
            };
            let entry = self.enter(routine, call, &arguments, lane)?;
            self.warp.park(Group { lanes: 1 << lane, at: entry, depth: group.depth + 1, state: State::Ready });
            self.warp.set_depth(1 << lane, group.depth + 1);
        }
        Ok(())
    }

    /// Pushes a lane's frame, and gives the routine's first instruction.
    fn enter(&mut self, number: usize, call: &Call, arguments: &[Buffer], lane: usize) -> Result<usize> {
        let program = self.grid.program;
        let routine = program.routines.get(&number).filter(|routine| {
            number != program.kernel
                && routine.parameters.len() == arguments.len()
                && routine.results.len() == call.results.len()
        });
        let stack = &self.warp.stacks[lane];
        let refuse = |detail: String| Err(self.blame(lane, Fault::new(FaultKind::OutOfBounds, detail)));
        let Some(routine) = routine else { return refuse("a call of no function that takes these arguments".into()) };
        if stack.len() > MAX_DEPTH {
            return refuse(format!("the stack overflows: calls are more than {MAX_DEPTH} deep"));
        }

        let mut saved = Vec::new();
        if stack.iter().any(|frame| frame.routine == number) {
            let values = &self.warp.values;
            saved.extend(
                routine
                    .rows
                    .clone()
                    .map(Register)
                    .map(|it| (values.get(it, lane), values.undefined(it, lane, u64::MAX))),
            );
        }
        self.warp.values.unset(&routine.unset, 1 << lane);
        let locals = Buffer::unwritten(routine.frame_bytes);
        self.warp.stacks[lane].push(Frame { routine: number, locals, caller: self.at, saved });
        for (slot, argument) in routine.parameters.iter().zip(arguments) {
            self.give(slot, lane, argument);
        }
        Ok(routine.entry)
    }

    pub(super) fn return_from_call(&mut self, group: Group) {
        let program = self.grid.program;
        self.warp.set_depth(group.lanes, group.depth - 1);
        for lane in each(group.lanes) {
            let routine = &program.routines[&self.warp.stacks[lane][group.depth].routine];
            let results: Vec<_> = routine.results.iter().map(|slot| self.take(slot, lane)).collect();
            let frame = self.warp.stacks[lane].remove(group.depth);
            for (register, (value, undefined)) in routine.rows.clone().map(Register).zip(frame.saved) {
                self.warp.values.set(register, lane, value);
                if let Some(undefined) = undefined {
                    self.warp.values.spoil_bits(register, lane, undefined);
                }
            }
            if let Op::Call(call) = &program.instructions[frame.caller].op {
                call.results.iter().zip(&results).for_each(|(slot, result)| self.give(slot, lane, result));
            }
            self.warp.park(Group {
                lanes: 1 << lane,
                at: frame.caller + 1,
                depth: group.depth - 1,
                state: State::Ready,
            });
        }
    }

    /// Reads a slot of the lane's innermost call.
    fn take(&self, slot: &Slot, lane: usize) -> Buffer {
        match slot {
            Slot::Register(register) => {
                let undefined = self.warp.values.undefined(*register, lane, u64::MAX);
                let written = undefined.map_or(all_bytes(8), Undefined::written_bytes);
                let mut value = Buffer::unwritten(8);
                value.write(0, &self.warp.values.get(*register, lane).to_le_bytes(), written);
                value
            }
            Slot::Local(bytes) => {
                let stack = &self.warp.stacks[lane];
                stack[stack.len() - 1].locals.part(bytes.clone())
            }
        }
    }

    fn give(&mut self, slot: &Slot, lane: usize, value: &Buffer) {
        match slot {
            Slot::Register(register) => {
                self.warp.values.set(*register, lane, from_bytes(value.bytes()));
                let length = value.bytes().len().min(8);
                let written = (0..length).fold(!all_bytes(length), |set, at| set | value.written_at(at, 1) << at);
                if let bits @ 1.. = Undefined::bits_beside(written) {
                    let origin = Origin::Passed { instruction: self.at };
                    self.warp.values.spoil_bits(*register, lane, Undefined { bits, origin });
                }
            }
            Slot::Local(bytes) => {
                let innermost = self.warp.stacks[lane].len() - 1;
                let length = bytes.len().min(value.bytes().len());
                self.warp.stacks[lane][innermost].locals.copy(bytes.start, value, 0..length);
            }
        }
    }
}
