"""The ops of `llm`, beside PyTorch's own, or a few lines of it that may be compiled."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benches.matches import PYTORCH, Match, assert_alike, described, plugin, with_torch

BLOCK = 16
"""The tokens in one block of a cache."""
GROUP = 32
"""The 4-bit weights that share a scale."""


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    residual.add_(x)
    x.copy_(torch.rms_norm(residual, weight.shape, weight, 1e-5))


def _rotary(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    cos, sin = cos_sin[positions, None].chunk(2, -1)
    for heads in (q, k):
        x, y = heads.chunk(2, -1)
        heads.copy_(torch.cat([x * cos - y * sin, y * cos + x * sin], -1))


def _write_cache(key_cache: Tensor, value_cache: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    key_cache.flatten(0, 1).index_copy_(0, slots, key)
    value_cache.flatten(0, 1).index_copy_(0, slots, value)


@cache
def _compiled(function: Callable[..., None]) -> Callable[..., None]:
    return torch.compile(function, dynamic=False, fullgraph=True)


def _in_place(work: str, op: Any, peer: Callable[..., None], arguments: list[Tensor], compiles: bool = False) -> Match:
    """The match of two functions that write into their first two arguments."""
    calls = [partial(each, *arguments) for each in (op, _compiled(peer) if compiles else peer)]
    before, results = [tensor.clone() for tensor in arguments[:2]], []
    for call in calls:
        call()
        results.append([tensor.clone() for tensor in arguments[:2]])
        for tensor, original in zip(arguments, before, strict=False):
            tensor.copy_(original)
    assert_alike(*results)
    return Match(work, calls[0], "torch.compile" if compiles else PYTORCH, calls[1])


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, compiles: bool = False) -> Match:
    op = plugin("llm").add_rms_norm
    return _in_place(f"add_rms_norm {described(x)}", op, _add_rms_norm, [x, residual, weight], compiles)


def rotary(q: Tensor, k: Tensor, compiles: bool = False) -> Match:
    tokens, _, width = q.shape
    angles = torch.rand(4096, width // 2) * 2 * torch.pi
    arguments = [q, k, torch.randint(len(angles), [tokens]), torch.cat([angles.cos(), angles.sin()], 1).to(q.dtype)]
    work = f"rotary {described(q)} and {k.shape[1]} key heads"
    return _in_place(work, plugin("llm").rotary, _rotary, arguments, compiles)


def write_cache(key: Tensor, value: Tensor) -> Match:
    blocks = 2 * len(key) // BLOCK + 1
    caches = [key.new_zeros(blocks, BLOCK, *key.shape[1:]) for _ in range(2)]
    arguments = [*caches, key, value, torch.randperm(blocks * BLOCK)[: len(key)]]
    return _in_place(f"write_cache {described(key)}", plugin("llm").write_cache, _write_cache, arguments)


def paged_attention(q: Tensor, key_heads: int, tokens: int, folds_groups: bool = False) -> Match:
    """Our cache has its blocks in random order, and the peer's is contiguous for each head.

    With `folds_groups` the peer takes the heads of a group for the queries of one head, and reads its cache less.
    """
    (sequences, _, width), blocks = q.shape, -(-tokens // BLOCK)
    tables = torch.randperm(sequences * blocks).view(sequences, blocks)
    caches = [torch.randn(sequences * blocks, BLOCK, key_heads, width).to(q.dtype) for _ in range(2)]
    k, v = (cache[tables].flatten(1, 2)[:, :tokens].transpose(1, 2).contiguous() for cache in caches)
    queries = q.unflatten(1, (key_heads, -1)) if folds_groups else q[:, :, None]
    lengths = torch.full([sequences], tokens, dtype=torch.int32)
    ours = partial(plugin("llm").paged_attention, q, *caches, tables.int(), lengths, scale=width**-0.5)
    theirs = partial(functional.scaled_dot_product_attention, queries, k, v, enable_gqa=not folds_groups)
    assert_alike(ours(), theirs().reshape(q.shape))
    work = f"paged_attention {described(q)} over {tokens:,} tokens of {key_heads} heads"
    return Match(work, ours, "torch's SDPA" + ", groups folded" * folds_groups, theirs)


def matmul_int4(x: Tensor, columns: int) -> Match:
    depth = x.shape[1]
    nibbles = torch.randint(16, (columns, depth), dtype=torch.int32)
    scales = (torch.rand(columns, depth // GROUP) / 16).to(x.dtype)
    ours = partial(plugin("llm").matmul_int4, x, (nibbles[:, ::2] | nibbles[:, 1::2] << 4).byte(), scales)
    packed = torch._convert_weight_to_int4pack_for_cpu(nibbles, 1)
    scales_and_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], -1)

    def theirs() -> Tensor:
        return torch._weight_int4pack_mm_for_cpu(x.contiguous(), packed, GROUP, scales_and_zeros)

    assert_alike(ours(), theirs())
    return Match(f"matmul_int4 {described(x)} by [{columns},{depth}]", ours, "torch's int4 matmul", theirs)


def quantize_fp8(x: Tensor) -> Match:
    op, scale = plugin("llm").quantize_fp8, torch.tensor(0.25)
    return with_torch(
        f"quantize_fp8 {described(x)}",
        lambda: op(x, scale).view(torch.uint8),
        lambda: (x / scale).to(torch.float8_e4m3fn, memory_format=torch.contiguous_format).view(torch.uint8),
    )
