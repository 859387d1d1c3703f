//! The launches of `cuda/attention.cuh`, which explains bundles, teams, tiles and parts.

use opdock_sdk::bytemuck::NoUninit;
use opdock_sdk::cuda::ByValue;
use opdock_sdk::prelude::*;

use super::AttentionParams;
use crate::cuda::{PACK_BYTES, SECTOR_BYTES, room, strides};

static PTX: &[u8] = include_bytes!("../../cuda/paged_attention.ptx");
static STAGED_PTX: &[u8] = include_bytes!("../../cuda/staged_attention.ptx");
const THREADS: usize = 128;
const WARP: usize = 32;
/// Sequences are cut into parts until each multiprocessor has this many thread blocks.
const BLOCKS_PER_MULTIPROCESSOR: usize = 8;
const LEAST_TOKENS_IN_PART: usize = 256;
/// So that a part's results stay small beside its keys and values.
const LEAST_TOKENS_FOR_A_HEAD: usize = 32;
const MOST_PARTS: usize = 64;
/// How many tokens a team loads at once.
const BATCH: usize = 4;
/// The keys and values that a thread block stages at once. Several such blocks fit on a multiprocessor.
const STAGED_BYTES: usize = 32 << 10;
/// A head of this size that ends within a sector wastes under a tenth.
const WIDE_HEAD_BYTES: usize = 176;

#[derive(Clone, Copy, NoUninit)]
#[bytemuck(crate = "opdock_sdk::bytemuck")]
#[repr(C)]
struct Problem {
    q: [isize; 3],
    keys: [isize; 4],
    values: [isize; 4],
    table_stride: isize,
    table_width: usize,
    blocks: usize,
    block_size: usize,
    kv_heads: usize,
    /// The query heads of each KV head.
    group: usize,
    d: usize,
    staged: Staged,
}

/// What one thread block takes.
#[derive(Clone, Copy, NoUninit)]
#[bytemuck(crate = "opdock_sdk::bytemuck")]
#[repr(C)]
struct Staged {
    kv_heads: usize,
    /// Of each KV head.
    bundles: usize,
    tokens: usize,
    has_dense_pages: usize,
}

impl Staged {
    const NOTHING: Self = Self { kv_heads: 1, bundles: 1, tokens: 0, has_dense_pages: 0 };

    /// For a thread block with this many teams, and KV heads with this many bundles.
    fn new<T>(problem: &Problem, teams: usize, bundles: usize) -> Self {
        let Problem { keys, values, d, .. } = *problem;
        let is_step = |axis: usize, elements: usize| keys[axis] == elements as isize && values[axis] == keys[axis];
        let bundles = bundles.min(teams);
        let share_sectors = is_step(2, d) && !(d * size_of::<T>()).is_multiple_of(SECTOR_BYTES);
        let kv_heads = if share_sectors { problem.kv_heads.min(teams / bundles) } else { 1 };
        let batch = BATCH * teams / (kv_heads * bundles).next_power_of_two();
        let fitting = STAGED_BYTES / (2 * kv_heads * d * size_of::<T>());
        let tokens = (fitting.min(THREADS) / batch).max(1) * batch;
        let has_dense_pages = kv_heads == problem.kv_heads && is_step(1, kv_heads * d);
        Self { kv_heads, bundles, tokens, has_dense_pages: has_dense_pages.into() }
    }

    fn shared_bytes<T>(self, d: usize) -> usize {
        let of_token = self.kv_heads * d + PACK_BYTES / size_of::<T>();
        if self.tokens == 0 { 0 } else { 2 * room::<T>(self.tokens * of_token) }
    }
}

/// One of the kernels that `ATTEND` defines.
struct Variant {
    name: &'static str,
    columns_per_lane: usize,
    heads_per_bundle: usize,
    is_staged: bool,
}

impl Variant {
    fn choose<T>(problem: &Problem, starts: [*const T; 3]) -> Self {
        let lanes = PACK_BYTES / size_of::<T>();
        let mut steps = [&problem.q[..2], &problem.keys[..3], &problem.values[..3]].into_iter().flatten();
        let is_aligned = starts.iter().all(|start| start.addr().is_multiple_of(PACK_BYTES))
            && steps.all(|step| step.unsigned_abs().is_multiple_of(lanes))
            && problem.d.is_multiple_of(lanes);
        let head_bytes = problem.d * size_of::<T>();
        let wastes_little = head_bytes.is_multiple_of(SECTOR_BYTES) || head_bytes >= WIDE_HEAD_BYTES;
        let suits_packs = is_aligned && wastes_little && problem.d <= WARP * lanes;
        let (name, columns_per_lane, heads_per_bundle, is_staged) = match problem.group {
            1 if suits_packs => ("attend_one_head", lanes, 1, false),
            ..=4 if suits_packs => ("attend_four_heads", lanes, 4, false),
            ..=8 if suits_packs => ("attend_eight_heads", lanes, 8, false),
            _ if suits_packs => ("attend_many_heads", lanes, 8, true),
            _ if problem.d <= WARP * 8 => ("attend_spread", 8, 4, true),
            // The 576 columns of latent attention fit.
            _ if problem.d <= WARP * 18 => ("attend_wide", 18, 2, true),
            _ if is_aligned => ("attend_one_head", lanes, 1, false),
            _ => ("attend_unaligned", 1, 1, false),
        };
        Self { name, columns_per_lane, heads_per_bundle, is_staged }
    }
}

