//! The launches of `cuda/spmm.cu`.
//!
//! Where the rows of `b` are used often, and enough of it fits, blocks keep it in shared memory. Each block then reads
//! it again, so there are only as many as keep any one of them from taking long.

use opdock_sdk::prelude::*;

static PTX: &[u8] = include_bytes!("../cuda/spmm.ptx");

const SECTOR_BYTES: usize = 32;
/// The most elements that a sector has.
const SECTOR_ELEMENTS: usize = 8;
const WARP: usize = 32;
/// Reading this much from its shared memory takes a block some 8,000 cycles.
const BYTES_FOR_A_BLOCK: usize = 1 << 20;

// These are the kernels' too.
const STAGING_THREADS: usize = 512;
const WIDEST_STRIP: usize = 4 * WARP;
const ROWS_OF_WARP: usize = 8;
/// What the kernel for a narrow `b` declares, at most.
const NARROW_BYTES: usize = 38 << 10;

enum Plan {
    /// Each entry reads its row of `b` from global memory.
    Gather,
    Strips {
        width: usize,
        bands: usize,
    },
    Narrow {
        blocks: usize,
    },
}

/// A product of [m, k] and [k, n], and the device.
struct Problem {
    m: usize,
    k: usize,
    n: usize,
    entries: usize,
    value_bytes: usize,
    index_bytes: usize,
    /// Whether each row of `b` and `c` starts at a sector.
    is_aligned: bool,
    shared_bytes: usize,
    multiprocessors: usize,
}

impl Problem {
    fn a_bytes(&self) -> usize {
        self.entries * (self.value_bytes + self.index_bytes) + self.m * self.index_bytes
    }

    fn b_bytes(&self) -> usize {
        self.k * self.n * self.value_bytes
    }

    /// What reading a row of `b` for each entry comes to.
    fn gathered_bytes(&self) -> usize {
        self.entries.saturating_mul((self.n * self.value_bytes).max(SECTOR_BYTES))
    }

    fn plan(&self) -> Plan {
        let blocks = (self.gathered_bytes() / BYTES_FOR_A_BLOCK).clamp(1, self.multiprocessors);
        let staged = if self.n < WARP { self.narrow(blocks) } else { self.strips(blocks) };
        staged.filter(|(bytes, _)| *bytes <= self.gathered_bytes() / 2).map_or(Plan::Gather, |(_, plan)| plan)
    }

    /// With the bytes that it reads.
    fn narrow(&self, least_blocks: usize) -> Option<(usize, Plan)> {
        // More blocks cost little while their readings of `b` are small beside `a`.
        let cheap_blocks = self.a_bytes().checked_div(8 * self.b_bytes())?;
        let blocks = cheap_blocks.min(2 * self.multiprocessors).max(least_blocks);
        let fits = self.b_bytes() + NARROW_BYTES <= self.shared_bytes;
        fits.then(|| (self.a_bytes() + blocks * self.b_bytes(), Plan::Narrow { blocks }))
    }

    /// The cheapest, with the bytes that it reads. Each strip reads `a` again, and each band `b`.
    fn strips(&self, blocks: usize) -> Option<(usize, Plan)> {
        let fitting = self.shared_bytes.checked_div(self.k * self.value_bytes)?;
        let widest = fitting.min(if self.is_aligned { WIDEST_STRIP } else { WIDEST_STRIP - SECTOR_ELEMENTS });
        let choices = (WARP..=widest).step_by(SECTOR_ELEMENTS).map(|width| {
            let strips = self.n.div_ceil(width);
            let bands = blocks.div_ceil(strips).min(self.multiprocessors / strips).max(1);
            (
                strips.saturating_mul(self.a_bytes()).saturating_add(bands * self.b_bytes()),
                Plan::Strips { width, bands },
            )
        });
        choices.min_by_key(|(bytes, _)| *bytes)
    }
}

pub fn spmm_cuda<T: Real, I: IndexElement>(
    cx: &CudaContext,
    a: CudaIn<T, Csr<I>>,
    b: CudaIn<T>,
    c: CudaOut<T>,
) -> Result<()> {
    const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: i32 = 97;
    let [m, k] = a.dims();
    let [_, n] = b.dims();
    let row_bytes = n * size_of::<T>();
    let problem = Problem {
        m,
        k,
        n,
        entries: a.len(),
        value_bytes: size_of::<T>(),
        index_bytes: size_of::<I>(),
        is_aligned: (b.as_ptr().addr() | c.as_input().as_ptr().addr() | row_bytes).is_multiple_of(SECTOR_BYTES),
        shared_bytes: cx.attribute(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
        multiprocessors: cx.multiprocessors()?,
    };
    let (offsets, columns) = a.device_indices();
    let (kernel, grid) = match problem.plan() {
        Plan::Gather => {
            // A thread takes 16 bytes of a row where rows are made of such, and otherwise one element.
            let per_thread = if row_bytes.is_multiple_of(16) { 16 / size_of::<T>() } else { 1 };
            ("spmm", Grid::covering(m * n / per_thread, 128))
        }
        Plan::Narrow { blocks } => {
            let tiles = (m * n).div_ceil(STAGING_THREADS);
            ("spmm_narrow", Grid::new([blocks.min(tiles)], [STAGING_THREADS]).shared_bytes(problem.b_bytes()))
        }
        Plan::Strips { width, bands } => {
            let band_rows = m.div_ceil(bands).next_multiple_of(ROWS_OF_WARP);
            let grid =
                Grid::new([n.div_ceil(width), bands], [STAGING_THREADS]).shared_bytes(k * width * size_of::<T>());
            let arguments = (offsets, columns, a, b, c, a.len(), m, k, n, width, band_rows);
            // SAFETY: as below, and a strip fits in the shared memory and in a warp's registers.
            return unsafe { cx.launch(PTX, format_args!("spmm_strips_{}_{}", T::DTYPE, I::DTYPE), grid, arguments) };
        }
    };
    let arguments = (offsets, columns, a, b, c, a.len(), m, k, n);
    // SAFETY: the patterns give the three these sizes, and the kernel checks each offset and column against them.
    unsafe { cx.launch(PTX, format_args!("{kernel}_{}_{}", T::DTYPE, I::DTYPE), grid, arguments) }
}
