//! The grids of `column.cuh`, for lines along the middle axis of `[outer, length, inner]`.

use opdock_sdk::bytemuck::NoUninit;
use opdock_sdk::prelude::*;

use super::crews::{self, Crews, Work};
use super::sizes::{PACK_BYTES, SECTOR_BYTES, fits, room};

const THREADS: usize = 256;
/// What `reduce_column` declares.
const REDUCTION_BYTES: usize = 4096;
/// With tiles up to this size, several blocks share a multiprocessor, and one's copies hide behind another's arithmetic.
const MODEST_BYTES: usize = 48 << 10;

/// For a `Column`: up to eight threads share one of `bands` partial results, and more where there are few columns.
pub fn of_partial_results(bands: usize, columns: usize) -> Grid {
    let across = columns.next_power_of_two().min(THREADS / (bands / 8).clamp(1, 8).next_power_of_two());
    Grid::new([columns.div_ceil(across)], [across, THREADS / across])
}

/// For a `ColumnTile`.
pub struct Tile {
    pub grid: Grid,
    pub width: usize,
    pub slabs: usize,
}

impl Tile {
    /// None if whole lines of this many tensors do not fit in shared memory.
    pub fn fitting<T>(cx: &CudaContext, [outer, length, inner]: [usize; 3], tensors: usize) -> Option<Self> {
        let fits = |bytes| fits(cx, bytes + REDUCTION_BYTES);
        let tile = |width: usize, slabs: usize, bytes: usize| {
            let across = (slabs * width).next_power_of_two();
            let threads = (across * length / 32).next_power_of_two().clamp(THREADS, 1024);
            let grid = Grid::new([outer.div_ceil(slabs) * inner.div_ceil(width)], [across, threads / across]);
            Self { grid: grid.shared_bytes(bytes), width, slabs }
        };

        let of_slabs = |slabs: usize| tensors * room::<T>(slabs * length * inner);
        if inner <= THREADS && fits(of_slabs(1)) {
            let slabs = (THREADS / inner).min(MODEST_BYTES / of_slabs(1)).clamp(1, outer);
            return Some(tile(inner, slabs, of_slabs(slabs)));
        }
        // A strip that starts within a sector wastes one in each row, so it must be wider. Narrow slabs are left whole.
        let is_ragged = !(inner * size_of::<T>()).is_multiple_of(SECTOR_BYTES);
        if is_ragged && inner <= THREADS {
            return None;
        }
        let (widths, enough): (&[usize], _) =
            if is_ragged { (&[512, 384, 256, 192], 192) } else { (&[512, 256, 128, 64, 32], 32) };
        let padding = if is_ragged { PACK_BYTES } else { 0 };
        let of_strip = |row_bytes: usize| tensors * room::<u8>(length * (row_bytes + padding));
        let serves = |&row_bytes: &usize| {
            of_strip(row_bytes) <= MODEST_BYTES || (row_bytes <= enough && fits(of_strip(row_bytes)))
        };
        widths.iter().copied().find(serves).map(|row_bytes| tile(row_bytes / size_of::<T>(), 1, of_strip(row_bytes)))
    }
}

/// As in `column_piece.cuh`.
#[derive(Clone, Copy, NoUninit)]
#[bytemuck(crate = "opdock_sdk::bytemuck")]
#[repr(C)]
pub struct Strips {
    shape: [usize; 3],
    width: usize,
    height: usize,
}

impl Strips {
    /// A waste of up to this many hundredths is no reason for a narrower strip, which suits the memory less.
    const BEARABLE_WASTE: usize = 8;

    /// None if not even crews can hold lines of this many tensors.
    pub fn for_crews<T>(cx: &CudaContext, shape: [usize; 3], tensors: usize) -> Option<(Self, Crews)> {
        let [outer, length, inner] = shape;
        let size = size_of::<T>();
        // From a thread for each column, or the whole slab, down to one sector.
        let narrower = |width: &usize| Some(width.next_power_of_two() / 2).filter(|width| width * size >= SECTOR_BYTES);
        let choices = std::iter::successors(Some(inner.min(crews::THREADS)), narrower).filter_map(|width| {
            let is_ragged = width < inner && !(inner * size).is_multiple_of(SECTOR_BYTES);
            let lines = width.next_power_of_two();
            let work = Work {
                length,
                cut: 1,
                tile_bytes: length * width * size,
                most_crews: outer * inner.div_ceil(width),
                // Each block reads a float of each other one for each line, which must stay small beside its piece.
                most_blocks_each: (length * size / 100).isqrt(),
                threads: [lines, crews::THREADS / lines],
                lines,
            };
            let row_bytes = width * size + if is_ragged { PACK_BYTES } else { 0 };
            let crews = Crews::fitting(cx, work, |height| 2 * tensors * room::<u8>(height * row_bytes))?;
            let on_posts = 100 * length.div_ceil(crews.piece) * size_of::<f32>() / (crews.piece * size);
            let on_edges = if is_ragged { 100 * SECTOR_BYTES / (width * size) } else { 0 };
            Some((on_posts + on_edges, Self { shape, width, height: crews.piece }, crews))
        });
        // Reading the lines twice wastes a half.
        let (_, strips, crews) =
            choices.filter(|(waste, ..)| *waste < 50).min_by_key(|(waste, ..)| Self::BEARABLE_WASTE.max(*waste))?;
        Some((strips, crews))
    }
}

/// For a `Band`.
pub struct Bands {
    pub grid: Grid,
    pub count: usize,
    /// How many neighbouring lines a thread takes.
    pub lanes: usize,
}

impl Bands {
    /// Enough threads to fill any device.
    const MOST_THREADS: usize = 1 << 18;
    /// So that the partial results stay small beside the tensors.
    const LEAST_ROWS: usize = 128;

    pub fn new<T>([outer, length, inner]: [usize; 3], tensors: &[*const T]) -> Self {
        let is_aligned = |bytes: usize| bytes.is_multiple_of(PACK_BYTES);
        let in_packs = is_aligned(inner * size_of::<T>()) && tensors.iter().all(|tensor| is_aligned(tensor.addr()));
        let lanes = if in_packs { PACK_BYTES / size_of::<T>() } else { 1 };
        let packs = inner / lanes;
        let across = packs.next_power_of_two().min(32);
        let down = THREADS / across;
        let blocks_down = (length / Self::LEAST_ROWS).min(Self::MOST_THREADS / (outer * packs)).div_ceil(down).max(1);
        let grid = Grid::new([outer * packs.div_ceil(across), blocks_down], [across, down]);
        Self { grid, count: blocks_down * down, lanes }
    }
}
