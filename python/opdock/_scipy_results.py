"""SciPy's matrices over a result's arrays.

SciPy's constructors take longer than a small call, and that of COO reads every index, which the host has just checked.
So a result is a copy of an empty matrix that the constructor has made, with other arrays and another shape.
"""

import functools
from typing import Any

import numpy as np

_Shape = tuple[int, int]
_ARRAYS = {"csr": {"data", "indices", "indptr"}, "coo": {"data", "coords"}}
_SETTINGS = {"maxprint", "has_canonical_format", "_has_canonical_format", "_has_sorted_indices"}


def matrix(origin: Any, format: str, shape: _Shape, parts: list[Any], canonical: bool) -> Any:
    """A result over its rows, columns and values: a sparse array, unless `origin` is one of the older matrices."""
    rows, columns, values = parts
    origin_kind: type = type(origin)
    kind, state = _model(origin_kind, format, rows.dtype, values.dtype, canonical)
    if state is None:
        return _construct(kind, format, shape, parts, canonical)
    result: Any = object.__new__(kind)
    if format == "csr":
        vars(result).update(state, _shape=shape, data=values, indices=columns, indptr=rows)
    else:
        vars(result).update(state, _shape=shape, data=values, coords=(rows, columns))
    return result


@functools.lru_cache(maxsize=256)
def _model(
    origin: type, format: str, index: np.dtype[Any], dtype: np.dtype[Any], canonical: bool
) -> tuple[type, dict[str, Any] | None]:
    """The class of a result, and the attributes of an empty one, unless the constructor does more than store them."""
    try:
        from scipy import sparse
    except ImportError:
        raise TypeError("NumPy has no sparse arrays: install scipy, or use torch tensors") from None
    kind = getattr(sparse, f"{format}_{'matrix' if issubclass(origin, sparse.spmatrix) else 'array'}")
    parts = [np.zeros(2 if format == "csr" else 0, index), np.zeros(0, index), np.zeros(0, dtype)]
    empty = _construct(kind, format, (1, 1), parts, canonical)
    # Another version of SciPy may keep other attributes, and the older matrices narrow the indices that fit.
    is_as_known = vars(empty).keys() - _SETTINGS == {"_shape", *_ARRAYS[format]}
    has_same_types = (empty.dtype, (empty.indices if format == "csr" else empty.col).dtype) == (dtype, index)
    return kind, vars(empty) if is_as_known and has_same_types else None


def _construct(kind: type, format: str, shape: _Shape, parts: list[Any], canonical: bool) -> Any:
    rows, columns, values = parts
    result = kind((values, columns, rows) if format == "csr" else (values, (rows, columns)), shape=shape)
    if canonical:
        result.has_canonical_format = True
    return result
