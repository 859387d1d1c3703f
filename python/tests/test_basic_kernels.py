"""The kernels of the basic plugin that cut their work into tasks, against NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

SHAPE = (37, 101, 59)


def numbered(shape, first=0):
    return np.arange(first, first + np.prod(shape), dtype=np.int32).reshape(shape)


def layouts(x):
    """Views of a tensor of three axes: long and short runs, transposes, steps, reversals and broadcasts."""
    yield from (x[:, :, :width] for width in (1, 2, 3, 5, 9, 17, 33, 50))
    yield from (x[:, :rows] for rows in (2, 3, 100))
    yield from (x.transpose(order) for order in itertools.permutations(range(3)))
    yield from (x[:, :3].transpose(0, 2, 1), x[:, :, :2].transpose(0, 2, 1))
    yield from (x[::2, ::3, ::2], x[::-1, :, ::-1], np.broadcast_to(x[:, :1], x.shape))
    yield from (x.reshape(-1)[:210_000].reshape(-1, rows).T for rows in (3, 42))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_add_one_reads_any_layout(basic, dtype):
    for x in layouts(numbered(SHAPE).astype(dtype)):
        assert_array_equal(basic.add_one(x), x + dtype(1), strict=True)


def test_axpb_takes_two_inputs_that_lie_differently(basic):
    for x in layouts(numbered(SHAPE).astype(np.float32)):
        before, z = x.copy(), np.asfortranarray(x * 3)
        assert_array_equal(basic.axpb(x, z, alpha=2.0), 5 * before, strict=True)
        assert_array_equal(basic.axpb(z, x, alpha=2.0), 7 * before, strict=True)
        assert_array_equal(x, before)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.complex128])
def test_split_and_concat_of_any_layout(basic, dtype):
    for x in layouts((numbered(SHAPE) % 251).astype(dtype)):
        for axis in (0, -1):
            cut = x.shape[axis] // 2
            parts = np.split(x, [cut], axis)
            for part, expected in zip(basic.split(x, sizes=[cut, x.shape[axis] - cut], axis=axis), parts, strict=True):
                assert_array_equal(part, expected, strict=True)
            assert_array_equal(basic.concat(parts, axis=axis), x, strict=True)


@pytest.mark.parametrize(
    ("height", "depth", "width"),
    [(300, 270, 5), (5, 270, 1100), (70, 33, 70), (3, 270, 1101), (1101, 270, 1), (1, 9001, 6), (1, 5, 1)],
)
def test_matmul_scale_of_any_layout_and_thin_shapes(basic, height, depth, width):
    a, b = ((numbered(shape) % 7 - 3).astype(np.float32) for shape in [(height, 2 * depth), (width, depth)])
    for left, right in [(a[:, :depth], b.T), (a[::-1, ::2], b.T.copy()), (np.broadcast_to(b[0], (height, depth)), b.T)]:
        assert_array_equal(basic.matmul_scale(left, right, scale=0.5), 0.5 * (left @ right), strict=True)


@pytest.mark.parametrize("axis", range(3))
def test_concat_of_strided_inputs_whose_pieces_straddle_tasks(basic, axis):
    a, b, c = (numbered(SHAPE, first) for first in (0, 1 << 20, 1 << 21))
    xs = [a, np.asfortranarray(b), c[::-1, :, ::-1], np.take(a, [3], axis)]
    for inputs in (xs, [np.ascontiguousarray(x) for x in xs]):
        assert_array_equal(basic.concat(inputs, axis=axis), np.concatenate(xs, axis), strict=True)


@pytest.mark.parametrize("axis", range(3))
def test_split_of_a_transposed_input_whose_pieces_straddle_tasks(basic, axis):
    x = numbered((74, 101, 59)).transpose(0, 2, 1)
    sizes = [1, x.shape[axis] - 10, 0, 3, 2, 4]
    for part, expected in zip(
        basic.split(x, sizes=sizes, axis=axis), np.split(x, np.cumsum(sizes)[:-1], axis), strict=True
    ):
        assert_array_equal(part, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("width", [1, 3, 16, 130])
@pytest.mark.parametrize(("matrices", "rows", "indices"), [(2, 9, 30), (3000, 3, 2), (2, 900, 5), (1, 500, 33_000)])
def test_index_add_at_any_width(basic, dtype, width, matrices, rows, indices):
    random = np.random.default_rng(0)
    x, src = (random.integers(-4, 5, (matrices, count, width)).astype(dtype) for count in (rows, indices))
    index, expected = random.integers(rows - 1, size=indices), x.astype(np.float32)
    np.add.at(expected, (slice(None), index), src.astype(np.float32))
    assert_array_equal(basic.index_add(x, index, src, axis=1), expected.astype(dtype), strict=True)


@pytest.mark.parametrize("scale", [0.1, 3e-5, 7.3, 2e-38, 3e38])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_quantize_rounds_as_a_division_does_even_beside_a_tie(basic, scale):
    ties = ((np.arange(-300, 300) + 0.5) * np.float32(scale)).astype(np.float32)
    near = (ties.view(np.int32) + np.arange(-20, 21, dtype=np.int32)[:, None] ** 3).view(np.float32)
    extremes = np.float32([np.inf, np.nan, 3e38, 1e7 * scale, 2e7 * scale, 1e12 * scale, 1e-45])
    x = np.concatenate([near.ravel(), extremes, -extremes])
    expected = np.clip(np.nan_to_num(np.rint(x / np.float32(scale)), nan=0) + 131, 0, 255).astype(np.uint8)
    assert_array_equal(basic.quantize(x, scale=scale, zero_point=131).array, expected, strict=True)


def test_index_add_leaves_the_bits_of_other_rows(basic):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    y = basic.index_add(x, np.zeros(1 << 14, np.int64), np.full(1 << 14, 0.25, np.float16))
    assert y[0] == 4096
    assert_array_equal(y.view(np.uint16)[1:], x.view(np.uint16)[1:])
