"""One call of an op, as a custom call of XLA's.

Here and in the layers above, the inputs are a list with an array, a list of arrays or None for each of the op's. The
results are such a list too: the op's outputs, and then the new value of each mutated input.
"""

import json
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from .. import _native
from .._errors import Error, make_error
from .._infer import Algebra, TensorSpec, infer
from .._params import dtype_name
from .._plugin import Op, _Build
from .._schema import Argument
from ._sharding import vary_alike

if jax.__version_info__ < (0, 10):
    raise make_error(
        "Unsupported", f"opdock.jax needs JAX 0.10 or later, which needs Python 3.11, and this is JAX {jax.__version__}"
    )

TARGET = "opdock"
"""The name of the custom call, which `jax.export` must be told to allow."""

_ALGEBRA = Algebra(jax.core.min_dim, jax.core.max_dim)
_DTYPES = {dtype_name(name): jnp.dtype(name) for name, _ in _native.xla_dtypes()}


@dataclass(frozen=True)
class Call:
    """All of a call but its arrays."""

    op: Op
    params: str
    """JSON, as `Op._arrange` gives it."""
    wanted: tuple[bool, ...]
    """Which outputs it computes."""

    def refusal(self, role: str, argument: Argument, reason: str) -> Error:
        name = self.op._full_name
        return make_error("Unsupported", f"{name}: {role} `{argument.name}`: {reason}", name, argument.name)

    def mutated(self, per_input: list[Any]) -> list[Any]:
        """The entries of the mutated inputs."""
        return [entry for entry, input in zip(per_input, self.op._schema.inputs, strict=True) if input.mutated]

    def result_types(self, inputs: list[Any]) -> list[Any]:
        outputs = infer(self.op, inputs, self.params, self.wanted, _ALGEBRA)
        own = [self._type(output, spec) for output, spec in zip(self.op._schema.outputs, outputs, strict=True)]
        return own + list(jax.tree.map(lambda old: jax.ShapeDtypeStruct(old.shape, old.dtype), self.mutated(inputs)))

    def _type(self, output: Argument, spec: TensorSpec | list[TensorSpec] | None) -> Any:
        if spec is None:
            return None
        if isinstance(spec, list):
            return [self._type(output, item) for item in spec]
        if "dense" not in output.formats:
            raise self.refusal("output", output, "it is sparse, and XLA has only dense arrays")
        if any(size is None for size in spec.shape):
            raise self.refusal("output", output, "its size depends on the data, and XLA allocates it beforehand")
        if spec.dtype not in _DTYPES:
            raise self.refusal("output", output, f"it is {spec.dtype}, which JAX lacks")
        if jax.dtypes.canonicalize_dtype(_DTYPES[spec.dtype]) != _DTYPES[spec.dtype]:
            raise self.refusal("output", output, f"it is {spec.dtype}, for which JAX needs `jax_enable_x64`")
        return jax.ShapeDtypeStruct(spec.shape, _DTYPES[spec.dtype])


def build_name(build: _Build) -> str:
    """Tells apart the loads of one plugin that may behave differently. Each isolated one has workers of its own."""
    return build.native.sha256.hex() + (f", isolated as {id(build):x}" if build.options.isolate else "")


def run(call: Call, inputs: list[Any]) -> list[Any]:
    op, types = call.op, call.result_types(inputs)
    # `Description` in adapters/xla/src/site.rs reads it.
    description = {
        "opdock_xla_call": 1,
        "plugin": op._build.name,
        "build": build_name(op._build),
        "op": op.name,
        "op_version": op.version,
        "params": json.loads(call.params),
        "inputs": [_count(each) for each in inputs],
        "outputs": [_count(each) for each in types[: len(call.wanted)]],
    }
    operands, input_tree = jax.tree.flatten(inputs)
    result_types, result_tree = jax.tree.flatten(types)
    mutated = jax.tree.leaves(call.mutated(jax.tree.unflatten(input_tree, range(len(operands)))))
    aliases = {operand: result for result, operand in enumerate(mutated, len(result_types) - len(mutated))}
    results = jax.ffi.ffi_call(TARGET, result_types, input_output_aliases=aliases)(
        *operands, call=json.dumps(description)
    )
    return vary_alike(jax.tree.unflatten(result_tree, results), operands)


def _count(argument: Any) -> int | bool:
    return len(argument) if isinstance(argument, list) else argument is not None
