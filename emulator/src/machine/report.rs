//! Puts faults into words.

use super::access::Access;
use super::shadow::Conflict;
use super::values::Origin;
use super::{Block, Running};
use crate::address;
use crate::fault::{Fault, FaultKind, Thread};
use crate::program::{GlobalVariable, Region};
use crate::registers::{Lanes, Register, first};

impl Block {
    pub(super) fn thread(&self, number: u32) -> Thread {
        Thread { block: self.position.block, index: self.position.thread(number) }
    }
}

/// The memory that an address is in or near.
struct Subject {
    name: String,
    argument: Option<usize>,
    offset: i64,
    bytes: u64,
}

fn deed(access: Access) -> String {
    let verb = if access.writes { "writes" } else { "reads" };
    if access.bytes == 1 { format!("it {verb} 1 byte") } else { format!("it {verb} {} bytes", access.bytes) }
}

impl Running<'_, '_> {
    pub(super) fn blame(&self, lane: usize, fault: Box<Fault>) -> Box<Fault> {
        fault.in_thread(self.block.thread(self.warp.thread(lane)))
    }

    fn line_of(&self, instruction: usize) -> u32 {
        self.grid.program.instructions[instruction].line
    }

    /// For an address that leads to no memory.
    #[cold]
    pub(super) fn stray(&self, access: Access, why: &str) -> Box<Fault> {
        let given = if access.space == crate::ptx::Space::Shared { address::SHARED } else { 0 };
        let mut detail = format!("{} at {:#x}, an address {why}", deed(access), access.address.wrapping_sub(given));
        let is_near = |pointer: u64| pointer >= 4096 && pointer.abs_diff(access.address) < 1 << 32;
        let pointers = self.grid.launch.pointers().filter(|&(_, pointer)| is_near(pointer));
        let argument = pointers.min_by_key(|(_, pointer)| pointer.abs_diff(access.address)).map(|(number, _)| number);
        if let Some(number) = argument {
            detail += &format!("; it comes from argument {number}");
        }
        self.blame(access.lane, Box::new(Fault { argument, ..*Fault::new(FaultKind::OutOfBounds, detail) }))
    }

    #[cold]
    pub(super) fn bad_access(&self, kind: FaultKind, access: Access, more: &str) -> Box<Fault> {
        let Some(Subject { name, argument, offset, bytes }) = self.subject(access.address) else {
            return self.stray(access, "in no variable");
        };
        let alignment = 1u64 << access.address.wrapping_sub(offset as u64).trailing_zeros().min(63);
        let cause = match kind {
            FaultKind::OutOfBounds => format!(", which has {bytes} bytes"),
            FaultKind::Misaligned if alignment < access.bytes as u64 => {
                format!(", which is only aligned to {alignment}")
            }
            _ => String::new(),
        };
        let detail = format!("{} at byte {offset} of {name}{cause}{more}", deed(access));
        self.blame(access.lane, Box::new(Fault { argument, ..*Fault::new(kind, detail) }))
    }

    #[cold]
    pub(super) fn race(&self, access: Access, Conflict { stamp, wrote }: &Conflict) -> Box<Fault> {
        let block = self.grid.block_index(self.grid.order.block_of(*stamp));
        let other = Thread { block, index: self.block.position.thread(stamp.thread()) };
        let verb = if *wrote { "writes" } else { "reads" };
        let line = self.line_of(stamp.instruction());
        self.bad_access(
            FaultKind::Race,
            access,
            &format!(", which {other} {verb} on line {line}, and nothing orders the two"),
        )
    }

    #[cold]
    pub(super) fn suspect_read(&mut self, access: Access) {
        if self.grid.suspicion.is_none() {
            self.grid.suspicion =
                Some(self.bad_access(FaultKind::Unwritten, access, "").at_line(self.line_of(self.at)));
        }
    }

    /// `how` completes "line 9 ... the value".
    #[inline]
    pub(super) fn require_defined(&mut self, register: Register, bits: u64, lanes: Lanes, how: &str) {
        let lanes = self.warp.values.undefined_lanes(register, lanes, bits);
        if lanes != 0
            && let Some(undefined) = self.warp.values.undefined(register, first(lanes), bits)
        {
            self.suspect_use(undefined.origin, first(lanes), how);
        }
    }

