"""The llm plugin against PyTorch's formulas in f64, on odd shapes, empty tensors, views with gaps, and bad input."""

import math

import pytest
import torch
import torch.nn.functional as F

import opdock

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
LAYOUTS = pytest.mark.parametrize("layout", ["contiguous", "gaps", "last axis strided"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def laid_out(tensor, layout):
    """The same values in a view of a larger tensor, whose other elements are 77."""
    if layout == "contiguous":
        return tensor.clone()
    larger = torch.full([2 * size + 1 for size in tensor.shape], 77, dtype=tensor.dtype)
    step = 1 if layout == "gaps" else 2
    return larger[tuple(slice(1, 1 + step * size, step) for size in tensor.shape)].copy_(tensor)


def assert_gaps_are_untouched(view):
    if view._base is not None:
        view.fill_(77)
        assert (view._base == 77).all()


def assert_rounded(actual, exact, dtype, noise=1e-6):
    """`actual` is `exact` rounded once, apart from the `noise` of sums in f32."""
    assert actual.dtype == dtype
    rtol = torch.finfo(dtype).eps / 2 + 1e-6
    torch.testing.assert_close(actual.double(), exact, rtol=rtol, atol=noise, equal_nan=True)


@DTYPES
@LAYOUTS
@pytest.mark.parametrize("shape", [(1,), (3, 15), (900, 5), (2, 3, 67), (70, 576), (0, 8), (4, 0)])
def test_add_rms_norm(llm, dtype, layout, shape):
    x, residual = (laid_out(torch.randn(shape).to(dtype), layout) for _ in range(2))
    weight, total = torch.randn(shape[-1]).to(dtype), residual + x
    assert llm.add_rms_norm(x, residual, weight, eps=1e-3) is None
    assert torch.equal(residual, total)
    assert_rounded(x, F.rms_norm(total.double(), weight.shape, weight.double(), 1e-3), dtype)
    assert_gaps_are_untouched(x)
    assert_gaps_are_untouched(residual)


def test_add_rms_norm_squares_in_f32(llm):
    x, residual = torch.full((2, 5000), 300, dtype=torch.float16), torch.zeros(2, 5000, dtype=torch.float16)
    llm.add_rms_norm(x, residual, torch.ones(5000, dtype=torch.float16))
    assert (x == 1).all()


def rotated(x, positions, cos_sin):
    """As `apply_rotary_pos_emb` in transformers' Llama."""
    x, half = x.double(), x.shape[-1] // 2
    rows = cos_sin.double()[positions, None]
    cos, sin = rows[..., :half].repeat(1, 1, 2), rows[..., half:].repeat(1, 1, 2)
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


@DTYPES
@LAYOUTS
@pytest.mark.parametrize(
    ("t", "hq", "hk", "d"),
    [(1, 1, 1, 2), (5, 9, 3, 64), (3, 2, 5, 38), (90, 4, 2, 128), (0, 2, 1, 8), (2, 3, 0, 8), (2, 2, 2, 0)],
)
def test_rotary(llm, dtype, layout, t, hq, hk, d):
    q, k, cos_sin = (laid_out(torch.randn(shape).to(dtype), layout) for shape in [(t, hq, d), (t, hk, d), (11, d)])
    positions = torch.randint(11, (t,))
    expected = [rotated(x, positions, cos_sin) for x in (q, k)]
    llm.rotary(q, k, positions, cos_sin)
    for x, exact in zip((q, k), expected, strict=True):
        assert_rounded(x, exact, dtype)
        assert_gaps_are_untouched(x)


@DTYPES
@LAYOUTS
@pytest.mark.parametrize(
    ("t", "cache_shape"),
    [(1, (1, 1, 1, 1)), (9, (4, 3, 2, 5)), (300, (20, 16, 4, 64)), (0, (2, 2, 2, 2)), (2, (2, 2, 0, 4))],
)
def test_write_cache_skips_negative_slots_and_the_last_token_of_a_slot_wins(llm, dtype, layout, t, cache_shape):
    blocks, block, *row = cache_shape
    caches = [laid_out(torch.randn(cache_shape).to(dtype), layout) for _ in range(2)]
    tokens = [laid_out(torch.randn(t, *row).to(dtype), layout) for _ in range(2)]
    slots, expected = torch.randint(-2 if t > 1 else 0, blocks * block, (t,)), [cache.clone() for cache in caches]
    for cache, rows in zip(expected, tokens, strict=True):
        for slot, values in zip(slots.tolist(), rows, strict=True):
            if slot >= 0:
                cache[divmod(slot, block)] = values
    llm.write_cache(*caches, *tokens, slots)
    for cache, wanted in zip(caches, expected, strict=True):
        assert torch.equal(cache, wanted)
        assert_gaps_are_untouched(cache)


def test_slices_of_a_fused_qkv_go_into_an_interleaved_cache(llm):
    qkv, cache, cos_sin, positions = (
        torch.randn(3, 15, 8),
        torch.zeros(2, 4, 2, 3, 8),
        torch.randn(4, 8),
        torch.arange(3),
    )
    expected = torch.cat([rotated(qkv[:, :12], positions, cos_sin), qkv[:, 12:]], 1)
    q, k, v = qkv.split([9, 3, 3], 1)
    llm.rotary(q, k, positions, cos_sin)
    llm.write_cache(cache[:, :, 0], cache[:, :, 1], k, v, positions + 4)
    assert_rounded(qkv, expected, torch.float32)
    assert torch.equal(cache[1, :3], torch.stack([k, v], 1))
    assert not cache[0].any()
    assert not cache[1, 3].any()


def paged(lengths, hq, hk, d, block, dtype=torch.float32):
    """Arguments for `paged_attention`. What no sequence uses is NaN in the caches, and out of range in the tables."""
    counts = [math.ceil(length / block) for length in lengths]
    order = torch.randperm(sum(counts) + 1, dtype=torch.int32).split([*counts, 1])
    caches = torch.full((2, sum(counts) + 1, block, hk, d), math.nan, dtype=dtype)
    tables = torch.full((len(lengths), max(counts, default=0) + 1), -1, dtype=torch.int32)
    for table, used, length in zip(tables, order, lengths, strict=False):
        table[: len(used)] = used
        tokens = torch.arange(length)
        caches[:, used[tokens // block], tokens % block] = torch.randn(2, length, hk, d).to(dtype)
    return [torch.randn(len(lengths), hq, d).to(dtype), *caches, tables, torch.tensor(lengths, dtype=torch.int32)]


def attended(q, key_cache, value_cache, tables, lengths, scale):
    y, block = torch.zeros(q.shape, dtype=torch.float64), key_cache.shape[1]
    for sequence, length in enumerate(lengths.tolist()):
        if length and y.numel():
            tokens = torch.arange(length)
            places = tables[sequence, tokens // block], tokens % block
            keys, values = (cache[places].double().transpose(0, 1) for cache in (key_cache, value_cache))
            query = q[sequence, :, None].double()
            y[sequence] = F.scaled_dot_product_attention(query, keys, values, scale=scale, enable_gqa=True)[:, 0]
    return y


@DTYPES
@pytest.mark.parametrize(
    ("lengths", "hq", "hk", "d", "block", "layout"),
    [
        ([1], 1, 1, 1, 1, "contiguous"),
        ([300, 0, 17, 128, 129], 9, 3, 64, 16, "contiguous"),
        ([131, 5], 8, 2, 40, 7, "gaps"),
        ([33], 2, 2, 80, 32, "gaps"),
        ([20, 260], 4, 2, 48, 200, "last axis strided"),
        ([19], 7, 1, 19, 3, "contiguous"),
        ([0, 0], 2, 1, 8, 4, "contiguous"),
        ([], 2, 1, 8, 4, "contiguous"),
        ([3], 0, 0, 8, 4, "contiguous"),
        ([3], 2, 1, 0, 4, "contiguous"),
    ],
)
def test_paged_attention(llm, dtype, lengths, hq, hk, d, block, layout):
    arguments = [laid_out(tensor, layout) for tensor in paged(lengths, hq, hk, d, block, dtype)]
    assert_rounded(llm.paged_attention(*arguments, scale=0.3), attended(*arguments, 0.3), dtype, noise=5e-6)


def test_a_sequence_gets_the_same_result_in_any_batch(llm):
    # They are too many for the kernel to take at once.
    q, keys, values, tables, lengths = paged([130, 0, 2] * 120, 2, 1, 4, 16)
    y = llm.paged_attention(q, keys, values, tables, lengths, scale=1)
    assert_rounded(y, attended(q, keys, values, tables, lengths, 1), torch.float32, noise=5e-6)
    assert torch.equal(y[-3:-2], llm.paged_attention(q[-3:-2], keys, values, tables[-3:-2], lengths[-3:-2], scale=1))


@pytest.mark.parametrize("key", [-math.inf, -1e4, 1e4, math.nan])
def test_extreme_scores_in_a_whole_segment(llm, key):
    q, keys, values, tables, lengths = paged([256], 1, 1, 1, 128)
    q, keys[tables[0, 0]] = torch.ones_like(q), key
    weights = keys[tables[0, :2]].flatten().double().softmax(0)
    expected = (weights @ values[tables[0, :2]].flatten().double()).view(1, 1, 1)
    assert_rounded(llm.paged_attention(q, keys, values, tables, lengths, scale=1), expected, torch.float32)


@DTYPES
@LAYOUTS
@pytest.mark.parametrize("scale", [1, 0.37])
def test_quantize_fp8_of_every_16_bit_value(llm, dtype, layout, scale):
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(-1, 64)
    x = bits.view(torch.float16 if dtype == torch.float16 else torch.bfloat16).to(dtype)
    scale = torch.tensor(scale, dtype=torch.float32)
    # A divisor with no axes would be turned into a factor.
    expected = (x.float() / scale.expand(x.shape).contiguous()).clamp(-448, 448).to(torch.float8_e4m3fn)
    q = llm.quantize_fp8(laid_out(x, layout), scale)
    assert q.dtype == torch.float8_e4m3fn
    torch.testing.assert_close(q.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(), (1,), (3, 17), (0, 4), (4, 0)])
@pytest.mark.parametrize("layout", ["contiguous", "gaps"])
def test_quantize_fp8_of_odd_shapes(llm, shape, layout):
    x = torch.randn(shape)
    q = llm.quantize_fp8(laid_out(x, layout), torch.tensor(0.5))
    assert torch.equal(q.float(), (2 * x).to(torch.float8_e4m3fn).float())


def dequantized(weight, scales):
    nibbles = torch.stack([weight & 0xF, weight >> 4], -1).flatten(1)
    return (nibbles.double() - 8) * scales.double().repeat_interleave(32, 1)


@DTYPES
@pytest.mark.parametrize(
    ("m", "n", "k", "layout"),
    [
        (1, 1, 32, "contiguous"),
        (1, 37, 576, "gaps"),
        (1, 300, 512, "contiguous"),
        (1, 17, 224, "last axis strided"),
        (1, 17, 352, "contiguous"),
        (2, 16, 128, "contiguous"),
        (4, 35, 1696, "gaps"),
        (9, 3, 96, "last axis strided"),
        (2, 19, 544, "gaps"),
        (17, 40, 288, "contiguous"),
        (0, 3, 32, "contiguous"),
        (3, 0, 32, "contiguous"),
        (2, 3, 0, "contiguous"),
    ],
)
def test_matmul_int4(llm, dtype, m, n, k, layout):
    x, scales = torch.randn(m, k).to(dtype), (torch.randn(n, k // 32) / 100).to(dtype)
    weight = torch.randint(256, (n, k // 2), dtype=torch.uint8)
    y = llm.matmul_int4(*(laid_out(tensor, layout) for tensor in (x, weight, scales)))
    assert_rounded(y, x.double() @ dequantized(weight, scales).T, dtype, noise=5e-6)


@pytest.mark.parametrize("m", [1, 2])
def test_weights_of_zero_give_zero_and_infinity_keeps_its_sign(llm, m):
    x, scales = torch.randn(m, 32) * 1e30, torch.ones(2, 1)
    assert not llm.matmul_int4(x, torch.full((2, 16), 0x88, dtype=torch.uint8), scales).any()
    x[:, 0] = math.inf
    weight = torch.tensor([[0x89], [0x87]], dtype=torch.uint8).expand(2, 16)
    assert llm.matmul_int4(x, weight, scales).tolist() == [[math.inf, -math.inf]] * m


def test_results_do_not_depend_on_the_number_of_threads(llm):
    attention = paged([700], 8, 2, 32, 16)
    x, weight, scales = torch.randn(4, 256), torch.randint(256, (600, 128), dtype=torch.uint8), torch.randn(600, 8)
    before, results = opdock.get_num_threads(), []
    try:
        for threads in (1, 3):
            opdock.set_num_threads(threads)
            products = [llm.matmul_int4(rows, weight, scales) for rows in (x, x[:1])]
            results.append([llm.paged_attention(*attention, scale=0.2), *products])
    finally:
        opdock.set_num_threads(before)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("position", [-1, 4, 1 << 62])
def test_a_bad_position_is_refused_with_nothing_written(llm, position):
    q, k = torch.ones(2, 2, 4), torch.ones(2, 1, 4)
    with pytest.raises(ValueError, match=f"`positions`.*{position}"):
        llm.rotary(q, k, torch.tensor([0, position]), torch.zeros(4, 4))
    assert q.all()
    assert k.all()


@pytest.mark.parametrize(("blocks", "slots"), [(2, [0, 6]), (2, [0, 1 << 62]), (0, [-1, 0])])
def test_a_bad_slot_is_refused_with_nothing_written(llm, blocks, slots):
    caches, tokens = torch.zeros(2, blocks, 3, 1, 4), torch.ones(2, 2, 1, 4)
    with pytest.raises(ValueError, match=f"`slots`.*{slots[1]}"):
        llm.write_cache(*caches, *tokens, torch.tensor(slots))
    assert not caches.any()


@pytest.mark.parametrize(
    ("table", "length", "argument"),
    [([0, 3], 5, "block_tables"), ([-1, 0], 1, "block_tables"), ([0, 1], 9, "lengths"), ([0, 1], -1, "lengths")],
)
def test_a_bad_block_or_length_is_refused_with_nothing_written(llm, table, length, argument):
    tables, lengths = torch.tensor([[0, 1], table], dtype=torch.int32), torch.tensor([8, length], dtype=torch.int32)
    q, cache, y = torch.ones(2, 1, 4), torch.ones(3, 4, 1, 4), torch.zeros(2, 1, 4)
    with pytest.raises(ValueError, match=f"`{argument}`") as caught:
        llm.paged_attention(q, cache, cache, tables, lengths, scale=1, out=y)
    assert "sequence 1" in str(caught.value)
    assert not y.any()


def test_sizes_that_do_not_divide_are_refused(llm):
    with pytest.raises(ValueError, match="`q` have 3 elements"):
        llm.rotary(torch.ones(1, 1, 3), torch.ones(1, 1, 3), torch.tensor([0]), torch.ones(1, 3))
    for hk in (2, 0):
        with pytest.raises(ValueError, match=f"`q` has 3 heads, which is not a multiple of the {hk}"):
            llm.paged_attention(*paged([1], 3, hk, 4, 4), scale=1)
    for k, argument in [(33, "weight"), (48, "scales")]:
        with pytest.raises(ValueError, match=f"`{argument}`"):
            llm.matmul_int4(torch.ones(1, k), torch.ones(2, k // 2, dtype=torch.uint8), torch.ones(2, k // 32))


def test_a_mutated_input_that_is_broadcast_or_overlaps_another_is_refused(llm, refused):
    x, weight = torch.ones(3, 4), torch.ones(4)
    with refused(ValueError, "residual"):
        llm.add_rms_norm(x, torch.ones(4).expand(3, 4), weight)
    for arguments in [(x, x, weight), (x[:2], x[1:], weight), (x, x.clone(), x[0])]:
        with pytest.raises(ValueError, match="overlap"):
            llm.add_rms_norm(*arguments)
    assert (x == 1).all()
