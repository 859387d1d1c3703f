"""Random arguments for each example op that has a peer."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from benches.matches import Match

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


Draws = dict[str, Callable[[Dice], Match]]


def weight_for(x: Tensor) -> Tensor:
    return torch.randn(x.shape[-1]).to(x.dtype)
