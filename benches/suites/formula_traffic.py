"""Sectors that the CUDA kernels of formulas move, on the emulator.

Each warp's requests count, with no cache. The least is one read of each input that the op needs, and one write of each
output.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

import opdock
import opdock.cuda
from benches.harness import Result, build, quick_or

SECTOR_BYTES = 32
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def run() -> Iterator[Result]:
    opdock.cuda.emulate()
    formulas = opdock.load(build("plugins-example/formulas"))
    for dtype in DTYPES:
        for name in ("gelu", "swiglu", "softmax"):
            yield from both_ways(formulas, name, (256, 1024), dtype, 1.1)
        yield from both_ways(formulas, "layer_norm", (quick_or(256, 4096), 512), dtype, 1.1)
    yield from both_ways(formulas, "swiglu", (255, 1001), "bf16", 1.1)
    yield from both_ways(formulas, "softmax", (64, 4097), "bf16", 1.1)

    # These cost more: a row that is too long for the registers, odd rows with a weight, and few rows with one.
    yield from both_ways(formulas, "softmax", (8, 50_257), "bf16", None)
    yield from both_ways(formulas, "layer_norm", (quick_or(256, 4096), 257), "f32", None)
    yield from both_ways(formulas, "layer_norm", (64, 4096), "f32", None)


def both_ways(formulas: Any, name: str, shape: tuple[int, int], dtype: str, target: float | None) -> Iterator[Result]:
    shapes = {"swiglu": [shape, shape], "layer_norm": [shape, shape[1:], shape[1:]]}.get(name, [shape])
    inputs = [torch.randn(own, dtype=DTYPES[dtype]) for own in shapes]
    saved = [formulas.softmax(*inputs)] if name == "softmax" else inputs
    for op, arguments in [(name, inputs), (f"{name}_backward", [torch.randn_like(inputs[0]), *saved])]:
        on_device = [opdock.cuda.to_device(each) for each in arguments]
        opdock.cuda.take_traffic()
        results = as_list(getattr(formulas, op)(*on_device))
        moved = sum(launch.sectors_read + launch.sectors_written for launch in opdock.cuda.take_traffic())

        expected = as_list(getattr(formulas, op)(*arguments))
        for result, wanted in zip(results, expected, strict=True):
            result = torch.from_dlpack(result.__dlpack__(dl_device=(1, 0), copy=True))
            assert (result - wanted).abs().max() <= (2e-2 if dtype == "bf16" else 1e-4) * wanted.abs().max()
        # No gradient depends on the bias.
        needed = arguments[:-1] if op == "layer_norm_backward" else arguments
        least = sum(math.ceil(each.nbytes / SECTOR_BYTES) for each in needed + expected)
        yield Result(f"{op} {dtype} [{shape[0]},{shape[1]}]", moved, "the least", least, target, "count")


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]
