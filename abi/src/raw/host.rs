//! The services that a host lends to a plugin.

use std::ffi::{c_char, c_void};

use super::{Call, DType, Device, Infer, Quantization, Status, Tensor};

pub const LOG_ERROR: u32 = 1;
pub const LOG_WARN: u32 = 2;
pub const LOG_INFO: u32 = 3;
pub const LOG_DEBUG: u32 = 4;
pub const LOG_TRACE: u32 = 5;

pub const COPY_ON_DEVICE: u32 = 0;
pub const COPY_TO_DEVICE: u32 = 1;
pub const COPY_FROM_DEVICE: u32 = 2;

pub const LAUNCH_COOPERATIVE: u32 = 2;
pub const LAUNCH_CLUSTER: u32 = 4;
pub const LAUNCH_PROGRAMMATIC_DEPENDENT: u32 = 6;
pub const LAUNCH_PRIORITY: u32 = 8;

/// The alignment of scratch memory.
pub const ALIGNMENT: usize = 64;

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout-check", derive(abi_stable::StableAbi))]
#[repr(C)]
pub struct Task {
    pub data: *const c_void,
    pub run: Option<unsafe extern "C" fn(data: *const c_void, index: usize)>,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout-check", derive(abi_stable::StableAbi))]
#[repr(C)]
pub struct Launch {
    pub struct_size: u32,
    pub shared_bytes: u32,
    pub image: *const u8,
    pub image_length: usize,
    pub name: *const c_char,
    pub grid: [u64; 3],
    pub block: [u32; 3],
    pub argument_count: u32,
    pub arguments: *const *const c_void,
    pub argument_sizes: *const usize,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LaunchAttribute {
    pub id: u32,
    pub value: [u32; 3],
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Cubin {
    pub image: *const u8,
    pub image_length: usize,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ExtendedLaunch {
    pub launch: Launch,
    pub cubins: *const Cubin,
    pub attributes: *const LaunchAttribute,
    pub cubin_count: u32,
    pub attribute_count: u32,
}

/// No function of version 1.0 is ever null; they are optional only so that `EMPTY` exists.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout-check", derive(abi_stable::StableAbi))]
#[repr(C)]
pub struct Host {
    pub struct_size: u32,
    pub minor_version: u32,
    pub set_error: Option<unsafe extern "C" fn(message: *const u8, length: usize)>,
    pub log: Option<unsafe extern "C" fn(level: u32, message: *const u8, length: usize)>,

    pub thread_count: Option<unsafe extern "C" fn(call: *const Call) -> usize>,
    pub parallel_for: Option<unsafe extern "C" fn(call: *const Call, count: usize, task: Task) -> Status>,
    pub scratch: Option<unsafe extern "C" fn(call: *const Call, bytes: usize, memory: *mut *mut c_void) -> Status>,
    pub allocate_output: Option<
        unsafe extern "C" fn(
            call: *const Call,
            output: u32,
            shape: *const i64,
            rank: u32,
            entries: u64,
            tensor: *mut *const Tensor,
        ) -> Status,
    >,
    pub enter_region: Option<unsafe extern "C" fn(call: *const Call, key: *const u8, length: usize)>,

    pub cuda_launch: Option<unsafe extern "C" fn(call: *const Call, launch: *const Launch) -> Status>,
    pub cuda_copy: Option<
        unsafe extern "C" fn(
            call: *const Call,
            direction: u32,
            to: *mut c_void,
            from: *const c_void,
            bytes: usize,
        ) -> Status,
    >,
    pub cuda_fill: Option<unsafe extern "C" fn(call: *const Call, to: *mut c_void, byte: u8, bytes: usize) -> Status>,
    pub cuda_attribute: Option<unsafe extern "C" fn(call: *const Call, attribute: i32, value: *mut i32) -> Status>,

    pub answer_device: Option<unsafe extern "C" fn(frame: *const Infer, device: Device) -> Status>,
    pub answer_shape: Option<unsafe extern "C" fn(frame: *const Infer, shape: *const i64, rank: u32) -> Status>,
    pub answer_dtype:
        Option<unsafe extern "C" fn(frame: *const Infer, dtype: DType, quantization: Quantization) -> Status>,
    pub answer_format: Option<unsafe extern "C" fn(frame: *const Infer, format: u32, index_bits: u32) -> Status>,
    pub dim_apply:
        Option<unsafe extern "C" fn(frame: *const Infer, op: u32, a: i64, b: i64, result: *mut i64) -> Status>,
    pub dim_require_equal: Option<unsafe extern "C" fn(frame: *const Infer, a: i64, b: i64, equal: *mut u32) -> Status>,
    pub dim_value: Option<unsafe extern "C" fn(frame: *const Infer, dim: i64, value: *mut i64) -> Status>,
}
