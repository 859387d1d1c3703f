"""The ops of `sparse`, beside PyTorch where it has a tuned kernel, and else beside SciPy."""

import warnings
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy.typing import NDArray
from torch import Tensor

from benches.matches import PYTORCH, Call, Match, assert_alike, described, plugin, with_torch

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def random_csr(
    random: np.random.Generator, row_lengths: NDArray[Any], width: int, dtype: Any = np.float32, index: Any = np.int32
) -> Any:
    """A sorted matrix. A row that draws a column twice is that much shorter."""
    rows = np.repeat(np.arange(len(row_lengths), dtype=index), row_lengths)
    columns = random.integers(width, size=len(rows), dtype=index)
    values = random.standard_normal(len(rows)).astype(dtype)
    return scipy.sparse.coo_array((values, (rows, columns)), (len(row_lengths), width)).tocsr()


def _described(matrix: Any) -> str:
    """Such as `shuffled COO f32 [8,64] with 100 entries and i64 indices`."""
    kind = f"{'' if matrix.has_canonical_format else 'shuffled '}{matrix.format.upper()} f{8 * matrix.dtype.itemsize}"
    columns = matrix.indices if matrix.format == "csr" else matrix.col
    indices = " and i64 indices" if columns.dtype == np.int64 else ""
    return f"{kind} [{matrix.shape[0]},{matrix.shape[1]}] with {matrix.nnz:,} entries{indices}"


def _to_torch(matrix: Any) -> Tensor:
    offsets, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(offsets, columns, values, matrix.shape, check_invariants=True)


def _with_scipy(work: str, ours: Call, theirs: Call) -> Match:
    our_result, their_result = ours(), theirs()
    assert type(our_result) is type(their_result)
    assert abs(our_result - their_result).max() <= 1e-5
    return Match(work, ours, "SciPy", theirs)


def spmm(a: Any, b: Tensor) -> Match:
    op, a_in_torch, unread = plugin("sparse").spmm, _to_torch(a), b.new_empty(a.shape[0], b.shape[1])

    def theirs() -> Tensor:
        c = torch.empty_like(unread)
        return torch.addmm(c, a_in_torch, b, beta=0, out=c)

    return with_torch(f"spmm of {_described(a)} by {described(b)}", lambda: op(a_in_torch, b), theirs)


def spmm_of_coo(a: Any, b: Tensor) -> Match:
    op, array = plugin("sparse").spmm, b.numpy()
    assert_alike(torch.from_numpy(op(a, array)), torch.from_numpy(a @ array))
    return Match(f"spmm of {_described(a)} by {described(b)}", lambda: op(a, array), "SciPy", lambda: a @ array)


def masked_matmul(a: Tensor, b: Tensor, mask: Any) -> Match:
    op, mask_in_torch = plugin("sparse").masked_matmul, _to_torch(mask)

    def theirs() -> Any:
        return torch.sparse.sampled_addmm(mask_in_torch, a, b, beta=0)

    assert_alike(op(a, b, mask_in_torch).values(), theirs().values())
    work = f"masked_matmul of {described(a)} by {described(b)} at {_described(mask)}"
    return Match(work, lambda: op(a, b, mask_in_torch), PYTORCH, theirs)


def add(a: Any, b: Any) -> Match:
    op = plugin("sparse").add
    return _with_scipy(f"add of {_described(a)}", lambda: op(a, b), lambda: (a + b).asformat(a.format))


def relu(x: Any) -> Match:
    op = plugin("sparse").relu
    return _with_scipy(f"relu of {_described(x)}", lambda: op(x), lambda: x.maximum(0).asformat(x.format))


def to_csr(x: Any) -> Match:
    op = plugin("sparse").to_csr
    return _with_scipy(f"to_csr of {_described(x)}", lambda: op(x), x.tocsr)


def to_coo(x: Any) -> Match:
    op = plugin("sparse").to_coo
    return _with_scipy(f"to_coo of {_described(x)}", lambda: op(x), x.tocoo)


def to_dense(x: Any) -> Match:
    op = plugin("sparse").to_dense
    return _with_scipy(f"to_dense of {_described(x)}", lambda: op(x), x.toarray)
