"""Random arguments for the ops of `basic`."""

import torch
from torch import Tensor

from benches.draws import ACTIVATIONS, FLOATS, REALS, Dice, Draws
from benches.matches import Match, basic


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


def factors(dice: Dice) -> tuple[Tensor, Tensor]:
    height, depth, width = dice.size(1, 1024), dice.size(8, 1024), dice.size(1, 1024)
    a = dice.tensor(REALS, [height, depth])
    return a, dice.tensor([a.dtype], [depth, width])


def matmul_scale_backward(dice: Dice) -> Match:
    a, b = factors(dice)
    return basic.matmul_scale_backward(dice.tensor([a.dtype], [len(a), b.shape[1]]), a, b)


DRAWS: Draws = {
    "add_one": lambda dice: basic.add_one(dice.tensor([torch.float32, torch.int32, torch.int64, torch.uint8])),
    "axpb": lambda dice: basic.axpb(*dice.tensors(2, [torch.float32])),
    "add_smooth": lambda dice: basic.add_smooth(*dice.tensors(2, REALS)),
    "concat": concat,
    "split": split,
    "full": lambda dice: basic.full(dice.shape(), dice.choice([*FLOATS, torch.int64, torch.uint8])),
    "index_add": index_add,
    "matmul_scale": lambda dice: basic.matmul_scale(*factors(dice)),
    "matmul_scale_backward": matmul_scale_backward,
    "quantize": lambda dice: basic.quantize(dice.tensor([torch.float32])),
    "dequantize": lambda dice: basic.dequantize(torch.randn(dice.shape())),
}
