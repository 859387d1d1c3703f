"""The shapes and dtypes of an op's outputs, with no data."""

import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ._errors import Error, make_error
from ._params import dtype_name
from ._schema import Argument, Schema, decode_float


class _Op(Protocol):
    """What is needed of an `Op`, whose own module imports this one."""

    _schema: Schema

    @property
    def _full_name(self) -> str: ...

    def _infer(
        self, inputs: tuple[Any, ...], params: dict[str, Any], wanted: list[bool], algebra: object
    ) -> list[Any]: ...


@dataclass(frozen=True)
class TensorSpec:
    """The shape and dtype of a dense tensor, as `Op.infer` takes and gives them."""

    __module__ = "opdock"

    shape: tuple[Any, ...]
    """In an output, a size that depends on the data is None."""
    dtype: str
    """opdock's name for it, such as `f32`."""


class Algebra:
    """The host's `Symbols`, for sizes that have Python's operators."""

    def __init__(self, least: Callable[[Any, Any], Any] = min, most: Callable[[Any, Any], Any] = max) -> None:
        arithmetic = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
        self._operations: dict[str, Callable[[Any, Any], Any]] = {**arithmetic, "min": least, "max": most}

    def apply(self, operation: str, a: Any, b: Any) -> Any:
        return self._operations[operation](a, b)

    def require_equal(self, a: Any, b: Any) -> bool:
        return bool(a == b)

    def value(self, symbol: Any) -> int:
        return int(symbol)


def infer(op: _Op, inputs: Sequence[Any], params: str, wanted: Sequence[bool], algebra: Algebra) -> list[Any]:
    """A `TensorSpec`, a list of them or None, for each output. `params` is as `Op._arrange` gives it."""
    values = decode_params(params)
    named = {param.keyword: values[param.name] for param in op._schema.params if param.name in values}

    def on(device: str) -> list[Any]:
        pairs = zip(op._schema.inputs, inputs, strict=True)
        described = tuple(_describe(op, argument, value, device) for argument, value in pairs)
        return [_spec(output) for output in op._infer(described, named, list(wanted), algebra)]

    # Shapes are the same on every device, but a dtype may have a kernel on only one.
    try:
        return on("cpu")
    except Error as error:
        if error.kind != "NoKernel" or all(kernel["device"] == "cpu" for kernel in op._schema.kernels):
            raise
    return on("cuda:0")


def decode_params(params: str) -> dict[str, Any]:
    """The values by their names in the manifest."""
    return dict(json.loads(params, object_hook=decode_float))


def _describe(op: _Op, argument: Argument, value: Any, device: str) -> Any:
    if value is None:
        return None
    if isinstance(value, list | tuple):
        return [_describe(op, argument, item, device) for item in value]
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        reason = f"expected something with a shape and a dtype, got {type(value).__name__}"
        raise make_error(
            "WrongType", f"{op._full_name}: input `{argument.name}`: {reason}", op._full_name, argument.name
        )
    return list(value.shape), dtype_name(value.dtype), "cpu" if argument.on_cpu else device


def _spec(description: Any) -> Any:
    if isinstance(description, list):
        return [_spec(item) for item in description]
    return None if description is None else TensorSpec(tuple(description[0]), description[1])
