"""A Llama of SmolLM2-135M's shape, with seeded random weights."""

import importlib
import math
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

import opdock
from benches.harness import ROOT, Result, build, quick_or

EXAMPLES = ROOT / "python/examples"
PROMPT = list(range(100, 132))
CACHE_BYTES = 400_000_000
STOCK = "stock transformers"


def example(name: str) -> Any:
    if str(EXAMPLES) not in sys.path:
        sys.path.append(str(EXAMPLES))
    return importlib.import_module(name)


def patched(stock: Any) -> Result:
    smollm2 = example("smollm2")
    models = [stock, smollm2.patched_copy(stock, build("plugins-example/nn"))]
    (theirs, their_speed), (ours, our_speed) = smollm2.decode(models, torch.tensor([PROMPT]), quick_or(4, 96))
    assert ours == theirs
    return Result(
        "One token, with direct calls of nn's rms_norm and swiglu", 1 / our_speed, STOCK, 1 / their_speed, 1.0
    )


def paged(stock: Any) -> Result:
    paged_llama, config, count = example("paged_llama"), stock.config, quick_or(4, 512)
    opdock.torch.register(opdock.load(build("plugins-example/llm")))
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * stock.dtype.itemsize
    blocks = math.ceil(CACHE_BYTES / (paged_llama.BLOCK * token_bytes))
    model = paged_llama.PagedLlama(stock, torch.ops.llm, blocks, longest=len(PROMPT) + count)
    decoders = {"ours": paged_llama.decode_paged(model, [PROMPT]), "theirs": paged_llama.decode_stock(stock, PROMPT)}

    def step(turn: int, seconds: dict[str, float]) -> None:
        logits = {}
        for who in sorted(decoders, reverse=turn % 2 == 1):
            start = time.perf_counter()
            logits[who] = next(decoders[who]).flatten()
            seconds[who] += time.perf_counter() - start
        assert logits["ours"].argmax() == logits["theirs"].argmax()
        assert (logits["ours"] - logits["theirs"]).norm() < paged_llama.LOGIT_TOLERANCE * logits["theirs"].norm()

    for_the_prompt, for_the_tokens = dict.fromkeys(decoders, 0.0), dict.fromkeys(decoders, 0.0)
    step(0, for_the_prompt)
    for turn in range(count):
        step(turn, for_the_tokens)
    work = f"{count} tokens, with llm through torch.ops and a paged cache of 400 MB"
    return Result(work, for_the_tokens["ours"], STOCK, for_the_tokens["theirs"], 0.85)


def run() -> Iterator[Result]:
    stock = example("llamas").with_random_weights().model
    yield patched(stock)
    yield paged(stock)
