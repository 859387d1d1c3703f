"""The kernels of the basic plugin that cut their work into tasks, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

SHAPE = (37, 101, 59)


def numbered(shape, first=0):
    return np.arange(first, first + np.prod(shape), dtype=np.int32).reshape(shape)


@pytest.mark.parametrize("axis", range(3))
def test_concat_of_strided_inputs_whose_pieces_straddle_tasks(basic, axis):
    a, b, c = (numbered(SHAPE, first) for first in (0, 1 << 20, 1 << 21))
    xs = [a, np.asfortranarray(b), c[::-1, :, ::-1], np.take(a, [3], axis)]
    assert_array_equal(basic.concat(xs, axis=axis), np.concatenate(xs, axis), strict=True)


@pytest.mark.parametrize("axis", range(3))
def test_split_of_a_transposed_input_whose_pieces_straddle_tasks(basic, axis):
    x = numbered((74, 101, 59)).transpose(0, 2, 1)
    sizes = [1, x.shape[axis] - 10, 0, 3, 2, 4]
    for part, expected in zip(
        basic.split(x, sizes=sizes, axis=axis), np.split(x, np.cumsum(sizes)[:-1], axis), strict=True
    ):
        assert_array_equal(part, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("width", [1, 3, 16, 150])
def test_index_add_at_any_width(basic, dtype, width):
    random = np.random.default_rng(0)
    x, src = (random.integers(-4, 5, (2, count, width)).astype(dtype) for count in (9, 30))
    index, expected = random.integers(8, size=30), x.copy()
    np.add.at(expected, (slice(None), index), src)
    assert_array_equal(basic.index_add(x, index, src, axis=1), expected, strict=True)
