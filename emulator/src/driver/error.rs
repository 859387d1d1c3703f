//! The driver's statuses.

use std::ffi::CStr;

use crate::fault::{Fault, FaultKind};

/// A `CUresult` other than success, and what a real driver would not tell.
#[derive(Clone, Debug)]
pub(super) struct Error {
    pub status: u32,
    pub why: Option<String>,
}

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! statuses {
    ($($name:ident = $status:literal,)+) => {
        $(#[allow(dead_code, reason = "some are only ever asked for by name")]
        pub(super) const $name: Error = Error { status: $status, why: None };)+

        pub(super) fn name(status: u32) -> Option<&'static CStr> {
            let name = match status {
                0 => "CUDA_SUCCESS\0",
                $($status => concat!("CUDA_ERROR_", stringify!($name), "\0"),)+
                _ => return None,
            };
            CStr::from_bytes_with_nul(name.as_bytes()).ok()
        }
    };
}

statuses! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    INVALID_PTX = 218,
    UNSUPPORTED_PTX_VERSION = 222,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    LAUNCH_TIMEOUT = 702,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    COOPERATIVE_LAUNCH_TOO_LARGE = 720,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    STREAM_CAPTURE_UNJOINED = 904,
    STREAM_CAPTURE_ISOLATION = 905,
    STREAM_CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
    UNKNOWN = 999,
}

impl Error {
    pub(super) fn because(self, why: impl ToString) -> Self {
        Self { why: Some(why.to_string()), ..self }
    }

    /// For a fault in a running kernel.
    pub(super) fn of_launch(fault: &Fault) -> Self {
        let error = match fault.kind {
            FaultKind::OutOfBounds => ILLEGAL_ADDRESS,
            FaultKind::Misaligned => MISALIGNED_ADDRESS,
            FaultKind::Endless => LAUNCH_TIMEOUT,
            _ => LAUNCH_FAILED,
        };
        error.because(fault)
    }
}

pub(super) fn require(holds: bool, error: Error) -> Result<()> {
    if holds { Ok(()) } else { Err(error) }
}
