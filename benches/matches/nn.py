"""The ops of `nn`, beside PyTorch's own."""

from functools import partial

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


def rms_norm_backward(grad_y: Tensor, x: Tensor, weight: Tensor) -> Match:
    """PyTorch has no one function for this on the CPU, so the peer is the few lines that its autograd comes to."""
    op, wide = plugin("nn").rms_norm_backward, torch.promote_types(x.dtype, torch.float32)
    rstd = (x.to(wide).square().mean(-1, True) + 1e-5).rsqrt()

    def theirs() -> list[Tensor]:
        grad, normal = grad_y.to(wide), x * rstd
        scaled = grad * weight
        grad_x = (scaled - normal * (scaled * normal).mean(-1, True)) * rstd
        return [grad_x.to(x.dtype).contiguous(), (grad * normal).sum_to_size(weight.shape).to(x.dtype)]

    return with_torch(f"rms_norm_backward {described(x)}", partial(op, grad_y, x, weight, rstd[..., 0]), theirs)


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


def swiglu(gate: Tensor, up: Tensor, of: str = "nn") -> Match:
    op = plugin(of).swiglu
    return with_torch(
        f"swiglu {described(gate)}",
        lambda: op(gate, up),
        lambda: torch.mul(functional.silu(gate), up, out=row_major_like(up)),
    )


def swiglu_backward(grad_y: Tensor, gate: Tensor, up: Tensor, of: str = "nn") -> Match:
    """The peer has the activation that its forward pass saved."""
    op, activation = plugin(of).swiglu_backward, functional.silu(gate)
    silu_backward = torch.ops.aten.silu_backward.grad_input
    return with_torch(
        f"swiglu_backward {described(gate)}",
        lambda: op(grad_y, gate, up),
        lambda: [
            silu_backward(grad_y * up, gate, grad_input=row_major_like(gate)),
            torch.mul(grad_y, activation, out=row_major_like(up)),
        ],
    )
