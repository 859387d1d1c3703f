"""What the native module needs of torch, and the tensors that DLPack cannot describe."""

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from . import _native
from ._errors import make_error
from ._params import framework_dtype_name
from ._parts import Parts

# That is the first with `register_fake`, and with kernels that are given their dispatch keys. The string compares as a
# version does.
if torch.__version__ < "2.4":
    raise make_error("Unsupported", f"opdock needs torch 2.4 or later, and this is {torch.__version__}")

# The native module reads these names once, into its `Bridge`.
tensor_type = torch.Tensor
parameter_type = torch.nn.Parameter
strided = torch.strided
sparse_coo = torch.sparse_coo
sparse_csr = torch.sparse_csr
is_grad_enabled = torch.is_grad_enabled
forward_ad_state = vars(forward_ad)
no_forward_ad_level = -1
dispatch_state = vars(_python_dispatch)
to_dlpack = torch.utils.dlpack.to_dlpack  # type: ignore[attr-defined]
from_dlpack = torch.utils.dlpack.from_dlpack
exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
library_path = torch._C.__file__
# Add a version after comparing its `variable.h` with `adapters/libtorch/src/shim/autograd.rs`.
has_known_internals = torch.__version__.startswith(("2.16.",))
# This module is imported by the first call, whose modes must not see the tensor.
with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
    a_tensor = torch.Tensor()
    a_tensor_impl = a_tensor._cdata


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def refuse_tracers(op: str) -> None:
    """A tracer cannot see into a direct call, and would record its result as a constant."""
    key = torch._C._TorchDispatchModeKey.PROXY
    if torch._C._get_dispatch_mode(key) is not None or torch._ops._get_dispatch_mode_pre_dispatch(key) is not None:
        advice = "use `opdock.torch.register` and call the op through `torch.ops`"
        raise make_error("Unsupported", f"{op}: a direct call cannot be traced; {advice}", op)


def _bump_each(tensors: tuple[torch.Tensor, ...]) -> None:
    for tensor in tensors:
        torch.autograd.graph.increment_version(tensor)


# The public function only wraps this one, and would double its cost. Old versions take no tuple.
bump_versions = torch._C._increment_version if exchange_api else _bump_each


def dtype_of(name: str) -> torch.dtype:
    dtype: torch.dtype | None = getattr(torch, framework_dtype_name(name), None)
    if dtype is None:
        raise make_error("WrongType", f"torch {torch.__version__} has no {name}")
    return dtype


def empty(shape: list[int], dtype: str, device: str) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype_of(dtype), device=device)


def current_stream(device_index: int) -> int:
    return int(torch.cuda.current_stream(device_index).cuda_stream)


def take_apart(tensor: torch.Tensor, is_written: bool) -> Parts:
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"a {kind.__name__} has no memory of its own; "
            "use `opdock.torch.register` and call the op through `torch.ops`"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"expected a tensor on cpu or cuda, got {tensor.device}")
    if tensor.is_nested:
        raise TypeError("expected a dense or sparse tensor, got a nested one")
    if is_written and (tensor.is_neg() or tensor.is_conj() or tensor.is_quantized):
        raise ValueError("a lazily negated, conjugated or torch-quantized tensor cannot be written to")
    if tensor.is_quantized:
        return _quantized_parts(tensor)
    if tensor.layout != torch.strided:
        return _sparse_parts(tensor.detach() if tensor.requires_grad else tensor, is_written)
    plain = _checked(tensor)
    if not (plain.is_neg() or plain.is_conj()):
        return Parts(plain)
    return Parts(plain.resolve_neg().resolve_conj(), copy=(plain.nbytes, "it is lazily negated or conjugated"))


def _checked(tensor: torch.Tensor) -> torch.Tensor:
    """A strided tensor as a plain one that torch can copy. It would read one whose storage has shrunk out of bounds."""
    plain = tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)
    _native.check_storage(plain, plain.element_size())
    return plain


def _quantized_parts(tensor: torch.Tensor) -> Parts:
    whole_bytes = tensor.dtype in (torch.quint8, torch.qint8, torch.qint32)
    if not whole_bytes or tensor.qscheme() != torch.per_tensor_affine:
        raise TypeError("expected quint8, qint8 or qint32, with one scale for the whole tensor")
    integers = _checked(tensor).int_repr()
    copy = integers.nbytes, "torch does not lend the integers of a quantized tensor"
    return Parts(integers, quantization=(tensor.q_scale(), tensor.q_zero_point()), copy=copy)


def _sparse_parts(tensor: torch.Tensor, is_written: bool) -> Parts:
    if tensor.layout not in (torch.sparse_coo, torch.sparse_csr):
        raise TypeError(f"expected a dense, COO or CSR tensor, got {tensor.layout}")
    if tensor.ndim != 2 or tensor.dense_dim():
        raise ValueError(f"a sparse tensor has two axes, both sparse; got {tuple(tensor.shape)}")
    if tensor.layout == torch.sparse_coo:
        # The public accessors insist on coalescing, which would copy.
        format, (rows, columns), values = "coo", _checked(tensor._indices()), tensor._values()
    else:
        format, values = "csr", tensor.values()
        rows, columns = tensor.crow_indices(), tensor.col_indices()
    copies = []

    def packed(part: torch.Tensor) -> torch.Tensor:
        plain = _checked(part)
        if plain.is_contiguous() and not (plain.is_neg() or plain.is_conj()):
            return plain
        copies.append(plain.nbytes)
        return plain.resolve_neg().resolve_conj().contiguous()

    structure = format, tuple(tensor.shape), packed(rows), packed(columns)
    values = values if is_written else packed(values)
    return Parts(values, structure, copy=(sum(copies), "its parts are strided, or lazily negated or conjugated"))


def sparse(format: str, shape: tuple[int, int], parts: list[Any], canonical: bool) -> torch.Tensor:
    """A result over `parts`, which are its rows, columns and values."""
    rows, columns, values = parts
    if format == "coo":
        indices = torch.stack([rows, columns]).long()
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=canonical, check_invariants=False)
    return torch.sparse_csr_tensor(rows, columns, values, shape, check_invariants=False)
