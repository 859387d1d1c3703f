"""Kernels that are made from formulas.

Every contestant is called from Python, and writes into given outputs. PyTorch's backward pass is the compiled form of
the functions that its autograd calls, with all that its forward pass saves.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import opdock
from benches.harness import Result, build, quick_or, race

aten = torch.ops.aten
Shape = tuple[int, int]
SHAPES = {"gelu": (4096, 4096), "swiglu": (4096, 4096), "softmax": (4096, 1024), "layer_norm": (4096, 4096)}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
HAND_WRITTEN = ["swiglu", "softmax"]

FORWARD: dict[str, Callable[..., Sequence[Tensor]]] = {
    "gelu": lambda x: [torch.nn.functional.gelu(x)],
    "swiglu": lambda gate, up: [torch.nn.functional.silu(gate) * up],
    "softmax": lambda x: [x.softmax(-1)],
    "layer_norm": lambda x, weight, bias: [torch.layer_norm(x, weight.shape, weight, bias)],
}
BACKWARD: dict[str, Callable[..., Sequence[Tensor]]] = {
    "gelu": lambda grad, x: [aten.gelu_backward(grad, x)],
    "swiglu": lambda grad, gate, up: [aten.silu_backward(grad * up, gate), grad * torch.nn.functional.silu(gate)],
    "softmax": lambda grad, y: [aten._softmax_backward_data(grad, y, -1, y.dtype)],
    "layer_norm": lambda grad, x, weight, bias, mean, rstd: aten.native_layer_norm_backward(
        grad, x, weight.shape, mean, rstd, weight, bias, [True] * 3
    ),
}


def run() -> Iterator[Result]:
    yield loading()
    formulas, nn = (opdock.load(build(f"plugins-example/{name}")) for name in ("formulas", "nn"))
    for threads in (1, 2):
        opdock.set_num_threads(threads)
        torch.set_num_threads(threads)
        for name, shape in SHAPES.items():
            for dtype in DTYPES:
                targets: dict[str, float | None] = {"torch.compile": 1.0}
                if name in HAND_WRITTEN:
                    targets["nn"] = 1.3
                for is_backward in (False, True):
                    yield from compare(formulas, nn, name, shape, dtype, is_backward, targets)

    # Other shapes have no target: in the cache, with short rows, with odd ones, and with one long one.
    opdock.set_num_threads(1)
    yield from compare(formulas, nn, "swiglu", (32, 4096), "f32", False, {"nn": None})
    for shape in [(32, 4096), (65536, 64), (1024, 4097), (1, 1 << 22)]:
        yield from compare(formulas, nn, "softmax", shape, "f32", False, {"nn": None})


def input_shapes(name: str, shape: Shape) -> list[tuple[int, ...]]:
    if name == "layer_norm":
        return [shape, shape[1:], shape[1:]]
    return [shape, shape] if name == "swiglu" else [shape]


def compare(
    formulas: Any, nn: Any, name: str, shape: Shape, dtype: str, is_backward: bool, targets: dict[str, float | None]
) -> Iterator[Result]:
    shapes = input_shapes(name, shape)
    inputs = [torch.randn(own, dtype=DTYPES[dtype]) for own in shapes]
    saved = []
    if is_backward:
        if name == "layer_norm":
            saved = [inputs[0].float().mean(-1, True), (inputs[0].float().var(-1, False, True) + 1e-5).rsqrt()]
        inputs = [torch.randn_like(inputs[0]), *(FORWARD[name](*inputs) if name == "softmax" else inputs)]
    outputs = [torch.empty(own, dtype=DTYPES[dtype]) for own in (shapes if is_backward else [shape])]
    function = (BACKWARD if is_backward else FORWARD)[name]

    def peer(*tensors: Tensor) -> None:
        for output, result in zip(outputs, function(*tensors), strict=True):
            output.copy_(result)

    op = f"{name}_backward" if is_backward else name
    out = outputs[0] if len(outputs) == 1 else tuple(outputs)
    contestants: dict[str, Callable[[], object]] = {"opdock": partial(getattr(formulas, op), *inputs, out=out)}
    if "nn" in targets:
        contestants["nn"] = partial(getattr(nn, op), *inputs, out=out)
    if "torch.compile" in targets:
        torch.compiler.reset()
        contestants["torch.compile"] = partial(torch.compile(peer, dynamic=False), *inputs, *saved)

    expected = function(*(tensor.float() for tensor in inputs + saved))
    for contestant in contestants.values():
        for output in outputs:
            output.fill_(torch.nan)
        contestant()
        for output, wanted in zip(outputs, expected, strict=True):
            tolerance = 2e-2 if dtype == "bf16" or shape[1] > 10_000 else 1e-4
            assert (output - wanted).abs().max() <= tolerance * wanted.abs().max()

    times = race(contestants, rounds=15)
    threads = opdock.get_num_threads()
    work = f"{op} {dtype} [{shape[0]},{shape[1]}], {threads} thread{'s' * (threads > 1)}"
    for other, target in targets.items():
        yield Result(work, times["opdock"], "the kernel in nn" if other == "nn" else other, times[other], target)


LOAD = """
import sys, time, opdock
start = time.perf_counter()
opdock.load(sys.argv[1])
print(time.perf_counter() - start)
"""


def loading() -> Result:
    """Each load is the first in a new process."""

    def seconds(library: Path) -> float:
        return float(subprocess.check_output([sys.executable, "-c", LOAD, library]))

    libraries = [build(f"plugins-example/{name}") for name in ("formulas", "basic")]
    turns = [[seconds(library) for library in libraries] for _ in range(quick_or(1, 9))]
    ours, basic = map(min, zip(*turns, strict=True))
    return Result("Loading formulas", ours, "loading basic, plus 5 ms", basic + 0.005, 1.0)
