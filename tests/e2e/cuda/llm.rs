//! The kernels of `llm`, against their formulas in f64.

use std::fmt;

use opdock_host::{BoundOp, DType, F8E4M3, InputMut, Tensor, bf16, f16};
use opdock_tests::bind;

use super::placed::{DTYPES, Placed, assert_close, widened};
use super::{assert_ran, hooks, is_emulated, noise, on_cuda, on_gpu, values, with_multiprocessors};

/// How the rows of a case's tensors lie.
#[derive(Clone, Copy, Debug)]
enum Rows {
    Contiguous,
    /// With gaps of whole packs after every axis, as in a slice of a fused tensor.
    Spaced,
    /// With odd gaps, so that no pack can be used.
    Misaligned,
    /// With gaps, and the first axis backwards.
    Reversed,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    dtype: DType,
    tolerance: f64,
    rows: Rows,
}

impl Case {
    fn all() -> impl Iterator<Item = Self> {
        let layouts = [Rows::Contiguous, Rows::Spaced, Rows::Misaligned, Rows::Reversed];
        DTYPES.into_iter().flat_map(move |(dtype, tolerance)| layouts.map(|rows| Self { dtype, tolerance, rows }))
    }

    /// Tensors that get different `gaps` get different strides, so that a kernel cannot mix those up unseen.
    fn place(self, shape: &[usize], data: &[f64], gaps: usize) -> Placed {
        let gap = match self.rows {
            _ if data.is_empty() => 0,
            Rows::Contiguous => 0,
            Rows::Misaligned => 2 * gaps - 1,
            Rows::Spaced | Rows::Reversed => 8 * gaps,
        };
        let (mut strides, mut offset) = (vec![1; shape.len()], gap);
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis] as isize + gap as isize;
        }
        if matches!(self.rows, Rows::Reversed) && shape.len() > 1 && !data.is_empty() {
            offset += (shape[0] - 1) * strides[0] as usize;
            strides[0] = -strides[0];
        }
        Placed::with_strides(self.dtype, shape, data, strides, offset)
    }

    #[track_caller]
    fn assert_close(self, actual: &[f64], expected: &[f64], sizes: impl fmt::Debug) {
        assert_close(actual, expected, self.tolerance, format_args!("{self:?} of {sizes:?}"));
    }
}