/// It cannot read the tables without waiting for the device, so a sequence with a bad length or block gets NaN.
#[expect(clippy::too_many_arguments, reason = "one for each of the op's")]
pub fn paged_attention<T: Float>(
    cx: &CudaContext,
    q: CudaIn<T, Rows>,
    key_cache: CudaIn<T, Rows>,
    value_cache: CudaIn<T, Rows>,
    block_tables: CudaIn<i32, Rows>,
    lengths: CudaIn<i32>,
    mut y: CudaOut<T>,
    p: &AttentionParams,
) -> Result<()> {
    if y.is_empty() {
        return Ok(());
    }
    let ([sequences, heads, d], [blocks, block_size, kv_heads, _]) = (q.dims(), key_cache.dims());
    let mut problem = Problem {
        q: strides(q),
        keys: strides(key_cache),
        values: strides(value_cache),
        table_stride: block_tables.stride(0),
        table_width: block_tables.width(),
        blocks,
        block_size,
        kv_heads,
        group: heads / kv_heads,
        d,
        staged: Staged::NOTHING,
    };
    let variant = Variant::choose(&problem, [q.as_ptr(), key_cache.as_ptr(), value_cache.as_ptr()]);
    // All teams' batches together must be no more tokens than a thread block can stage.
    let least_team = if variant.is_staged { BATCH } else { 1 };
    let team = d.div_ceil(variant.columns_per_lane).clamp(least_team, WARP).next_power_of_two();
    let tile_width = team * variant.columns_per_lane;
    let tiles = d.div_ceil(tile_width);
    let bundles = problem.group.div_ceil(variant.heads_per_bundle);
    if variant.is_staged {
        problem.staged = Staged::new::<T>(&problem, THREADS / team, bundles);
    }
    let staged = problem.staged;
    let shares = sequences * kv_heads.div_ceil(staged.kv_heads) * bundles.div_ceil(staged.bundles);

    // The lengths are on the device, so the number of parts goes by the longest that the tables allow.
    let wanted_parts = cx.multiprocessors()? * BLOCKS_PER_MULTIPROCESSOR / (shares * tiles);
    let longest = problem.table_width.saturating_mul(block_size);
    let least_tokens = LEAST_TOKENS_IN_PART.max(LEAST_TOKENS_FOR_A_HEAD * problem.group);
    let parts = wanted_parts.min(longest / least_tokens).clamp(1, MOST_PARTS);
    let elements = y.len();
    let mut sums = (parts > 1).then(|| cx.scratch::<f32>(elements * parts)).transpose()?;
    let mut scales = (parts > 1).then(|| cx.scratch::<[f32; 2]>(sequences * heads * parts * tiles)).transpose()?;

    let own_bundles = (staged.kv_heads * staged.bundles).next_power_of_two();
    let grid = Grid::new([shares, parts, tiles], [team, THREADS / team / own_bundles, own_bundles]);
    let arguments = (
        q,
        key_cache,
        value_cache,
        block_tables,
        lengths,
        y.reborrow(),
        sums.as_mut().map(|sums| sums.reborrow()),
        scales.as_mut().map(|scales| scales.reborrow()),
        ByValue(problem),
        p.scale as f32,
    );
    let module = if variant.is_staged { STAGED_PTX } else { PTX };
    let kernel = format_args!("{}_{}", variant.name, T::DTYPE);
    // SAFETY: `problem` describes these tensors, whose sizes the patterns tie together, and the variant suits their
    // alignment. The kernel checks each length and block. It writes `y`, or else the sums and scales of each part.
    unsafe { cx.launch(module, kernel, grid.shared_bytes(staged.shared_bytes::<T>(d)), arguments) }?;

    if parts == 1 {
        return Ok(());
    }
    let arguments = (sums, scales, lengths, y, elements, heads, parts, d, tile_width);
    // SAFETY: it reads those sums and scales and the lengths, and writes `y`.
    unsafe { cx.launch(PTX, format_args!("merge_parts_{}", T::DTYPE), Grid::covering(elements, THREADS), arguments) }
}
