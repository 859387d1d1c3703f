"""Decodes several prompts at once with the `llm` plugin's ops and a paged cache, as an inference server does.

    cargo build --release -p llm
    python python/examples/paged_llama.py target/release/libllm.so [--model NAME_OR_FOLDER | --random-weights] [--int4]

It fails unless stock transformers, given each prompt alone, gives the same tokens. With `--int4`, both models get
weights that four bits can hold, and ours keeps them so.
"""

import argparse
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import int4
import llamas
import opdock

PROMPTS = ["Explain in a few sentences why the sky is blue.", "Name three rivers.", "What is the square root of 144?"]
BLOCK = 16
"""The tokens in one block of the cache."""
LOGIT_TOLERANCE = 1e-3
"""For each prompt, the norm of the difference between the two models' logits over the norm of the stock ones."""


@dataclass
class Sequence:
    tokens: list[int]
    cached: int = 0
    """How many of the tokens have their keys and values in the cache."""
    blocks: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, from all sequences. Each tensor but `last` has one row for each token."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """The row of the cache that takes the token's key and value."""
    block_tables: Tensor
    lengths: Tensor
    """A token attends to itself and those before it, so a whole prompt needs no op of its own."""
    last: Tensor
    """Where each sequence's last token is."""


def schedule(sequences: list[Sequence], free_blocks: list[int]) -> Batch:
    """Takes every token that is not yet cached, and gives each sequence more blocks as it needs them."""
    for sequence in sequences:
        while len(sequence.blocks) * BLOCK < len(sequence.tokens):
            sequence.blocks.append(free_blocks.pop())
    widest = max(len(sequence.blocks) for sequence in sequences)

    tokens, positions, slots, tables, last = [], [], [], [], []
    for sequence in sequences:
        table = sequence.blocks + [0] * (widest - len(sequence.blocks))
        for position in range(sequence.cached, len(sequence.tokens)):
            tokens.append(sequence.tokens[position])
            positions.append(position)
            slots.append(table[position // BLOCK] * BLOCK + position % BLOCK)
            tables.append(table)
        sequence.cached = len(sequence.tokens)
        last.append(len(tokens) - 1)

    return Batch(
        tokens=torch.tensor(tokens),
        positions=torch.tensor(positions),
        slots=torch.tensor(slots),
        block_tables=torch.tensor(tables, dtype=torch.int32),
        lengths=torch.tensor(positions, dtype=torch.int32) + 1,
        last=torch.tensor(last),
    )


class Projection:
    """Linear layers that have the same input, as one product."""

    def __init__(self, llm: Any, in_int4: bool, *layers: Any) -> None:
        weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight
        self.product: Callable[[Tensor], Tensor] = (
            int4.Linear(llm, weight) if in_int4 else partial(torch.nn.functional.linear, weight=weight)
        )
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])

    def __call__(self, x: Tensor) -> Tensor:
        return self.product(x) if self.bias is None else self.product(x).add_(self.bias)


class Attention:
    """One layer's attention, with its cache."""

    def __init__(self, stock: Any, llm: Any, blocks: int, project: Callable[..., Projection]) -> None:
        self.llm, self.scale = llm, stock.scaling
        projections = [stock.q_proj, stock.k_proj, stock.v_proj]
        self.heads = [each.out_features // stock.head_dim for each in projections]
        self.qkv, self.output = project(*projections), project(stock.o_proj)
        self.key_cache = torch.zeros(blocks, BLOCK, self.heads[1], stock.head_dim)
        self.value_cache = torch.zeros_like(self.key_cache)

    def __call__(self, x: Tensor, batch: Batch, cos_sin: Tensor) -> Any:
        qkv = self.qkv(x).view(x.shape[0], sum(self.heads), -1)
        # The ops use these three slices where they lie.
        q, k, v = qkv.split_with_sizes(self.heads, 1)
        self.llm.rotary(q, k, batch.positions, cos_sin)
        self.llm.write_cache(self.key_cache, self.value_cache, k, v, batch.slots)
        y = self.llm.paged_attention(
            q, self.key_cache, self.value_cache, batch.block_tables, batch.lengths, scale=self.scale
        )
        return self.output(y.flatten(1))


class Layer:
    def __init__(self, stock: Any, llm: Any, blocks: int, project: Callable[..., Projection]) -> None:
        self.norms = [norm_of(each, llm) for each in (stock.input_layernorm, stock.post_attention_layernorm)]
        self.attention = Attention(stock.self_attn, llm, blocks, project)
        self.gate_and_up, self.down = project(stock.mlp.gate_proj, stock.mlp.up_proj), project(stock.mlp.down_proj)
        self.activation = stock.mlp.act_fn.forward

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cos_sin: Tensor) -> Tensor:
        self.norms[0](x, residual)
        x = self.attention(x, batch, cos_sin)
        self.norms[1](x, residual)
        gate, up = self.gate_and_up(x).chunk(2, 1)
        return self.down(self.activation(gate).mul_(up))


