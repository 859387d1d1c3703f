"""Param values that are not plain Python ones."""

import enum
import numbers
import os
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from ._native import dtype_names

_DTYPES = dtype_names()
_MOST_KNOWN_DTYPES = 256

KNOWN_DTYPES: dict[object, str] = {}
"""opdock's name for each spelling of a dtype that a call has used. The native module looks here first."""


def dtype_name(dtype: object) -> str:
    """opdock's name for a dtype of NumPy or torch. One that opdock lacks keeps its own."""
    name = str(dtype).removeprefix("torch.")
    return _DTYPES.get(name, name)


def framework_dtype_name(name: str) -> str:
    """What NumPy and torch call one of opdock's dtypes."""
    return next(theirs for theirs, ours in _DTYPES.items() if ours == name)


def simplify(value: Any, param_type: str) -> Any:
    """The bool, int, float, str or list that `value` stands for, or else `value` itself."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [_simplify_item(item, param_type) for item in value]
    return _simplify_item(value, param_type)


def _simplify_item(value: Any, param_type: str) -> Any:
    torch = sys.modules.get("torch")
    if param_type == "dtype":
        if isinstance(value, str | np.dtype) or (torch and isinstance(value, torch.dtype)):
            return _remember(value, dtype_name(value))
        return _remember(value, dtype_name(np.dtype(value))) if isinstance(value, type) else value
    if param_type == "device" and torch and isinstance(value, torch.device):
        unnumbered = value.type == "cuda" and value.index is None and torch.cuda.is_available()
        return f"cuda:{torch.cuda.current_device()}" if unnumbered else str(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, int):
        return float(value)
    return value


def _remember(spelling: object, name: str) -> str:
    if name in _DTYPES.values() and isinstance(spelling, Hashable) and len(KNOWN_DTYPES) < _MOST_KNOWN_DTYPES:
        KNOWN_DTYPES[spelling] = name
    return name
