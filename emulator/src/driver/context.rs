//! Devices, their primary contexts, and each thread's stack of those.

use std::cell::Cell;

use super::clock::Clock;
use super::error::{Error, INVALID_CONTEXT, INVALID_DEVICE, NOT_SUPPORTED, OUT_OF_MEMORY, Result, require};
use super::handles::Handle;
use super::{Driver, module};
use crate::machine::{Limits, MAX_RESIDENT_THREADS, MAX_SHARED_BYTES, RESERVED_SHARED_BYTES};

pub(super) const DEVICES: usize = 2;
pub(super) const DEVICE_BYTES: usize = 4 << 30;

const MAX_STACK: usize = 64;

/// A device and its primary context, by ordinal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Device(pub usize);

#[derive(Default)]
pub(super) struct Context {
    /// What has ended it.
    pub fault: Option<Error>,
    pub allocated: usize,
    pub legacy_stream: Option<Handle>,
    /// The work that has run only because the queue was full.
    pub ran_unasked: Clock,
}

thread_local! {
    // No `Vec`, which the thread's other destructors could outlive.
    static STACK: [Cell<Device>; MAX_STACK] = const { [const { Cell::new(Device(0)) }; MAX_STACK] };
    static STACK_SIZE: Cell<usize> = const { Cell::new(0) };
}

impl Device {
    pub(super) fn new(ordinal: i32) -> Result<Self> {
        usize::try_from(ordinal).ok().filter(|&ordinal| ordinal < DEVICES).map(Self).ok_or(INVALID_DEVICE)
    }

    pub(super) fn context(self) -> Handle {
        0x100 * (self.0 + 1)
    }

    pub(super) fn of_context(context: Handle) -> Result<Self> {
        (0..DEVICES).map(Self).find(|device| device.context() == context).ok_or(INVALID_CONTEXT)
    }

    /// The one whose context is current on this thread.
    pub(super) fn top() -> Option<Self> {
        STACK_SIZE.get().checked_sub(1).map(|top| STACK.with(|stack| stack[top].get()))
    }

    pub(super) fn push(self) -> Result<()> {
        require(STACK_SIZE.get() < MAX_STACK, OUT_OF_MEMORY)?;
        STACK.with(|stack| stack[STACK_SIZE.replace(STACK_SIZE.get() + 1)].set(self));
        Ok(())
    }

    pub(super) fn pop() -> Option<Self> {
        Self::top().inspect(|_| STACK_SIZE.set(STACK_SIZE.get() - 1))
    }
}

impl Driver {
    pub(super) fn require_alive(&self, device: Device) -> Result<()> {
        self.contexts[device.0].fault.clone().map_or(Ok(()), Err)
    }

    /// The calling thread's device, whose context must be alive.
    pub(super) fn current(&self) -> Result<Device> {
        let device = Device::top().ok_or(INVALID_CONTEXT)?;
        self.require_alive(device).map(|()| device)
    }
}

/// A slice of a virtual GPU has none.
pub(super) fn has_pools() -> bool {
    std::env::var_os("EMULATED_CUDA_NO_POOLS").is_none()
}

pub(super) fn driver_version() -> u32 {
    crate::setting("EMULATED_CUDA_DRIVER_VERSION").unwrap_or(13_050)
}

/// By the numbers of `CUdevice_attribute`. It is an H100 with fewer multiprocessors.
pub(super) fn attribute(which: i32) -> Result<i32> {
    Ok(match which {
        1..=3 => 1024,                            // threads in a block, and along x and y
        4 => 64,                                  // and along z
        5 => i32::MAX,                            // blocks along x
        6 | 7 => 65_535,                          // and along y and z
        8 => module::DEFAULT_SHARED_BYTES as i32, // shared memory
        9 | 12 | 82 => 65_536,                    // constant memory, and registers
        10 => 32,                                 // threads in a warp
        16 => Limits::from_environment().multiprocessors as i32,
        38 => 50 << 20,                                          // the L2 cache
        39 => MAX_RESIDENT_THREADS as i32,                       // threads on a multiprocessor
        41 | 95 | 120 => 1,                                      // unified addresses, cooperative launches and clusters
        75 => 9,                                                 // the compute capability, major
        76 => 0,                                                 // and minor
        81 => (MAX_SHARED_BYTES + RESERVED_SHARED_BYTES) as i32, // a multiprocessor's shared memory
        97 => MAX_SHARED_BYTES as i32,                           // a block's, on request
        115 => has_pools().into(),
        _ => return Err(NOT_SUPPORTED.because(format!("the emulator has no device attribute {which}"))),
    })
}
