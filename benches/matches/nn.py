"""The ops of `nn`, beside PyTorch's own."""

import torch
from torch import Tensor
from torch.nn import functional

from benches.matches import Match, described, plugin, row_major_like, with_torch


def rms_norm(x: Tensor, weight: Tensor) -> Match:
    op = plugin("nn").rms_norm
    return with_torch(
        f"rms_norm {described(x)}",
        lambda: op(x, weight),
        lambda: torch.rms_norm(x, weight.shape, weight, 1e-5).contiguous(),
    )


def softmax(x: Tensor, axis: int) -> Match:
    op = plugin("nn").softmax
    return with_torch(f"softmax {described(x)}, axis {axis}", lambda: op(x, axis=axis), lambda: torch.softmax(x, axis))


def softmax_backward(grad_y: Tensor, x: Tensor, axis: int) -> Match:
    op, y = plugin("nn").softmax_backward, torch.softmax(x, axis)
    return with_torch(
        f"softmax_backward {described(grad_y)}, axis {axis}",
        lambda: op(grad_y, y, axis=axis),
        lambda: torch._softmax_backward_data(grad_y, y, axis, y.dtype),
    )


def swiglu(gate: Tensor, up: Tensor) -> Match:
    op = plugin("nn").swiglu
    return with_torch(
        f"swiglu {described(gate)}",
        lambda: op(gate, up),
        lambda: torch.mul(functional.silu(gate), up, out=row_major_like(up)),
    )
