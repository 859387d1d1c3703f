"""One use of each feature, with only what the lowest NumPy and torch have. `scripts/stress` runs it on those."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.testing import assert_close

import opdock


@pytest.fixture(autouse=True)
def registered(basic, nn, inference):
    for plugin in (basic, nn, inference):
        opdock.torch.register(plugin)


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def pair(**options):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(3, 4, generator=generator, **options) for _ in range(2)]


def test_numpy_arrays(basic, inference):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert_array_equal(basic.add_one(x.T), x.T + 1, strict=True)
    total = np.ones_like(x)
    inference.accumulate(total, x)
    assert_array_equal(total, x + 1)
    assert basic.add_one(total, out=x) is x
    assert_array_equal(x, total + 1)
    x.flags.writeable = False
    assert_array_equal(basic.add_one(x), x + 1)
    with pytest.raises(ValueError, match="read-only"):
        basic.add_one(total, out=x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["direct", "torch.ops"])
def test_results_and_gradients(nn, way, dtype):
    inputs = pair(dtype=dtype, requires_grad=True)
    ours = (nn if way == "direct" else torch.ops.nn).swiglu(*inputs)
    exact = swiglu(*(x.double() for x in inputs)).to(dtype)
    assert_close(ours, exact)
    assert_close(torch.autograd.grad(ours.sum(), inputs), torch.autograd.grad(exact.sum(), inputs))


@pytest.mark.parametrize("way", ["direct", "torch.ops"])
def test_a_mutated_tensor(inference, way):
    total, x = pair()
    expected = total + x
    (inference if way == "direct" else torch.ops.inference).accumulate(total, x)
    assert_close(total, expected)
    assert total._version > 0


def test_a_sparse_tensor(sparse):
    a, b = pair()
    assert_close(sparse.spmm(a.relu().to_sparse(), b.T), a.relu() @ b.T)


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.vmap,
        torch.func.jacrev,
        torch.func.functionalize,
        lambda function: torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True),
    ],
    ids=["vmap", "jacrev", "functionalize", "compile"],
)
def test_a_transform(transform):
    assert_close(transform(lambda gate, up: torch.ops.nn.swiglu(gate, up))(*pair()), transform(swiglu)(*pair()))


def test_an_exported_module():
    class Module(torch.nn.Module):
        def forward(self, gate, up):
            return torch.ops.nn.swiglu(gate, up)

    assert_close(torch.export.export(Module(), tuple(pair())).module()(*pair()), swiglu(*pair()))


def test_autocast():
    a, b = pair()
    with torch.autocast("cpu"):
        product = torch.ops.basic.matmul_scale(a.bfloat16(), b.T)
    assert_close(product.float(), a @ b.T, rtol=0.02, atol=0.05)
