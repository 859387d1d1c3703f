"""Random arguments for the ops of `basic`."""

import torch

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


def matmul_scale(dice: Dice) -> Match:
    height, depth, width = dice.size(1, 1024), dice.size(8, 1024), dice.size(1, 1024)
    a = dice.tensor(REALS, [height, depth])
    return basic.matmul_scale(a, dice.tensor([a.dtype], [depth, width]))


DRAWS: Draws = {
    "add_one": lambda dice: basic.add_one(dice.tensor([torch.float32, torch.int32, torch.int64, torch.uint8])),
    "axpb": lambda dice: basic.axpb(*dice.tensors(2, [torch.float32])),
    "concat": concat,
    "split": split,
    "full": lambda dice: basic.full(dice.shape(), dice.choice([*FLOATS, torch.int64, torch.uint8])),
    "index_add": index_add,
    "matmul_scale": matmul_scale,
    "quantize": lambda dice: basic.quantize(dice.tensor([torch.float32])),
    "dequantize": lambda dice: basic.dequantize(torch.randn(dice.shape())),
}
