"""The arguments and results that the native module does not handle by itself.

torch and SciPy are looked for among the imported modules: if an argument is theirs, they are there.
"""

import contextlib
import operator
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ._native import Tensor
from ._params import framework_dtype_name
from ._parts import Parts

_CUDA = 2
_LEGACY_DEFAULT_STREAM = 1
# Their arrays are immutable, and their capsules do not say so.
_IMMUTABLE_LIBRARIES = {"jax", "jaxlib", "pyarrow", "tensorflow"}


@dataclass(frozen=True, eq=False)
class Quantized:
    """Integers that stand for the real numbers `scale * (array - zero_point)`.

    `array` is uint8, int8, int16 or int32. Only uint8 may have a zero point other than 0.
    """

    __module__ = "opdock"

    array: Any
    """The integers, as any dense tensor."""
    scale: float
    """The step from one integer to the next."""
    zero_point: int = 0
    """The integer that stands for zero."""


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def take_apart(value: Any, is_written: bool) -> Parts:
    """Shares memory with `value` wherever that can be done. For an output or a mutated input it must."""
    if isinstance(value, Quantized):
        return _quantized_parts(value, is_written)
    if is_torch(value):
        from . import _torch_tensors

        return _torch_tensors.take_apart(value, is_written)
    if isinstance(value, np.ndarray | np.generic):
        return _array_parts(value, is_written)
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(value):
        return _scipy_parts(value, is_written)
    if hasattr(value, "__dlpack__"):
        if is_written and _is_immutable(value):
            raise ValueError(f"it is read-only: {type(value).__name__} is an immutable array")
        return Parts(_capsule(value), origin=value)
    try:
        buffer = memoryview(value)
    except TypeError:
        raise TypeError(f"expected an array or a tensor, got {type(value).__name__}") from None
    return _array_parts(np.asarray(buffer), is_written)


def _quantized_parts(value: Quantized, is_written: bool) -> Parts:
    parts = take_apart(value.array, is_written)
    scale: Any = value.scale
    zero_point: Any = value.zero_point
    if parts.quantization:
        raise TypeError("its array is already quantized, and that scale would be ignored")
    if not hasattr(scale, "__float__"):
        raise TypeError(f"its scale must be a number, got {scale!r}")
    if not hasattr(zero_point, "__index__"):
        raise TypeError(f"its zero point must be an integer, got {zero_point!r}")
    if abs(operator.index(zero_point)) >= 2**31:
        raise ValueError(f"its zero point {zero_point} is out of range")
    parts.quantization = scale, zero_point
    return parts


def _array_parts(value: Any, is_written: bool) -> Parts:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a masked array's mask would be ignored; pass its `filled()` or `data`")
    if is_written and isinstance(value, np.generic):
        raise TypeError("a NumPy scalar cannot be written to")
    array = np.asarray(value)
    steps = [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
    if array.dtype.isnative and not any(step % max(array.itemsize, 1) for step in steps):
        return Parts(array)
    if is_written:
        raise ValueError("it must have the machine's byte order, and strides of whole elements")
    reason = "its strides are not whole elements" if array.dtype.isnative else "it is not in the machine's byte order"
    return Parts(array.astype(array.dtype.newbyteorder("="), order="C"), copy=(array.nbytes, reason))


def _is_packed(array: Any) -> bool:
    return type(array) is np.ndarray and array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def _scipy_parts(matrix: Any, is_written: bool) -> Parts:
    if matrix.ndim != 2:
        raise ValueError(f"a sparse tensor has rank 2, got shape {matrix.shape}")
    if matrix.format not in ("csr", "coo"):
        if is_written:
            raise TypeError(f"expected format csr or coo, got {matrix.format}")
        csr = matrix.tocsr()
        size = csr.data.nbytes + csr.indices.nbytes + csr.indptr.nbytes
        return replace(_scipy_parts(csr, is_written), copy=(size, f"its format is {matrix.format}, not csr or coo"))
    is_csr = matrix.format == "csr"
    indices = (matrix.indptr, matrix.indices) if is_csr else (matrix.row, matrix.col)
    (rows, columns), values, copy = indices, matrix.data, None
    if not (_is_packed(rows) and _is_packed(columns) and _is_packed(values) and rows.dtype == columns.dtype):
        rows, columns = (np.require(part, np.result_type(*indices), ["C", "A", "E"]) for part in indices)
        values = _array_parts(values, is_written).values
        if not is_written:
            values = np.require(values, requirements=["C", "A"])
        pairs = zip([rows, columns, values], [*indices, matrix.data], strict=True)
        copied = sum(ours.nbytes for ours, theirs in pairs if not np.may_share_memory(ours, theirs))
        copy = copied, "its arrays are not contiguous, aligned and in the machine's byte order, with one index type"
    if is_csr:
        # SciPy allows spare room after the last entry.
        count = matrix.nnz
        columns, values = columns[:count], values[:count]
    return Parts(values, (matrix.format, matrix.shape, rows, columns), origin=matrix, copy=copy)


def _is_immutable(value: Any) -> bool:
    """A capsule from before DLPack 1 has no flag for this, so the object is asked in every other way."""
    if any(str(each.__module__).partition(".")[0] in _IMMUTABLE_LIBRARIES for each in type(value).__mro__):
        return True
    # A library raises what it likes for an interface that this array's device or dtype lacks.
    for interface in ("__cuda_array_interface__", "__array_interface__"):
        with contextlib.suppress(Exception):
            _address, read_only = getattr(value, interface)["data"]
            return bool(read_only)
    with contextlib.suppress(Exception), memoryview(value) as buffer:
        return buffer.readonly
    return False


def _capsule(value: Any) -> Any:
    on_cuda = hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _CUDA
    stream = {"stream": _LEGACY_DEFAULT_STREAM} if on_cuda else {}
    try:
        return value.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:
        # This is how DLPack says to find a producer from before version 1.
        return value.__dlpack__(**stream)


def extended_dtype(name: str) -> np.dtype[Any]:
    """One of opdock's dtypes that NumPy does not have built in."""
    if name == "f4e2m1x2":
        raise TypeError("NumPy has no f4e2m1x2, and ml_dtypes' float4_e2m1fn is not packed in pairs: use torch tensors")
    try:
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, framework_dtype_name(name)))
    except ImportError:
        raise TypeError(f"NumPy has no {name}: install ml_dtypes, or use torch tensors") from None
    except AttributeError:
        raise TypeError(f"NumPy has no {name}: upgrade ml_dtypes, or use torch tensors") from None
    return dtype


def dense_like(origin: Any, tensor: Tensor) -> Any:
    """`tensor` in the library that `origin` is from, or None if that has no `from_dlpack`."""
    if isinstance(origin, Tensor):
        return tensor
    if hasattr(origin, "__array_namespace__"):
        library = origin.__array_namespace__()
    else:
        library = sys.modules.get(type(origin).__module__.partition(".")[0])
    from_dlpack = getattr(library, "from_dlpack", None)
    return from_dlpack(tensor) if from_dlpack else None
