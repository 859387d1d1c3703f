//! torch's stable C interface (`inductor/aoti_torch/c/shim.h` and `stable/c/shim.h`) behind safe types.

mod autograd;
mod functions;
mod inspect;
mod library;
mod slots;
mod stack;
mod tensor;
mod threads;

pub use autograd::Autograd;
pub(crate) use functions::Torch;
pub use inspect::{Handle, Inspector, Storage};
pub(crate) use library::TorchLibrary;
pub use slots::take_error;
pub(crate) use slots::{Run, Slot};
pub(crate) use stack::{Arguments, Results};
pub(crate) use tensor::{Fresh, TorchAllocator, TorchTensor};
pub use threads::{SINCE_START, TorchThreads};
