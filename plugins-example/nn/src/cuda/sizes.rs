//! The units in which the kernels move memory.

use opdock_sdk::prelude::*;

pub const PACK_BYTES: usize = 16;
pub const SECTOR_BYTES: usize = 32;

pub fn packs<T>(elements: usize) -> usize {
    (elements * size_of::<T>()).div_ceil(PACK_BYTES)
}

/// The bytes of shared memory that these elements take at any alignment, as in `tile.cuh`.
pub fn room<T>(elements: usize) -> usize {
    (packs::<T>(elements) + 1) * PACK_BYTES
}

/// What every device gives a block.
const USUAL_SHARED_BYTES: usize = 48 << 10;

pub fn most_shared_bytes(cx: &CudaContext) -> usize {
    const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: i32 = 97;
    cx.attribute(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN).map_or(USUAL_SHARED_BYTES, |most| most as usize)
}

/// Whether a block can have this much shared memory. Small launches ask the driver nothing.
pub fn fits(cx: &CudaContext, shared_bytes: usize) -> bool {
    shared_bytes <= USUAL_SHARED_BYTES || shared_bytes <= most_shared_bytes(cx)
}
