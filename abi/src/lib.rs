//! The contract between opdock plugins and hosts.
//!
//! Op authors use `opdock-sdk` and applications use `opdock-host`; both re-export what their users need from here.
//!
//! - [`raw`] has the C structs that cross the boundary, the same as `include/opdock.h`.
//! - [`manifest`] has the schema of a plugin's ops, which crosses once, as JSON.
//! - The types at the root are the vocabulary that both sides share.

#[macro_use]
mod named;

#[doc(hidden)]
pub mod copy;
mod device;
mod dim;
mod dtype;
mod elements;
mod layout;
pub mod manifest;
pub mod raw;
mod value;

pub use device::Device;
pub use dim::{Dim, DimOp};
pub use dtype::{DType, ElementType, InvalidQuantization, Quantization};
pub use elements::{C64, C128, F4E2M1x2, F8E4M3, F8E5M2, F8E8M0};
pub use layout::{Format, IndexType, Layout};
pub use named::UnknownName;
pub use value::Value;

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 32;

/// The most tensors, inputs and outputs together, in one call.
pub const MAX_TENSORS: usize = 4096;

/// The most items in a list param.
pub const MAX_LIST_ITEMS: usize = 1 << 20;

/// The most bytes in a manifest or a saved call.
#[doc(hidden)]
pub const MAX_DOCUMENT_BYTES: usize = 16 << 20;

/// A plugin whose code is part of the running program. The SDK's `plugin!` makes one, and a host links it.
#[derive(Clone, Copy, Debug)]
pub struct LinkedPlugin(raw::EntryFn);

impl LinkedPlugin {
    /// Wraps a plugin's entry point.
    ///
    /// # Safety
    /// `entry`, and all that it hands out, must keep the contract of `opdock.h` for the rest of the process.
    pub const unsafe fn new(entry: raw::EntryFn) -> Self {
        Self(entry)
    }

    /// The entry point.
    pub const fn entry(self) -> raw::EntryFn {
        self.0
    }
}
