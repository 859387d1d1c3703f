"""Hands a plugin to ONNX Runtime and to torch's exporter. Neither is imported until it is needed."""

from collections.abc import Callable
from typing import Any

from .. import _native
from .._errors import make_error
from .._plugin import Plugin
from .._registration import Registration, check_plugin, report


def register(session_options: Any, plugin: Plugin) -> Registration:
    """Adds a plugin's ops to an `onnxruntime.SessionOptions`.

    Sessions run the very code that `plugin` does, whatever has become of its file. Registering it
    again changes nothing, and another build with the same name is an error.
    """
    check_plugin(plugin)
    if not hasattr(session_options, "register_custom_ops_library") or isinstance(session_options, type):
        raise make_error("WrongType", f"expected an onnxruntime.SessionOptions, got {type(session_options).__name__}")
    name = plugin._native.name
    try:
        reasons = _native.offer_to_onnxruntime(
            plugin._native, lambda: session_options.register_custom_ops_library(_native.__file__)
        )
    except Exception as error:
        raise make_error("Failed", f"cannot register plugin `{name}` with ONNX Runtime: {error}") from error
    return report(plugin, _skipped(plugin, reasons), "opdock.onnx", "ONNX Runtime")


def translations(plugin: Plugin, *, pin_versions: bool = False) -> dict[Any, Callable[..., Any]]:
    """The `custom_translation_table` with which `torch.onnx.export` turns each of the plugin's ops into one node.

    It calls `opdock.torch.register(plugin)`, since its keys are ops of `torch.ops.<plugin>`.
    The tables of several plugins are joined with `|`.

    A node's op type is the op's bare name, which means the newest version in whichever build serves the model.
    With `pin_versions` it is `NAME.vN`, which stays the version that was exported.
    """
    import torch

    from ..torch import register as register_with_torch
    from . import _mutating
    from ._export import translation

    check_plugin(plugin)
    skipped = _skipped(plugin, _native.left_out_of_onnx(plugin._native))
    ops = [plugin[name] for name in register_with_torch(plugin).ops]
    namespace = getattr(torch.ops, plugin._native.name)
    table = {}
    for op in ops:
        overload = getattr(namespace, op.name).default
        translate = translation(op, f"{op.name}.v{op.version}" if pin_versions else op.name)
        if not op._schema.mutates:
            if op.name not in skipped:
                table[overload] = translate
        elif reason := skipped.get(op.name) or _mutating.obstacle(op._schema):
            _mutating.refuse_in_exports(op, overload, reason)
        else:
            table[_mutating.pure_form(op, overload)] = translate
    return table


def _skipped(plugin: Plugin, reasons: dict[tuple[str, int], str]) -> dict[str, str]:
    return {op.name: reason for op in plugin if (reason := reasons.get((op.name, op.version)))}
