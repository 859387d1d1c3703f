"""The sparse plugin against dense NumPy. Values are small integers, so every sum is exact."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

TYPES = [(np.float32, np.int32), (np.float32, np.int64), (np.float64, np.int32), (np.float64, np.int64)]
SIZES = [((0, 3), 0), ((3, 0), 0), ((4, 5), 0), ((1, 1), 3), ((9, 7), 40), ((700, 300), 30_000)]
FORMS = ["tidy csr", "messy csr", "tidy coo", "messy coo"]


def integers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def matrix(form, shape, count, dtype=np.float32, index=np.int32, seed=1):
    """A messy matrix has its entries out of order and repeated. Early rows are crowded, and some are empty."""
    random = np.random.default_rng(seed)
    rows = (random.random(count) ** 4 * shape[0]).astype(index) // 2 * 2
    columns = (random.random(count) * shape[1]).astype(index)
    coo = sp.coo_array((integers(count, dtype, seed), (rows, columns)), shape)
    if form == "dense":
        return coo.toarray()
    if form == "messy csr":
        order = np.argsort(rows, kind="stable")
        offsets = np.searchsorted(rows[order], np.arange(shape[0] + 1)).astype(index)
        return sp.csr_array((coo.data[order], columns[order], offsets), shape)
    return coo if form == "messy coo" else coo.tocsr().asformat(form[-3:])


def dense(x):
    return x.toarray() if sp.issparse(x) else x


def positions(x):
    coo = x.tocoo()
    return list(zip(coo.row.tolist(), coo.col.tolist(), strict=True))


def each_matrix(form):
    for (shape, count), types in itertools.product(SIZES, TYPES):
        yield matrix(form, shape, count, *types)


@pytest.mark.parametrize("form", [*FORMS, "dense"])
def test_conversions_sort_and_sum(sparse, form):
    for x in each_matrix(form):
        assert_array_equal(sparse.to_dense(x), dense(x), strict=True)
        for format in ["csr", "coo"]:
            y = sparse[f"to_{format}"](x)
            assert y.format == format
            assert positions(y) == sorted(set(positions(sp.coo_array(x))))
            assert_array_equal(y.toarray(), dense(x), strict=True)


@pytest.mark.parametrize("form", FORMS)
def test_a_matrix_that_several_tasks_share(sparse, form):
    x, other = (matrix(form, (150_000, 3000), 200_000, seed=seed) for seed in (1, 2))
    expected = x.tocoo().tocsr()
    for y in [sparse.to_csr(x), sparse.to_coo(x)]:
        assert positions(y) == positions(expected)
        assert_array_equal(y.data, expected.data)
    total = sparse.add(x, other)
    assert positions(total) == sorted({*positions(x), *positions(other)})
    assert (total - x - other).count_nonzero() == 0


@pytest.mark.parametrize("form", [*FORMS, "dense"])
@pytest.mark.parametrize("width", [0, 1, 2, 3, 4, 7, 8, 12, 16, 21, 32, 63, 64, 130])
def test_spmm(sparse, form, width):
    for a in each_matrix(form):
        b = integers((a.shape[1], width), a.dtype)
        c = np.full((a.shape[0], width), np.nan, a.dtype)
        sparse.spmm(a, b, out=c)
        assert_array_equal(c, dense(a) @ b)


def test_spmm_with_an_operand_large_enough_to_prefetch(sparse):
    a, b = matrix("tidy csr", (50, 20_000), 3000), integers((20_000, 64), np.float32)
    assert_array_equal(sparse.spmm(a, b), a @ b)


@pytest.mark.parametrize("form", [*FORMS, "dense"])
def test_relu_is_of_the_sum_at_each_position(sparse, form):
    for x in each_matrix(form):
        expected = np.maximum(dense(x), 0)
        y = sparse.relu(x)
        assert type(y) is type(x)
        assert_array_equal(dense(y), expected, strict=True)
        sparse.relu(x, out=x)
        assert_array_equal(dense(x), expected)


def test_relu_keeps_nan(sparse):
    assert_array_equal(sparse.relu(sp.csr_array([[np.nan, -np.inf, np.inf]])).toarray(), [[np.nan, 0, np.inf]])


@pytest.mark.parametrize("form", [*FORMS, "dense"])
@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_add(sparse, form, index):
    for a in each_matrix(form):
        b = matrix(form, a.shape, min(a.shape) * 5, a.dtype, index, seed=2)
        c = sparse.add(a, b)
        assert type(c) is type(a)
        assert_array_equal(dense(c), dense(a) + dense(b), strict=True)
        if form != "dense":
            assert positions(c) == sorted({*positions(a), *positions(b)})


def test_add_refuses_two_formats(sparse):
    a = matrix("tidy csr", (3, 3), 4)
    with pytest.raises(ValueError, match="must have one format"):
        sparse.add(a, a.tocoo())


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize("depth", [0, 1, 4, 5, 11, 16, 17, 48, 270])
def test_masked_matmul(sparse, form, depth):
    for mask, dtype in itertools.product(each_matrix(form), [np.float32, np.float64]):
        a, b = integers((mask.shape[0], depth), dtype), integers((depth, mask.shape[1]), dtype, seed=3)
        where = np.zeros(mask.shape, bool)
        where[mask.tocoo().coords] = True
        c = sparse.masked_matmul(a, b, mask)
        assert positions(c) == positions(mask)
        assert_array_equal(c.toarray(), np.where(where, a @ b, 0), strict=True)


def test_masked_matmul_takes_a_mask_of_bools(sparse):
    a = integers((3, 3), np.float32)
    c = sparse.masked_matmul(a, a, sp.csr_array(np.eye(3, dtype=bool)))
    assert_array_equal(c.toarray(), np.diag(np.diag(a @ a)))


def test_empty_rows_of_a_coo_matrix_cost_nothing(sparse):
    last = 2**40 - 1
    x = sp.coo_array(([1.0, 2.0, -4.0], ([last, 5, last], [0, last, 0])), (2**40, 2**40))
    assert positions(sparse.to_coo(x)) == [(5, last), (last, 0)]
    assert sparse.add(x, x).data.tolist() == [4, -6]
    assert sparse.relu(x).data.tolist() == [0, 2, 0]


@pytest.mark.parametrize("form", ["tidy csr", "tidy coo"])
@pytest.mark.parametrize("column", [-1, 7])
def test_an_index_out_of_range_is_an_error(sparse, form, column):
    x = matrix(form, (9, 7), 40)
    (x.indices if x.format == "csr" else x.col)[3] = column
    b = np.ones((7, 2), np.float32)
    for call in [lambda: sparse.spmm(x, b), lambda: sparse.to_csr(x), lambda: sparse.to_dense(x)]:
        with pytest.raises(ValueError, match=str(column)):
            call()


def test_long_rows_are_sorted_and_their_repeats_add_up_in_stored_order(sparse):
    # In f32 the order of a sum shows in its last bits, and `np.add.at` goes through its terms one by one.
    random = np.random.default_rng(0)
    rows, columns = random.integers(0, 2, 5001), random.integers(0, 300, 5001)
    values, expected = random.standard_normal(5001, np.float32), np.zeros((2, 300), np.float32)
    np.add.at(expected, (rows, columns), values)
    y = sparse.to_csr(sp.coo_array((values, (rows, columns)), (2, 300)))
    assert np.array_equal(y.indices, np.nonzero(expected)[1])
    assert np.array_equal(y.data, expected[expected != 0])


LAYOUTS = {
    "row-major": lambda x: x,
    "transposed": np.asfortranarray,
    "sliced": lambda x: np.hstack([x, x])[:, : x.shape[1]],
    "sliced and transposed": lambda x: np.asfortranarray(np.vstack([x, x]))[: len(x)],
    "with steps": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "reversed and transposed": lambda x: np.asfortranarray(x[:, ::-1])[:, ::-1],
    "one row for all": lambda x: np.broadcast_to(x[:1], x.shape),
    "one column for all": lambda x: np.broadcast_to(x[:, :1], x.shape),
}


@pytest.mark.parametrize("lay", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("count", [8, 900], ids=["few lines are used", "a copy pays"])
def test_dense_operands_may_have_any_strides(sparse, lay, count):
    for size, (dtype, index) in itertools.product([0, 1, 3, 8, 37], TYPES[1:3]):
        b = lay(integers((71, size), dtype))
        for form in FORMS:
            a = matrix(form, (45, 71), count, dtype, index)
            assert_array_equal(sparse.spmm(a, b), dense(a) @ b, strict=True)

        mask = matrix("tidy csr", (45, 71), count, dtype, index)
        a, b = lay(integers((45, size), dtype)), lay(integers((size, 71), dtype, seed=3))
        assert_array_equal(sparse.masked_matmul(a, b, mask).data, (a @ b)[mask.tocoo().coords], strict=True)


def test_a_transposed_operand_that_several_tasks_copy(sparse):
    a, b = matrix("tidy csr", (50, 9001), 5000), integers((31, 9001), np.float32).T
    assert_array_equal(sparse.spmm(a, b), a @ b)


@pytest.mark.parametrize(
    ("shape", "used", "index"),
    [
        ((300, 300), (300, 300), np.int32),
        ((2**31 - 1, 2**31 - 1), (2**31 - 1, 2**31 - 1), np.int32),
        ((2**62 + 5, 2**62 + 5), (2**62 + 5, 2**62 + 5), np.int64),
        ((2**40, 2**40), (3, 2000), np.int64),
        ((40, 10**6), (40, 3000), np.int32),
        ((5000, 1), (5000, 1), np.int32),
    ],
)
def test_entries_are_sorted_however_they_crowd(sparse, shape, used, index):
    random, sums = np.random.default_rng(0), {}
    rows, columns = (size - 1 - random.integers(0, part, 6000, index) for size, part in zip(shape, used, strict=True))
    values = random.standard_normal(6000, np.float32)
    for position, value in zip(zip(rows.tolist(), columns.tolist(), strict=True), values, strict=True):
        sums[position] = sums.get(position, np.float32(0)) + value
    y = sparse.to_coo(sp.coo_array((values, (rows, columns)), shape))
    assert list(zip(positions(y), y.data, strict=True)) == sorted(sums.items())


def test_rows_of_every_length_get_their_numbers(sparse):
    lengths = np.random.default_rng(0).integers(0, 50, 4000)
    x = sp.csr_array(np.float32(np.arange(50) < lengths[:, None]))
    assert_array_equal(sparse.to_coo(x).row, np.repeat(np.arange(4000), lengths))


def test_an_infinite_term_of_masked_matmul_counts_once(sparse):
    for depth in [7, 23]:
        a = np.where(np.eye(depth), np.inf, 1).astype(np.float32)
        c = sparse.masked_matmul(a, np.ones((depth, 1), np.float32), sp.csr_array(np.ones((depth, 1))))
        assert c.data.tolist() == [np.inf] * depth


def test_sorted_coo_matrices_with_repeats_add_up_in_stored_order(sparse):
    # 1 is lost beside 2**24, unless the two large terms have cancelled before it.
    a = sp.coo_array((np.float32([3, 2**24, 1]), ([0, 1, 1], [2, 1, 1])), (3, 3))
    b = sp.coo_array((np.float32([-(2**24), 5, 6]), ([1, 2, 2], [1, 0, 2])), (3, 3))
    assert positions(sparse.add(a, b)) == [(0, 2), (1, 1), (2, 0), (2, 2)]
    assert sparse.add(a, b).data.tolist() == [3, 0, 5, 6]
    assert sparse.add(b, a).data.tolist() == [3, 1, 5, 6]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(900, 700), (2900, 3000)])
def test_to_dense_writes_every_element_of_a_large_matrix(sparse, form, shape):
    x = matrix(form, shape, 40_000)
    assert np.array_equal(sparse.to_dense(x, out=np.full(shape, np.nan, np.float32)), x.toarray())
