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
    dtype, index = dice.choice([np.float32, np.float32, np.float64]), dice.choice([np.int32, np.int32, np.int64])
    return [sparse.random_csr(dice.random, lengths, width, dtype, index) for _ in range(count)]


def _as_coo(dice: Dice, xs: list[Any]) -> list[Any]:
    """All are sorted, and SciPy knows that, or all are shuffled."""

    def shuffled(x: Any) -> Any:
        order = dice.random.permutation(x.nnz)
        return scipy.sparse.coo_array((x.data[order], (x.row[order], x.col[order])), x.shape)

    return [x.tocoo() for x in xs] if dice.below(2) else [shuffled(x.tocoo()) for x in xs]


def operands(dice: Dice, count: int, most_side: int = 200_000) -> list[Any]:
    """Such matrices, as COO in one case of three."""
    xs = matrices(dice, count, most_side)
    return xs if dice.below(3) else _as_coo(dice, xs)


def _dtype_of(matrix: Any) -> list[torch.dtype]:
    return [torch.from_numpy(matrix.data).dtype]


def spmm(dice: Dice) -> Match:
    [a] = operands(dice, 1, 30_000)
    b = dice.tensor(_dtype_of(a), [a.shape[1], dice.size(1, 128)])
    return sparse.spmm(a, b) if a.format == "csr" else sparse.spmm_of_coo(a, b)


def masked_matmul(dice: Dice) -> Match:
    [mask], depth = matrices(dice, 1, 10_000), dice.size(4, 128)
    a, b = (dice.tensor(_dtype_of(mask), shape) for shape in ([mask.shape[0], depth], [depth, mask.shape[1]]))
    return sparse.masked_matmul(a, b, mask)


DRAWS: Draws = {
    "spmm": spmm,
    "masked_matmul": masked_matmul,
    "add": lambda dice: sparse.add(*operands(dice, 2)),
    "relu": lambda dice: sparse.relu(*operands(dice, 1)),
    "to_csr": lambda dice: sparse.to_csr(*_as_coo(dice, matrices(dice, 1))),
    "to_coo": lambda dice: sparse.to_coo(*matrices(dice, 1)),
    "to_dense": lambda dice: sparse.to_dense(*operands(dice, 1, 2000)),
}
