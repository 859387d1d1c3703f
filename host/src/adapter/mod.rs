//! What opdock's adapters share, so that each only translates its framework's tensors, params, errors and threads.
//!
//! Nothing else in the host uses it, and it may change in any release.

mod bindings;
pub mod dlpack;
pub mod dtypes;
mod flat;
mod keywords;
mod sparse;
mod template;

pub use bindings::{Bindings, Params, bind_params};
pub use flat::FlatOp;
pub use keywords::{is_python_keyword, python_keywords};
pub use sparse::sparse_view;
pub use template::Template;

pub use crate::call::KeptShortcut;
pub use crate::tensor::Span;
