//! The structs, functions and numbers that cross the boundary.
//!
//! `include/opdock.h` declares the same for C and states the contract of each field. A test holds the two together.
//! A struct with a `struct_size` may gain fields in a later minor version, so such a struct is built from its `EMPTY`
//! constant.
#![allow(missing_docs, reason = "`opdock.h` documents each field and constant, in one place")]

mod host;
mod plugin;
mod tensor;

pub use host::*;
pub use plugin::*;
pub use tensor::*;

/// What every function across the boundary returns: [`OK`] or one of the `ERROR_*` kinds.
pub type Status = i32;

pub const OK: Status = 0;
pub const ERROR_FAILED: Status = 1;
pub const ERROR_INVALID_ARGUMENT: Status = 2;
pub const ERROR_PANIC: Status = 3;
pub const ERROR_OUT_OF_MEMORY: Status = 4;
pub const ERROR_TRIMMED: Status = 5;
pub const ERROR_HOST: Status = 6;

/// The layout of every struct that the entry point reaches, for `abi_stable` to compare.
#[cfg(feature = "layout-check")]
#[doc(hidden)]
pub fn layout() -> &'static abi_stable::type_layout::TypeLayout {
    #[derive(abi_stable::StableAbi)]
    #[repr(C)]
    struct Boundary(Stamp, Plugin, Host);

    <Boundary as abi_stable::StableAbi>::LAYOUT
}

/// Declares a struct that may grow, with its size in ABI 1.0. It starts zeroed, with its `struct_size` set.
macro_rules! growable {
    ($($type:ident $first_size:literal),+) => {$(
        impl $type {
            /// The size in ABI 1.0, which the other side's struct has at least.
            #[doc(hidden)]
            pub const FIRST_SIZE: u32 = $first_size;

            /// Whether every version has all fields of this one. If not, no reference to the other side's may be made.
            #[doc(hidden)]
            pub const IS_ALWAYS_WHOLE: bool = size_of::<Self>() == $first_size;

            /// Every field zero or null, but for `struct_size`.
            pub const EMPTY: Self = {
                // SAFETY: the fields are integers, floats, raw pointers and optional function pointers.
                let mut empty: Self = unsafe { std::mem::zeroed() };
                empty.struct_size = size_of::<Self>() as u32;
                empty
            };
        }
    )+};
}

growable!(Tensor 104, Plugin 32, Op 64, Kernel 24, Call 96, Infer 64, Host 152, Launch 88);

impl ExtendedLaunch {
    /// Every field zero or null, but for the launch's `struct_size`, which is that of the whole.
    pub const EMPTY: Self = Self {
        launch: Launch { struct_size: size_of::<Self>() as u32, ..Launch::EMPTY },
        cubins: std::ptr::null(),
        attributes: std::ptr::null(),
        cubin_count: 0,
        attribute_count: 0,
    };
}
