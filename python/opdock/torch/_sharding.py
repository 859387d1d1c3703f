"""DTensor: each rank runs the op on its own shards along an independent axis, and all else is replicated first."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._autograd import map_items, refusal
from ._rules import Dispatch, as_list

Positions = tuple[list[int | None], list[int | None]]


def register(qualified_name: str, rule: Callable[..., Any]) -> None:
    """As `torch.library.register_torch_dispatch` for DTensor, without its module, which is slow to import."""
    rules: Any = torch._library.simple_registry.singleton.find(qualified_name).torch_dispatch_rules
    find_registered = rules.find

    def find(kind: type) -> Any:
        if kind.__name__ == "DTensor" and kind.__module__.startswith("torch.distributed."):
            return lambda _kind, _op, _types, args, kwargs: rule(*args, **(kwargs or {}))
        return find_registered(kind)

    rules.find = find


@torch.no_grad()
def compute(dispatch: Dispatch, inputs: tuple[Any, ...], params: dict[str, Any], wanted: list[bool]) -> list[Any]:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = next(tensor.device_mesh for given in inputs for tensor in as_list(given) if isinstance(tensor, DTensor))
    declared = dispatch.op._schema.inputs
    inputs = tuple(
        map_items(partial(_on_mesh, dispatch, mesh, each), given) for each, given in zip(declared, inputs, strict=True)
    )
    firsts = [next(iter(as_list(given)), None) for given in inputs]
    axes = dispatch.declarations.axes(
        [None if it is None else it.ndim for it in firsts], dispatch.dependent_axis(params)
    )
    if dispatch.op._schema.broadcasts is not None:
        are_ones = [None if it is None else [bool(size == 1) for size in it.shape] for it in firsts]
        axes = dispatch.declarations.broadcast_axes(are_ones)
    chosen = [_choose(dispatch, inputs, axes, mesh_axis) for mesh_axis in range(mesh.ndim)]
    for axis in filter(None, chosen):
        _check_sizes(dispatch, inputs, axis[0])

    def local(position: int, tensor: Any) -> Any:
        places = [None if axis is None else axis[0][position] for axis in chosen]
        return tensor.redistribute(mesh, [Replicate() if at is None else Shard(at) for at in places]).to_local()

    def whole(position: int, tensor: torch.Tensor) -> Any:
        shape, placements = list(tensor.shape), list[Any]()
        for axis in chosen:
            if axis is None:
                placements.append(Replicate())
            elif (at := axis[1][position]) is None:
                placements.append(Partial())
            else:
                placements.append(Shard(at))
                # Shards may be uneven, so the size is an input's.
                pairs = zip(firsts, axis[0], strict=True)
                shape[at] = next(it.shape[own] for it, own in pairs if it is not None and own is not None)
        strides = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
        return DTensor.from_local(tensor, mesh, placements, shape=torch.Size(shape), stride=strides)

    shards = tuple(map_items(partial(local, position), given) for position, given in enumerate(inputs))
    outputs = dispatch.call(shards, params, wanted)
    return [map_items(partial(whole, position), output) for position, output in enumerate(outputs)]


def _on_mesh(dispatch: Dispatch, mesh: Any, declared: Any, tensor: Any) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    if isinstance(tensor, DTensor):
        if tensor.device_mesh != mesh:
            raise refusal(dispatch.op, "input", declared.name, "it is on another mesh than the others", "WrongValue")
        return tensor
    # As for torch's own ops: a plain tensor need not be the same on all ranks.
    if tensor.ndim > 0 and not DTensor._op_dispatcher._allow_implicit_replication:
        raise refusal(dispatch.op, "input", declared.name, "it is a plain tensor, among DTensors", "WrongType")
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)


def _check_sizes(dispatch: Dispatch, inputs: tuple[Any, ...], positions: list[int | None]) -> None:
    """The host sees only shards, which may agree on some ranks though the whole tensors do not."""
    expected = None
    for declared, given, at in zip(dispatch.op._schema.inputs, inputs, positions, strict=True):
        for tensor in [] if at is None else as_list(given):
            if expected is None:
                expected = tensor.shape[at]
            elif tensor.shape[at] != expected:
                reason = f"expected size {expected} on its sharded axis {at}, got {tensor.shape[at]}"
                raise refusal(dispatch.op, "input", declared.name, reason, "WrongValue")


def _choose(dispatch: Dispatch, inputs: tuple[Any, ...], axes: list[Positions], mesh_axis: int) -> Positions | None:
    """The independent axis to shard along one axis of the mesh, so that the least is sent. None is to replicate."""
    from torch.distributed.tensor import Replicate, Shard

    declared = dispatch.op._schema.inputs

    def cost(axis: Positions | None) -> float:
        total = 0.0
        for position, given in enumerate(inputs):
            at = None if axis is None else axis[0][position]
            for tensor in as_list(given):
                placement = tensor.placements[mesh_axis]
                if placement == (Replicate() if at is None else Shard(at)):
                    continue
                # What is written into a moved copy would be lost. A rank has its shard of a replica already.
                if declared[position].mutated:
                    return math.inf
                if not placement.is_replicate():
                    total += max(_size_hint(tensor), 1) * tensor.element_size()
        return total

    best = min([None, *axes], key=cost)
    if cost(best) == math.inf:
        pairs = zip(declared, inputs, strict=True)
        names = [each.name for each, given in pairs if each.mutated and as_list(given)]
        reason = (
            "the op writes into it, so all that it writes must be replicated, or sharded along one independent axis"
        )
        raise refusal(dispatch.op, "input", names[0], reason, "WrongValue")
    return best


def _size_hint(tensor: torch.Tensor) -> int:
    """Its number of elements. Under a tracer it is the example's, which adds no guard."""
    count = tensor.numel()
    return (count.node.hint or 1) if isinstance(count, torch.SymInt) else count
