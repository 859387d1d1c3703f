"""The nn plugin against PyTorch in f64, on shapes that reach each of its loops."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import opdock

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INF, NAN = float("inf"), float("nan")

# Short, ragged, whole and long rows; then enough of them for threads; then rows that threads share.
ROW_SHAPES = [(1,), (5, 3), (2, 3, 16), (700, 31), (3, 576), (3, 4097), (300, 257), (2, 270_001)]
AXES = [((9, 4), 0), ((3, 5, 37), 1), ((2, 3, 4, 5), -3), ((700, 600), 0), ((3000, 7, 5), 1), ((4, 9, 1), 1)]
AXES += [(shape, -1) for shape in ROW_SHAPES]
# An axis of one; many short rows; tall matrices, with a ragged fold; short and wide ones; long rows in one task.
AXES += [((300, 1, 9), 1), ((9000, 5), 1), ((3, 1001, 7), 1), ((40_000, 2), 0), ((2, 3, 2100), 1), ((3, 9001), 1)]


def normal(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype) for shape in shapes]


def assert_near(actual, exact, ulps, scale=None):
    """Within some ulp of the arithmetic's type, after which a 16-bit result is rounded once.

    Where terms cancel, `scale` gives the size that the error is relative to.
    """
    stored, computed = torch.finfo(actual.dtype), torch.finfo(torch.promote_types(actual.dtype, torch.float32))
    rounding = stored.eps / 2 * (exact.abs() + stored.tiny) if stored.bits == 16 else 0
    allowed = ulps * computed.eps * (exact.abs() if scale is None else scale) + rounding
    assert actual.shape == exact.shape
    assert ((actual.double() - exact).abs() <= allowed).all(), ((actual.double() - exact).abs() / allowed).max()


def gradients(function, grad, *inputs):
    leaves = [tensor.double().detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*leaves), leaves, grad.double())


def rms_norm(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-5)


def swiglu(gate, up):
    return F.silu(gate) * up


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", ROW_SHAPES)
def test_rms_norm(nn, dtype, shape):
    x, weight = normal(dtype, shape, shape[-1:])
    assert_near(nn.rms_norm(x, weight), rms_norm(x.double(), weight.double()), 4)
    assert_near(nn.rms_norm(x), rms_norm(x.double()), 4)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [*ROW_SHAPES[1:], (40_001, 2), (1000, 47)])
def test_rms_norm_backward(nn, dtype, shape):
    grad, x, weight = normal(dtype, shape, shape, shape[-1:])
    rstd = (x.double().square().mean(-1) + 1e-5).rsqrt().to(torch.promote_types(dtype, torch.float32))
    for actual, exact in zip(
        nn.rms_norm_backward(grad, x, weight, rstd), gradients(rms_norm, grad, x, weight), strict=True
    ):
        assert_near(actual, exact, 8, exact.abs().max())
    (exact,) = gradients(rms_norm, grad, x)
    assert_near(nn.rms_norm_backward(grad, x, None, rstd)[0], exact, 8, exact.abs().max())


@pytest.mark.parametrize("shape", [(5, 33), (2, 270_001)])
def test_rms_norm_keeps_rstd_for_its_backward_op(nn, shape):
    grad, x = normal(torch.float32, shape, shape)
    (exact,) = gradients(rms_norm, grad, x)
    (actual,) = torch.autograd.grad(nn.rms_norm(x.requires_grad_()), x, grad)
    assert_near(actual, exact, 8, exact.abs().max())


def test_rms_norm_reproduces_a_layer_of_a_real_model(nn):
    sample = load_file(Path(__file__).parents[2] / "samples/llm.safetensors")
    assert_near(nn.rms_norm(sample["x"], sample["weight"]), sample["y"].double(), 4)


def test_rms_norm_adds_eps_inside_the_root(nn):
    np.testing.assert_allclose(nn.rms_norm(np.float32([1e-4, 1e-4]), eps=1e-5), 0.031607, rtol=1e-5)


def test_sixteen_bit_squares_do_not_overflow(nn):
    assert nn.rms_norm(torch.full((4096,), 60_000, dtype=torch.float16)).eq(1).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("shape", "axis"), AXES)
def test_softmax(nn, dtype, shape, axis):
    # On a grid, so that subtracting the maximum is exact and the problem is well conditioned.
    x = ((normal(torch.float64, shape)[0] * 2).mul(64).round() / 64).to(dtype)
    # PyTorch's own f64 sum drifts on a long axis.
    powers = np.exp(x.double().numpy().astype(np.longdouble))
    exact = torch.from_numpy((powers / powers.sum(axis, keepdims=True)).astype(np.float64))
    assert_near(nn.softmax(x, axis=axis), exact, 6)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("shape", "axis"), AXES[:6] + AXES[7:])
def test_softmax_backward(nn, dtype, shape, axis):
    grad, x = normal(dtype, shape, shape)
    y = x.softmax(axis)
    exact = torch.ops.aten._softmax_backward_data(grad.double(), y.double(), axis, torch.float64)
    assert_near(nn.softmax_backward(grad, y, axis=axis), exact, 8, exact.abs().max())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(), (7,), (3, 100), (70_001,)])
def test_swiglu_and_its_backward(nn, dtype, shape):
    grad, gate, up = normal(dtype, shape, shape, shape)
    gate = gate * 4
    assert_near(nn.swiglu(gate, up), swiglu(gate.double(), up.double()), 4)
    for actual, exact in zip(nn.swiglu_backward(grad, gate, up), gradients(swiglu, grad, gate, up), strict=True):
        assert_near(actual, exact, 16, exact.abs().max())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [5, 300])
def test_swiglu_of_the_halves_of_a_fused_tensor(nn, dtype, width):
    fused, grad = normal(dtype, (500, 2 * width), (width, 500))
    gate, up = fused.chunk(2, 1)
    assert_near(nn.swiglu(gate, up), swiglu(gate.double(), up.double()), 4)
    for actual, exact in zip(nn.swiglu_backward(grad.T, gate, up), gradients(swiglu, grad.T, gate, up), strict=True):
        assert_near(actual, exact, 16, exact.abs().max())


def awkward_rows(dtype, width):
    rows = normal(dtype, (8, width))[0]
    rows[0] = -INF
    rows[1, :-1] = -INF
    rows[2, 0], rows[3, -1], rows[4, width // 2] = NAN, NAN, INF
    rows[5], rows[6], rows[7, 1] = 0, rows[6] * 1e4, torch.finfo(dtype).min
    return rows


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [3, 37, 100, 70_000])
def test_infinities_nan_and_masked_rows_are_as_in_pytorch(nn, dtype, width):
    x = awkward_rows(dtype, width)
    wide = x.to(torch.promote_types(dtype, torch.float32))
    for actual, expected in [
        (nn.softmax(x), wide.softmax(-1)),
        (nn.softmax(x.T, axis=0).T, wide.softmax(-1)),
        (nn.rms_norm(x), rms_norm(wide)),
        (nn.swiglu(x, torch.ones_like(x)), F.silu(wide)),
    ]:
        torch.testing.assert_close(actual, expected.to(dtype), equal_nan=True)
    assert nn.softmax(x)[1].tolist() == [0] * (width - 1) + [1]


@pytest.mark.parametrize("shape", [(0,), (0, 4), (3, 0), (2, 0, 3)])
def test_empty_tensors_keep_their_shape(nn, shape):
    x = np.zeros(shape, np.float32)
    for y in [nn.rms_norm(x), nn.softmax(x), nn.softmax(x, axis=0), nn.swiglu(x, x), nn.softmax_backward(x, x)]:
        assert y.shape == shape
    grad_x, grad_weight = nn.rms_norm_backward(x, x, np.ones(shape[-1], np.float32), np.ones(shape[:-1], np.float32))
    assert grad_x.shape == shape
    assert grad_weight.tolist() == [0] * shape[-1]


def test_softmax_of_a_scalar_is_one(nn):
    assert nn.softmax(np.array(3.0)).tolist() == 1


@pytest.mark.parametrize("axis", [2, -3, -(2**63)])
@pytest.mark.parametrize("shape", [(2, 2), (0, 2), ()])
def test_softmax_refuses_an_axis_out_of_range(nn, axis, shape):
    x = np.zeros(shape, np.float32)
    with pytest.raises(ValueError, match=f"axis {axis} is out of range"):
        nn.softmax(x, axis=axis)
    with pytest.raises(ValueError, match=f"axis {axis} is out of range"):
        nn.softmax_backward(x, x, axis=axis)


@pytest.mark.parametrize("shape", [(33_000, 64), (520, 4097)])
@pytest.mark.parametrize("offset", [0, 1])
def test_an_output_large_enough_to_stream_is_right_at_any_alignment(nn, shape, offset):
    (x,) = normal(torch.float32, shape)
    out = torch.zeros(x.numel() + offset)[offset:].view(shape)
    torch.testing.assert_close(nn.rms_norm(x, out=out), rms_norm(x))
    torch.testing.assert_close(nn.softmax(x, out=out), x.softmax(-1))
    torch.testing.assert_close(nn.swiglu(x, x, out=out), swiglu(x, x))


@pytest.mark.parametrize("shape", [(601, 601), (1, 600_001), (60_001, 7)])
def test_results_do_not_depend_on_the_thread_count(nn, shape):
    grad, x, weight, rstd = normal(torch.float32, shape, shape, shape[1:], shape[:1])

    def results(threads):
        opdock.set_num_threads(threads)
        softmaxes = [(nn.softmax(x, axis=axis), nn.softmax_backward(grad, x, axis=axis)) for axis in (0, 1)]
        return [nn.rms_norm(x, weight), nn.rms_norm_backward(grad, x, weight, rstd), nn.swiglu(x, grad), softmaxes]

    before = opdock.get_num_threads()
    try:
        torch.testing.assert_close(results(1), results(3), rtol=0, atol=0)
    finally:
        opdock.set_num_threads(before)
