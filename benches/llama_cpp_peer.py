"""llama.cpp as a contestant, on the very weights of a stock Llama.

`OPDOCK_BENCH_LLAMA_CPP` names the folder into which a build of your own is installed. The default is conda-forge's,
whose own kernels use no AVX, and so decode many times slower than llama.cpp can.
"""

import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from benches.driver import Driver
from benches.harness import ROOT

OWN_BUILD = os.environ.get("OPDOCK_BENCH_LLAMA_CPP")
NAME = "llama.cpp" if OWN_BUILD else "conda-forge's llama.cpp"
BUILD = 9222
FIRST_TOKEN = 100
"""A prompt of the driver's counts up from this token."""
PREFIX = Path(OWN_BUILD) if OWN_BUILD else ROOT / "target" / f"llama.cpp-{BUILD}"

Quantize = Callable[[Tensor], tuple[Tensor, Tensor]]


def install() -> bool:
    """Gets conda-forge's build if that is wanted, and says whether there is a build."""
    if not OWN_BUILD and not PREFIX.exists() and shutil.which("micromamba"):
        package = f"llama.cpp={BUILD}=cpu*"
        subprocess.check_call(["micromamba", "create", "-qy", "-p", PREFIX, "-c", "conda-forge", package])
    return bool(OWN_BUILD) or PREFIX.exists()


def driver(stock: Any, quantize: Quantize, folder: Path) -> Driver:
    """`benches/llama_cpp/driver.c`, with `stock` in Q4_0 and on as many threads as torch has."""
    program, model = folder / "driver", folder / "model.gguf"
    paths = [f"-I{PREFIX}/include", f"-L{PREFIX}/lib", f"-Wl,-rpath,{PREFIX}/lib"]
    subprocess.check_call(["cc", "-O2", ROOT / "benches/llama_cpp/driver.c", *paths, "-lllama", "-o", program])
    _write_model(stock, quantize, model)
    return Driver(program, model, str(torch.get_num_threads()))


def _write_model(stock: Any, quantize: Quantize, path: Path) -> None:
    config, writer = stock.config, gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in stock.named_parameters():
        their_name, weight = names.get_name(name, [".weight"]), parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # It turns neighbours together, where transformers pairs the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if weight.ndim == 1:
            writer.add_tensor(their_name, weight.numpy())
        else:
            writer.add_tensor(their_name, _blocks(*quantize(weight)), raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _blocks(nibbles: Tensor, scales: Tensor) -> Any:
    """Q4_0 has each group's scale in f16, and then 16 bytes with its first half in their low nibbles."""
    low, high = nibbles.chunk(2, 2)
    return torch.cat([scales.half().view(torch.uint8), low | high << 4], 2).flatten(1).numpy()
