"""A sweep of shapes, axes, dtypes and layouts.

`OPDOCK_BENCH_SEED` chooses the draws.
"""

import os
from collections.abc import Iterator
from dataclasses import replace

from benches.draws import DRAWS, Dice
from benches.harness import Result, quick_or
from benches.matches import keep_freed_memory, use_threads

UNTUNED_SEED = 2026
"""No kernel was tuned on this seed's draws. Whoever tunes on them publishes another's."""
CASES = 15
WORST = 1.3


def cases(op: str, seed: int) -> Iterator[Result]:
    for number in range(quick_or(1, CASES)):
        dice = Dice(seed, number, *op.encode())
        use_threads(dice.choice([1, 2]))
        match = DRAWS[op](dice)
        result = match.race(rounds=4)
        # A short race can meet a busy spell, so a case that may be the worst gets a long one.
        yield result if result.ratio < WORST else match.race(rounds=15)


def run() -> Iterator[Result]:
    keep_freed_memory()
    seed = int(os.environ.get("OPDOCK_BENCH_SEED", UNTUNED_SEED))
    for op in DRAWS:
        results = sorted(cases(op, seed), key=lambda result: result.ratio)
        median, worst = results[len(results) // 2], results[-1]
        yield replace(median, work=f"Median: {median.work}")
        yield replace(worst, work=f"Worst: {worst.work}", target=WORST)
