"""Random arguments for the ops of `formulas`."""

import torch
from torch import Tensor

from benches.draws import FLOATS, REALS, Dice, Draws, weight_for
from benches.matches import Match, formulas, nn


def fraction_for(dice: Dice, x: Tensor) -> Tensor:
    return torch.rand(dice.choice([x.shape, x.shape[-1:], (*x.shape[:-1], 1), ()])).to(x.dtype)


def lerp(dice: Dice) -> Match:
    a, b = dice.tensors(2, FLOATS)
    return formulas.lerp(a, b, fraction_for(dice, a))


def lerp_backward(dice: Dice) -> Match:
    """In 16 bits the peer rounds each term of a sum, and the results could not be compared."""
    grad_y, a, b = dice.tensors(3, REALS)
    return formulas.lerp_backward(grad_y, a, b, fraction_for(dice, a))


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
    "formulas.lerp_backward": lerp_backward,
    "formulas.softmax": lambda dice: formulas.softmax(dice.tensor(FLOATS)),
    "formulas.softmax_backward": lambda dice: formulas.softmax_backward(*dice.tensors(2, FLOATS)),
    "formulas.layer_norm": layer_norm,
    "formulas.layer_norm_backward": layer_norm_backward,
}
