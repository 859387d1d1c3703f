"""The `formulas` plugin against PyTorch in f64. `tests/e2e/formulas` has random formulas."""

import pytest
import torch
from torch.nn import functional

import opdock
import opdock.torch

REFERENCES = {
    "gelu": functional.gelu,
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "lerp": lambda a, b, t: a + t * (b - a),
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
}
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def arguments(name, shape, dtype=torch.float64):
    shapes = {
        "swiglu": [shape, shape],
        "lerp": [shape, shape[-1:], (*shape[:-1], 1)],
        "layer_norm": [shape, shape[-1:], shape[-1:]],
    }
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(own, generator=generator).to(dtype) for own in shapes.get(name, [shape])]


def with_gradients(function, inputs, grad):
    inputs = [each.detach().requires_grad_() for each in inputs]
    y = function(*inputs)
    return [y.detach(), *torch.autograd.grad(y, inputs, grad.to(y.dtype))]


def assert_like_torch(formulas, name, inputs):
    dtype = inputs[0].dtype
    shape = torch.broadcast_shapes(*(each.shape for each in inputs))
    grad = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    expected = with_gradients(REFERENCES[name], [each.double() for each in inputs], grad)
    for actual, wanted in zip(with_gradients(getattr(formulas, name), inputs, grad), expected, strict=True):
        assert actual.dtype == dtype
        largest = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
        tolerance = TOLERANCES[dtype] * largest + torch.finfo(dtype).smallest_normal
        torch.testing.assert_close(actual.double(), wanted, rtol=0, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", REFERENCES)
def test_results_and_gradients(formulas, name, dtype):
    for shape in [(7,), (3, 2, 33), (700, 3), (300, 64), (40, 1031), (17, 20_000), (2, 140_001), (0, 5), (5, 0)]:
        assert_like_torch(formulas, name, arguments(name, shape, dtype))


@pytest.mark.parametrize("name", REFERENCES)
def test_outputs_that_go_round_the_cache(formulas, name):
    assert_like_torch(formulas, name, arguments(name, (1025, 4096), torch.float32))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1024, 4099), torch.float32), ((8200, 1024), torch.bfloat16), ((2048, 4099), torch.float16)]
)
def test_odd_and_narrow_rows_that_go_round_the_cache(formulas, shape, dtype):
    assert_like_torch(formulas, "softmax", arguments("softmax", shape, dtype))


@pytest.mark.parametrize("name", REFERENCES)
def test_strided_inputs_are_read_where_they_lie(formulas, name):
    layouts = [
        lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
        lambda x: x[:1].expand_as(x) if x.ndim > 1 else x,
    ]
    for layout in layouts:
        assert_like_torch(formulas, name, [layout(each) for each in arguments(name, (5, 3, 48))])
        assert_like_torch(formulas, name, [layout(each) for each in arguments(name, (90, 2, 5))])
    assert all(each["any_strides"] for op in formulas.manifest["ops"] for each in op["inputs"])


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("special", [torch.inf, -torch.inf, torch.nan])
def test_infinities_and_nan(formulas, name, special):
    for width in (5, 20_000):
        inputs = arguments(name, (4, width), torch.float32)
        inputs[0][0, 2] = inputs[0][1] = inputs[0][2, 1:] = special
        assert_like_torch(formulas, name, inputs)


def test_gradients_are_summed_over_different_axes(formulas):
    shapes = [(70, 1, 9), (40, 9), (70, 40, 1)]
    assert_like_torch(formulas, "lerp", [torch.randn(shape, dtype=torch.float64) for shape in shapes])
    assert_like_torch(formulas, "lerp", [torch.randn(shape, dtype=torch.float64) for shape in [(50_000,), (), (1, 1)]])


def test_a_long_sum_keeps_its_precision(formulas):
    grad = torch.full((1 << 20, 3), 0.1)
    _, _, grad_bias = formulas.layer_norm_backward(grad, torch.randn_like(grad), torch.ones(3), torch.ones(3))
    torch.testing.assert_close(grad_bias, grad.double().sum(0).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", REFERENCES)
def test_second_derivatives(formulas, name):
    inputs = [each.requires_grad_() for each in arguments(name, (2, 3))]
    assert torch.autograd.gradgradcheck(getattr(formulas, name), inputs)


@pytest.mark.parametrize("name", REFERENCES)
def test_opcheck(formulas, name):
    opdock.torch.register(formulas)
    inputs = tuple(each.requires_grad_() for each in arguments(name, (3, 8), torch.float32))
    results = torch.library.opcheck(getattr(torch.ops.formulas, name).default, inputs)
    assert set(results.values()) == {"SUCCESS"}


def test_no_result_depends_on_the_number_of_threads(formulas):
    before = opdock.get_num_threads()
    try:
        for shape in [(500, 700), (3, 50_000)]:
            inputs = arguments("layer_norm", shape, torch.float32)
            results = []
            for threads in (1, 3):
                opdock.set_num_threads(threads)
                results.append(with_gradients(formulas.layer_norm, inputs, inputs[0].cos()))
            assert all(map(torch.equal, *results))
    finally:
        opdock.set_num_threads(before)


def test_no_temporary_is_as_large_as_a_tensor(in_child):
    growth = in_child("""
        from pathlib import Path

        def peak():
            return 1024 * int(Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])

        formulas, count = load("formulas"), 1 << 23
        opdock.set_num_threads(2)
        x, *outputs = (np.ones(count, np.float32) for _ in range(4))
        before = peak()
        for rows in (1, 2, 2048):
            first, second, third = (each.reshape(rows, -1) for each in outputs)
            turned = x.reshape(-1, rows).T
            formulas.softmax(turned, out=first)
            formulas.layer_norm_backward(turned, turned, turned[0], turned[0], out=(first, second[0], third[0]))
        print((peak() - before) / x.nbytes)
    """)
    assert float(growth) < 0.25
