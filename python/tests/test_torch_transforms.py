"""`torch.ops` under autocast, `vmap`, `torch.func`, checkpoints and tracers."""

import warnings
from functools import partial

import pytest
import torch
from test_torch_ops import randn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import opdock

F = torch.nn.functional
ops = torch.ops


@pytest.fixture(scope="module", autouse=True)
def registered(basic, nn, vision, inference, cases, llm, formulas):
    for plugin in (basic, nn, vision, inference, cases, llm, formulas):
        opdock.torch.register(plugin)


class Calls(TorchDispatchMode):
    """The names of the plugins' ops that reach their kernels."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace not in ("aten", "prim"):
            self.names.append(function._opname)
        return function(*args, **(kwargs or {}))


def double(*shape):
    return randn(*shape, dtype=torch.float64)


def block(x, weight):
    return ops.nn.softmax(ops.nn.swiglu(ops.nn.rms_norm(x, weight), x), 0)


def reference_block(x, weight):
    return (F.silu(x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight) * x).softmax(0)


def test_autocast_follows_each_ops_policy():
    x, linear, weight = randn(3, 8), torch.nn.Linear(8, 8), randn(8, grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        hidden = linear(x)
        y = ops.nn.rms_norm(hidden, weight)
        assert ops.nn.rms_norm(hidden).dtype == torch.bfloat16
        assert ops.nn.softmax(hidden).dtype == torch.float32
        assert ops.nn.softmax(x.double()).dtype == torch.float64
        # It declares no policy, and has no kernel for bf16.
        assert_close(ops.basic.add_one(hidden), hidden.float() + 1)
        assert_close(ops.basic.concat([hidden, x]), torch.cat([hidden.float(), x]))
    expected = F.rms_norm(hidden.float(), [8], weight, 1e-5)
    assert_close(y, expected)
    gradients = [torch.autograd.grad(each, [weight, hidden], x, retain_graph=True) for each in (y, expected)]
    assert_close(*gradients)


def test_autocast_never_casts_what_is_written():
    x, residual, weight = randn(3, 8).bfloat16(), torch.zeros(3, 8).bfloat16(), randn(8)
    before = x.clone()
    with torch.autocast("cpu", torch.bfloat16):
        ops.llm.add_rms_norm(x, residual, weight)
    assert_close(residual, before)
    assert_close(x, F.rms_norm(before, [8], weight.bfloat16(), 1e-5), atol=0.05, rtol=0.02)


BATCHED = {
    "a new axis": (lambda x, w: ops.nn.rms_norm(x, w), [(4, 3, 8), (8,)], (0, None), 1),
    "a batch in the middle": (lambda x: ops.nn.rms_norm(x), [(3, 4, 8)], (1,), 1),
    "an input that is not batched": (lambda a, b: ops.nn.swiglu(a, b), [(3,), (3, 4)], (None, 1), 1),
    "an axis param": (lambda x: ops.nn.softmax(x, 0), [(4, 3, 8)], (0,), 1),
    "a list in": (lambda a, b: ops.basic.concat([a, b], -1), [(2, 4, 3), (2, 5)], (1, None), 1),
    "a list out": (lambda x: ops.basic.split(x, [1, 2]), [(4, 3, 2)], (0,), 1),
    "merged with rows": (lambda a, b: ops.basic.matmul_scale(a, b), [(4, 2, 3), (3, 5)], (0, None), 1),
    "merged with columns": (lambda a, b: ops.basic.matmul_scale(a, b), [(2, 3), (3, 4, 5)], (None, 1), 1),
    "a loop, for a weight": (lambda x, w: ops.nn.rms_norm(x, w), [(4, 3, 8), (4, 8)], (0, 0), 4),
    "a loop, for two matrices": (lambda a, b: ops.basic.matmul_scale(a, b), [(4, 2, 3), (4, 3, 5)], (0, 0), 4),
    "a formula": (lambda x, w: ops.formulas.layer_norm(x, w, w), [(3, 4, 8), (8,)], (1, None), 1),
    "broadcasting": (lambda a, b, t: ops.formulas.lerp(a, b, t), [(3, 5), (5, 4), (4,)], (None, 1, 0), 1),
    "gradients of what is broadcast": (
        grad(lambda a, b, t: ops.formulas.lerp(a, b, t).square().sum(), (0, 1, 2)),
        [(3, 1), (5, 4), (4,)],
        (None, 1, 0),
        2,
    ),
    "nothing declared": (lambda x: ops.python_cases.windows(x, 3), [(4, 9)], (0,), 4),
}


@pytest.mark.parametrize(("function", "shapes", "dims", "count"), BATCHED.values(), ids=BATCHED)
def test_vmap_gives_what_a_loop_would(function, shapes, dims, count):
    inputs = [randn(*shape) for shape in shapes]
    samples = [
        [x if dim is None else x.select(dim, at) for x, dim in zip(inputs, dims, strict=True)] for at in range(4)
    ]
    expected = torch.utils._pytree.tree_map(lambda *each: torch.stack(each), *(function(*each) for each in samples))
    with warnings.catch_warnings(), Calls() as calls:
        warnings.simplefilter("error")
        assert_close(vmap(function, dims)(*inputs), expected)
    assert len(calls.names) == count


def test_vmap_nested_empty_and_ragged(refused):
    x = randn(2, 3, 9)
    assert_close(vmap(vmap(ops.nn.softmax), 1)(x), x.softmax(-1).transpose(0, 1))
    assert vmap(lambda x: ops.python_cases.windows(x, 3))(x[0, :0]).shape == (0, 4, 3)
    corners = torch.tensor([[[0.0, 0, 1, 1], [0, 0, 1, 1]], [[0, 0, 1, 1], [2, 2, 3, 3]]])
    with pytest.raises(opdock.Error, match="differs between the samples"):
        vmap(ops.vision.nms)(corners, torch.ones(2, 2))


def test_vmap_writes_into_a_batched_input(refused):
    total, x = torch.zeros(3, 4), randn(3)
    vmap(lambda total: ops.inference.accumulate(total, x) or total, 1)(total)
    assert_close(total, x[:, None].expand(3, 4))

    rows, residual, weight = randn(4, 2, 8), torch.ones(2, 4, 8), randn(8)
    expected = rows + 1
    vmap(lambda x, residual: ops.llm.add_rms_norm(x, residual, weight) or x, (0, 1))(rows, residual)
    assert_close([rows, residual], [F.rms_norm(expected, [8], weight, 1e-5), expected.transpose(0, 1)])
    with refused(ValueError, "total", "must be batched"):
        vmap(lambda x: ops.inference.accumulate(total[:, 0], x) or x)(randn(2, 3))


FACTORS = double(3, 5).cos()


def loss_of(function):
    return lambda x, weight: (function(x, weight) * FACTORS).sum()


TRANSFORMS = {
    "grad": lambda f, x, w: grad(loss_of(f), (0, 1))(x, w),
    "vjp": lambda f, x, w: vjp(f, x, w)[1](x.sin()),
    "jacrev": lambda f, x, w: jacrev(f, (0, 1))(x, w),
    "jvp": lambda f, x, w: jvp(f, (x, w), (x.sin(), w.cos())),
    "jacfwd": lambda f, x, w: jacfwd(f, 1)(x, w),
    "gradients of each sample": lambda f, x, w: vmap(grad(loss_of(f), (0, 1)), (0, None))(torch.stack([x, x.sin()]), w),
    "grad of vmap": lambda f, x, w: grad(lambda w: vmap(loss_of(f), (0, None))(torch.stack([x, x.sin()]), w).sum())(w),
    "grad of grad": lambda f, x, w: grad(lambda x: grad(loss_of(f), 1)(x, w).square().sum())(x),
    "jacrev of jacrev": lambda f, x, w: jacrev(jacrev(loss_of(f), (0, 1)), (0, 1))(x, w),
    "hessian": lambda f, x, w: hessian(loss_of(f), (0, 1))(x, w),
    "jvp of grad": lambda f, x, w: jvp(lambda x: grad(loss_of(f), 1)(x, w), (x,), (x.sin(),)),
    "hessian of each sample": lambda f, x, w: vmap(hessian(loss_of(f), 1), (0, None))(torch.stack([x, x.sin()]), w),
    "a vectorized jacobian": lambda f, x, w: torch.autograd.functional.jacobian(f, (x, w), vectorize=True),
    "a vectorized hessian": lambda f, x, w: torch.autograd.functional.hessian(loss_of(f), (x, w), vectorize=True),
    "autograd around grad": lambda f, x, w: torch.autograd.grad(grad(loss_of(f))(x, w.requires_grad_()).norm(), w),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_torch_func(transform):
    assert_close(*(transform(function, double(3, 5), double(5)) for function in (block, reference_block)))


def test_first_second_and_forward_derivatives_agree_with_differences():
    for function, shapes in [(block, [(2, 3), (3,)]), (ops.basic.matmul_scale, [(2, 3), (3, 2)])]:
        inputs = [double(*shape).requires_grad_() for shape in shapes]
        assert gradcheck(function, inputs, check_forward_ad=True)
        assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


def test_a_derivative_that_cannot_be_had_is_refused():
    x, weight = double(3, 5), double(5)
    with pytest.raises(opdock.Error, match=r"basic::add_one.*no backward op"):
        grad(lambda x: ops.basic.add_one(x).sum())(x.float())
    with forward_ad.dual_level(), pytest.raises(opdock.Error, match=r"scale_all.*no forward-mode"):
        ops.python_cases.scale_all([forward_ad.make_dual(x, x)])
    with pytest.raises(opdock.Error, match="no backward op"):
        jacrev(jacrev(jacrev(loss_of(block))))(x, weight)
    with pytest.raises(opdock.Error, match="cannot be nested"):
        jacfwd(jacfwd(loss_of(block)))(x, weight)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("saved", ["rms_norm", "swiglu"])
def test_a_selective_checkpoint_sees_an_op_by_its_own_name(saved, backend):
    seen = set()
    torch.compiler.reset()

    def policy(context, op, *args, **kwargs):
        seen.add(op)
        return CheckpointPolicy.MUST_SAVE if op == getattr(ops.nn, saved).default else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)

    def model(x, weight):
        return checkpoint(block, x, weight, use_reentrant=False, context_fn=contexts)

    inputs = randn(3, 8, grad=True), randn(8, grad=True)
    y = (torch.compile(model, backend=backend, fullgraph=True) if backend else model)(*inputs)
    with Calls() as calls:
        gradients = torch.autograd.grad(y, inputs, inputs[0].detach())
    assert_close(gradients, torch.autograd.grad(reference_block(*inputs), inputs, inputs[0].detach()))
    assert {ops.nn.rms_norm.default, ops.nn.swiglu.default, ops.nn.softmax.default} <= seen
    assert {"rms_norm", "swiglu"} & set(calls.names) == {"rms_norm", "swiglu"} - {saved}


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_records_torch_ops_and_refuses_a_direct_call(nn, inference, pre_dispatch):
    x = randn(3, 8)
    nn.softmax(x)
    for call in (lambda x: nn.softmax(x), lambda x: nn.softmax(x.numpy(), out=x), lambda x: inference.increment(x)):
        with pytest.raises(opdock.Error, match=r"cannot be traced.*torch\.ops"):
            make_fx(call, pre_dispatch=pre_dispatch)(x)
    graph = make_fx(lambda x: ops.nn.softmax(x), pre_dispatch=pre_dispatch)(x)
    assert_close(graph(x.sin()), x.sin().softmax(-1))
    # A mode that records nothing does no harm.
    with Calls():
        assert_close(nn.softmax(x), x.softmax(-1))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, Calls])
def test_a_mutated_input_is_written_in_place_and_its_version_rises(mode):
    fused, weights, x = torch.zeros(3, 4), [torch.ones(2), torch.ones(3)], torch.ones(3, 2)
    with mode():
        assert ops.inference.accumulate(fused[:, :2], x) is None
        assert_close(ops.inference.exchange(fused[:, 1:3], 2 * x), torch.tensor([[1.0, 0]] * 3))
        ops.inference.descend(weights, [x[0], x[:, 0]], rate=0.25)
        assert_close(ops.inference.count(x), x)
    assert_close(fused, torch.tensor([[1.0, 2, 2, 0]] * 3))
    assert_close(torch.cat(weights), torch.full([5], 0.75))
    assert fused._version >= 2 and weights[1]._version >= 1 and x._version == 0
    assert ops.inference.accumulate.default._schema.arguments[0].alias_info.is_write


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_lazily_negated_input_is_read_but_not_written(refused, mode):
    with mode():
        total, negated = torch.zeros(3), torch.full([3], 2j).conj().imag
        ops.inference.accumulate(total, negated)
        with refused(ValueError, "total", "lazily negated"):
            ops.inference.accumulate(negated, total)
    assert total.tolist() == negated.tolist() == [-2, -2, -2]


def test_a_mutation_never_loses_a_gradient(refused):
    plain, tracked = torch.zeros(3), torch.ones(3, requires_grad=True)
    with refused(ValueError, "total", "requires a gradient"):
        ops.inference.accumulate(tracked, plain)
    with refused(ValueError, "x", "no backward op"):
        ops.inference.accumulate(plain, tracked)
    assert not plain.any()


def test_an_op_that_mutates_may_have_a_backward_op(build_c):
    """`scale` counts its calls in a second input."""
    backward = """, {"name": "back", "inputs": [{"name": "grad_y"}], "params": [{"name": "k", "type": "f32"}],
        "outputs": [{"name": "grad_x", "shape_of": "grad_y", "optional": true}],
        "kernels": [{"inputs": [{"dtype": "f32"}], "outputs": [{"dtype": "f32"}]}]}]}"""
    replacements = {
        '"name": "c",': '"name": "counted", "requires": ["mutated_inputs"],',
        '[{"name": "x"}],': '[{"name": "x"}, {"name": "calls", "mutated": true}], "backward": "back",',
        '"inputs": [{"dtype": "f32"}]': '"inputs": [{"dtype": "f32"}, {"dtype": "f32"}]',
    }
    replacements = {old.replace('"', r"\""): new.replace('"', r"\"") for old, new in replacements.items()}
    entry = "{.struct_size = sizeof(OpdockOp), .kernel_count = 1, .kernels = kernels}"
    replacements |= {
        '"}]}";': '"}' + " ".join(backward.split()).replace('"', r"\"") + '";',
        "(void)data;": "if (call->input_count == 2) *(float *)call->inputs[1]->data += 1;",
        entry: f"{entry}, {entry}",
        ".op_count = 1": ".op_count = 2",
    }
    plugin = opdock.load(build_c(replacements=replacements))
    opdock.torch.register(plugin)

    def through_ops(x, calls, k):
        return ops.counted.scale(x, calls, k)

    calls = torch.zeros(1)
    for function in (plugin.scale, through_ops, torch.compile(through_ops, backend="aot_eager", fullgraph=True)):
        x = torch.ones(2, requires_grad=True)
        function(x, calls, k=3.0).sum().backward()
        assert x.grad.tolist() == [3, 3]
    assert calls.item() == 3
