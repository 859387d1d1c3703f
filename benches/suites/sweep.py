"""A sweep of shapes, axes, dtypes and layouts.

`OPDOCK_BENCH_SEED` chooses the draws.
"""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace

from benches.draws import Dice, basic, formulas, llm, nn, sparse, vision
from benches.harness import Result, quick_or
from benches.matches import keep_freed_memory, use_threads

DRAWS = basic.DRAWS | nn.DRAWS | formulas.DRAWS | llm.DRAWS | sparse.DRAWS | vision.DRAWS
UNTUNED_SEED = 2029
"""No kernel was tuned on this seed's draws. Whoever tunes on them publishes another's."""
CASES = 15
WORST = 1.3


def race(op: str, seed: int, number: int, rounds: int) -> Result:
    dice = Dice(seed, number, *op.encode())
    use_threads(dice.choice([1, 2]))
    return DRAWS[op](dice).race(rounds=rounds)


def run() -> Iterator[Result]:
    keep_freed_memory()
    logging.getLogger("opdock.copy").setLevel(logging.ERROR)
    seed = int(os.environ.get("OPDOCK_BENCH_SEED", UNTUNED_SEED))
    for op in DRAWS:
        results = {number: race(op, seed, number, rounds=3) for number in range(quick_or(1, CASES))}
        ranked = sorted(results, key=lambda number: results[number].ratio)
        # A short race can meet a busy spell, so those that may be the worst get a long one.
        worst = max((race(op, seed, number, rounds=12) for number in ranked[-3:]), key=lambda result: result.ratio)
        median = results[ranked[len(ranked) // 2]]
        yield replace(median, work=f"Median: {median.work}")
        yield replace(worst, work=f"Worst: {worst.work}", target=WORST)
