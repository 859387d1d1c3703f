//! Write a tensor operator in safe Rust, and build it into a plugin that any opdock host can load.
//!
//! This is a whole plugin, in a crate with `crate-type = ["cdylib"]`:
//!
//! ```
//! use opdock_sdk::prelude::*;
//!
//! opdock_sdk::plugin!();
//! opdock_sdk::register!(double);
//!
//! fn double() -> CustomOp {
//!     CustomOp::new("double")
//!         .input(Arg::new("x"))
//!         .output(Arg::new("y").like("x"))
//!         .compute(Cpu, kernels!(double_cpu: f32, f64, f16, bf16))
//! }
//!
//! fn double_cpu<T: Float>(_: &CpuContext, x: In<T>, mut y: Out<T>) -> Result<()> {
//!     y.iter_mut().zip(x).for_each(|(y, &x)| *y = x + x);
//!     Ok(())
//! }
//! # fn main() {}
//! ```
//!
//! - [`CustomOp`] and [`Arg`] declare an op, and [`params!`] its params. The host checks each call against them.
//! - [`kernels!`] lists what a kernel may take. [`views`] has the tensors, and [`CpuContext`] threads and scratch memory.
//! - [`memory`] has vectors that fail with an error, where Rust's own would abort the process.
//! - [`Mut`](views::Mut), [`Rows`](views::Rows) and [`CpuContext::scatter`] are for ops that write into a caller's tensor.
//! - [`infer`] is for checks and outputs that a shape pattern cannot describe.
//! - [`CustomOp::compute_with`] and [`CustomOp::companion`] are for libraries that make kernels and ops.
//! - [`testing`] runs a kernel in a plain `cargo test`.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("opdock needs a 64-bit target");

pub mod cpu;
pub mod cuda;
mod element;
mod error;
mod export;
pub mod infer;
pub mod kernel;
mod macros;
pub mod memory;
mod number;
mod op;
pub mod params;
mod services;
pub mod testing;
mod trim;
pub mod views;

pub use anyhow::{self, Error, Result};
pub use bytemuck;
pub use half::{self, bf16, f16};
pub use opdock_abi::manifest::{self, Autocast};
pub use opdock_abi::{
    C64, C128, DType, Device, ElementType, F4E2M1x2, F8E4M3, F8E5M2, F8E8M0, Format, IndexType, InvalidQuantization,
    Layout, LinkedPlugin, Quantization, UnknownName,
};

pub use cpu::{Cpu, CpuContext};
pub use cuda::{Cuda, CudaContext};
pub use element::{Bool, Element, FLOATS, QInt8, QInt16, QInt32, QUInt8, Quantized};
pub use error::invalid_argument;
pub use number::{Float, Number, Real};
pub use op::{Arg, Callback, CustomOp, Example};
pub use services::Level;

/// What most ops need: `use opdock_sdk::prelude::*;`.
pub mod prelude {
    pub use anyhow::{Context as _, Result, bail, ensure};

    pub use crate::cpu::{Cpu, CpuContext, GRAIN, Indices, grain};
    pub use crate::cuda::{Cuda, CudaAlloc, CudaContext, CudaIn, CudaInOut, CudaMut, CudaMutList, CudaOut, Grid};
    pub use crate::infer::{Dim, Infer, Shape};
    pub use crate::kernel::{Handoff, State};
    pub use crate::params::Scalar;
    pub use crate::views::{
        Alloc, Buffers, Coo, Csr, Dense, In, InOut, IndexElement, Mut, MutList, Out, Outputs, Packed, RowMajor,
        RowSlices, RowSlicesMut, Rows, Sparse, Strided,
    };
    pub use crate::{
        Arg, Autocast, Bool, C64, C128, CustomOp, DType, Device, Element, ElementType, Example, F4E2M1x2, F8E4M3,
        F8E5M2, F8E8M0, FLOATS, Float, Format, IndexType, Layout, Level, Number, QInt8, QInt16, QInt32, QUInt8,
        Quantized, Real, bf16, choice, f16, invalid_argument, kernels, memory, params, region, require,
    };
}

/// What the macros expand to. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use inventory;
    pub use opdock_abi::manifest::{ParamSchema, ParamType};
    pub use opdock_abi::{Value, raw};

    pub use crate::export::{OpEntry, PluginEntry, RegionEntry, quiet_caught_panics};
    pub use crate::params::declare::{Field, Literal, Range, RawValue};
    pub use crate::params::types::{Item, Param};
    pub use crate::trim::{enter_region, is_kept, trimmed_region};
}
