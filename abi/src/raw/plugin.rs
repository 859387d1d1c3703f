//! What a plugin exports, and the frames that its functions are given.

use std::ffi::c_void;

use super::{Device, Host, Status, Tensor, Value};

pub const VERSION_MAJOR: u32 = 1;
pub const VERSION_MINOR: u32 = 1;

/// The exported [`Stamp`].
pub const STAMP_SYMBOL: &str = "opdock_abi_version";
/// The exported [`EntryFn`].
pub const ENTRY_SYMBOL: &str = "opdock_plugin";
/// The exported [`LayoutFn`], which a plugin may leave out.
#[doc(hidden)]
pub const LAYOUT_SYMBOL: &str = "opdock_abi_layout";

pub const HOOK_DEVICE: u32 = 0;
pub const HOOK_SHAPE: u32 = 1;
pub const HOOK_DTYPE: u32 = 2;
pub const HOOK_FORMAT: u32 = 3;
pub const HOOK_VALIDATE: u32 = 4;

pub const CALL_RECORD_REGIONS: u32 = 1;
pub const CALL_CAN_CHECK_CANCELLED: u32 = 2;
pub const CALL_TAKES_EXTENDED_LAUNCHES: u32 = 4;

pub type EntryFn = unsafe extern "C" fn(host: *const Host, plugin: *mut *const Plugin) -> Status;

/// Returns the address of the `TypeLayout` from `layout()`.
#[doc(hidden)]
pub type LayoutFn = unsafe extern "C" fn() -> *const c_void;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "layout-check", derive(abi_stable::StableAbi))]
#[repr(C)]
pub struct Stamp {
    pub magic: [u8; 8],
    pub major: u32,
    pub minor: u32,
}

impl Stamp {
    /// The stamp of this version of the ABI.
    pub const CURRENT: Self = Self { magic: *b"opdock\0\0", major: VERSION_MAJOR, minor: VERSION_MINOR };
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout-check", derive(abi_stable::StableAbi))]
#[repr(C)]
pub struct Plugin {
    pub struct_size: u32,
    pub op_count: u32,
    pub ops: *const Op,
    pub manifest: *const u8,
    pub manifest_length: usize,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout-check", derive(abi_stable::StableAbi))]
#[repr(C)]
pub struct Op {
    pub struct_size: u32,
    pub kernel_count: u32,
    pub kernels: *const Kernel,
    pub data: *const c_void,
    pub bind: Option<
        unsafe extern "C" fn(
            data: *const c_void,
            host: *const Host,
            params: *const Value,
            bound: *mut *mut c_void,
        ) -> Status,
    >,
    pub unbind: Option<unsafe extern "C" fn(data: *const c_void, host: *const Host, bound: *mut c_void) -> Status>,
    pub infer: Option<unsafe extern "C" fn(data: *const c_void, frame: *const Infer) -> Status>,
    pub create_state:
        Option<unsafe extern "C" fn(data: *const c_void, call: *const Call, state: *mut *mut c_void) -> Status>,
    pub drop_state: Option<unsafe extern "C" fn(data: *const c_void, host: *const Host, state: *mut c_void) -> Status>,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout-check", derive(abi_stable::StableAbi))]
#[repr(C)]
pub struct Kernel {
    pub struct_size: u32,
    pub data: *const c_void,
    pub run: Option<unsafe extern "C" fn(data: *const c_void, call: *const Call) -> Status>,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout-check", derive(abi_stable::StableAbi))]
#[repr(C)]
pub struct Call {
    pub struct_size: u32,
    pub flags: u32,
    pub host: *const Host,
    pub params: *const Value,
    pub bound: *const c_void,
    pub state: *const c_void,
    pub list_lengths: *const u32,
    pub input_count: u32,
    pub output_count: u32,
    pub device: Device,
    pub stream: *mut c_void,
    pub inputs: *const *const Tensor,
    pub outputs: *const *const Tensor,
    pub host_data: *const c_void,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout-check", derive(abi_stable::StableAbi))]
#[repr(C)]
pub struct Infer {
    pub struct_size: u32,
    pub hook: u32,
    pub host: *const Host,
    pub params: *const Value,
    pub bound: *const c_void,
    pub list_lengths: *const u32,
    pub input_count: u32,
    pub output_count: u32,
    pub inputs: *const *const Tensor,
    pub host_data: *const c_void,
}
