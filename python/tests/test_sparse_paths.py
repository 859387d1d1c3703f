"""The native reading of sparse and quantized arguments, and results that skip their constructors."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_array_equal

import opdock
from opdock import _arrays, _scipy_results

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

A = np.array([[0, -1, 2], [0, 0, 0], [3, 0, -4], [0, 5, 0]], np.float32)
KINDS = [sp.csr_array, sp.coo_array, sp.csr_matrix, sp.coo_matrix]


@pytest.fixture
def taken_apart(sparse, monkeypatch):
    """The arguments that were left to Python. The first of SciPy's always is."""
    sparse.to_dense(sp.csr_array(A))
    seen, take_apart = [], _arrays.take_apart
    monkeypatch.setattr(_arrays, "take_apart", lambda value, written: seen.append(value) or take_apart(value, written))
    return seen


def edited(matrix, **fields):
    for name, change in fields.items():
        setattr(matrix, name, change(getattr(matrix, name)))
    return matrix


def with_indices(matrix, index):
    if matrix.format == "csr":
        return edited(matrix, indptr=index, indices=index)
    return edited(matrix, coords=lambda both: tuple(map(index, both)))


def spread(array):
    return np.repeat(array, 2)[::2]


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1)


def torch_csr(change):
    a = torch.tensor(A).to_sparse_csr()
    parts = a.crow_indices(), a.col_indices(), change(a.values())
    return torch.sparse_csr_tensor(*parts, a.shape, check_invariants=False)


def test_the_usual_arguments_are_read_natively(basic, sparse, taken_apart):
    matrices = [with_indices(kind(A), index) for kind in KINDS for index in (np.int32, np.int64)]
    for matrix in matrices:
        assert_array_equal(sparse.to_dense(matrix), A, strict=True)
    for tensor in [torch.tensor(A).to_sparse_csr(), torch.tensor(A).to_sparse_coo()]:
        assert torch.equal(sparse.to_dense(tensor), torch.tensor(A))
    for library in (np, torch):
        real = basic.dequantize(opdock.Quantized(library.asarray([1, 9], dtype=library.uint8), 0.5, 3))
        assert type(real) is type(library.ones(1)) and real.tolist() == [-1, 3]
    assert not taken_apart


UNUSUAL = {
    "spare room": lambda: edited(sp.csr_array(A), indices=lambda x: np.r_[x, x], data=lambda x: np.r_[x, x]),
    "two index types": lambda: edited(sp.csr_array(A), indptr=np.int64),
    "strided values": lambda: edited(sp.csr_array(A), data=spread),
    "strided indices": lambda: with_indices(sp.coo_array(A), spread),
    "misaligned values": lambda: edited(sp.coo_array(A), data=misaligned),
    "big-endian indices": lambda: with_indices(sp.csr_array(A), lambda x: x.astype(">i4")),
    "a subclass": lambda: type("Mine", (sp.csr_array,), {})(A),
    "strided torch values": lambda: torch_csr(lambda x: x.repeat_interleave(2)[::2]),
    "negated torch values": lambda: torch_csr(lambda x: (-x)._neg_view()),
    "a tensor that requires a gradient": lambda: torch.tensor(A).to_sparse_csr().requires_grad_(),
}


@pytest.mark.parametrize("make", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_matrices_still_give_their_values(sparse, make):
    with torch.no_grad():
        for _ in range(2):
            assert_array_equal(sparse.to_dense(make()), A)


def test_sparse_arrays_of_another_rank_are_refused(sparse, refused, taken_apart):
    for wrong in [sp.coo_array(A[0]), sp.csr_array(A[0]), torch.ones(2, 2).to_sparse(1)]:
        with refused(ValueError, "x", "rank 2|two axes"):
            sparse.to_dense(wrong)


def state(matrix):
    def plain(value):
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return (value.dtype, value.tolist()) if isinstance(value, np.ndarray) else (type(value), value)

    return type(matrix), {name: plain(value) for name, value in vars(matrix).items()}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("columns", [[0, 2], [2, 0]])
def test_a_result_is_what_scipys_constructor_makes(sparse, kind, index, columns):
    def make(*values):
        is_csr, values = "csr" in kind.__name__, np.float32(values)
        arrays = (values, index(columns), index([0, 0, 2])) if is_csr else (values, (index([1, 1]), index(columns)))
        return kind(arrays, shape=(2, 3))

    expected = make(0, 7)
    if columns == sorted(columns):
        expected.has_canonical_format = True
    first, second = (sparse.relu(with_indices(make(-1, 7), index)) for _ in range(2))
    assert state(first) == state(expected)
    first.resize(5, 5)
    first.sum_duplicates()
    assert state(second) == state(expected)
    assert_array_equal(pickle.loads(pickle.dumps(second)).toarray(), expected.toarray())


def test_a_scipy_with_other_attributes_gets_its_constructor(sparse, monkeypatch):
    class Newer(sp.csr_array):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.count = len(self.data)

    x = sp.csr_array(A)
    sparse.to_dense(x)
    monkeypatch.setattr(sp, "csr_array", Newer)
    monkeypatch.setattr(_scipy_results, "_model", _scipy_results._model.__wrapped__)
    assert sparse.relu(x).count == np.count_nonzero(A)


def test_a_quantized_result_is_what_its_constructor_makes(basic):
    q = basic.quantize(A, scale=0.5, zero_point=9)
    assert vars(q) == vars(opdock.Quantized(q.array, 0.5, 9)) == vars(copy.copy(q))
    assert (type(q), type(q.scale), type(q.zero_point)) == (opdock.Quantized, float, int)
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.scale = 1.0


def test_each_call_reads_its_own_scale_and_zero_point(basic):
    integers = np.uint8([1, 9])
    for scale, zero_point in [(0.5, 3), (0.5, 3), (2.0, 3), (2.0, 0), (2, True), (np.float32(0.5), np.uint8(3))]:
        expected = scale * (np.float32(integers) - zero_point)
        assert_array_equal(basic.dequantize(opdock.Quantized(integers, scale, zero_point)), expected)


def test_a_dtype_that_is_given_again_means_the_same(basic, refused):
    spellings = {torch.int16: torch.int16, np.int16: np.int16, np.dtype("f8"): np.float64, "i8": np.int8, int: np.int64}
    for _ in range(2):
        for spelling, expected in spellings.items():
            assert basic.full(shape=[1], dtype=spelling).dtype == expected
        for wrong in [np.dtype(">f8"), "no dtype"]:
            with refused(ValueError, "dtype"):
                basic.full(shape=[1], dtype=wrong)


@pytest.mark.parametrize("kind", [sp.csr_array, sp.coo_array])
def test_a_large_matrix_is_checked_whole_unless_the_call_is_cancelled(sparse, refused, kind):
    matrix = kind(np.ones((500, 400), np.float32))
    (matrix.indices if matrix.format == "csr" else matrix.col)[[150_000, -1]] = 400
    with refused(ValueError, "x", "entry 150000 has column index 400"):
        sparse.relu(matrix)
    with pytest.raises(TimeoutError) as caught, opdock.Cancellation(timeout=0):
        sparse.relu(matrix)
    assert (caught.value.op, caught.value.argument) == ("sparse::relu", None)
