"""Native programs that make calls on request, so that the harness can interleave them."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path


class Driver:
    """A program that reads `CASE COUNT` lines, makes that many calls, and prints the last result."""

    def __init__(self, *command: Path | str) -> None:
        self._command = command
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, case: str, count: int) -> float:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        print(case, count, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def batch(self, case: str, count: int, expected: float) -> Callable[[], None]:
        """A contestant that makes `count` calls, and checks their result."""

        def run() -> None:
            assert self.ask(case, count) == expected, case

        return run

    def instructions(self, case: str) -> int:
        return instructions(self._command, case)


def instructions(command: Sequence[Path | str], case: str) -> int:
    """Of one call in a driver's program, by callgrind: the difference between two runs leaves out the start."""
    calls = 20_000
    return round((_count(command, case, 2 * calls) - _count(command, case, calls)) / calls)


def _count(command: Sequence[Path | str], case: str, calls: int) -> int:
    with tempfile.NamedTemporaryFile() as profile:
        counted = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={profile.name}", *command]
        run = subprocess.run(counted, input=f"{case} {calls}\n", capture_output=True, text=True, check=True)
    return int(re.findall(r"Collected : (\d+)", run.stderr)[-1])
