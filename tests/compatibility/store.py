"""Run with the first release's package and command, it fills the current folder with what a user of theirs would keep.

Each file has that release's results beside it. `test_stored.py` opens them with today's code.
"""

import json
import os
import pickle
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

import opdock

BUILT = Path(os.environ["OPDOCK_PLUGIN_DIR"])
PLUGINS = ["basic", "frozen", "nn", "sparse", "vision"]
TORCH_PLUGINS = ["basic", "frozen", "nn", "vision"]

# An op, its inputs, its params and its output. Later calls read the results of earlier ones.
CALLS = [
    ("basic::add_one", "x=x.npy", "", "y"),
    ("basic::add_smooth", "a=x.npy b=z.npy", "smooth=0.25", "y"),
    ("basic::axpb", "x=x.npy z=z.npy", "alpha=-1.5 k=3", "y"),
    ("basic::concat", "xs=x.npy xs=z.npy", "axis=1", "y"),
    ("basic::full", "", "shape=2,3 value=9007199254740993 dtype=i64 device=cpu", "y"),
    ("basic::index_add", "x=x.npy index=index.npy src=z.npy", "", "y"),
    ("basic::matmul_scale", "a=x.npy b=matrix.npy", "scale=0.1", "c"),
    ("basic::quantize", "x=x.npy", "scale=0.03125 zero_point=128", "q"),
    ("basic::dequantize", "q=quantize.npz", "", "y"),
    ("frozen::affine", "x=x.npy bias=weight.npy", "scale=2 sign=minus ceiling=inf", "y"),
    ("nn::rms_norm", "x=x.npy weight=weight.npy", "eps=1e-3", "y"),
    ("nn::softmax", "x=x.npy", "axis=0", "y"),
    ("nn::softmax_backward", "grad_y=z.npy y=softmax.npz", "axis=0", "grad_x"),
    ("nn::swiglu", "gate=x.npy up=z.npy", "", "y"),
    ("sparse::to_csr", "x=x.npy", "", "y"),
    ("sparse::to_coo", "x=to_csr.npz", "", "y"),
    ("sparse::relu", "x=to_coo.npz", "", "y"),
    ("sparse::spmm", "a=to_csr.npz b=matrix.npy", "", "c"),
    ("vision::nms", "boxes=boxes.npy scores=scores.npy", "iou_threshold=0.3", "keep"),
]


def library(name: str) -> Path:
    return BUILT / f"lib{name}.so"


def command(*arguments: str | Path, **variables: str) -> str:
    return subprocess.check_output([BUILT / "opdock", *arguments], env=os.environ | variables, text=True)


def flags(flag: str, pairs: str) -> list[str]:
    return [f"{flag}{pair}" for pair in pairs.split()]


def torch_schemas() -> set[str]:
    """Those of private names too, which a program holds once it is decomposed."""
    every = torch._C._jit_get_all_schemas()
    return {str(schema) for schema in every if schema.name.partition("::")[0] in TORCH_PLUGINS}


def forward_and_backward(module: Callable[..., Any], x: torch.Tensor) -> list[torch.Tensor]:
    x = x.clone().requires_grad_()
    y = module(x)
    return [y.detach(), *torch.autograd.grad(y.square().sum(), x)]


def serve(model: str | Path, x: Any) -> Any:
    options = onnxruntime.SessionOptions()
    for name in TORCH_PLUGINS:
        opdock.onnx.register(options, opdock.load(library(name)))
    return onnxruntime.InferenceSession(model, options).run(None, {"x": x})


