"""The ops of `basic`, beside PyTorch's own."""

import warnings

import torch
from torch import Tensor

from benches.matches import PYTORCH, Match, described, plugin, row_major_like, with_torch

warnings.filterwarnings("ignore", "torch.quantize_per_tensor")


def add_one(x: Tensor) -> Match:
    op = plugin("basic").add_one
    return with_torch(f"add_one {described(x)}", lambda: op(x), lambda: torch.add(x, 1, out=row_major_like(x)))


def axpb(x: Tensor, z: Tensor) -> Match:
    op = plugin("basic").axpb
    return with_torch(
        f"axpb {described(x)}", lambda: op(x, z, alpha=2.0), lambda: torch.add(z, x, alpha=2.0, out=row_major_like(x))
    )


def add_smooth(a: Tensor, b: Tensor) -> Match:
    op = plugin("basic").add_smooth

    def theirs() -> Tensor:
        total = torch.add(a, b, out=row_major_like(a))
        return torch.where(total < 0, total + 0.5, total - 0.5)

    return with_torch(f"add_smooth {described(a)}", lambda: op(a, b), theirs)


def concat(xs: list[Tensor], axis: int) -> Match:
    op = plugin("basic").concat
    work = f"concat of {len(xs)} {described(xs[0])}, axis {axis}"
    return with_torch(work, lambda: op(xs, axis=axis), lambda: torch.cat(xs, axis).contiguous())


def split(x: Tensor, sizes: list[int], axis: int) -> Match:
    op = plugin("basic").split
    work = f"split {described(x)} into {len(sizes)}, axis {axis}"
    return with_torch(work, lambda: op(x, sizes=sizes, axis=axis), lambda: torch.split_with_sizes_copy(x, sizes, axis))


def full(shape: list[int], dtype: torch.dtype) -> Match:
    op = plugin("basic").full
    work = f"full {described(torch.empty(shape, dtype=dtype))}"
    return with_torch(work, lambda: op(shape=shape, value=3, dtype=dtype), lambda: torch.full(shape, 3, dtype=dtype))


def index_add(x: Tensor, index: Tensor, source: Tensor, axis: int) -> Match:
    op = plugin("basic").index_add
    return with_torch(
        f"index_add of {len(index)} slices to {described(x)}, axis {axis}",
        lambda: op(x, index, source, axis=axis),
        lambda: torch.index_add(x, axis, index, source, out=row_major_like(x)),
    )


def matmul_scale(a: Tensor, b: Tensor) -> Match:
    op, unread = plugin("basic").matmul_scale, a.new_empty(())
    work = f"matmul_scale {described(a)} by {described(b)}"
    return with_torch(work, lambda: op(a, b, scale=0.5), lambda: torch.addmm(unread, a, b, beta=0, alpha=0.5))


def matmul_scale_backward(grad_c: Tensor, a: Tensor, b: Tensor) -> Match:
    op, unread = plugin("basic").matmul_scale_backward, a.new_empty(())
    return with_torch(
        f"matmul_scale_backward {described(a)} by {described(b)}",
        lambda: op(grad_c, a, b, scale=0.5),
        lambda: [torch.addmm(unread, *factors, beta=0, alpha=0.5) for factors in [(grad_c, b.T), (a.T, grad_c)]],
    )


def quantize(x: Tensor) -> Match:
    """With a scale that is a power of two, the peer's product with the reciprocal is exact too."""
    op = plugin("basic").quantize

    def theirs() -> Tensor:
        return torch.quantize_per_tensor(x, 2**-5, 128, torch.quint8)

    assert torch.equal(op(x, scale=2**-5, zero_point=128).array, theirs().int_repr())
    return Match(f"quantize {described(x)}", lambda: op(x, scale=2**-5, zero_point=128), PYTORCH, theirs)


def dequantize(x: Tensor) -> Match:
    basic, theirs = plugin("basic"), torch.quantize_per_tensor(x, 2**-5, 128, torch.quint8)
    op, ours = basic.dequantize, basic.quantize(x, scale=2**-5, zero_point=128)
    return with_torch(f"dequantize to {described(x.contiguous())}", lambda: op(ours), theirs.dequantize)