def norm_of(stock: Any, llm: Any) -> Callable[[Tensor, Tensor], None]:
    """Adds its first argument to the second, and replaces it with the sum's norm."""
    add_rms_norm, weight, eps = llm.add_rms_norm, stock.weight.detach(), stock.variance_epsilon
    return lambda x, residual: add_rms_norm(x, residual, weight, eps=eps)


class PagedLlama:
    """Runs on the stock model's weights. It leaves the matrix products to torch, unless it keeps the weights `in_int4`.

    `llm` is the loaded plugin, or `torch.ops.llm` once that is registered. No sequence may grow past `longest` tokens.
    """

    @torch.no_grad()
    def __init__(self, stock: Any, llm: Any, blocks: int, longest: int, in_int4: bool = False) -> None:
        project = partial(Projection, llm, in_int4)
        self.blocks, self.embed = blocks, stock.model.embed_tokens
        self.layers = [Layer(layer, llm, blocks, project) for layer in stock.model.layers]
        self.norm, self.head = norm_of(stock.model.norm, llm), project(stock.lm_head)
        # transformers gives each angle twice, once for each half of a head.
        cos, sin = stock.model.rotary_emb(torch.zeros(1), torch.arange(longest)[None])
        half = cos.shape[-1] // 2
        self.cos_sin = torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)

    def __call__(self, batch: Batch) -> Any:
        """The logits of each sequence's next token."""
        x = self.embed(batch.tokens)
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x = layer(x, residual, batch, self.cos_sin)
        self.norm(x, residual)
        return self.head(x[batch.last])


@torch.inference_mode()
def decode_paged(model: PagedLlama, prompts: list[list[int]]) -> Iterator[Tensor]:
    """The logits of each greedy step, with a row for each prompt."""
    sequences = [Sequence(list(prompt)) for prompt in prompts]
    free_blocks = list(range(model.blocks))
    while True:
        logits = model(schedule(sequences, free_blocks))
        for sequence, token in zip(sequences, logits.argmax(-1).tolist(), strict=True):
            sequence.tokens.append(token)
        yield logits


@torch.inference_mode()
def decode_stock(stock: Any, prompt: list[int]) -> Iterator[Tensor]:
    """The logits of each greedy step."""
    tokens, cache = prompt, None
    while True:
        output = stock(torch.tensor([tokens]), use_cache=True, logits_to_keep=1, **{llamas.CACHE: cache})
        logits = output.logits[0, -1]
        tokens, cache = [int(logits.argmax())], output[llamas.CACHE]
        yield logits


def main() -> None:
    parser = argparse.ArgumentParser(description="Decodes a Llama with the llm plugin, beside the stock model.")
    built = Path(__file__).resolve().parents[2] / "target/release/libllm.so"
    parser.add_argument("library", nargs="?", type=Path, default=built, help="the built llm plugin")
    parser.add_argument("--tokens", type=int, default=32, help="how many tokens to decode (default: 32)")
    parser.add_argument("--int4", action="store_true", help="keep the weights in four bits")
    llamas.add_options(parser)
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")

    llm, llama = opdock.load(arguments.library), llamas.load(arguments)
    prompts = [llama.encode(prompt) for prompt in PROMPTS]
    lengths = [len(prompt) + arguments.tokens for prompt in prompts]
    if arguments.int4:
        int4.round_weights(llama.model)
    blocks = sum(math.ceil(length / BLOCK) for length in lengths)
    model = PagedLlama(llama.model, llm, blocks, max(lengths), arguments.int4)
    paged = torch.stack(list(islice(decode_paged(model, prompts), arguments.tokens)), dim=1)

    for prompt, ours in zip(prompts, paged, strict=True):
        theirs = torch.stack(list(islice(decode_stock(llama.model, prompt), arguments.tokens)))
        our_tokens, their_tokens = ours.argmax(-1).tolist(), theirs.argmax(-1).tolist()
        print(llama.decode(our_tokens))
        if our_tokens != their_tokens:
            sys.exit(f"the stock model gives other tokens: {llama.decode(their_tokens)}")
        difference = (ours - theirs).norm() / theirs.norm()
        if not difference < LOGIT_TOLERANCE:
            sys.exit(f"the logits differ from the stock model's by {difference:.1e}")
    print(f"all {arguments.tokens} tokens of all {len(prompts)} prompts are the same")


if __name__ == "__main__":
    try:
        main()
    except (opdock.Error, llamas.LoadError) as error:
        sys.exit(str(error))
