"""Random arguments for the ops of `llm`."""

import torch
from torch import Tensor

from benches.draws import ACTIVATIONS, Dice, Draws, weight_for
from benches.matches import Match, llm


def heads(dice: Dice, most_tokens: int) -> list[Tensor]:
    """Queries, keys and values: apart, or as slices of one tensor."""
    key_heads, width = dice.choice([1, 2, 3, 4, 8]), dice.choice([32, 64, 80, 96, 128, 256])
    counts = [key_heads * dice.choice([1, 2, 3, 4, 7, 8]), key_heads, key_heads]
    fused = torch.randn(dice.size(1, most_tokens), sum(counts), width).to(dice.choice(ACTIVATIONS))
    slices = list(fused.split(counts, 1))
    return slices if dice.below(2) else [each.contiguous() for each in slices]


def add_rms_norm(dice: Dice) -> Match:
    x, residual = dice.tensors(2, ACTIVATIONS)
    return llm.add_rms_norm(x, residual, weight_for(x))


def rotary(dice: Dice) -> Match:
    q, k, _ = heads(dice, 512)
    return llm.rotary(q, k)


def paged_attention(dice: Dice) -> Match:
    q, k, _ = heads(dice, 8)
    return llm.paged_attention(q, k.shape[1], dice.size(8, 4096 // len(q)))


def matmul_int4(dice: Dice) -> Match:
    """The peer takes only multiples of 16 columns, and is slow in all types but bf16."""
    x = dice.tensor([torch.bfloat16], [dice.size(1, 64), llm.GROUP * dice.size(2, 64)])
    return llm.matmul_int4(x, 16 * dice.size(4, 128))


DRAWS: Draws = {
    "add_rms_norm": add_rms_norm,
    "rotary": rotary,
    "write_cache": lambda dice: llm.write_cache(*heads(dice, 512)[1:]),
    "paged_attention": paged_attention,
    "matmul_int4": matmul_int4,
    "quantize_fp8": lambda dice: llm.quantize_fp8(dice.tensor(ACTIVATIONS)),
}
