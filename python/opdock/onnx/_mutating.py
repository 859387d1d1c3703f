"""Lets torch's exporter reach an op that mutates.

The exporter first rewrites each mutating call into a form that no translation can name. So during an export such a call
becomes one of a pure op, which returns the new values as the ONNX node does, and a copy of those into the inputs.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from .. import _native
from .._autograd import leaves, map_items
from .._errors import make_error
from .._plugin import Op
from .._schema import Schema, pack

# Both are by the mutating overload. A library's definitions last only as long as it does.
_defined: dict[Any, tuple[Any, torch.library.Library]] = {}
_replacements: dict[Any, Callable[..., Any]] = {}


def obstacle(schema: Schema) -> str | None:
    """Why it has no pure form, whose one flat list is split by counting outputs."""
    if any(output.is_list or output.optional for output in schema.visible_outputs):
        return "it both mutates and has a list or optional output"
    return None


def pure_form(op: Op, overload: Any) -> Any:
    """What the exporter now sees in the place of `overload`. It returns the outputs, then each mutated tensor."""
    if overload not in _defined:
        _defined[overload] = _define(op, overload)
    pure, _ = _defined[overload]
    _replace_in_exports(overload, partial(_call_pure_form, op._schema, pure))
    return pure


def refuse_in_exports(op: Op, overload: Any, reason: str) -> None:
    """Left to itself, the exporter fails on such a call with a `KeyError`."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise make_error("Unsupported", f"{op._full_name} cannot be exported to ONNX: {reason}", op._full_name)

    _replace_in_exports(overload, refuse)


def _replace_in_exports(overload: Any, replacement: Callable[..., Any]) -> None:
    if overload not in _replacements:
        torch.library.register_torch_dispatch(overload, FunctionalTensorMode, _functionalize)
    _replacements[overload] = replacement


def _functionalize(mode: Any, overload: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(overload, types, args, kwargs)
    with mode:
        return _replacements[overload](*args, **kwargs)


def _define(op: Op, overload: Any) -> tuple[Any, torch.library.Library]:
    namespace, _, bare_name = overload.name().partition("::")
    name = f"_{bare_name}_pure"
    arguments, _, _ = _native.torch_schema(op, False).rpartition(" -> ")
    library = torch.library.Library(namespace, "FRAGMENT")
    library.define(name + re.sub(r"Tensor\(\w+!\)", "Tensor", arguments) + " -> Tensor[]")
    pure = getattr(getattr(torch.ops, namespace), name).default

    kernel = partial(_call_on_copies, op._schema, overload)
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(pure, kernel, lib=library)
    return pure, library


def _mutated(schema: Schema, args: Sequence[Any]) -> list[torch.Tensor]:
    arguments = [given for declared, given in zip(schema.inputs, args, strict=False) if declared.mutated]
    return [tensor for tensor in leaves(arguments) if tensor is not None]


def _call_on_copies(schema: Schema, overload: Any, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    pairs = zip(schema.inputs, args, strict=False)
    inputs = [map_items(torch.clone, given) if declared.mutated else given for declared, given in pairs]
    result = overload(*inputs, *args[len(inputs) :], **kwargs)
    outputs = [result] if isinstance(result, torch.Tensor) else list(result or ())
    return outputs + _mutated(schema, inputs)


def _call_pure_form(schema: Schema, pure: Any, /, *args: Any, **kwargs: Any) -> Any:
    count = len(schema.visible_outputs)
    results = pure(*args, **kwargs)
    for tensor, new_value in zip(_mutated(schema, args), results[count:], strict=True):
        tensor.copy_(new_value)
    return pack(results[:count])
