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
from benches.suites.formulas import DTYPES, input_shapes

SECTOR_BYTES = 32
TARGET = 1.1


def run() -> Iterator[Result]:
    opdock.cuda.emulate()
    formulas = opdock.load(build("plugins-example/formulas"))
    for dtype in DTYPES:
        for name in ("gelu", "swiglu", "softmax"):
            yield from both_ways(formulas, name, (256, 1024), dtype)
        yield from both_ways(formulas, "layer_norm", (quick_or(256, 2048), 512), dtype)
    yield from both_ways(formulas, "swiglu", (255, 1001), "bf16")
    for shape in [(64, 1001), (64, 4097), (8, 50_257)]:
        yield from both_ways(formulas, "softmax", shape, "bf16")
    yield from both_ways(formulas, "layer_norm", (64, 8192), "f32")
    yield from both_ways(formulas, "layer_norm", (128, 1001), "bf16")

    # The worst cases: a row that is too long for shared memory, and short odd rows.
    yield from both_ways(formulas, "softmax", (2, 128_256), "bf16")
    yield from both_ways(formulas, "softmax", (256, 3), "bf16")
    yield from both_ways(formulas, "softmax", (256, 77), "bf16")
    yield from both_ways(formulas, "layer_norm", (256, 77), "bf16")


def both_ways(formulas: Any, name: str, shape: tuple[int, int], dtype: str) -> Iterator[Result]:
    inputs = [torch.randn(own, dtype=DTYPES[dtype]) for own in input_shapes(name, shape)]
    saved = [formulas.softmax(*inputs)] if name == "softmax" else inputs
    for op, arguments in [(name, inputs), (f"{name}_backward", [torch.randn_like(inputs[0]), *saved])]:
        on_device = [opdock.cuda.to_device(each) for each in arguments]
        opdock.cuda.take_traffic()
        results = as_list(getattr(formulas, op)(*on_device))
        moved = sum(launch.sectors_read + launch.sectors_written for launch in opdock.cuda.take_traffic())

        expected = as_list(getattr(formulas, op)(*arguments))
        for result, wanted in zip(results, expected, strict=True):
            result = torch.utils.dlpack.from_dlpack(result.__dlpack__(dl_device=(1, 0), copy=True))
            assert (result - wanted).abs().max() <= (2e-2 if dtype == "bf16" else 1e-4) * wanted.abs().max()
        # No gradient depends on the bias.
        needed = arguments[:-1] if op == "layer_norm_backward" else arguments
        least = sum(math.ceil(each.nbytes / SECTOR_BYTES) for each in needed + expected)
        yield Result(f"{op} {dtype} [{shape[0]},{shape[1]}]", moved, "the least", least, TARGET, "count")


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]
