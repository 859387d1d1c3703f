//! Runs opdock's ops as native kernels of torch's dispatcher, through torch's stable C interface.
//!
//! Nothing links to torch: its functions are found in the process when they are first needed. The Python package defines
//! its ops itself, with the text of a [`Signature`], and calls [`implement`]. A program with no Python calls [`register`].

mod kernel;
mod options;
mod register;
mod shim;
mod shortcut;
mod signature;

pub use options::with_cancellation;
pub use register::{implement, register};
pub use shim::{Autograd, Handle, Inspector, SINCE_START, Storage, TorchThreads, take_error};
pub use signature::{Form, Signature, obstacle};