/// Calls `op`, and asserts that the host gave the kernel each tensor where it lies.
#[track_caller]
fn call_in_place(op: &BoundOp, inputs: &mut [InputMut<'_>]) -> Vec<Tensor> {
    let launches = || is_emulated().then(hooks::take_calls).and_then(|mut calls| calls.remove("cuLaunchKernel"));
    launches();
    let outputs = op.call_mut(inputs).unwrap().into_vec();
    // Only attention has a second kernel.
    assert!(launches().unwrap_or(0) <= 1 + usize::from(op.schema().name == "paged_attention"), "{op:?} copied");
    outputs
}

fn check_add_rms_norm(op: &BoundOp, case: Case, shape: &[usize]) {
    let (count, d) = (shape.iter().product(), shape[shape.len() - 1]);
    let (x, residual, weight) = (noise(count, 1), noise(count, 2), noise(d, 3));
    let sum: Vec<_> = x.iter().zip(&residual).map(|(x, residual)| x + residual).collect();
    let mut normed = Vec::new();
    for row in sum.chunks(d.max(1)) {
        let rms = (row.iter().map(|value| value * value).sum::<f64>() / d as f64 + 0.25).sqrt();
        normed.extend(row.iter().zip(&weight).map(|(value, weight)| value / rms * weight));
    }

    let (mut x, mut residual) = (case.place(shape, &x, 1), case.place(shape, &residual, 2));
    let weight = case.place(&[d], &weight, 3);
    call_in_place(op, &mut [x.view_mut().mutated(), residual.view_mut().mutated(), weight.view().input().into()]);
    assert_eq!(residual.read(), sum, "{case:?} of {shape:?}");
    case.assert_close(&x.read(), &normed, shape);
}

#[test]
fn add_rms_norm() {
    // One row, rows within a warp, over several, odd, too long for a block, with several leading axes, and none.
    let shapes: [&[usize]; 9] =
        [&[1], &[67, 3], &[19, 40], &[3, 576], &[2, 1031], &[2, 24_000], &[2, 3, 2, 16], &[0, 8], &[3, 0]];
    on_cuda(|| {
        let op = bind("llm::add_rms_norm", [("eps", 0.25.into())]);
        for (case, shape) in Case::all().flat_map(|case| shapes.map(|shape| (case, shape))) {
            check_add_rms_norm(&op, case, shape);
        }
    });
}

#[test]
fn add_rms_norm_in_rounds_and_with_no_crew() {
    with_multiprocessors(2, || {
        let op = bind("llm::add_rms_norm", [("eps", 0.25.into())]);
        for case in Case::all().filter(|case| case.dtype == DType::F32) {
            check_add_rms_norm(&op, case, &[5, 12_000]);
            check_add_rms_norm(&op, case, &[1, 24_000]);
            assert_ran(&["add_rms_norm_crews", "add_rms_norm_f32"]);
        }
    });
}

#[test]
fn add_rms_norm_normalizes_the_residual_as_it_is_stored() {
    on_cuda(|| {
        // In bf16, 256 + 1 rounds to 256. With this eps the divisor is 2^16, so 257 would give 182 / 256.
        let place = |data: &[f64]| Placed::new(DType::BF16, &[2], data, 0);
        let (mut x, mut residual, weight) = (place(&[1.0, 0.0]), place(&[256.0, 0.0]), place(&[181.0, 1.0]));
        let op = bind("llm::add_rms_norm", [("eps", (2f64.powi(32) - 2f64.powi(15)).into())]);
        call_in_place(&op, &mut [x.view_mut().mutated(), residual.view_mut().mutated(), weight.view().input().into()]);
        assert_eq!([residual.read(), x.read()], [[256.0, 0.0], [181.0 / 256.0, 0.0]]);
    });
}

/// Leaves a token alone if `cos_sin` has no row for it.
fn rotated(x: &[f64], heads: usize, d: usize, positions: &[i64], cos_sin: &[f64]) -> Vec<f64> {
    let mut y = x.to_vec();
    for (head, row) in y.chunks_mut(d).enumerate() {
        let angles = usize::try_from(positions[head / heads]).ok().and_then(|at| cos_sin.chunks(d).nth(at));
        let Some((cos, sin)) = angles.map(|angles| angles.split_at(d / 2)) else { continue };
        for i in 0..d / 2 {
            let (a, b) = (row[i], row[i + d / 2]);
            row[i] = a * cos[i] - b * sin[i];
            row[i + d / 2] = b * cos[i] + a * sin[i];
        }
    }
    y
}

#[test]
fn rotary_leaves_a_token_with_a_bad_position_alone() {
    let positions = [4, 0, 5, -1, 4, i64::MIN, (1 << 32) + 1, 2];
    // Tokens, query heads, key heads and their width.
    let sizes = [[8, 9, 3, 64], [8, 1, 1, 2], [2, 40, 8, 128], [3, 2, 0, 24], [2, 1, 1, 4400], [0, 2, 1, 16]];
    on_cuda(|| {
        let op = bind("llm::rotary", []);
        for (case, sizes @ [t, hq, hk, d]) in Case::all().flat_map(|case| sizes.map(|sizes| (case, sizes))) {
            let (q, k, cos_sin, positions) =
                (noise(t * hq * d, 1), noise(t * hk * d, 2), noise(5 * d, 3), &positions[..t]);
            let expected = [rotated(&q, hq, d, positions, &cos_sin), rotated(&k, hk, d, positions, &cos_sin)];

            let (mut q, mut k) = (case.place(&[t, hq, d], &q, 1), case.place(&[t, hk, d], &k, 2));
            let (positions, cos_sin) = (on_gpu(&[t], positions), case.place(&[5, d], &cos_sin, 3));
            call_in_place(
                &op,
                &mut [
                    q.view_mut().mutated(),
                    k.view_mut().mutated(),
                    positions.input().into(),
                    cos_sin.view().input().into(),
                ],
            );
            case.assert_close(&q.read(), &expected[0], sizes);
            case.assert_close(&k.read(), &expected[1], sizes);
        }
    });
}

/// Writes tokens into caches of three blocks of four slots. It gives each cache before and after, and the tokens.
fn write_cache(case: Case, slots: &[i64], [heads, d]: [usize; 2]) -> [[Vec<f64>; 3]; 2] {
    let (cache_shape, token_shape) = ([3, 4, heads, d], [slots.len(), heads, d]);
    let [old_keys, old_values] = [1, 2].map(|seed| noise(12 * heads * d, seed));
    let [keys, values] = [3, 4].map(|seed| noise(slots.len() * heads * d, seed));
    let (mut key_cache, mut value_cache) =
        (case.place(&cache_shape, &old_keys, 1), case.place(&cache_shape, &old_values, 2));
    call_in_place(
        &bind("llm::write_cache", []),
        &mut [
            key_cache.view_mut().mutated(),
            value_cache.view_mut().mutated(),
            case.place(&token_shape, &keys, 3).view().input().into(),
            case.place(&token_shape, &values, 4).view().input().into(),
            on_gpu(&[slots.len()], slots).input().into(),
        ],
    );
    [[old_keys, key_cache.read(), keys], [old_values, value_cache.read(), values]]
}

#[test]
fn write_cache_skips_a_slot_out_of_range() {
    let slots = [11, -1, 0, 12, 5, i64::MAX, (1 << 32) + 2, 7];
    on_cuda(|| {
        for case in Case::all() {
            for (tokens, sizes @ [heads, d]) in [(8, [3, 64]), (8, [1, 1]), (3, [40, 128]), (1, [2, 2100]), (0, [2, 8])]
            {
                for [mut expected, written, new] in write_cache(case, &slots[..tokens], sizes) {
                    for (slot, token) in
                        slots.iter().zip(new.chunks(heads * d)).filter(|(slot, _)| (0..12).contains(*slot))
                    {
                        expected[*slot as usize * heads * d..][..heads * d].copy_from_slice(token);
                    }
                    assert!(written == expected, "{case:?} of {sizes:?}");
                }
            }
        }
    });
}

#[test]
fn each_element_of_a_repeated_slot_comes_from_one_of_its_tokens() {
    on_cuda(|| {
        for [old, written, new] in Case::all().flat_map(|case| write_cache(case, &[0, 0], [2, 16])) {
            assert!((0..32).all(|at| [new[at], new[32 + at]].contains(&written[at])));
            assert_eq!(written[32..], old[32..]);
        }
    });
}

#[derive(Clone, Copy, Debug)]
struct Attention {
    query_heads: usize,
    kv_heads: usize,
    d: usize,
    block: usize,
    /// The width of the tables.
    pages: usize,
}

impl Attention {
    const BLOCKS: usize = 5;
    const SCALE: f64 = 1.0 / 64.0;

    /// Blocks in a shuffled order. What a sequence does not reach is out of range, and must not be followed.
    fn tables(self, lengths: &[i32]) -> Vec<i32> {
        let entry = |sequence: usize, page: usize| match (page * self.block) as i32 {
            start if start < lengths[sequence] => ((page * 3 + sequence) % Self::BLOCKS) as i32,
            _ => i32::MAX,
        };
        (0..lengths.len() * self.pages).map(|at| entry(at / self.pages, at % self.pages)).collect()
    }

    /// The rows of a cache that a sequence attends to, or `None` if one is out of range.
    fn slots(self, table: &[i32], length: i32) -> Option<Vec<usize>> {
        let slot = |token: usize| {
            let block = usize::try_from(*table.get(token / self.block)?).ok().filter(|&block| block < Self::BLOCKS)?;
            Some(block * self.block + token % self.block)
        };
        (0..usize::try_from(length).ok()?).map(slot).collect()
    }

    fn expected(self, [q, keys, values]: [&[f64]; 3], tables: &[i32], lengths: &[i32]) -> Vec<f64> {
        let Self { query_heads, kv_heads, d, pages, .. } = self;
        let mut y = Vec::new();
        for (row, query) in q.chunks(d).enumerate() {
            let (sequence, kv_head) = (row / query_heads, row % query_heads / (query_heads / kv_heads));
            let Some(slots) = self.slots(&tables[sequence * pages..][..pages], lengths[sequence]) else {
                y.extend(vec![f64::NAN; d]);
                continue;
            };
            let starts: Vec<_> = slots.iter().map(|slot| (slot * kv_heads + kv_head) * d).collect();
            let score =
                |&start: &usize| query.iter().zip(&keys[start..]).map(|(q, k)| q * k).sum::<f64>() * Self::SCALE;
            let weights: Vec<_> = starts.iter().map(score).map(f64::exp).collect();
            let total: f64 = weights.iter().sum();
            let column =
                |i| starts.iter().zip(&weights).map(|(start, weight)| weight / total * values[start + i]).sum::<f64>();
            y.extend((0..d).map(column));
        }
        y
    }

    #[track_caller]
    fn check(self, case: Case, tables: &[i32], lengths: &[i32]) {
        let (q_shape, cache_shape) =
            ([lengths.len(), self.query_heads, self.d], [Self::BLOCKS, self.block, self.kv_heads, self.d]);
        let q = noise(q_shape.iter().product(), 1);
        let [keys, values] = [2, 3].map(|seed| noise(cache_shape.iter().product(), seed));
        // The tables are a slice of wider ones, as a server's are.
        let wide_tables: Vec<_> =
            tables.chunks(self.pages).flat_map(|table| table.iter().copied().chain([-7])).collect();
        let wide_tables = on_gpu(&[wide_tables.len()], &wide_tables);
        let y = call_in_place(
            &bind("llm::paged_attention", [("scale", Self::SCALE.into())]),
            &mut [
                case.place(&q_shape, &q, 1).view().input().into(),
                case.place(&cache_shape, &keys, 2).view().input().into(),
                case.place(&cache_shape, &values, 3).view().input().into(),
                wide_tables
                    .strided(&[lengths.len(), self.pages], &[self.pages as isize + 1, 1], 0)
                    .unwrap()
                    .input()
                    .into(),
                on_gpu(&[lengths.len()], lengths).input().into(),
            ],
        );
        case.assert_close(&widened(&y[0]), &self.expected([&q, &keys, &values], tables, lengths), self);
    }
}

#[test]
fn paged_attention_of_each_group_and_width() {
    on_cuda(|| {
        for case in Case::all() {
            for (query_heads, kv_heads, d) in
                [(6, 2, 64), (2, 2, 80), (5, 1, 8), (1, 1, 1), (3, 1, 264), (3, 1, 576), (2, 1, 584)]
            {
                let attention = Attention { query_heads, kv_heads, d, block: 7, pages: 6 };
                let lengths = if d > 100 { &[9][..] } else { &[42, 0, 1, 15] };
                attention.check(case, &attention.tables(lengths), lengths);
            }
            Attention { query_heads: 2, kv_heads: 1, d: 8, block: 4, pages: 1 }.check(case, &[], &[]);
        }
    });
}

#[test]
fn paged_attention_stages_large_groups_and_heads_that_share_sectors() {
    on_cuda(|| {
        // The last two have more bundles than a thread block takes.
        for (query_heads, kv_heads, d) in [(20, 2, 64), (15, 3, 38), (1, 1, 38), (9, 9, 130), (18, 1, 255)] {
            let attention = Attention { query_heads, kv_heads, d, block: 7, pages: 20 };
            let lengths = if d > 100 { &[19][..] } else { &[139, 0, 3] };
            for case in Case::all().filter(|case| case.dtype != DType::F16) {
                attention.check(case, &attention.tables(lengths), lengths);
            }
            assert_ran(&[if d == 64 { "attend_many_heads" } else { "attend_spread" }]);
        }
    });
}

#[test]
fn paged_attention_cuts_a_few_long_sequences_into_parts() {
    on_cuda(|| {
        let (attention, lengths) =
            (Attention { query_heads: 2, kv_heads: 1, d: 16, block: 16, pages: 64 }, [1001, 2, 0]);
        Case::all().for_each(|case| attention.check(case, &attention.tables(&lengths), &lengths));
        // Each tile of a wide head has its own maximum and total.
        let wide = Attention { d: 584, pages: 32, ..attention };
        Case::all().take(1).for_each(|case| wide.check(case, &wide.tables(&[70]), &[70]));
    });
}

#[test]
fn paged_attention_gives_nan_for_a_sequence_with_a_bad_length_or_block() {
    on_cuda(|| {
        // The wider tables are cut into parts.
        for pages in [3, 40] {
            let attention = Attention { query_heads: 2, kv_heads: 1, d: 8, block: 16, pages };
            let lengths = [40, 40, 40, 16 * pages as i32 + 1, -1, i32::MAX];
            let mut tables = attention.tables(&lengths);
            tables[pages + 2] = Attention::BLOCKS as i32;
            tables[2 * pages] = -1;
            let is_good = |at: usize| attention.slots(&tables[at * pages..][..pages], lengths[at]).is_some();
            assert!(is_good(0) && !(1..6).any(is_good));
            Case::all().for_each(|case| attention.check(case, &tables, &lengths));
        }
    });
}

/// The code of the nearest f8e4m3, by a search among all of them. A tie goes to the even code.
fn nearest_f8e4m3(x: f32) -> u8 {
    let value = |code: u8| match (code >> 3, f64::from(code & 7)) {
        (0, fraction) => fraction / 512.0,
        (exponent, fraction) => (8.0 + fraction) * f64::from(1u32 << exponent) / 1024.0,
    };
    let magnitude = f64::from(x.abs());
    let (mut below, mut above) = (0, 126);
    while above - below > 1 {
        let middle = (below + above) / 2;
        if value(middle) <= magnitude { below = middle } else { above = middle }
    }
    let halfway = (value(below) + value(above)) / 2.0;
    let code = if magnitude < halfway || magnitude == halfway && below % 2 == 0 { below } else { above };
    if x.is_nan() { 0x7f } else { code | u8::from(x.is_sign_negative()) << 7 }
}

#[track_caller]
fn check_quantized(x: InputMut<'_>, widened: &[f32], scale: f32) {
    let q = call_in_place(&bind("llm::quantize_fp8", []), &mut [x, on_gpu(&[], &[scale]).input().into()]);
    let codes = values::<F8E4M3>(&q[0]).into_iter().map(F8E4M3::to_bits);
    assert_eq!(codes.len(), widened.len());
    for (code, x) in codes.zip(widened) {
        // The sign of a NaN is the division's to choose.
        assert_eq!(if code == 0xff { 0x7f } else { code }, nearest_f8e4m3(x / scale), "{x} / {scale}");
    }
}

#[test]
fn quantize_fp8_of_every_16_bit_float_and_of_its_neighbours_in_f32() {
    on_cuda(|| {
        let halves: Vec<_> = (0..=u16::MAX).map(f16::from_bits).collect();
        let brains: Vec<_> = (0..=u16::MAX).map(bf16::from_bits).collect();
        let of_halves: Vec<_> = halves.iter().map(|x| x.to_f32()).collect();
        let of_brains: Vec<_> = brains.iter().map(|x| x.to_f32()).collect();
        // Every tie is a bf16.
        let singles: Vec<_> = of_brains.iter().flat_map(|x| [x.next_down(), *x, x.next_up()]).collect();
        check_quantized(on_gpu(&[halves.len()], &halves).input().into(), &of_halves, 3.0);
        check_quantized(on_gpu(&[brains.len()], &brains).input().into(), &of_brains, 0.5);
        check_quantized(on_gpu(&[singles.len()], &singles).input().into(), &singles, 1.0);
    });
}

#[test]
fn quantize_fp8_of_rows() {
    let shapes: [&[usize]; 7] = [&[], &[37], &[70, 3], &[5, 20], &[2, 3, 2, 16], &[2, 2500], &[0, 8]];
    on_cuda(|| {
        for (case, shape) in Case::all().flat_map(|case| shapes.map(|shape| (case, shape))) {
            let x = noise(shape.iter().product(), 1);
            let singles: Vec<_> = x.iter().map(|&x| x as f32).collect();
            check_quantized(case.place(shape, &x, 1).view().input().into(), &singles, 0.007);
        }
    });
}
