//! A CUDA driver that runs PTX on the CPU, finds its faults, and counts its memory traffic.
//!
//! To test ops on it, turn on `opdock-host`'s feature `emulator` and call `opdock_host::cuda::emulate`. `docs/emulator.md` in
//! the repository says what it runs and what it finds. This crate's own items may change in any release.

// Only the driver's C interface needs it.
#![deny(unsafe_code)]

// The layers, lowest first.
mod address;
mod fault;
mod float;
mod registers;

mod ptx;

mod program;

mod machine;

#[doc(hidden)]
pub mod driver;
mod standalone;

// For tests and fuzz targets, which run one kernel with no driver.
#[doc(hidden)]
pub use fault::{Fault, FaultKind, Thread};
#[doc(hidden)]
pub use machine::{Shape, Traffic};
#[doc(hidden)]
pub use standalone::{Argument, run};

/// A number from the environment.
fn setting<T: std::str::FromStr>(variable: &str) -> Option<T> {
    std::env::var(variable).ok()?.parse().ok()
}
