"""Random arguments for the ops of `sparse`."""

from typing import Any

import numpy as np
import scipy.sparse
import torch

from benches.draws import Dice, Draws
from benches.matches import Match, sparse


def matrices(dice: Dice, count: int, most_side: int = 200_000) -> list[Any]:
    """CSR matrices of up to about a million entries, whose rows are alike or skewed."""
    height, width = dice.size(100, most_side), dice.size(100, most_side)
    mean = dice.size(1, min(width // 4, 200, 1_000_000 // height))
    shares = dice.choice([np.ones(height), dice.random.permutation(1 / np.arange(10, height + 10))])
    lengths = np.minimum(dice.random.poisson(shares / shares.mean() * mean), width)
    dtype = dice.choice([np.float32, np.float32, np.float64])
    return [sparse.random_csr(dice.random, lengths, width, dtype) for _ in range(count)]


def _dtype_of(matrix: Any) -> list[torch.dtype]:
    return [torch.from_numpy(matrix.data).dtype]


def spmm(dice: Dice) -> Match:
    [a] = matrices(dice, 1, 30_000)
    return sparse.spmm(a, dice.tensor(_dtype_of(a), [a.shape[1], dice.size(1, 128)]))


def masked_matmul(dice: Dice) -> Match:
    [mask], depth = matrices(dice, 1, 10_000), dice.size(4, 128)
    a, b = (dice.tensor(_dtype_of(mask), shape) for shape in ([mask.shape[0], depth], [depth, mask.shape[1]]))
    return sparse.masked_matmul(a, b, mask)


def to_csr(dice: Dice) -> Match:
    x = matrices(dice, 1)[0].tocoo()
    order = dice.choice([np.arange(x.nnz), dice.random.permutation(x.nnz)])
    return sparse.to_csr(scipy.sparse.coo_array((x.data[order], (x.row[order], x.col[order])), x.shape))


DRAWS: Draws = {
    "spmm": spmm,
    "masked_matmul": masked_matmul,
    "add": lambda dice: sparse.add(*matrices(dice, 2)),
    "relu": lambda dice: sparse.relu(*matrices(dice, 1)),
    "to_csr": to_csr,
    "to_coo": lambda dice: sparse.to_coo(*matrices(dice, 1)),
    "to_dense": lambda dice: sparse.to_dense(*matrices(dice, 1, 2000)),
}
