"""Random arguments for the ops of `formulas`."""

import torch

from benches.draws import FLOATS, Dice, Draws, weight_for
from benches.matches import Match, formulas, nn


def lerp(dice: Dice) -> Match:
    a, b = dice.tensors(2, FLOATS)
    shape = dice.choice([a.shape, a.shape[-1:], (*a.shape[:-1], 1), ()])
    return formulas.lerp(a, b, torch.rand(shape).to(a.dtype))


def layer_norm(dice: Dice) -> Match:
    x = dice.tensor(FLOATS)
    return formulas.layer_norm(x, weight_for(x), weight_for(x))


def layer_norm_backward(dice: Dice) -> Match:
    grad_y, x = dice.tensors(2, FLOATS)
    return formulas.layer_norm_backward(grad_y, x, weight_for(x), weight_for(x))


def swiglu(dice: Dice) -> Match:
    gate, up = dice.tensors(2, FLOATS)
    return nn.swiglu(gate, up, of="formulas")


def swiglu_backward(dice: Dice) -> Match:
    grad_y, gate, up = dice.tensors(3, FLOATS)
    return nn.swiglu_backward(grad_y, gate, up, of="formulas")


DRAWS: Draws = {
    "formulas.gelu": lambda dice: formulas.gelu(dice.tensor(FLOATS)),
    "formulas.gelu_backward": lambda dice: formulas.gelu_backward(*dice.tensors(2, FLOATS)),
    "formulas.swiglu": swiglu,
    "formulas.swiglu_backward": swiglu_backward,
    "formulas.lerp": lerp,
    "formulas.softmax": lambda dice: formulas.softmax(dice.tensor(FLOATS)),
    "formulas.layer_norm": layer_norm,
    "formulas.layer_norm_backward": layer_norm_backward,
}
