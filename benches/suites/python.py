"""Calls from Python."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import tvm_ffi

import opdock
from benches import tvm_peer
from benches.harness import Result, build, race

REPEATS = 10
"""Calls in one timed function, so that the harness's own call hardly counts."""
MOST_ELEMENTS = 256
"""In an array whose shape is new."""


def function(body: str, **names: Any) -> Any:
    """A function of no arguments, in which `names` are local."""
    exec(f"def call({', '.join(f'{name}={name}' for name in names)}):\n    {body}", names)
    return names["call"]


def repeated(statement: str, **names: Any) -> Any:
    return function("; ".join([statement] * REPEATS), **names)


def calls(kind: str, make: Any, target: float) -> Iterator[Result]:
    ours, theirs = opdock.load(build("plugins-example/basic")), tvm_ffi.load_module(str(tvm_peer.library()))
    x, z, y = make(1), make(2), make(0)
    rows = [
        ("add_one", "op(x, out=y)", "op(x, y)", 2),
        ("axpb", "op(x, z, alpha=2.0, k=3, out=y)", "op(x, z, y, 2.0, 3)", 7),
    ]
    for name, our_call, their_call, expected in rows:
        contestants = {
            "ours": repeated(our_call, op=ours[name], x=x, z=z, y=y),
            "theirs": repeated(their_call, op=getattr(theirs, name), x=x, z=z, y=y),
        }
        for call in contestants.values():
            y[0] = 0
            call()
            assert y[0] == expected
        seconds = {who: time / REPEATS for who, time in race(contestants, rounds=200).items()}
        yield Result(f"{name} with out=, {kind}", seconds["ours"], "tvm-ffi", seconds["theirs"], target)

    contestants = {
        "ours": repeated("op(x, z, alpha=2.0, out=y); op(x, z, alpha=4.0, out=y)", op=ours.axpb, x=x, z=z, y=y),
        "theirs": repeated("op(x, z, y, 2.0, 0); op(x, z, y, 4.0, 0)", op=theirs.axpb, x=x, z=z, y=y),
    }
    for call in contestants.values():
        y[0] = 0
        call()
        assert y[0] == 6
    seconds = {who: time / REPEATS / 2 for who, time in race(contestants, rounds=200).items()}
    yield Result(f"axpb with two values of alpha in turn, {kind}", seconds["ours"], "tvm-ffi", seconds["theirs"])

    contestants = {"ours": repeated("op(x)", op=ours.add_one, x=x), "theirs": repeated("x + x", x=x)}
    seconds = {who: time / REPEATS for who, time in race(contestants).items()}
    yield Result(f"add_one allocating, {kind}", seconds["ours"], f"{kind}'s own x + x", seconds["theirs"])


def always_new() -> Iterator[Result]:
    """Calls that go through several times more shapes, or values of a param, than any cache of ours holds."""
    ours, theirs = opdock.load(build("plugins-example/basic")), tvm_ffi.load_module(str(tvm_peer.library()))
    x, z, y = (np.full(MOST_ELEMENTS, value, np.float32) for value in (1, 2, 0))
    sizes = range(1, MOST_ELEMENTS + 1)
    shapes = [(a, b, c) for a in sizes for b in sizes[: len(sizes) // a] for c in sizes[: len(sizes) // (a * b)]]
    pairs = [tuple(array[: math.prod(shape)].reshape(shape) for array in (x, y)) for shape in shapes]
    alphas = [float(alpha) for alpha in range(len(shapes), 0, -1)]
    names = {"pairs": pairs, "alphas": alphas, "x": x[:1], "z": z[:1], "y": y[:1]}
    rows = [
        ("add_one", "a new shape", "for x, y in pairs: op(x, out=y)", "for x, y in pairs: op(x, y)", 2, 1.0),
        (
            "axpb",
            "a new value of alpha",
            "for alpha in alphas: op(x, z, alpha=alpha, out=y)",
            "for alpha in alphas: op(x, z, y, alpha, 0)",
            3,
            1.5,
        ),
    ]
    for name, novelty, our_loop, their_loop, expected, target in rows:
        contestants = {
            "ours": function(our_loop, op=ours[name], **names),
            "theirs": function(their_loop, op=getattr(theirs, name), **names),
        }
        for call in contestants.values():
            y[0] = 0
            call()
            assert y[0] == expected
        seconds = {who: time / len(shapes) for who, time in race(contestants, rounds=100).items()}
        work = f"{name} with {novelty} in each call, NumPy"
        yield Result(work, seconds["ours"], "tvm-ffi", seconds["theirs"], target)

    # An op with a hook has no outline, so each of its new shapes is planned whole.
    softmax, loop = opdock.load(build("plugins-example/nn")).softmax, "for x, y in pairs: op(x, out=y)"
    contestants = {
        "ours": function(loop, op=softmax, pairs=pairs),
        "theirs": function("for x, y in pairs: op(x, out=y); op(x, out=y)", op=softmax, pairs=pairs),
    }
    once, twice = (time / len(shapes) for time in race(contestants).values())
    yield Result("softmax, which has a hook, with a new shape in each call, NumPy", once, "a repeat", twice - once)


def run() -> Iterator[Result]:
    yield from always_new()
    yield from calls("NumPy", lambda value: np.full(1, value, np.float32), 0.6)
    yield from calls("torch", lambda value: torch.full([1], value, dtype=torch.float32), 1.3)
