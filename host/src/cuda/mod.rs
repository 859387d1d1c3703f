//! CUDA devices. The driver is looked for on first use, so a host that never names one needs none.
//!
//! Work on a device goes through the same calls as on the CPU, but is only queued: on the [`Stream`](crate::Stream) in
//! the call's options, or else on CUDA's default stream.
//!
//! ```no_run
//! # use opdock_host::{BoundOp, Device, Tensor};
//! # fn example(add_one: &BoundOp) -> opdock_host::Result<()> {
//! let x = Tensor::from_slice(&[2], &[1.0f32, 2.0])?.to_device(Device::Cuda(0))?;
//! let y = add_one.call(&[x.input()])?.into_single()?;
//! assert_eq!(y.to_device(Device::Cpu)?.as_slice::<f32>()?, [2.0, 3.0]);
//! # Ok(()) }
//! ```

#[macro_use]
mod driver;

mod api;
mod capture;
mod emulator;
mod gpu;
mod graph;
mod memory;
mod module;
mod queue;
mod signature;
mod strided_copy;
mod submission;

#[cfg(feature = "emulator")]
pub use driver::emulate;
pub(crate) use driver::emulator;
pub(crate) use emulator::NamedSpan;
pub use emulator::Traffic;
pub(crate) use gpu::Gpu;
pub use gpu::{DeviceInfo, DriverInfo, driver, is_emulated, take_traffic};
#[doc(hidden)]
pub use graph::Graph;
pub(crate) use memory::Buffer;
pub(crate) use module::Launch;
pub(crate) use queue::{Marker, Queue};
pub(crate) use strided_copy::copy_strided;
pub(crate) use submission::Submission;