    #[cold]
    pub(super) fn suspect_use(&mut self, origin: Origin, lane: usize, how: &str) {
        if self.grid.suspicion.is_some() {
            return;
        }
        let (instruction, source) = match origin {
            Origin::Read { instruction, address } => {
                let name = self.subject(address).map_or_else(|| "memory".into(), |subject| subject.name);
                (instruction, format!("it reads a part of {name} that holds no value"))
            }
            Origin::Shuffle { instruction } => (instruction, "it shuffles from a lane that takes no part".into()),
            Origin::Passed { instruction } => (instruction, "it passes a register that holds no value".into()),
            Origin::Unset(register) => {
                let name = self.grid.program.register_names.get(&register).map_or("a register", String::as_str);
                (self.at, format!("{name} is used before it is set"))
            }
        };
        let detail = format!("{source}, and line {} {how} the result", self.line_of(self.at));
        let fault = Fault::new(FaultKind::Unwritten, detail).at_line(self.line_of(instruction));
        self.grid.suspicion = Some(self.blame(lane, fault));
    }

    fn subject(&self, address: u64) -> Option<Subject> {
        let program = self.grid.program;
        let (number, offset) = address::variable_at(address);
        let (name, bytes) = match address::window(address) {
            address::SHARED => {
                let Region { name, bytes } = program.shared.get(number)?;
                let name = if number == 0 { name.clone() } else { format!("{name} in shared memory") };
                (name, bytes.start..self.block.shared[number].buffer.bytes().len())
            }
            address::LOCAL => {
                let (_, region) = program.locals.get(number)?;
                (format!("{} in local memory", region.name), region.skew()..region.skew() + region.bytes.len())
            }
            address::PARAMETERS => {
                (format!("the value of argument {number}"), 0..program.parameters.get(number)?.bytes.len())
            }
            _ => return self.variable_subject(address).or_else(|| self.global_subject(address)),
        };
        Some(Subject { name, argument: None, offset: offset - bytes.start as i64, bytes: bytes.len() as u64 })
    }

    fn variable_subject(&self, address: u64) -> Option<Subject> {
        let is_near = |it: &&GlobalVariable| address::allocation_at(it.bytes.start) == address::allocation_at(address);
        let GlobalVariable { name, bytes, .. } = self.grid.program.globals.iter().find(is_near)?;
        let offset = address.wrapping_sub(bytes.start) as i64;
        Some(Subject { name: name.clone(), argument: None, offset, bytes: bytes.end - bytes.start })
    }

    /// Goes by the argument that points into the same allocation, and is nearest below.
    fn global_subject(&self, address: u64) -> Option<Subject> {
        let launch = self.grid.launch;
        let opened = self.grid.global.opened.iter().find(|opened| opened.is_near(address))?;
        let allocation = opened.start..opened.start + opened.memory.buffer.bytes().len() as u64;
        let pointers =
            launch.pointers().filter(|(_, pointer)| allocation.contains(pointer) || *pointer == allocation.start);
        let nearest = pointers.min_by_key(|&(_, pointer)| (pointer > address, pointer.abs_diff(address)));
        let tensor = launch.tensor_at(nearest.map_or(address, |(_, pointer)| pointer));
        let name = match (nearest, tensor.filter(|tensor| !tensor.name.is_empty())) {
            (Some((number, _)), Some(tensor)) => format!("argument {number} ({})", tensor.name),
            (Some((number, _)), None) => format!("argument {number}"),
            (None, Some(tensor)) => tensor.name.clone(),
            (None, None) => "global memory that is no argument".into(),
        };
        let start = nearest.map_or(allocation.start, |(_, pointer)| pointer);
        let bytes = tensor.map_or(start..allocation.end, |tensor| tensor.bytes.clone());
        let offset = address.wrapping_sub(bytes.start) as i64;
        Some(Subject { name, argument: nearest.map(|(number, _)| number), offset, bytes: bytes.end - bytes.start })
    }
}
