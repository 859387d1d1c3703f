"""Runs one suite, in a process of its own."""

import importlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import TypeVar

from benches import report
from benches.harness import Result

T = TypeVar("T")


def apart(work: Callable[[], T]) -> T:
    """Calls `work` in a new process, which has this one's environment."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()


def run_apart(name: str) -> tuple[str, list[Result]]:
    """No suite inherits another's threads, memory or plugins, and one that crashes takes no other with it."""
    return apart(partial(run_suite, name))


def run_suite(name: str) -> tuple[str, list[Result]]:
    """Prints each result as it comes, and gives the suite's title with them all."""
    suite = importlib.import_module(f"benches.suites.{name}")
    title = (suite.__doc__ or name).splitlines()[0].rstrip(".")
    print(f"\n{title}", flush=True)
    results = []
    for result in suite.run():
        print(report.line(result), flush=True)
        results.append(result)
    return title, results
