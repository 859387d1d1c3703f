"""A Llama of SmolLM2-135M's shape, with 4-bit weights.

All three models hold the same numbers: stock transformers in f32, and the other two in four bits.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import opdock
from benches import llama_cpp_peer
from benches.driver import Driver
from benches.harness import Result, build, quick_or, wait_until_idle
from benches.matches import keep_freed_memory
from benches.suites.llama import STOCK, example

SHORT_PROMPT, LONG_PROMPT = 32, 512
TOKENS_IN_A_TURN = 16
ROUNDED_ACTIVATIONS = 0.15
"""How far llama.cpp's logits may be from the stock ones. It rounds each product's activations to eight bits."""

SAMPLE = slice(0, 49152, 96)
"""The logits that are compared."""

Step = Callable[[], Tensor]
"""Reads the sample of a step's logits, which is not timed."""
Decoder = Callable[[int], Iterator[Step]]
"""Takes a prompt's length."""


def prompt_of(length: int) -> list[int]:
    return [llama_cpp_peer.FIRST_TOKEN + at for at in range(length)]


def in_python(decode: Callable[[list[int]], Iterator[Tensor]]) -> Decoder:
    def steps(length: int) -> Iterator[Step]:
        for logits in decode(prompt_of(length)):
            yield logits.flatten()[SAMPLE].clone

    return steps


def in_llama_cpp(driver: Driver, tokens: list[int]) -> Decoder:
    """After the prompt it is given `tokens`, so that a tie which it breaks otherwise does not lead it elsewhere."""

    def sample() -> Tensor:
        return torch.tensor([driver.ask("logit", token) for token in range(SAMPLE.stop)[SAMPLE]])

    def steps(length: int) -> Iterator[Step]:
        for case, number in [("prompt", length), *(("token", token) for token in tokens)]:
            assert driver.ask(case, number) == 0
            yield sample

    return steps


def turn(decoder: Decoder, length: int, count: int) -> tuple[list[float], Tensor]:
    """The seconds of each step, of which the first takes the prompt, and the logits of the last."""
    wait_until_idle()
    seconds, steps = [], decoder(length)
    for _ in range(count):
        start = time.perf_counter()
        step = next(steps)
        seconds.append(time.perf_counter() - start)
    return seconds, step()


def race(decoders: dict[str, Decoder], length: int, steps: int, rounds: int) -> dict[str, float]:
    """The seconds of a prompt if there is one step, and else those of the median token. The best turn counts."""
    best = dict.fromkeys(decoders, math.inf)
    for _ in range(quick_or(1, rounds)):
        logits = {}
        for name, decoder in decoders.items():
            seconds, logits[name] = turn(decoder, length, steps)
            best[name] = min(best[name], statistics.median(seconds[1:] or seconds))
        for name, own in logits.items():
            tolerance = ROUNDED_ACTIVATIONS if name == llama_cpp_peer.NAME else example("paged_llama").LOGIT_TOLERANCE
            distance = (own - logits[STOCK]).norm() / logits[STOCK].norm()
            assert distance < tolerance, f"the logits of {name} are off by {distance:.2g}"
    return best


def rows(decoders: dict[str, Decoder]) -> Iterator[Result]:
    token = race(decoders, SHORT_PROMPT, 1 + TOKENS_IN_A_TURN, rounds=4)
    prompt = race(decoders, LONG_PROMPT, 1, rounds=3)
    for peer in list(decoders)[1:]:
        target = 0.3 if peer == STOCK else None
        yield Result("One decoded token, in int4 through torch.ops", token["opdock"], peer, token[peer], target)
        yield Result(
            f"A prompt of {LONG_PROMPT} tokens, in int4 through torch.ops", prompt["opdock"], peer, prompt[peer]
        )


def run() -> Iterator[Result]:
    keep_freed_memory()
    int4, paged_llama = example("int4"), example("paged_llama")
    stock: Any = example("llamas").with_random_weights().model
    int4.round_weights(stock)
    opdock.torch.register(opdock.load(build("plugins-example/llm")))
    ours = paged_llama.PagedLlama(stock, torch.ops.llm, LONG_PROMPT // paged_llama.BLOCK, LONG_PROMPT, in_int4=True)
    decoders = {
        "opdock": in_python(lambda prompt: paged_llama.decode_paged(ours, [prompt])),
        STOCK: in_python(lambda prompt: paged_llama.decode_stock(stock, prompt)),
    }
    with TemporaryDirectory() as folder:
        if llama_cpp_peer.install():
            steps = islice(paged_llama.decode_paged(ours, [prompt_of(SHORT_PROMPT)]), TOKENS_IN_A_TURN)
            driver = llama_cpp_peer.driver(stock, int4.quantize, Path(folder))
            decoders[llama_cpp_peer.NAME] = in_llama_cpp(driver, [int(logits.argmax()) for logits in steps])
        else:
            print("  micromamba is not installed, so llama.cpp is left out")
        yield from rows(decoders)
