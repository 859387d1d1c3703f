"""The ops of `formulas`, beside PyTorch's own kernels. Those of `swiglu` race as `nn`'s do."""

from functools import partial

import torch
from torch import Tensor

from benches.matches import PYTORCH, Call, Match, assert_alike, described, plugin, row_major_like, with_torch

aten = torch.ops.aten


def gelu(x: Tensor) -> Match:
    op, gelu = plugin("formulas").gelu, torch.nn.functional.gelu
    return with_torch(f"gelu {described(x)}", lambda: op(x), lambda: gelu(x).contiguous())


def gelu_backward(grad_y: Tensor, x: Tensor) -> Match:
    op, peer = plugin("formulas").gelu_backward, aten.gelu_backward.default
    return with_torch(f"gelu_backward {described(x)}", lambda: op(grad_y, x), lambda: peer(grad_y, x).contiguous())


def lerp(a: Tensor, b: Tensor, t: Tensor) -> Match:
    op = plugin("formulas").lerp
    work = f"lerp {described(a)} by {list(t.shape)}"
    return with_torch(work, lambda: op(a, b, t), lambda: torch.lerp(a, b, t, out=row_major_like(a)))


def lerp_backward(grad_y: Tensor, a: Tensor, b: Tensor, t: Tensor) -> Match:
    op = plugin("formulas").lerp_backward

    def theirs() -> list[Tensor]:
        gradients = [grad_y * (1 - t), grad_y * t, (grad_y * (b - a)).sum_to_size(t.shape)]
        return [each.contiguous() for each in gradients]

    return with_torch(f"lerp_backward {described(a)} by {list(t.shape)}", lambda: op(grad_y, a, b, t), theirs)


def softmax_backward(grad_y: Tensor, x: Tensor) -> Match:
    op, y = plugin("formulas").softmax_backward, torch.softmax(x, -1)
    work = f"softmax_backward {described(grad_y)}"
    return with_torch(work, lambda: op(grad_y, y), lambda: torch._softmax_backward_data(grad_y, y, -1, y.dtype))


def softmax(x: Tensor) -> Match:
    op = plugin("formulas").softmax
    return with_torch(f"softmax {described(x)}", lambda: op(x), lambda: torch.softmax(x, -1))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Match:
    op = plugin("formulas").layer_norm
    work = f"layer_norm {described(x)}"
    return with_torch(work, lambda: op(x, weight, bias), lambda: torch.layer_norm(x, weight.shape, weight, bias))


def layer_norm_backward(grad_y: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Match:
    """The peer has the means and deviations that its forward pass saved."""
    op, peer = plugin("formulas").layer_norm_backward, aten.native_layer_norm_backward.default

    def theirs(grad_y: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Call:
        _, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, bias, 1e-5)
        return partial(peer, grad_y, x, weight.shape, mean, rstd, weight, bias, [True] * 3)

    arguments = [grad_y, x, weight, bias]
    # The peer sums the gradients of a 16-bit weight and bias in 16 bits, so it is compared in f64.
    exact = theirs(*(each.double() for each in arguments))()
    assert_alike(op(*arguments), [each.to(x.dtype) for each in exact])
    return Match(f"layer_norm_backward {described(x)}", partial(op, *arguments), PYTORCH, theirs(*arguments))
