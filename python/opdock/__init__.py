"""Calls the tensor ops of any opdock plugin, on NumPy arrays, torch tensors and more.

    nn = opdock.load("libnn.so")
    y = nn.rms_norm(x, weight, eps=1e-6)

`opdock.torch`, `opdock.jax` and `opdock.onnx` are imported when first used, so NumPy is all that the rest needs.
"""

import importlib as _importlib
import typing as _typing

from . import _native
from ._arrays import Quantized
from ._cancellation import Cancellation
from ._errors import Error
from ._infer import TensorSpec
from ._native import Tensor
from ._plugin import Op, Plugin, inspect, load, load_bytes
from ._registration import Registration
from ._threads import get_num_threads, set_num_threads

__all__ = [
    "Cancellation",
    "Error",
    "Op",
    "Plugin",
    "Quantized",
    "Registration",
    "Tensor",
    "TensorSpec",
    "get_num_threads",
    "inspect",
    "load",
    "load_bytes",
    "set_num_threads",
]
__version__ = _native.VERSION

if _typing.TYPE_CHECKING:
    from . import cuda as cuda
    from . import jax as jax
    from . import onnx as onnx
    from . import testing as testing
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name in ("cuda", "torch", "jax", "onnx", "testing"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
