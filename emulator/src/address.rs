//! The emulated address space. No address is one of the CPU's, so the host cannot use device memory by mistake.
//!
//! Each allocation and each variable starts in the middle of a large slot of its own. An access that strays from one
//! therefore hits no other, and its address still says which it strayed from.

/// The generic space is cut into windows of this size.
const WINDOW: u64 = 1 << 48;

/// Instructions on shared memory leave this out, and so need only 32 bits.
pub(crate) const SHARED: u64 = WINDOW;
/// The bits from [`DEPTH_SHIFT`] up say which call on the thread's stack owns the variable.
pub(crate) const LOCAL: u64 = 2 * WINDOW;
pub(crate) const PARAMETERS: u64 = 3 * WINDOW;
pub(crate) const FUNCTIONS: u64 = 4 * WINDOW;
/// All from here up.
pub(crate) const GLOBAL: u64 = 16 * WINDOW;

pub(crate) const DEPTH_SHIFT: u32 = 32;

const VARIABLE_SLOT: u64 = 1 << 20;
pub(crate) const MAX_VARIABLES: usize = 1 << 12;
pub(crate) const MAX_VARIABLE_BYTES: usize = VARIABLE_SLOT as usize / 2;

const ALLOCATION_SLOT: u64 = 1 << 34;

/// The words that a driver gives a cooperative launch, for `grid.sync()`. They have the first slot.
pub(crate) const WORKSPACE: u64 = GLOBAL + ALLOCATION_SLOT / 2;

/// A variable starts less than this many bytes past the middle of its slot, so that it is no more aligned than it asks.
pub(crate) const MAX_SKEW: usize = 16;

pub(crate) fn window(address: u64) -> u64 {
    (address / WINDOW * WINDOW).min(GLOBAL)
}

/// Where a window's variable with this number starts, but for its skew.
pub(crate) fn of_variable(number: usize) -> u64 {
    number as u64 * VARIABLE_SLOT + VARIABLE_SLOT / 2
}

/// The number of the variable that an address is nearest to, and the offset from its start.
pub(crate) fn variable_at(address: u64) -> (usize, i64) {
    let number = (u64::from(address as u32) / VARIABLE_SLOT) as usize;
    (number, i64::from(address as u32) - of_variable(number) as i64)
}

/// Where the allocation with this number starts. Numbers are never used twice, so a stale pointer hits nothing.
pub(crate) fn of_allocation(number: u64) -> Option<u64> {
    number.checked_mul(ALLOCATION_SLOT)?.checked_add(WORKSPACE + ALLOCATION_SLOT).filter(|&start| start < 1 << 63)
}

/// The start of the allocation that an address is nearest to.
pub(crate) fn allocation_at(address: u64) -> u64 {
    address / ALLOCATION_SLOT * ALLOCATION_SLOT + ALLOCATION_SLOT / 2
}
