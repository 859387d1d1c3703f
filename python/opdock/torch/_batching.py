"""`vmap`: one call for the whole batch along an independent axis, and otherwise one for each sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey, DispatchKeySet, _functorch

from .._autograd import map_items, refusal
from .._errors import make_error
from ._rules import Dispatch, as_list

KEY = DispatchKey.FuncTorchBatched
_KEYS = DispatchKeySet(KEY)


class _Axis(NamedTuple):
    """Where the batch goes in each input, and is in each output."""

    in_inputs: list[int | None]
    in_outputs: list[int | None]
    is_new: bool
    """Otherwise it is merged with an axis that a sample has."""
    dependent_axis: int | None


@dataclass(slots=True)
class _Item:
    """One tensor of the call. If it is batched, the batch is its first axis."""

    tensor: torch.Tensor
    is_batched: bool

    def with_batch(self, size: int) -> torch.Tensor:
        return self.tensor if self.is_batched else self.tensor.expand(size, *self.tensor.shape)

    def sample(self, index: int) -> torch.Tensor:
        return self.tensor[index] if self.is_batched else self.tensor

    @property
    def sample_rank(self) -> int:
        return self.tensor.ndim - 1 if self.is_batched else self.tensor.ndim

    @property
    def sample_shape(self) -> Sequence[int]:
        return self.tensor.shape[1:] if self.is_batched else self.tensor.shape


def compute(dispatch: Dispatch, inputs: tuple[Any, ...], params: dict[str, Any], wanted: list[bool]) -> list[Any]:
    """Serves the innermost `vmap`. `torch.library.register_vmap` would too, and take longer than a small op does."""
    level = _functorch.peek_interpreter_stack().level()
    with torch._C._ExcludeDispatchKeyGuard(_KEYS):
        unwrap = partial(_unwrap, level)
        items = [map_items(unwrap, given) for given in inputs]
        batched = [item for given in items for item in as_list(given) if item.is_batched]
        if not batched:
            return dispatch.call(inputs, params, wanted)
        outputs = _with_batch_first(dispatch, batched[0].tensor.shape[0], items, params, wanted)
    return [map_items(lambda tensor: _functorch._add_batch_dim(tensor, 0, level), output) for output in outputs]


def compute_for_autograd(
    dispatch: Dispatch, inputs: tuple[Any, ...], params: dict[str, Any], wanted: list[bool]
) -> list[Any]:
    """Serves torch's older `vmap`, which is behind `is_grads_batched` and `vectorize`. Its first level is 1."""

    def unwrap(tensor: torch.Tensor) -> _Item:
        if not _functorch.is_legacy_batchedtensor(tensor):
            return _Item(tensor, False)
        whole = torch._remove_batch_dim(tensor, 1, 1, 0)
        if _functorch.is_legacy_batchedtensor(whole):
            name = dispatch.op._full_name
            raise make_error("Unsupported", f"{name}: batched gradients cannot be nested; use `torch.func`", name)
        return _Item(whole, True)

    items = [map_items(unwrap, given) for given in inputs]
    size = next(item.tensor.shape[0] for given in items for item in as_list(given) if item.is_batched)
    outputs = _with_batch_first(dispatch, size, items, params, wanted)
    return [map_items(lambda tensor: torch._add_batch_dim(tensor, 0, 1), output) for output in outputs]


def _with_batch_first(
    dispatch: Dispatch, size: int, items: list[Any], params: dict[str, Any], wanted: list[bool]
) -> list[Any]:
    schema = dispatch.op._schema
    if schema.broadcasts is not None:
        return _broadcast(dispatch, size, schema.broadcasts, items, params, wanted)
    lists = [as_list(given) for given in items]
    if schema.mutates:
        _check_mutated(dispatch, lists)
    ranks = tuple([each[0].sample_rank if each else None for each in lists])
    needed = tuple([any([item.is_batched for item in each]) for each in lists] + wanted)
    case = ranks, needed, dispatch.dependent_axis(params)
    if case not in dispatch.batch_axes:
        dispatch.batch_axes[case] = _find_axis(dispatch, *case)
    axis: _Axis | None = dispatch.batch_axes[case]

    if axis is None:
        return _one_by_one(dispatch, size, items, params, wanted)
    if not axis.is_new:
        pairs = zip(lists, axis.in_inputs, strict=True)
        length = next(each[0].sample_shape[at] for each, at in pairs if each and at is not None)
        return _merged(dispatch, (size, length), items, params, wanted, axis)
    if schema.dependent_axis is not None:
        params = params | {schema.dependent_axis.keyword: axis.dependent_axis}
    batched = _place(items, axis.in_inputs, lambda item, at: _move(item.with_batch(size), 0, at))
    outputs = dispatch.call(batched, params, wanted)
    if not any(axis.in_outputs):
        return outputs
    return _take(outputs, axis.in_outputs, lambda output, at: _move(output, at, 0))


def _check_mutated(dispatch: Dispatch, lists: list[list[_Item]]) -> None:
    for declared, each in zip(dispatch.op._schema.inputs, lists, strict=True):
        if declared.mutated and not all(item.is_batched for item in each):
            reason = "the op writes into it, so under `vmap` it must be batched as the other inputs are"
            raise refusal(dispatch.op, "input", declared.name, reason, "WrongValue")


