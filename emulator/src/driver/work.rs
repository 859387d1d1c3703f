//! What a stream does, once something waits for it.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::Driver;
use super::clock::Moment;
use super::context::Device;
use super::error::{Error, ILLEGAL_ADDRESS, LAUNCH_FAILED, Result, require};
use super::foreign::{Callback, HostMemory};
use super::graph::Graph;
use super::handles::Handle;
use super::memory::Lent;
use crate::address;
use crate::machine::{self, Buffer, Launch};
use crate::program::Program;

/// Of the launches whose traffic nobody has asked for, only so many are kept.
const MAX_TRAFFIC: usize = 1 << 16;

pub(super) enum Work {
    Nothing,
    Stamp(Arc<OnceLock<Instant>>),
    Callback(Callback),
    Free(u64),
    Fill { to: u64, pattern: Vec<u8>, bytes: usize },
    Copy { to: Side, from: Side, bytes: usize },
    Launch { module: Handle, program: Arc<Program>, launch: Launch },
    Graph(Arc<Graph>),
}

/// One end of a copy.
pub(super) enum Side {
    Device(u64),
    /// Memory that is not the driver's, which the application keeps for the copy.
    Host(HostMemory),
    /// The driver's own, which may have been freed by the time that the copy runs.
    Pinned(HostMemory),
    Staged(Vec<u8>),
}

pub(super) struct Operation {
    pub device: Device,
    pub moment: Moment,
    pub work: Work,
}

impl Driver {
    /// A failure ends the context.
    pub(super) fn execute(&mut self, operation: &Operation) {
        if self.require_alive(operation.device).is_ok()
            && let Err(error) = self.perform(&operation.work, operation)
        {
            self.show(&error);
            self.contexts[operation.device.0].fault = Some(error);
        }
    }

    fn perform(&mut self, work: &Work, operation: &Operation) -> Result<()> {
        match work {
            Work::Nothing => {}
            Work::Stamp(time) => _ = time.set(Instant::now()),
            Work::Callback(callback) => callback.call(),
            Work::Free(start) => self.heap.release(*start, &operation.moment)?,
            Work::Fill { to, pattern, bytes } => {
                let (buffer, at) = self.for_copy(*to, operation)?;
                let target = buffer.overwrite(at..at + bytes);
                target.iter_mut().zip(pattern.iter().cycle()).for_each(|(byte, value)| *byte = *value);
            }
            Work::Copy { to, from, bytes } => self.perform_copy(to, from, *bytes, operation)?,
            Work::Launch { module, program, launch } => {
                let unloaded = || LAUNCH_FAILED.because(format!("the module of kernel `{}` is unloaded", program.name));
                require(self.modules.get(*module).is_ok(), unloaded())?;
                let traffic = machine::run(program, launch, &mut Lent { heap: &mut self.heap, operation });
                if self.traffic.len() == MAX_TRAFFIC {
                    self.traffic.pop_front();
                }
                self.traffic.push_back((program.name.clone(), traffic.map_err(|fault| Error::of_launch(&fault))?));
            }
            Work::Graph(graph) => graph.nodes.iter().try_for_each(|node| self.perform(node, operation))?,
        }
        Ok(())
    }

    fn perform_copy(&mut self, to: &Side, from: &Side, bytes: usize, operation: &Operation) -> Result<()> {
        for side in [to, from] {
            if let Side::Pinned(memory) = side {
                let freed = ILLEGAL_ADDRESS.because("a copy uses pinned memory that has been freed");
                require(self.heap.is_pinned(memory.address(), bytes), freed)?;
            }
        }
        match (to, from) {
            (Side::Device(to), Side::Device(from)) => {
                let (source, at) = self.for_copy(*from, operation)?;
                let part = source.part(at..at + bytes);
                let (target, at) = self.for_copy(*to, operation)?;
                target.copy(at, &part, 0..bytes);
            }
            (Side::Device(to), Side::Host(memory) | Side::Pinned(memory)) => {
                return self.perform_copy(&Side::Device(*to), &Side::Staged(memory.read()), bytes, operation);
            }
            (Side::Device(to), Side::Staged(staged)) => {
                let (target, at) = self.for_copy(*to, operation)?;
                target.overwrite(at..at + bytes).copy_from_slice(staged);
            }
            (Side::Host(memory) | Side::Pinned(memory), Side::Device(from)) => {
                let (source, at) = self.for_copy(*from, operation)?;
                memory.write(&source.bytes()[at..at + bytes]);
            }
            _ => unreachable!("a copy has a device on one side, and only its source is staged"),
        }
        Ok(())
    }

    /// A buffer, and the address's offset in it.
    fn for_copy(&mut self, address: u64, operation: &Operation) -> Result<(&mut Buffer, usize)> {
        let buffer = self.heap.usable(address, &operation.moment);
        let buffer = buffer.map_err(|why| ILLEGAL_ADDRESS.because(format!("a copy or a fill at an address {why}")))?;
        Ok((buffer, (address - address::allocation_at(address)) as usize))
    }
}
