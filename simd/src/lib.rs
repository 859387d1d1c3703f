//! Safe SIMD loops over slices of `f32`, `f64`, `f16` and `bf16`, for opdock kernels.
//!
//! Write a kernel's inner loop once, with [`map`], [`sum`], [`max`] and [`exp`], and run it with
//! [`vectorize!`], which picks AVX-512, AVX2, NEON or portable code at run time. The loops deal with
//! ragged ends, alignment, 16-bit conversion, prefetching and streaming stores.
//!
//! ```
//! use opdock_sdk::bf16;
//! use opdock_simd::prelude::*;
//!
//! /// Scales `x` to unit length.
//! #[inline(always)]
//! fn normalize<S: Simd, T: VectorFloat>(simd: S, x: &[T], y: &mut Writer<T>) {
//!     let length = sum(simd, x, |x| x * x).sqrt();
//!     let scale = T::splat(simd, 1.0 / length);
//!     map(simd, x, y, |x| x * scale);
//! }
//!
//! let x = [3.0, 4.0].map(bf16::from_f32);
//! let mut y = [bf16::ZERO; 2];
//! Writer::scope(&mut y, x.len(), |y| vectorize!(simd => normalize(simd, &x, y)));
//! assert_eq!(y, [0.6, 0.8].map(bf16::from_f32));
//! ```
//!
//! The closures compute on the vectors of [`fearless_simd`], with ordinary operators and the
//! methods of its traits, which [`prelude`] brings in. They must treat each lane alike and on its own: a
//! loop may show them an element twice.
//!
//! [`dots`] and [`add_weighted`] are the inner loops of matrix products. For a loop of your own, [`lanes`] loads and stores
//! single vectors, of integers and fp8 too, and [`Nibbles`] unpacks 4-bit weights. A [`Tile`] reduces rows or columns
//! that are too short to fill vectors, and [`Caches`] tells what fits where.

mod cache;
mod caches;
mod exp;
mod inputs;
pub mod lanes;
mod map;
#[cfg(target_arch = "aarch64")]
mod neon;
mod nibbles;
mod path;
mod products;
mod real;
mod reduce;
mod sigmoids;
#[cfg(test)]
mod tests;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use cache::{Writer, prefetch};
pub use caches::Caches;
pub use exp::{exp, exp_nonpositive};
pub use fearless_simd::{self, Simd};
pub use inputs::Inputs;
pub use map::{map, map_in_place, update};
pub use nibbles::Nibbles;
pub use path::Path;
pub use products::{add_weighted, dots};
pub use real::{Vector, VectorFloat, VectorReal};
pub use reduce::{ColumnSums, map_and_sum, max, sum};
pub use sigmoids::{erf, tanh};
pub use tile::Tile;

/// The parts of a [`Writer`], for `opdock-formula`, whose outputs are not filled in order. They may change in any release.
#[doc(hidden)]
pub mod raw {
    pub use crate::cache::{Fence, PIECE, prefetch_line, stream};
}

/// What most kernels need: `use opdock_simd::prelude::*;`.
pub mod prelude {
    pub use fearless_simd::{Select as _, SimdBase as _, SimdFloat as _, SimdInt as _, SimdMask as _};

    pub use crate::{
        Caches, ColumnSums, Nibbles, Simd, Tile, Vector, VectorFloat, VectorReal, Writer, add_weighted, dots, erf, exp,
        exp_nonpositive, lanes, map, map_and_sum, map_in_place, max, prefetch, sum, tanh, update, vectorize,
    };
}
