"""Runs SmolLM2 with every RMSNorm and SwiGLU from the `nn` plugin, beside the stock model.

    cargo build --release -p nn
    python python/examples/smollm2.py target/release/libnn.so [--model NAME_OR_FOLDER | --random-weights]

It fails unless both give the same tokens and the same gradients, and prints the speed of each.
"""

import argparse
import copy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import llamas
import opdock

GRADIENT_TOLERANCE = 1e-3
"""For each parameter, the norm of the two gradients' difference over the norm of the stock one."""


class RMSNorm(torch.nn.Module):
    def __init__(self, stock: LlamaRMSNorm, nn: opdock.Plugin) -> None:
        super().__init__()
        self.weight, self.eps, self.rms_norm = stock.weight, stock.variance_epsilon, nn.rms_norm

    def forward(self, x: torch.Tensor) -> Any:
        return self.rms_norm(x, self.weight, eps=self.eps)


class MLP(torch.nn.Module):
    def __init__(self, stock: LlamaMLP, nn: opdock.Plugin) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = stock.gate_proj, stock.up_proj, stock.down_proj
        self.swiglu = nn.swiglu

    def forward(self, x: torch.Tensor) -> Any:
        return self.down_proj(self.swiglu(self.gate_proj(x), self.up_proj(x)))


def patch(model: torch.nn.Module, nn: opdock.Plugin) -> int:
    """Replaces the model's RMSNorm and MLP modules, and tells how many there were."""
    count = 0
    for name, module in list(model.named_modules()):
        if isinstance(module, LlamaRMSNorm | LlamaMLP):
            model.set_submodule(name, RMSNorm(module, nn) if isinstance(module, LlamaRMSNorm) else MLP(module, nn))
            count += 1
    return count


@torch.inference_mode()
def decode(models: list[Any], prompt: torch.Tensor, count: int) -> list[tuple[list[int], float]]:
    """Each model's greedy tokens, and its tokens per second after the prompt.

    The models take turns at every token, so that a slow spell of the machine falls on all alike.
    """
    steps = [model(prompt) for model in models]
    tokens = [[int(step.logits[0, -1].argmax())] for step in steps]
    seconds: list[list[float]] = [[] for _ in models]
    for turn in range(count - 1):
        for at in sorted(range(len(models)), reverse=turn % 2 == 1):
            cache = {llamas.CACHE: steps[at][llamas.CACHE]}
            start = time.perf_counter()
            steps[at] = models[at](torch.tensor([tokens[at][-1:]]), **cache)
            tokens[at].append(int(steps[at].logits[0, -1].argmax()))
            seconds[at].append(time.perf_counter() - start)
    return [(each, 1 / sorted(times)[len(times) // 2]) for each, times in zip(tokens, seconds, strict=True)]


def gradients(model: Any, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(model(tokens, labels=tokens).loss, parameters), strict=True))


def patched_copy(stock: Any, library: Path) -> Any:
    """A patched model over the very same weights."""
    patched = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    print(f"patched {patch(patched, opdock.load(library))} modules", file=sys.stderr)
    return patched


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs SmolLM2 on the nn plugin, beside the stock model.")
    built = Path(__file__).resolve().parents[2] / "target/release/libnn.so"
    parser.add_argument("library", nargs="?", type=Path, default=built, help="the built nn plugin")
    parser.add_argument("--tokens", type=int, default=64, help="how many tokens to decode (default: 64)")
    llamas.add_options(parser)
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens must be at least 2")

    llama = llamas.load(arguments)
    stock, patched = llama.model, patched_copy(llama.model, arguments.library)
    prompt = torch.tensor([llama.encode("Explain in a few sentences why the sky is blue.")])

    (theirs, their_speed), (ours, our_speed) = decode([stock, patched], prompt, arguments.tokens)
    print(llama.decode(ours))
    print(f"stock:   {their_speed:.1f} tokens/s\npatched: {our_speed:.1f} tokens/s")
    if ours != theirs:
        sys.exit(f"the stock model gives other tokens: {llama.decode(theirs)}")
    print(f"all {len(ours)} tokens are the same")

    expected, actual = gradients(stock, prompt), gradients(patched, prompt)
    worst = torch.stack([(actual[name] - each).norm() / each.norm() for name, each in expected.items()]).max()
    print(f"the largest relative difference among {len(expected)} gradients is {worst:.1e}")
    if not worst < GRADIENT_TOLERANCE:
        sys.exit("the gradients differ")


if __name__ == "__main__":
    try:
        main()
    except (opdock.Error, llamas.LoadError) as error:
        sys.exit(str(error))
