"""Gives the examples a stock Llama: from a model hub, from a folder, or with seeded random weights."""

import argparse
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

CACHE = "cache" if hasattr(CausalLMOutputWithPast, "cache") else "past_key_values"
"""A model's argument and result for its KV cache. The transformers that Python 3.10 gets has the longer name."""

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_SHAPE: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100_000.0},
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}


class LoadError(Exception):
    """The model that the user named cannot be used."""


@dataclass(frozen=True)
class Llama:
    """A model in f32. With no tokenizer, a text's tokens are its bytes, and tokens are shown as numbers."""

    model: Any
    tokenizer: Any = None

    def encode(self, prompt: str) -> list[int]:
        if self.tokenizer is None:
            return list(prompt.encode())
        if self.tokenizer.chat_template is None:
            return list(self.tokenizer(prompt).input_ids)
        chat = [{"role": "user", "content": prompt}]
        return list(self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True).input_ids)

    def decode(self, tokens: list[int]) -> str:
        return str(tokens if self.tokenizer is None else self.tokenizer.decode(tokens))


def pretrained(name_or_folder: str) -> Llama:
    try:
        kind = AutoConfig.from_pretrained(name_or_folder).model_type
        if kind != "llama":
            raise LoadError(f"{name_or_folder} is a model of type {kind}, and the example needs a Llama")
        model = AutoModelForCausalLM.from_pretrained(name_or_folder, dtype=torch.float32)
        return Llama(model, AutoTokenizer.from_pretrained(name_or_folder))
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot load {name_or_folder}: {error}\n--random-weights needs no download.") from error


def with_random_weights() -> Llama:
    """A Llama of SmolLM2-135M's shape, the same in every run."""
    torch.manual_seed(0)
    # With the default of 0.02 the layers add so little that the model repeats one token.
    config = LlamaConfig(**SMOLLM2_SHAPE, initializer_range=0.04)
    factory: Any = AutoModelForCausalLM
    model = factory.from_config(config, dtype=torch.float32).eval()
    # A norm's weight starts as ones, which would hide an op that ignores it.
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return Llama(model)


def add_options(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=SMOLLM2, help=f"a Llama's hub name or folder (default: {SMOLLM2})")
    source.add_argument(
        "--random-weights",
        action="store_true",
        help="a Llama of the default's shape with seeded random weights, which needs no download",
    )


def load(arguments: argparse.Namespace) -> Llama:
    """The model that the options of `add_options` chose."""
    return with_random_weights() if arguments.random_weights else pretrained(arguments.model)
