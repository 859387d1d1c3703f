"""Random arguments for the ops of `nn`."""

from benches.draws import FLOATS, Dice, Draws, weight_for
from benches.matches import Match, nn


def rms_norm(dice: Dice) -> Match:
    x = dice.tensor(FLOATS)
    return nn.rms_norm(x, weight_for(x))


def softmax(dice: Dice) -> Match:
    x = dice.tensor(FLOATS)
    return nn.softmax(x, dice.below(x.ndim))


def softmax_backward(dice: Dice) -> Match:
    grad_y, x = dice.tensors(2, FLOATS)
    return nn.softmax_backward(grad_y, x, dice.below(x.ndim))


DRAWS: Draws = {
    "rms_norm": rms_norm,
    "softmax": softmax,
    "softmax_backward": softmax_backward,
    "swiglu": lambda dice: nn.swiglu(*dice.tensors(2, FLOATS)),
}
