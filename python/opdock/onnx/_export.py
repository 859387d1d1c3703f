"""One call of `torch.ops.<plugin>.<op>` as one ONNX node."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx.defs
import onnx_ir as ir
import onnxscript.values

from .._autograd import refusal
from .._errors import make_error
from .._params import dtype_name
from .._plugin import Op
from .._schema import Param, pack
from ..torch._rules import as_list

_OPSET_VERSION = 1
_ATTRIBUTE_TYPES = {
    int: (ir.AttributeType.INT, ir.AttributeType.INTS),
    float: (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS),
    str: (ir.AttributeType.STRING, ir.AttributeType.STRINGS),
}


def translation(op: Op, op_type: str) -> Callable[..., Any]:
    """What the exporter calls in the op's place, with values of the ONNX graph for its tensors."""
    schema = op._schema

    def translate(*args: Any, **kwargs: Any) -> Any:
        keywords = [each.keyword for each in schema.inputs + schema.params]
        given = dict(zip(keywords, args, strict=False)) | kwargs
        inputs = [given.get(each.keyword) for each in schema.inputs]
        params = {}
        for param in schema.params:
            if (value := _plain(op, param, given.get(param.keyword))) is not None:
                params[param] = value

        wanted = _node_outputs(op, inputs, params) + [True] * _new_value_count(op, inputs)
        outputs = _add_node(op, op_type, _node_inputs(op, inputs), wanted, params)
        if schema.mutates:
            # This stands for the op's pure form, which returns a list.
            return outputs
        return outputs if schema.visible_outputs[-1].is_list else pack(outputs)

    translate.__name__ = op.name
    return translate


def _node_inputs(op: Op, inputs: list[Any]) -> list[Any]:
    """A list's items are inputs of their own. An absent tensor keeps its place, as None."""
    values = []
    for declared, given in zip(op._schema.inputs, inputs, strict=True):
        if not declared.is_list:
            values.append(given)
        elif given is not None:
            values.extend(given)
    return values


def _node_outputs(op: Op, inputs: list[Any], params: dict[Param, Any]) -> list[bool]:
    """For each of the node's outputs, whether the op gives it. An absent tensor keeps its place."""
    wanted = []
    for declared, count in zip(op._schema.visible_outputs, _output_counts(op, inputs, params), strict=True):
        if declared.is_list:
            wanted.extend([True] * count)
        else:
            wanted.append(count == 1)
    return wanted


def _new_value_count(op: Op, inputs: list[Any]) -> int:
    """How many outputs follow the op's own. The exporter gives every output a name, so none can be left as a gap."""
    count = 0
    absent = None
    for declared, given in zip(op._schema.inputs, inputs, strict=True):
        if not declared.mutated:
            continue
        if given is None:
            absent = declared
        elif absent and as_list(given):
            raise refusal(op, "input", absent.name, f"to export a call that has `{declared.name}`, give this one too")
        count += len(as_list(given))
    return count


def _add_node(op: Op, op_type: str, inputs: list[Any], wanted: list[bool], params: dict[Param, Any]) -> list[Any]:
    """Records a node with the exporter, and gives a value for each output. One that is not wanted is a stand-in."""

    # The exporter takes the number of outputs from a schema, so each node has its own.
    def formals(prefix: str, count: int) -> list[Any]:
        option = onnx.defs.OpSchema.FormalParameterOption.Optional
        return [
            onnx.defs.OpSchema.FormalParameter(f"{prefix}{i}", f"{prefix}{i}", param_option=option)
            for i in range(count)
        ]

    domain = op._build.name
    ins = formals("input", len(inputs))
    outs = formals("output", len(wanted))
    any_type = [f"tensor({name.lower()})" for name, number in onnx.TensorProto.DataType.items() if number]
    constraints = [(each.name, any_type, "") for each in ins + outs]
    schema = onnx.defs.OpSchema(op_type, domain, _OPSET_VERSION, inputs=ins, outputs=outs, type_constraints=constraints)

    made = onnxscript.values.Op(onnxscript.values.Opset(domain, _OPSET_VERSION), op_type, schema)(*inputs)
    node = (made[0] if isinstance(made, Sequence) else made).producer()
    for param, value in params.items():
        node.attributes[param.name] = _attribute(op, param, value)
    for output, is_wanted in zip(node.outputs, wanted, strict=True):
        if not is_wanted:
            output.name = ""
    return [output if is_wanted else ir.Value() for output, is_wanted in zip(node.outputs, wanted, strict=True)]


def _plain(op: Op, param: Param, value: Any) -> Any:
    """Undoes what the exporter has made of a param's value."""
    if isinstance(value, list | tuple):
        return [_plain(op, param, item) for item in value]
    if isinstance(value, ir.Value):
        reason = "an ONNX attribute is a constant, but this depends on the model's inputs"
        raise refusal(op, "param", param.name, reason, "WrongValue")
    if isinstance(value, ir.DataType):
        return dtype_name(value.numpy())
    # It writes `dtype=None` as -1.
    return None if param.type == "dtype" and value == -1 else value


def _attribute(op: Op, param: Param, value: Any) -> ir.Attr:
    items = value if param.is_list else [value]
    if param.type in ("f32", "f64") or any(isinstance(item, float) for item in items):
        kind: type = float
        fits = all(not math.isfinite(item) or abs(item) <= float(np.finfo(np.float32).max) for item in items)
    else:
        kind = str if param.type in ("string", "choice", "dtype", "device") else int
        fits = kind is str or all(item < 2**63 for item in items)
    if not fits:
        reason = f"ONNX has only f32 and i64 for attributes, and {value} does not fit"
        raise refusal(op, "param", param.name, reason, "WrongValue")
    items = [kind(item) for item in items]
    item_type, list_type = _ATTRIBUTE_TYPES[kind]
    return ir.Attr(param.name, list_type, items) if param.is_list else ir.Attr(param.name, item_type, items[0])


class _Sizes:
    """The host's `Symbols`, for when only the number of outputs matters. torch has already checked the sizes."""

    @staticmethod
    def apply(*_: object) -> object:
        return object()

    @staticmethod
    def require_equal(*_: object) -> bool:
        return True

    @staticmethod
    def value(symbol: object) -> int:
        raise make_error("Unsupported", f"the op needs the value of the dynamic size {symbol}")


def _output_counts(op: Op, inputs: list[Any], params: dict[Param, Any]) -> list[int]:
    """How many tensors each visible output has."""
    schema = op._schema
    if not any(each.is_list or each.optional for each in schema.visible_outputs):
        return [1] * len(schema.visible_outputs)

    def describe(value: Any) -> Any:
        if isinstance(value, list):
            return [describe(item) for item in value]
        return None if value is None else (list(value.shape), dtype_name(value.dtype.numpy()), "cpu")

    by_keyword = {param.keyword: value for param, value in params.items()}
    outputs = op._infer(tuple(map(describe, inputs)), by_keyword, schema.visible, _Sizes)
    return [len(as_list(output)) for output, is_shown in zip(outputs, schema.visible, strict=True) if is_shown]
