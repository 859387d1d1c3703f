//! The grids and strides that the kernels in `cuda/` are written for.

// The kernels share nn's headers, and so its grids.
#[path = "../../nn/src/cuda/crews.rs"]
pub mod crews;
#[expect(dead_code, reason = "only nn chooses between registers and tiles")]
#[path = "../../nn/src/cuda/rows.rs"]
pub mod rows;
#[path = "../../nn/src/cuda/sizes.rs"]
mod sizes;

use std::array;

use opdock_sdk::bytemuck::NoUninit;
use opdock_sdk::cuda::ByValue;
use opdock_sdk::prelude::*;

pub use sizes::*;

const THREADS: usize = 256;
/// CUDA's limit on a grid's y axis. Kernels loop over what is beyond it.
const MOST_BLOCKS_IN_Y: usize = 65_535;
/// A tensor has at most 32 axes.
const MOST_LEADING_AXES: usize = 31;

/// How many threads go along `width` elements: one for each pack, as a power of two up to `most`.
fn threads_along<T>(width: usize, most: usize) -> usize {
    width.div_ceil(PACK_BYTES / size_of::<T>()).min(most).next_power_of_two()
}

/// For `each_pack_of_heads` and `rotary.cu`, with a thread for each pack of so many heads. There must be one.
pub fn grid_of_heads<T>(tokens: usize, heads: usize, width: usize) -> Grid {
    let along = threads_along::<T>(width, THREADS);
    let across = heads.min(THREADS / along);
    Grid::new([tokens, heads.div_ceil(across).min(MOST_BLOCKS_IN_Y)], [along, across])
}

/// For `quantize_fp8.cu`: a thread for each pack of each row. There must be a row.
pub fn grid_of_packs<T>(rows: usize, width: usize) -> Grid {
    let along = threads_along::<T>(width, THREADS);
    let across = rows.min(THREADS / along);
    let blocks_along = width.div_ceil(along * PACK_BYTES / size_of::<T>()).min(MOST_BLOCKS_IN_Y);
    Grid::new([rows.div_ceil(across), blocks_along], [along, across])
}

/// As in `strides.cuh`.
#[derive(Clone, Copy, Default, NoUninit)]
#[bytemuck(crate = "opdock_sdk::bytemuck")]
#[repr(C)]
pub struct RowAxes {
    count: usize,
    size: [usize; MOST_LEADING_AXES],
    stride: [isize; MOST_LEADING_AXES],
    stride_bits: isize,
}

pub fn row_axes<T>(view: CudaIn<T, Rows>) -> ByValue<RowAxes> {
    let mut axes = RowAxes::default();
    for (size, stride) in view.row_axes() {
        axes.size[axes.count] = size;
        axes.stride[axes.count] = stride;
        axes.stride_bits |= stride;
        axes.count += 1;
    }
    ByValue(axes)
}

/// An axis of size 1 may have any stride. It gets 0, so that it cannot make the rows look misaligned.
pub fn strides<const RANK: usize, T>(view: CudaIn<T, Rows>) -> [isize; RANK] {
    let (sizes, strides) = (view.dims::<RANK>(), view.strides::<RANK>());
    array::from_fn(|axis| if sizes[axis] == 1 { 0 } else { strides[axis] })
}
