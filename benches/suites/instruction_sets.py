"""Each instruction set that this CPU can run, with PyTorch held to the same.

Both choose theirs as they load, so each set runs in a process of its own, on one thread.
"""

import os
import platform
from collections.abc import Iterator
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from benches.harness import Result
from benches.matches import keep_freed_memory, llm, nn, sparse, use_threads
from benches.report import cpu_flags
from benches.runner import apart

VARIABLES = ["OPDOCK_SIMD", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA"]

# The flag that a CPU needs for each set, and the value of each variable. The two libraries go no lower than SSE4.
X86_SETS = {
    "SSE2": ("sse2", ["portable", "default", "SSE4_2", "SSE41"]),
    "AVX2": ("avx2", ["avx2", "avx2", "AVX2", "AVX2"]),
    "AVX-512": ("avx512_vbmi2", ["avx512", "avx512", "AVX512_E1", "AVX512_CORE_BF16"]),
}


def rows() -> list[Result]:
    keep_freed_memory()
    use_threads(1)
    torch.manual_seed(0)
    x, narrow = torch.randn(1024, 1024), torch.randn(1024, 1024, dtype=torch.bfloat16)
    matrix = sparse.random_csr(np.random.default_rng(0), np.full(20_000, 20), 20_000)
    matches = [
        nn.softmax(x, 1),
        nn.softmax(x, 0),
        nn.softmax(narrow, 1),
        nn.rms_norm(x, x[0]),
        nn.swiglu(x, x + 1),
        sparse.spmm(matrix, torch.randn(20_000, 64)),
        llm.paged_attention(torch.randn(1, 32, 128), 8, 2048),
        llm.matmul_int4(narrow[:1], 4096),
    ]
    return [match.race(rounds=15) for match in matches]


def run() -> Iterator[Result]:
    if platform.machine() != "x86_64":
        yield from rows()
        return
    for name, (flag, values) in X86_SETS.items():
        if flag in cpu_flags():
            with patch.dict(os.environ, zip(VARIABLES, values, strict=True)):
                yield from (replace(result, work=f"{name}: {result.work}") for result in apart(rows))
