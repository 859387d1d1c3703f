"""How soon a cancelled call returns.

Each example op gets deadlines at even steps through a long call. A row has the longest time from one to the return.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import opdock
from benches.harness import Result, build, quick_or
from benches.suites.scaling import SIZE, random_coo

GOAL = 0.01
RANDOM = np.random.default_rng(0)

Calls = dict[str, Callable[[], object]]


def floats(*shape: int) -> Any:
    return RANDOM.random(shape, np.float32)


def basic_calls(basic: Any) -> Calls:
    x, rows = floats(4096, 4096), RANDOM.permutation(4096)
    halves, places = floats(1 << 20).astype(np.float16), RANDOM.permutation(1 << 20)
    quantized = basic.quantize(x, scale=0.01)
    square = floats(1024, 1024)
    return {
        "add_one": partial(basic.add_one, x),
        "axpb": partial(basic.axpb, x, x),
        "add_smooth": partial(basic.add_smooth, x, x),
        "concat": partial(basic.concat, [x, x.T]),
        "split": partial(basic.split, x, sizes=[96, 4000], axis=1),
        "full": partial(basic.full, shape=x.shape),
        "quantize": partial(basic.quantize, x, scale=0.01),
        "dequantize": partial(basic.dequantize, quantized),
        "index_add": partial(basic.index_add, x, rows, x),
        "index_add in f16": partial(basic.index_add, halves, places, halves),
        "matmul_scale": partial(basic.matmul_scale, x[:1024], x),
        "matmul_scale_double_backward": partial(basic.matmul_scale_double_backward, *[square] * 5),
    }


def nn_calls(nn: Any) -> Calls:
    x, row = floats(4096, 4096), floats(4096)
    rstd = floats(4096)
    return {
        "rms_norm": partial(nn.rms_norm, x, row),
        "rms_norm_backward": partial(nn.rms_norm_backward, x, x, row, rstd),
        "rms_norm_double_backward": partial(nn.rms_norm_double_backward, x, row, x, x, row, rstd),
        "softmax": partial(nn.softmax, x),
        "softmax down columns": partial(nn.softmax, x, axis=0),
        "softmax_backward down columns": partial(nn.softmax_backward, x, x, axis=0),
        "softmax_double_backward down columns": partial(nn.softmax_double_backward, x, x, x, axis=0),
        "swiglu": partial(nn.swiglu, x, x),
        "swiglu_double_backward": partial(nn.swiglu_double_backward, *[x] * 5),
    }


def formula_calls(formulas: Any) -> Calls:
    x, row = floats(4096, 4096), floats(4096)
    return {
        "gelu": partial(formulas.gelu, x),
        "gelu_double_backward": partial(formulas.gelu_double_backward, x, x, x),
        "lerp_backward": partial(formulas.lerp_backward, x, x, row, row[:, None]),
        "softmax of one row": partial(formulas.softmax, x.reshape(-1)),
        "layer_norm_backward": partial(formulas.layer_norm_backward, x, x, row, row),
        "layer_norm_double_backward": partial(formulas.layer_norm_double_backward, x, x, row, row, x, row, row),
    }


def llm_calls(llm: Any) -> Calls:
    x, tokens = floats(4096, 4096), np.arange(4096)
    q, k = floats(4096, 32, 128), floats(4096, 8, 128)
    caches = floats(256, 16, 8, 128), floats(256, 16, 8, 128)
    tables, lengths = np.tile(np.arange(256, dtype=np.int32), (32, 1)), np.full(32, 4096, np.int32)
    cos_sin = np.full((4096, 128), 0.5**0.5, np.float32)
    weight = RANDOM.integers(256, size=(4096, 2048), dtype=np.uint8)
    return {
        "add_rms_norm": partial(llm.add_rms_norm, x.copy(), x.copy(), floats(4096)),
        "rotary": partial(llm.rotary, q.copy(), k.copy(), tokens, cos_sin),
        "write_cache": partial(llm.write_cache, *caches, k, k, tokens),
        "paged_attention": partial(llm.paged_attention, q[:32], *caches, tables, lengths, scale=0.1),
        "quantize_fp8": partial(llm.quantize_fp8, x, np.float32(1)),
        "matmul_int4": partial(llm.matmul_int4, x[:256], weight, floats(4096, 128)),
    }


def sparse_calls(sparse: Any) -> Calls:
    coo, dense, narrow = random_coo(4_000_000), floats(2048, 2048), floats(SIZE, 8)
    csr = coo.tocsr()
    return {
        "to_csr of COO": partial(sparse.to_csr, coo),
        "to_coo of dense": partial(sparse.to_coo, dense),
        "to_dense": partial(sparse.to_dense, sparse.to_coo(dense)),
        "add": partial(sparse.add, csr, csr),
        "relu of COO": partial(sparse.relu, coo),
        "spmm of CSR": partial(sparse.spmm, csr, narrow),
        "spmm of COO": partial(sparse.spmm, coo, narrow),
        "masked_matmul": partial(sparse.masked_matmul, narrow, narrow.reshape(8, SIZE), csr),
    }


def vision_calls(vision: Any) -> Calls:
    corners = 20 * floats(200_000, 2)
    return {"nms": partial(vision.nms, np.hstack([corners, corners + 1]), floats(len(corners)))}


def delay(call: Callable[[], object], timeout: float) -> float:
    """Seconds from the deadline to the call's return, whether it gave up or finished."""
    deadline = time.perf_counter() + timeout
    with contextlib.suppress(TimeoutError), opdock.Cancellation(timeout=timeout):
        call()
    return time.perf_counter() - deadline


def longest_delay(call: Callable[[], object]) -> float:
    call()  # A first call may take many times as long, which would put every deadline after the end.
    start = time.perf_counter()
    call()
    steps = quick_or(2, 12)
    timeouts = np.arange(1, steps) / steps * (time.perf_counter() - start)
    # The better of two tries leaves out a moment in which another program had the core.
    return max(min(delay(call, timeout) for _ in range(2)) for timeout in timeouts)


def run() -> Iterator[Result]:
    plugins = {
        "basic": basic_calls,
        "formulas": formula_calls,
        "nn": nn_calls,
        "llm": llm_calls,
        "sparse": sparse_calls,
        "vision": vision_calls,
    }
    for name, calls_of in plugins.items():
        calls = calls_of(opdock.load(build(f"plugins-example/{name}")))
        delays = {work: longest_delay(call) for work, call in calls.items()}
        print("   ", ", ".join(f"{work} {1000 * seconds:.1f} ms" for work, seconds in delays.items()))
        slowest = max(delays, key=delays.__getitem__)
        yield Result(f"The slowest of `{name}` to stop: {slowest}", delays[slowest], "10 ms", GOAL, 1.0)