def _find_axis(
    dispatch: Dispatch, ranks: tuple[int | None, ...], needed: tuple[bool, ...], dependent_axis: int | None
) -> _Axis | None:
    """An independent axis that each `needed` input and output has, if there is one."""

    def serves(in_inputs: list[int | None], in_outputs: list[int | None]) -> bool:
        return all(at is not None for at, is_needed in zip(in_inputs + in_outputs, needed, strict=True) if is_needed)

    if found := dispatch.declarations.new_axis(list(ranks), dependent_axis):
        positions, moved = found
        if serves(*positions):
            return _Axis(*positions, is_new=True, dependent_axis=moved)
    # Merging two axes may copy, and what is written into a copy would be lost.
    if not dispatch.op._schema.mutates:
        for positions in dispatch.declarations.axes(list(ranks), dependent_axis):
            if serves(*positions):
                return _Axis(*positions, is_new=False, dependent_axis=dependent_axis)
    return None


def _broadcast(
    dispatch: Dispatch, size: int, dependent: int, items: list[Any], params: dict[str, Any], wanted: list[bool]
) -> list[Any]:
    """Gives every input the batch and one rank, so that the batch is the first axis that they broadcast to."""
    schema = dispatch.op._schema
    ranks = {each.name: item.sample_rank for each, item in zip(schema.inputs, items, strict=True) if item is not None}
    whole = max(ranks.values())
    rank = max(whole, dependent)

    def padded(item: _Item) -> torch.Tensor:
        return item.with_batch(size)[(slice(None), *[None] * (rank - item.sample_rank))]

    def unpadded(own_rank: int, output: torch.Tensor) -> torch.Tensor:
        return output.squeeze(tuple(range(1, 1 + rank - own_rank)))

    outputs = dispatch.call(tuple(map_items(padded, item) for item in items), params, wanted)
    own_ranks = [ranks.get(each.shape_of or "", whole) for each in schema.outputs]
    return [map_items(partial(unpadded, own), output) for own, output in zip(own_ranks, outputs, strict=True)]


def _merged(
    dispatch: Dispatch,
    sizes: tuple[int, int],
    items: list[Any],
    params: dict[str, Any],
    wanted: list[bool],
    axis: _Axis,
) -> list[Any]:
    """Makes the batch part of an axis that the op has already. `sizes` are those of the two."""
    merged = _place(
        items, axis.in_inputs, lambda item, at: item.with_batch(sizes[0]).movedim(0, at).flatten(at, at + 1)
    )
    outputs = dispatch.call(merged, params, wanted)
    return _take(outputs, axis.in_outputs, lambda output, at: output.unflatten(at, sizes).movedim(at, 0))


def _one_by_one(
    dispatch: Dispatch, size: int, items: list[Any], params: dict[str, Any], wanted: list[bool]
) -> list[Any]:
    def run(take: Callable[[_Item], torch.Tensor]) -> list[Any]:
        return dispatch.call(tuple(map_items(take, given) for given in items), params, wanted)

    if size == 0:
        # A made-up sample tells the shapes of the outputs.
        outputs = run(lambda item: item.tensor.new_zeros(item.sample_shape) if item.is_batched else item.tensor)
        return [map_items(lambda tensor: tensor.new_empty([0, *tensor.shape]), output) for output in outputs]

    def stack(name: str, samples: list[Any]) -> Any:
        if len({str([tensor.shape for tensor in as_list(sample)]) for sample in samples}) > 1:
            raise refusal(dispatch.op, "output", name, "its shape differs between the samples of a `vmap`")
        if isinstance(samples[0], list):
            return [torch.stack(tensors) for tensors in zip(*samples, strict=True)]
        return None if samples[0] is None else torch.stack(samples)

    calls = [run(methodcaller("sample", index)) for index in range(size)]
    return [stack(output.name, [call[at] for call in calls]) for at, output in enumerate(dispatch.op._schema.outputs)]


def _unwrap(level: int, tensor: torch.Tensor) -> _Item:
    whole, dim = _functorch._unwrap_batched(tensor, level)
    return _Item(tensor, False) if dim is None else _Item(_move(whole, dim, 0), True)


def _move(tensor: torch.Tensor, source: int, destination: int) -> torch.Tensor:
    return tensor if source == destination else tensor.movedim(source, destination)


def _place(
    items: list[Any], positions: list[int | None], move: Callable[[_Item, int], torch.Tensor]
) -> tuple[Any, ...]:
    """The inputs, with the batch at these positions. One that has none is whole."""

    def place(given: Any, at: int | None) -> Any:
        return map_items(lambda item: item.tensor if at is None else move(item, at), given)

    return tuple(map(place, items, positions))


def _take(outputs: list[Any], positions: list[int | None], move: Callable[[Any, Any], torch.Tensor]) -> list[Any]:
    def take(output: Any, at: int | None) -> Any:
        return map_items(lambda tensor: move(tensor, at), output)

    return list(map(take, outputs, positions))
