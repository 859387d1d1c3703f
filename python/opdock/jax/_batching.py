"""`vmap`: one call for the whole batch where the op declares an axis that allows it, and otherwise a loop."""

import itertools
import json
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from .. import _native
from ._call import Call, run
from ._sharding import gathered, split_alike

Places = list[int | None]
"""Where each argument has an axis, if it has it."""


def run_batchable(call: Call, inputs: list[Any]) -> list[Any]:
    @jax.custom_batching.custom_vmap
    def batchable(inputs: list[Any]) -> list[Any]:
        return run(call, inputs)

    @batchable.def_vmap
    def _(size: Any, is_batched: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        batch = next(itertools.compress(jax.tree.leaves(inputs), jax.tree.leaves(is_batched)))
        results = split_alike(_run_batch(call, size, is_batched[0], gathered(inputs)), batch)
        return results, jax.tree.map(lambda _: True, results)

    return list(batchable(inputs))


def _run_batch(call: Call, size: Any, is_batched: list[Any], inputs: list[Any]) -> list[Any]:
    """Each batched input has the batch as its first axis, and so has each result."""

    def one_sample(array: Any, has_batch: bool) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape[1:] if has_batch else array.shape, array.dtype)

    def can_hold_batch(input_places: Places, output_places: Places) -> bool:
        needs = [any(jax.tree.leaves(each)) for each in is_batched] + list(call.wanted)
        return all(
            place is not None for place, needed in zip(input_places + output_places, needs, strict=True) if needed
        )

    op, params = call.op, json.loads(call.params)
    sample = jax.tree.map(one_sample, inputs, is_batched)
    sample_results = call.result_types(sample)
    ranks = [next((array.ndim for array in jax.tree.leaves(each)), None) for each in sample]
    if op._schema.broadcasts is not None:
        rank = max(op._schema.broadcasts, *(own or 0 for own in ranks))
        return _run_broadcast(call, size, is_batched, inputs, rank, sample_results)
    declarations, axis_param = _native.Declarations(op), op._schema.dependent_axis
    axis = params.get(axis_param.name) if axis_param else None

    inserted = declarations.new_axis(ranks, axis)
    if inserted and can_hold_batch(*inserted[0]):
        places, moved = inserted
        wider = replace(call, params=json.dumps({**params, axis_param.name: moved})) if axis_param else call
        return _run_along(wider, size, is_batched, inputs, places, sample_results, merge=False)
    for places in declarations.axes(ranks, axis):
        if can_hold_batch(*places):
            return _run_along(call, size, is_batched, inputs, places, sample_results, merge=True)
    return _run_in_loop(call, is_batched, inputs)


def _run_along(
    call: Call,
    size: Any,
    is_batched: list[Any],
    inputs: list[Any],
    places: tuple[Places, Places],
    sample_results: list[Any],
    *,
    merge: bool,
) -> list[Any]:
    """Puts the batch at `places`: as an axis of its own, or merged into the one that is there."""

    def put_in(array: Any, has_batch: bool, place: int) -> Any:
        array = jnp.moveaxis(array if has_batch else jnp.broadcast_to(array, (size, *array.shape)), 0, place)
        return jax.lax.collapse(array, place, place + 2) if merge else array

    def take_out(array: Any, sample: Any, place: int) -> Any:
        return jnp.moveaxis(array.reshape(*sample.shape[:place], size, *sample.shape[place:]), place, 0)

    def each(convert: Any, first: list[Any], second: list[Any], places: Places) -> list[Any]:
        return [
            a if place is None else jax.tree.map(lambda a, b, place=place: convert(a, b, place), a, b)
            for a, b, place in zip(first, second, places, strict=True)
        ]

    input_places, output_places = places
    results = run_batchable(call, each(put_in, inputs, is_batched, input_places))
    return each(take_out, results, sample_results, output_places + call.mutated(input_places))


def _run_broadcast(
    call: Call, size: Any, is_batched: list[Any], inputs: list[Any], rank: int, sample_results: list[Any]
) -> list[Any]:
    """Gives every input the batch and `rank` more axes, so that the batch is the first axis that they broadcast to."""

    def put_in(array: Any, has_batch: bool) -> Any:
        shape = array.shape[1:] if has_batch else array.shape
        padded = (1,) * (rank - len(shape)) + shape
        return array.reshape(size, *padded) if has_batch else jnp.broadcast_to(array, (size, *padded))

    results = run_batchable(call, jax.tree.map(put_in, inputs, is_batched))
    return list(jax.tree.map(lambda array, sample: array.reshape(size, *sample.shape), results, sample_results))


def _run_in_loop(call: Call, is_batched: list[Any], inputs: list[Any]) -> list[Any]:
    arrays, tree = jax.tree.flatten(inputs)
    batched = {at: arrays[at] for at, has_batch in enumerate(jax.tree.leaves(is_batched)) if has_batch}

    def run_one(sample: dict[int, Any]) -> list[Any]:
        leaves = [sample.get(at, array) for at, array in enumerate(arrays)]
        return run_batchable(call, jax.tree.unflatten(tree, leaves))

    return list(jax.lax.map(run_one, batched))
