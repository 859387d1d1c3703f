"""Four-bit weights for `llm`'s `matmul_int4`."""

from typing import Any

import torch
from torch import Tensor

from llamas import LoadError

GROUP = 32
"""The weights that share a scale."""


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's nibbles, and its scale. The weight furthest from zero becomes -8, so all 16 steps are used."""
    if (width := weight.shape[1]) % GROUP:
        raise LoadError(f"four bits need a multiple of {GROUP} weights in each row, and the model has rows of {width}")
    groups = weight.unflatten(1, (-1, GROUP))
    furthest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    # Files of 4-bit models keep their scales in 16 bits.
    scales = (furthest / -8).half().to(weight.dtype)
    return ((groups / scales).nan_to_num().round() + 8).clamp(0, 15).byte(), scales


@torch.no_grad()
def round_weights(model: Any) -> None:
    """Moves the weights of each linear layer to the nearest that four bits can hold."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            nibbles, scales = quantize(layer.weight)
            layer.weight.copy_(((nibbles.to(scales.dtype) - 8) * scales).flatten(1))


class Linear:
    """A product with a weight that is kept in four bits."""

    def __init__(self, llm: Any, weight: Tensor) -> None:
        nibbles, scales = (each.flatten(1) for each in quantize(weight))
        self.matmul_int4 = llm.matmul_int4
        self.packed, self.scales = nibbles[:, ::2] | nibbles[:, 1::2] << 4, scales

    def __call__(self, x: Tensor) -> Any:
        return self.matmul_int4(x, self.packed, self.scales)
