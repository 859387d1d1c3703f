"""The kernels of a language model.

The heads are those of Llama 3 8B. Each row runs on one thread and on two.
"""

from collections.abc import Iterator

import torch

from benches.harness import Result
from benches.matches import keep_freed_memory, llm, use_threads

F32, BF16 = torch.float32, torch.bfloat16
QUERY_HEADS, KEY_HEADS, WIDTH = 32, 8, 128
HIDDEN = QUERY_HEADS * WIDTH


def rows() -> Iterator[Result]:
    for dtype in (F32, BF16):
        q = torch.randn(1, QUERY_HEADS, WIDTH, dtype=dtype)
        yield llm.paged_attention(q, KEY_HEADS, 2048).race(0.8)
        yield llm.paged_attention(q, KEY_HEADS, 2048, folds_groups=True).race()

    # The peer is fast only in bf16.
    yield llm.matmul_int4(torch.randn(1, HIDDEN, dtype=BF16), HIDDEN).race(1.0)
    yield llm.matmul_int4(torch.randn(16, HIDDEN, dtype=BF16), HIDDEN).race(rounds=11)

    for tokens, dtype in [(512, F32), (512, BF16), (8, BF16)]:
        x, residual = (torch.randn(tokens, HIDDEN, dtype=dtype) for _ in range(2))
        yield llm.add_rms_norm(x, residual, torch.rand(HIDDEN, dtype=dtype) + 0.5, compiles=True).race(0.7)
        q, k = (torch.randn(tokens, heads, WIDTH, dtype=dtype) for heads in (QUERY_HEADS, KEY_HEADS))
        yield llm.rotary(q, k, compiles=True).race(0.7)


def run() -> Iterator[Result]:
    keep_freed_memory()
    torch.manual_seed(0)
    for threads in (1, 2):
        use_threads(threads)
        yield from rows()
