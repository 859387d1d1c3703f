//! The grids that the headers in `cuda/` are written for.

pub mod columns;
pub mod crews;
pub mod rows;
mod sizes;

use opdock_sdk::prelude::*;
pub use sizes::*;

/// For `elementwise.cuh`: a thread for each pack.
pub fn elementwise<T>(elements: usize) -> Grid {
    Grid::covering(packs::<T>(elements), 256)
}