class Block(torch.nn.Module):
    """It has an intermediate, optional inputs, and params of several types."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = torch.nn.Parameter(torch.linspace(0.5, 1.5, 8))

    def forward(self, x: torch.Tensor) -> Any:
        normed = torch.ops.nn.rms_norm(x, self.gain, eps=1e-3)
        gated = torch.ops.nn.swiglu(normed, torch.ops.frozen.affine(x, scale=2.0, sign="minus"))
        return torch.ops.basic.add_smooth(torch.ops.nn.softmax(gated, axis=0), torch.ops.nn.rms_norm(x), smooth=0.25)


class Lists(torch.nn.Module):
    """It has lists of inputs, outputs and params, and a dtype for a param."""

    def forward(self, x: torch.Tensor) -> Any:
        left, right = torch.ops.basic.split(x, sizes=[3, 5], axis=1)
        twos = torch.ops.basic.full(shape=[1, 8], value=2, dtype=torch.float32)
        return torch.ops.basic.concat([right, left], axis=1) * twos


def store_inputs() -> None:
    rng = np.random.default_rng(0)
    for name, shape in {"x": (3, 8), "z": (3, 8), "weight": (8,), "matrix": (8, 5), "scores": (20,)}.items():
        np.save(name, rng.standard_normal(shape, np.float32))
    corners = rng.random((20, 2), np.float32)
    np.save("boxes", np.hstack([corners, corners + 0.5]))
    np.save("index", np.array([2, 0, 2]))


def store_with_the_command() -> None:
    for name in PLUGINS:
        Path(f"{name}.manifest.json").write_text(command("inspect", library(name), "--json"))
    for full_name, inputs, params, output in CALLS:
        name, op = full_name.split("::")
        arguments = [*flags("-i", inputs), *flags("-p", params), f"-o{output}={op}.npz", f"--save-call={op}.call.json"]
        command("run", library(name), op, *arguments, OPDOCK_TRACE=f"{name}.usage.json")
    command("bindgen", library("nn"), "--lang=python", "-o", "typed_nn.py")


def errors(plugins: dict[str, opdock.Plugin], x: Any) -> Iterator[opdock.Error]:
    """One of each class."""
    mistakes: list[Callable[[], object]] = [
        lambda: plugins["nn"].softmax(x, axes=0),
        lambda: plugins["nn"].rms_norm(x, x[0, :3]),
        lambda: plugins["nn"]["absent"],
        lambda: plugins["basic"].full(shape=[1 << 50]),
        lambda: opdock.load(library("nn"), isolate=True, timeout=1e-9).softmax(x),
        lambda: opdock.load("absent.so"),
    ]
    for mistake in mistakes:
        try:
            mistake()
        except opdock.Error as error:
            yield error


def facts(error: opdock.Error) -> list[object]:
    bases = [base.__name__ for base in type(error).__mro__ if base.__module__ == "builtins"]
    return [error.kind, error.op, error.argument, str(error), bases]


def store_pickles(plugins: dict[str, opdock.Plugin]) -> None:
    x = np.load("x.npy")
    objects = {
        "plugin": plugins["nn"],
        "op": plugins["frozen"]["stack", 2],
        "isolated": opdock.load(library("nn"), isolate=True, timeout=60.0).swiglu,
        "quantized": plugins["basic"].quantize(x, scale=0.03125, zero_point=128),
        "registration": opdock.torch.register(plugins["nn"]),
        "errors": list(errors(plugins, x)),
    }
    Path("objects.pickle").write_bytes(pickle.dumps(objects))
    Path("errors.json").write_text(json.dumps([facts(error) for error in errors(plugins, x)]))


def store_models(plugins: dict[str, opdock.Plugin]) -> None:
    table: dict[Any, Any] = {}
    pinned: dict[Any, Any] = {}
    for name in TORCH_PLUGINS:
        table |= opdock.onnx.translations(plugins[name])
        pinned |= opdock.onnx.translations(plugins[name], pin_versions=True)
    Path("schemas.json").write_text(json.dumps(sorted(torch_schemas())))

    # The models are traced on another number of rows than they run on.
    example = (torch.ones(5, 8),)
    rows = {"x": {0: torch.export.Dim("rows")}}
    x = torch.from_numpy(np.load("x.npy"))
    block = torch.export.export(Block(), example, dynamic_shapes=rows)
    torch.export.save(block, "block.pt2")
    torch.export.save(block.run_decompositions(), "decomposed.pt2")
    torch.export.save(torch.export.export(Lists(), example, dynamic_shapes=rows), "lists.pt2")
    torch.save({"block": forward_and_backward(Block(), x), "lists": Lists()(x)}, "results.pt")

    for name, module, translations in [("block", Block, table), ("pinned", Block, pinned), ("lists", Lists, table)]:
        options: dict[str, Any] = {"dynamic_shapes": rows, "custom_translation_table": translations, "verbose": False}
        torch.onnx.export(module().eval(), example, f"{name}.onnx", dynamo=True, **options)
        np.save(f"{name}.onnx.npy", serve(f"{name}.onnx", x.numpy())[0])


if __name__ == "__main__":
    assert "ABI 1.0" in command("doctor") and Path(opdock.__file__).is_relative_to(BUILT)
    loaded = {name: opdock.load(library(name)) for name in PLUGINS}
    store_inputs()
    store_with_the_command()
    store_pickles(loaded)
    store_models(loaded)
