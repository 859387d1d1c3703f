"""Calls the user's reference function for a worker of `opdock check`. `cli/src/check/oracle.rs` is the other side."""

import copy
import json
import math
import socket
import sys
import warnings
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from .._arrays import Quantized, is_torch
from .._errors import make_error
from .._params import framework_dtype_name
from .._schema import Schema, decode_float

_PROTOCOL_VERSION = 1
_COMPLEX = ("c64", "c128")

# The shape, dtype and quantization of one tensor.
Description = dict[str, Any]


class Reference:
    def __init__(self, schema: Schema, function: Callable[..., Any], tolerance: float | None) -> None:
        self._schema = schema
        self._function = function
        self._tolerance = tolerance
        # The one that last worked comes first.
        self._conversions: list[Callable[[Any], Any]] = [np.copy]
        if "torch" in sys.modules:
            self._conversions.append(sys.modules["torch"].tensor)
        self.compared = 0
        """How many calls with no empty input it gave results for."""
        self.error: Exception | None = None
        """What it last raised."""

    def serve(self, connection: socket.socket) -> None:
        """Answers one worker, until that ends."""
        with connection.makefile("rb") as requests:
            while (line := requests.readline()).endswith(b"\n"):
                request = json.loads(line, object_hook=decode_float)
                if request["version"] != _PROTOCOL_VERSION:
                    raise make_error("Incompatible", "the `opdock` command is of another release than this package")
                inputs = [[_read(requests, tensor) for tensor in tensors] for tensors in request["inputs"]]
                reply, numbers = self._answer(request, inputs)
                connection.sendall(b"".join([json.dumps(reply).encode(), b"\n", *numbers]))

    def _answer(self, request: dict[str, Any], inputs: list[list[Any]]) -> tuple[object, list[bytes]]:
        shapes = [tensor["shape"] for tensors in request["inputs"] for tensor in tensors]
        is_empty = any(0 in shape for shape in shapes)
        try:
            arguments, returned = self._call(inputs, request["params"])
            if returned is NotImplemented:
                return "skipped", []
            pairs = zip(self._results(arguments, returned), request["results"], strict=True)
            results = [None if theirs is None else _encode(theirs, ours) for theirs, ours in pairs]
        except Exception as error:
            # Much of NumPy and torch refuses empty tensors and those with no axis, which an op may well take.
            if is_empty or (shapes and not shapes[0]):
                return "skipped", []
            self.error = error
            return {"failed": f"the op takes this call, but the reference fails: {error!r}"}, []

        self.compared += not is_empty and any(result is not None for result in results)
        sizes = [None if result is None else [shape for shape, _ in result] for result in results]
        numbers = [data for result in results for _, data in result or []]
        return {"results": {"shapes": sizes, "tolerance": self._tolerance}}, numbers

    def _call(self, inputs: list[list[Any]], params: dict[str, Any]) -> tuple[list[Any], Any]:
        """Gives the arguments as the function left them, and what it returned."""
        keywords = {param.keyword: params[param.name] for param in self._schema.params}
        errors = []
        for convert in self._conversions:
            arguments = []
            for declared, tensors in zip(self._schema.inputs, inputs, strict=True):
                converted = [_converted(tensor, convert) for tensor in tensors]
                arguments.append(converted if declared.is_list else next(iter(converted), None))
            try:
                # Empty tensors and large numbers are meant.
                with np.errstate(all="ignore"), warnings.catch_warnings():
                    warnings.simplefilter("ignore", RuntimeWarning)
                    returned = self._function(*arguments, **copy.deepcopy(keywords))
            except Exception as error:
                errors.append(error)
            else:
                self._conversions.sort(key=lambda other: other is not convert)
                return arguments, returned
        # What it raises for the wrong library's tensors says least.
        raise min(errors, key=lambda error: isinstance(error, TypeError | AttributeError))

    def _results(self, arguments: list[Any], returned: Any) -> list[list[Any] | None]:
        """The tensors of each output and each mutated input, or `None` for one that is not to be compared."""
        outputs = self._schema.visible_outputs
        mutated = [(each, value) for each, value in zip(self._schema.inputs, arguments, strict=True) if each.mutated]
        is_one_list = len(outputs) == 1 and outputs[0].is_list and not mutated
        if isinstance(returned, tuple) and not is_one_list:
            values = list(returned)
        else:
            values = [] if returned is None else [returned]
        if len(values) == len(outputs):
            values += [value for _, value in mutated]
        if len(values) != len(outputs) + len(mutated):
            raise ValueError(f"it returned {len(values)} results, but the op has {len(outputs)} outputs")

        declared = [*outputs, *(each for each, _ in mutated)]
        given = {each.name: value for each, value in zip(declared, values, strict=True) if value is not None}
        results = [*self._schema.outputs, *declared[len(outputs) :]]
        return [_as_list(given[each.name], each.is_list) if each.name in given else None for each in results]


def _as_list(value: Any, is_list: bool) -> list[Any]:
    return list(value) if is_list else [value]


def _converted(tensor: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(tensor, Quantized):
        return Quantized(convert(tensor.array), tensor.scale, tensor.zero_point)
    return convert(tensor)


def _read(stream: BinaryIO, tensor: Description) -> Any:
    dtype = "u8" if tensor["dtype"] == "f4e2m1x2" else tensor["dtype"]
    shape = tensor["shape"]
    wide = np.dtype(np.complex128 if dtype in _COMPLEX else np.float64)
    length = math.prod(shape) * wide.itemsize
    data = stream.read(length)
    if len(data) < length:
        raise EOFError
    array = np.frombuffer(data, wide).reshape(shape)
    if dtype == "bool" or dtype.startswith(("i", "u")):
        array = array.astype(framework_dtype_name(dtype))
    return Quantized(array, *tensor["quantization"]) if tensor["quantization"] else array


def _encode(theirs: list[Any], ours: list[Description]) -> list[tuple[list[int], bytes]] | None:
    """The shape and the numbers of each tensor. An output that the op does not give in this call is not compared."""
    if not ours:
        return None
    if len(theirs) != len(ours):
        raise ValueError(f"it gave a list of {len(theirs)} tensors, but the op gave {len(ours)}")
    encoded = []
    for value, tensor in zip(theirs, ours, strict=True):
        array = to_numpy(value.array if isinstance(value, Quantized) else value)
        array = array.astype(np.complex128 if tensor["dtype"] in _COMPLEX else np.float64, casting="same_kind")
        encoded.append((list(array.shape), array.tobytes()))
    return encoded


def to_numpy(value: Any) -> np.ndarray[Any, Any]:
    """A dense array. Floats that NumPy lacks, of torch or ml_dtypes, become f32."""
    if is_torch(value):
        value = value.detach().cpu().to_dense().resolve_conj()
        lacks_dtype = value.is_floating_point() and not hasattr(np, str(value.dtype).removeprefix("torch."))
        value = (value.float() if lacks_dtype else value).numpy()
    array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array
