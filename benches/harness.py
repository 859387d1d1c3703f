"""What every suite uses: results, interleaved timing and builds."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Result:
    """One figure of ours beside a peer's. Lower is better."""

    work: str
    ours: float
    peer: str
    theirs: float
    target: float | None = None
    """The highest ratio that meets the goal, where there is one."""
    unit: Literal["seconds", "bytes", "count"] = "seconds"

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def missed(self) -> bool:
        return self.target is not None and self.ratio > self.target


def quick_or(quick: int, full: int) -> int:
    """`quick` under `--quick`."""
    return quick if "OPDOCK_BENCH_QUICK" in os.environ else full


def race(
    contestants: Mapping[str, Callable[[], object]],
    rounds: int = 41,
    batch_seconds: float = 0.003,
) -> dict[str, float]:
    """Seconds for one call of each contestant, in its best batch.

    They take many short turns, so that each has the same chance of a calm spell of the machine.
    """
    calls = {name: _calls_per_batch(call, batch_seconds) for name, call in contestants.items()}
    best = dict.fromkeys(contestants, float("inf"))
    for _ in range(quick_or(1, rounds)):
        for name, call in contestants.items():
            wait_until_idle()
            call()  # Wakes its threads and warms the cache.
            best[name] = min(best[name], _time(call, calls[name]) / calls[name])
    return best


def _time(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return time.perf_counter() - start


def _calls_per_batch(call: Callable[[], object], seconds: float) -> int:
    call()
    count = 1
    while (elapsed := _time(call, count)) < seconds / 4:
        count *= 4
    return max(1, round(count * seconds / elapsed))


def wait_until_idle() -> None:
    """Waits for the last contestant's workers to stop spinning, as they would slow the next."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


@cache
def build(folder: str) -> Path:
    """Builds the crate in `folder` of the repository for release, and gives its library or program."""
    manifest = ROOT / folder / "Cargo.toml"
    # The whole workspace, as the scripts build it: one crate alone would get its dependencies built again.
    command = ["cargo", "build", "--quiet", "--release", "--workspace", "--message-format=json-render-diagnostics"]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    messages = [json.loads(line) for line in output.splitlines()]
    files = [
        file
        for message in messages
        if message["reason"] == "compiler-artifact" and Path(message["manifest_path"]) == manifest
        for file in message["filenames"]
        if file == message["executable"] or file.endswith((".so", ".dylib"))
    ]
    return Path(files[-1])
