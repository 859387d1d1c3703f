"""Random arguments for each example op that has a peer."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from benches.matches import Match, basic, llm, nn, sparse, vision

T = TypeVar("T")

ACTIVATIONS = [torch.float32, torch.float32, torch.float16, torch.bfloat16]
FLOATS = [*ACTIVATIONS, torch.float64]
REALS = [torch.float32, torch.float32, torch.float64]
ELEMENTS = 1 << 12, 1 << 22
"""The fewest and the most in a dense tensor."""


class Dice:
    def __init__(self, *seeds: int) -> None:
        self.random = np.random.default_rng(seeds)
        torch.manual_seed(self.below(1 << 32))

    def below(self, end: int) -> int:
        return int(self.random.integers(end))

    def choice(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def size(self, low: int, high: int) -> int:
        """Each order of magnitude is as likely as the next."""
        return self.rounded(self.random.uniform(math.log2(low), math.log2(max(low, high))))

    def rounded(self, exponent: float) -> int:
        """A third of all sizes are powers of two."""
        return round(2 ** (round(exponent) if self.below(3) == 0 else exponent))

    def shape(self) -> list[int]:
        shares = self.random.dirichlet([1] * self.choice([1, 2, 2, 3, 3, 4]))
        return [self.rounded(exponent) for exponent in shares * math.log2(self.size(*ELEMENTS))]

    def tensors(self, count: int, dtypes: Sequence[torch.dtype], shape: list[int] | None = None) -> list[Tensor]:
        """All lie alike: row-major, or in one case of five each, as halves of wider rows or with two axes swapped."""
        dtype, shape, layout = self.choice(dtypes), shape or self.shape(), self.below(5)

        def draw(*sizes: int) -> Tensor:
            return (torch.randn(sizes) if dtype.is_floating_point else torch.randint(100, sizes)).to(dtype)

        *outer, width = shape
        if layout == 0:
            return [draw(*outer, 2 * width)[..., :width] for _ in range(count)]
        if layout == 1 and outer:
            return [draw(*outer[:-1], width, outer[-1]).transpose(-1, -2) for _ in range(count)]
        return [draw(*shape) for _ in range(count)]

    def tensor(self, dtypes: Sequence[torch.dtype], shape: list[int] | None = None) -> Tensor:
        return self.tensors(1, dtypes, shape)[0]

    def heads(self, most_tokens: int) -> list[Tensor]:
        """Queries, keys and values: apart, or as slices of one tensor."""
        key_heads, width = self.choice([1, 2, 3, 4, 8]), self.choice([32, 64, 80, 96, 128, 256])
        counts = [key_heads * self.choice([1, 2, 3, 4, 7, 8]), key_heads, key_heads]
        fused = torch.randn(self.size(1, most_tokens), sum(counts), width).to(self.choice(ACTIVATIONS))
        slices = list(fused.split(counts, 1))
        return slices if self.below(2) else [each.contiguous() for each in slices]

    def matrices(self, count: int, most_side: int = 200_000) -> list[Any]:
        """CSR matrices of up to about a million entries, whose rows are alike or skewed."""
        height, width = self.size(100, most_side), self.size(100, most_side)
        mean = self.size(1, min(width // 4, 200, 1_000_000 // height))
        shares = self.choice([np.ones(height), self.random.permutation(1 / np.arange(10, height + 10))])
        lengths = np.minimum(self.random.poisson(shares / shares.mean() * mean), width)
        dtype = self.choice([np.float32, np.float32, np.float64])
        return [sparse.random_csr(self.random, lengths, width, dtype) for _ in range(count)]


def _weight(x: Tensor) -> Tensor:
    return torch.randn(x.shape[-1]).to(x.dtype)


def _dtype_of(matrix: Any) -> list[torch.dtype]:
    return [torch.from_numpy(matrix.data).dtype]


def concat(dice: Dice) -> Match:
    xs = dice.tensors(dice.size(2, 4), [*FLOATS, torch.int64, torch.uint8])
    return basic.concat(xs, dice.below(xs[0].ndim))


def split(dice: Dice) -> Match:
    x = dice.tensor([*FLOATS, torch.int64, torch.uint8])
    axis = dice.below(x.ndim)
    sizes = [part.shape[axis] for part in x.chunk(dice.size(2, 4), axis)]
    return basic.split(x, sizes, axis)


def index_add(dice: Dice) -> Match:
    x = dice.tensor([*ACTIVATIONS, torch.float64, torch.int64])
    axis, shape = dice.below(x.ndim), list(x.shape)
    shape[axis] = dice.size(max(1, x.shape[axis] // 8), x.shape[axis])
    return basic.index_add(x, torch.randint(x.shape[axis], [shape[axis]]), dice.tensor([x.dtype], shape), axis)


def matmul_scale(dice: Dice) -> Match:
    height, depth, width = dice.size(1, 1024), dice.size(8, 1024), dice.size(1, 1024)
    a = dice.tensor(REALS, [height, depth])
    return basic.matmul_scale(a, dice.tensor([a.dtype], [depth, width]))


def rms_norm(dice: Dice) -> Match:
    x = dice.tensor(FLOATS)
    return nn.rms_norm(x, _weight(x))


def softmax(dice: Dice) -> Match:
    x = dice.tensor(FLOATS)
    return nn.softmax(x, dice.below(x.ndim))


def softmax_backward(dice: Dice) -> Match:
    grad_y, x = dice.tensors(2, FLOATS)
    return nn.softmax_backward(grad_y, x, dice.below(x.ndim))


def add_rms_norm(dice: Dice) -> Match:
    x, residual = dice.tensors(2, ACTIVATIONS)
    return llm.add_rms_norm(x, residual, _weight(x))


def rotary(dice: Dice) -> Match:
    q, k, _ = dice.heads(512)
    return llm.rotary(q, k)


def paged_attention(dice: Dice) -> Match:
    q, k, _ = dice.heads(8)
    return llm.paged_attention(q, k.shape[1], dice.size(8, 4096 // len(q)))


def matmul_int4(dice: Dice) -> Match:
    """The peer takes only multiples of 16 columns, and is slow in all types but bf16."""
    x = dice.tensor([torch.bfloat16], [dice.size(1, 64), llm.GROUP * dice.size(2, 64)])
    return llm.matmul_int4(x, 16 * dice.size(4, 128))


def spmm(dice: Dice) -> Match:
    [a] = dice.matrices(1, 30_000)
    return sparse.spmm(a, dice.tensor(_dtype_of(a), [a.shape[1], dice.size(1, 128)]))


def masked_matmul(dice: Dice) -> Match:
    [mask], depth = dice.matrices(1, 10_000), dice.size(4, 128)
    a, b = (dice.tensor(_dtype_of(mask), shape) for shape in ([mask.shape[0], depth], [depth, mask.shape[1]]))
    return sparse.masked_matmul(a, b, mask)


def to_csr(dice: Dice) -> Match:
    x = dice.matrices(1)[0].tocoo()
    order = dice.choice([np.arange(x.nnz), dice.random.permutation(x.nnz)])
    return sparse.to_csr(scipy.sparse.coo_array((x.data[order], (x.row[order], x.col[order])), x.shape))


DRAWS: dict[str, Callable[[Dice], Match]] = {
    "add_one": lambda dice: basic.add_one(dice.tensor([torch.float32, torch.int32, torch.int64, torch.uint8])),
    "axpb": lambda dice: basic.axpb(*dice.tensors(2, [torch.float32])),
    "concat": concat,
    "split": split,
    "full": lambda dice: basic.full(dice.shape(), dice.choice([*FLOATS, torch.int64, torch.uint8])),
    "index_add": index_add,
    "matmul_scale": matmul_scale,
    "quantize": lambda dice: basic.quantize(dice.tensor([torch.float32])),
    "dequantize": lambda dice: basic.dequantize(torch.randn(dice.shape())),
    "rms_norm": rms_norm,
    "softmax": softmax,
    "softmax_backward": softmax_backward,
    "swiglu": lambda dice: nn.swiglu(*dice.tensors(2, FLOATS)),
    "add_rms_norm": add_rms_norm,
    "rotary": rotary,
    "write_cache": lambda dice: llm.write_cache(*dice.heads(512)[1:]),
    "paged_attention": paged_attention,
    "matmul_int4": matmul_int4,
    "quantize_fp8": lambda dice: llm.quantize_fp8(dice.tensor(ACTIVATIONS)),
    "spmm": spmm,
    "masked_matmul": masked_matmul,
    "add": lambda dice: sparse.add(*dice.matrices(2)),
    "relu": lambda dice: sparse.relu(*dice.matrices(1)),
    "to_csr": to_csr,
    "to_coo": lambda dice: sparse.to_coo(*dice.matrices(1)),
    "to_dense": lambda dice: sparse.to_dense(*dice.matrices(1, 2000)),
    "nms": lambda dice: vision.nms(dice.random, dice.size(10, 4000), dice.size(50, 2000)),
}
