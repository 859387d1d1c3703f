//! Step one, describe. Tensors: described ([`TensorSpec`]), borrowed ([`TensorView`]) and owned ([`Tensor`]).

mod algebra;
mod arguments;
mod borrowed;
mod copy;
mod copy_log;
mod cpu_copy;
mod disjoint;
mod geometry;
mod key;
mod overlap;
mod owned;
mod spares;
mod sparse;
mod spec;
mod structure;
mod sums;
mod uses;
mod view;
mod workspace;

pub(crate) use algebra::Algebra;
pub use algebra::Symbols;
pub use arguments::{Argument, Input, Output, Outputs, OutputsIter};
pub use borrowed::{Borrowed, InputMut};
pub use copy_log::log_copy;
pub use geometry::Span;
pub(crate) use key::Key;
pub(crate) use overlap::Overlap;
pub use owned::Tensor;
pub use spec::{Describe, TensorSpec};
pub(crate) use spec::{Keyed, Shape, SpecRef};
pub(crate) use structure::on_this_thread;
pub(crate) use uses::Uses;
pub use view::{Access, TensorMut, TensorView};
pub(crate) use workspace::Workspace;
pub use workspace::{Allocation, Allocator};

use opdock_abi::{C64, C128, DType, F4E2M1x2, F8E4M3, F8E5M2, F8E8M0};

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor's elements can be read as.
///
/// A bool tensor is read as `u8`, and a quantized one as the integers that it stores.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The dtype of a tensor that is made from this type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements! {
    u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    half::f16 => F16, half::bf16 => BF16, f32 => F32, f64 => F64, C64 => C64, C128 => C128,
    F8E4M3 => F8E4M3, F8E5M2 => F8E5M2, F8E8M0 => F8E8M0, F4E2M1x2 => F4E2M1x2
}

/// The dtype whose [`Element`] reads `dtype`.
fn readable_as(dtype: DType) -> DType {
    if dtype == DType::Bool { DType::U8 } else { dtype.storage() }
}
