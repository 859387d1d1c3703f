"""Random arguments for the ops of `vision`."""

from benches.draws import Draws
from benches.matches import vision

DRAWS: Draws = {
    "nms": lambda dice: vision.nms(dice.random, dice.size(10, 4000), dice.size(50, 2000)),
}
