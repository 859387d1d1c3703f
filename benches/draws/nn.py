"""Random arguments for the ops of `nn`."""

from benches.draws import FLOATS, Dice, Draws, weight_for
from benches.matches import Match, nn


def rms_norm(dice: Dice) -> Match:
    x = dice.tensor(FLOATS)
    return nn.rms_norm(x, weight_for(x))


def rms_norm_backward(dice: Dice) -> Match:
    grad_y, x = dice.tensors(2, FLOATS)
    return nn.rms_norm_backward(grad_y, x, weight_for(x))


def swiglu(dice: Dice) -> Match:
    gate, up = dice.tensors(2, FLOATS)
    return nn.swiglu(gate, up)


def swiglu_backward(dice: Dice) -> Match:
    grad_y, gate, up = dice.tensors(3, FLOATS)
    return nn.swiglu_backward(grad_y, gate, up)


def softmax(dice: Dice) -> Match:
    x = dice.tensor(FLOATS)
    return nn.softmax(x, dice.below(x.ndim))


def softmax_backward(dice: Dice) -> Match:
    grad_y, x = dice.tensors(2, FLOATS)
    return nn.softmax_backward(grad_y, x, dice.below(x.ndim))


DRAWS: Draws = {
    "rms_norm": rms_norm,
    "rms_norm_backward": rms_norm_backward,
    "softmax": softmax,
    "softmax_backward": softmax_backward,
    "swiglu": swiglu,
    "swiglu_backward": swiglu_backward,
}
