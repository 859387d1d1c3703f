"""The example kernels.

Each is called from Python, on one thread and on two. Beside ONNX Runtime and memcpy, both sides write a given output.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx.helper import make_node

from benches import onnx_peer
from benches.harness import Result, race
from benches.matches import keep_freed_memory, plugin, sparse, use_threads, vision
from benches.matches import nn as nn_matches
from benches.onnx_peer import Array

ORT = onnx_peer.NAME
Shape = tuple[int, int]
Targets = dict[str, float | None]

random = np.random.default_rng(0)
copier = ThreadPoolExecutor(1)


def run() -> Iterator[Result]:
    keep_freed_memory()
    nn = plugin("nn")
    for threads in (1, 2):
        use_threads(threads)
        yield from rms_norm(nn, (4096, 4096), threads, {ORT: 0.9, "memcpy": 1.1})
        yield from rms_norm_allocating(nn, threads)
        yield from rms_norm_bf16(nn, threads)
        yield from rms_norm(nn, (32, 4096), threads, {ORT: 0.7})
        for shape in [(4096, 576), (1024, 4097), (1, 1 << 22), (65536, 64)]:
            yield from rms_norm(nn, shape, threads, {ORT: None})
        for shape in [(4096, 1024), (4096, 576), (1024, 4097), (32, 50257), (1, 1 << 22), (65536, 64)]:
            yield from softmax(nn, shape, threads, 0.9)
        for sizes, axis in [((512, 1024, 2), 1), ((64, 1000, 7), 1), ((8, 21, 8192), 1), ((2048, 1024), 0)]:
            yield nn_matches.softmax(torch.from_numpy(normal(*sizes)), axis).race(1.0, rounds=21)
        yield from swiglu(nn, threads)
        yield from sparse_rows()
        yield vision.nms(random, 5000, 1000).race(0.5, rounds=11)
        yield vision.nms(random, 5000, 100).race(rounds=11)


def sparse_rows() -> Iterator[Result]:
    """Matrices with 20 entries in each row, and one whose first rows hold most."""
    size = 20_000
    even, other = (sparse.random_csr(random, np.full(size, 20), size) for _ in range(2))
    skewed = sparse.random_csr(random, 1 + 40_000 // np.arange(3, size + 3), size)
    for matrix, columns in [(even, 64), (even, 8), (even, 100), (skewed, 64)]:
        match = sparse.spmm(matrix, torch.from_numpy(normal(size, columns)))
        yield replace(match, work=match.work.replace("CSR", "skewed CSR" if matrix is skewed else "CSR")).race(0.9)
    yield sparse.add(even, other).race(1.0)


def compare(
    work: str,
    threads: int,
    ours: Callable[[], object],
    peers: dict[str, Callable[[], object]],
    targets: Targets,
) -> Iterator[Result]:
    times = race({"opdock": ours} | {name: peers[name] for name in targets})
    for name, target in targets.items():
        yield Result(
            f"{work}, {threads} thread{'s' * (threads > 1)}",
            times["opdock"],
            name,
            times[name],
            target,
        )


def checked(ours: Callable[[], object], output: Any, rtol: float, atol: float = 0) -> Callable[[], object]:
    """`ours`, once it has been seen to write what the peer has left in `output`."""
    written = torch.as_tensor(output)
    expected = written.clone()
    written.fill_(torch.nan)
    ours()
    torch.testing.assert_close(written, expected, rtol=rtol, atol=atol)
    return ours


def normal(*shape: int) -> Array:
    return random.standard_normal(shape, dtype=np.float32)


def label(shape: Shape) -> str:
    return f"[{shape[0]},{shape[1]}]"


def fastest_copy(source: Array, target: Array, threads: int) -> Callable[[], object]:
    """The C library's memcpy on each thread, or PyTorch's copy if its ready workers make that faster."""
    half = len(source) // 2 if threads > 1 else len(source)

    def memcpy() -> None:
        other = copier.submit(np.copyto, target[half:], source[half:]) if threads > 1 else None
        np.copyto(target[:half], source[:half])
        if other:
            other.result()

    copies: dict[str, Callable[[], object]] = {
        "memcpy": memcpy,
        "torch": partial(torch.from_numpy(target).copy_, torch.from_numpy(source)),
    }
    times = race(copies, rounds=3)
    return copies[min(times, key=times.__getitem__)]


def rms_norm(nn: Any, shape: Shape, threads: int, targets: Targets) -> Iterator[Result]:
    x, weight, y = normal(*shape), normal(shape[1]), np.zeros(shape, np.float32)
    ort = onnx_peer.into(
        y,
        [make_node("RMSNormalization", ["x", "w"], ["y"])],
        {"x": x, "w": weight},
        threads,
    )
    ort()
    # The peer's f32 sum drifts on a long row.
    ours = checked(lambda: nn.rms_norm(x, weight, out=y), y, rtol=1e-5 if shape[1] < 10_000 else 1e-2)
    peers = {ORT: ort} | ({"memcpy": fastest_copy(x, y, threads)} if "memcpy" in targets else {})
    yield from compare(f"rms_norm f32 {label(shape)}", threads, ours, peers, targets)


def rms_norm_allocating(nn: Any, threads: int) -> Iterator[Result]:
    x, weight = normal(4096, 4096), normal(4096)
    y = np.zeros_like(x)
    nn.rms_norm(x, weight, out=y)
    assert np.array_equal(nn.rms_norm(x, weight), y)
    peers: dict[str, Callable[[], object]] = {"a given output": lambda: nn.rms_norm(x, weight, out=y)}
    work = "rms_norm f32 [4096,4096], allocating"
    yield from compare(work, threads, lambda: nn.rms_norm(x, weight), peers, {"a given output": 1.15})


@torch.compile(dynamic=False)
def compiled_rms_norm(x: torch.Tensor, weight: torch.Tensor, y: torch.Tensor) -> None:
    y.copy_(torch.rms_norm(x, weight.shape, weight, 1e-5))


def rms_norm_bf16(nn: Any, threads: int) -> Iterator[Result]:
    x, weight = (torch.from_numpy(array).bfloat16() for array in (normal(4096, 4096), normal(4096)))
    y = torch.zeros_like(x)
    compiled_rms_norm(x, weight, y)
    ours = checked(lambda: nn.rms_norm(x, weight, out=y), y, rtol=2**-7)
    peers: dict[str, Callable[[], object]] = {"torch.compile": lambda: compiled_rms_norm(x, weight, y)}
    work = "rms_norm bf16 [4096,4096]"
    yield from compare(work, threads, ours, peers, {"torch.compile": 0.5})


def softmax(nn: Any, shape: Shape, threads: int, target: float | None) -> Iterator[Result]:
    x, y = normal(*shape), np.zeros(shape, np.float32)
    ort = onnx_peer.into(y, [make_node("Softmax", ["x"], ["y"])], {"x": x}, threads)
    ort()
    ours = checked(lambda: nn.softmax(x, out=y), y, rtol=1e-5 if shape[1] < 10_000 else 1e-2)
    yield from compare(f"softmax f32 {label(shape)}", threads, ours, {ORT: ort}, {ORT: target})


def swiglu(nn: Any, threads: int) -> Iterator[Result]:
    gate, up, y = (
        normal(4096, 4096),
        normal(4096, 4096),
        np.zeros((4096, 4096), np.float32),
    )
    nodes = [
        make_node("Sigmoid", ["gate"], ["sigmoid"]),
        make_node("Mul", ["gate", "sigmoid"], ["silu"]),
        make_node("Mul", ["silu", "up"], ["y"]),
    ]
    ort = onnx_peer.into(y, nodes, {"gate": gate, "up": up}, threads)
    ort()
    ours = checked(lambda: nn.swiglu(gate, up, out=y), y, rtol=1e-4, atol=1e-5)
    a, b, product = map(torch.from_numpy, (gate, up, y))
    peers = {ORT: ort, "a plain a*b": lambda: torch.mul(a, b, out=product)}
    targets: Targets = {ORT: 0.7, "a plain a*b": 1.15}
    yield from compare("swiglu f32 [4096,4096]", threads, ours, peers, targets)
