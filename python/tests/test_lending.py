"""Arguments whose memory is not there, moves during the call, or must not be written."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.testing import assert_close

import opdock

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantize|Sparse)")


class Meddler:
    """A DLPack array that runs `action` when it is converted."""

    def __init__(self, array, action):
        self.array, self.action = array, action

    def __dlpack__(self, **options):
        self.action()
        return self.array.__dlpack__(**options)


class Subclass(torch.Tensor):
    pass


def move(x):
    """Gives an array or a tensor other memory, in which each element is 5."""
    if isinstance(x, np.ndarray):
        x.__setstate__((1, x.shape, x.dtype, False, np.full_like(x, 5).tobytes()))
    else:
        x.untyped_storage().resize_(x.untyped_storage().nbytes() + (1 << 20))
        x.fill_(5)


MOVABLE = {
    "NumPy": lambda: np.ones(300, np.float32),
    "torch": lambda: torch.ones(300),
    "a view": lambda: torch.ones(600)[1::2],
    "a subclass": lambda: torch.ones(300).as_subclass(Subclass),
}


@pytest.mark.parametrize("make", MOVABLE.values(), ids=MOVABLE)
def test_a_later_argument_may_move_an_earlier_one(basic, make):
    zeros = np.zeros(300, np.float32)
    x = make()
    assert_array_equal(basic.axpb(x, Meddler(zeros, lambda: move(x))), 5)
    x = make()
    assert_array_equal(basic.concat([x, Meddler(zeros[:0], lambda: move(x))]), 5)
    x, y = make(), zeros.copy()
    basic.add_one(x, out=Meddler(y, lambda: move(x)))
    assert_array_equal(y, 6)
    part = make()
    basic.split(zeros, sizes=[300, 0], out=[part, Meddler(zeros[:0], lambda: move(part))])
    assert_array_equal(part, 0)


def test_a_later_argument_may_move_the_parts_of_an_earlier_one(sparse):
    matrix = torch.eye(300).to_sparse_csr()
    dense = Meddler(np.ones((300, 1), np.float32), lambda: move(matrix.values()))
    assert_array_equal(sparse.spmm(matrix, dense), 5)


def test_a_later_argument_may_make_an_earlier_one_unreadable(basic, refused):
    x, z = torch.ones(300), np.ones(300, np.float32)
    with refused(ValueError, "x", "storage has 0 bytes"):
        basic.axpb(x, Meddler(z, lambda: x.untyped_storage().resize_(0)))


def test_a_torch_function_mode_may_move_an_argument(basic):
    """The mode sees the question whether `z` requires a gradient, which is asked of a tensor that autograd knows."""
    x, z = torch.ones(300), torch.zeros(300, requires_grad=True).requires_grad_(False)
    basic.axpb(x, z)

    class Moves(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if args and args[0] is z:
                move(x)
            return function(*args, **(kwargs or {}))

    with Moves():
        y = basic.axpb(x, z)
    assert_array_equal(y, 5)


def shrunk(tensor, size, part=lambda tensor: tensor):
    part(tensor).untyped_storage().resize_(size)
    return tensor


SHRUNK = {
    "to nothing": lambda: shrunk(torch.ones(2, 4), 0),
    "to nothing, at an offset": lambda: shrunk(torch.ones(3, 4)[1:], 0),
    "by one byte": lambda: shrunk(torch.ones(2, 4), 31),
    "at an offset": lambda: shrunk(torch.ones(3, 4)[1:], 44),
    "strided": lambda: shrunk(torch.ones(2, 8)[:, ::2], 56),
    "a parameter": lambda: shrunk(torch.nn.Parameter(torch.ones(2, 4), requires_grad=False), 4),
    "a subclass": lambda: shrunk(torch.ones(2, 4).as_subclass(Subclass), 4),
}


@pytest.mark.parametrize("make", SHRUNK.values(), ids=SHRUNK)
def test_a_tensor_whose_storage_was_shrunk_is_refused(basic, nn, refused, make):
    opdock.torch.register(nn)
    good, bad = torch.ones(2, 4), make()
    for argument, call in [
        ("x", lambda: basic.add_one(bad)),
        ("y", lambda: basic.add_one(good, out=bad)),
        ("xs", lambda: basic.concat([good, bad])),
        ("parts", lambda: basic.split(good, sizes=[2], out=[bad])),
        ("up", lambda: torch.ops.nn.swiglu(good, bad)),
        ("up", lambda: nn.swiglu(good.clone().requires_grad_(), bad)),
    ]:
        with refused(ValueError, argument, r"its storage has \d+ bytes, and its elements need \d+"):
            call()


def test_a_shrunk_tensor_is_refused_before_it_is_copied(basic, sparse, refused):
    with refused(ValueError, "x", "storage has 4 bytes"):
        basic.add_one(shrunk(torch._neg_view(torch.ones(8)), 4))
    with refused(ValueError, "q", "storage has 4 bytes"):
        basic.dequantize(shrunk(torch.quantize_per_tensor(torch.ones(8), 0.5, 3, torch.quint8), 4))
    with refused(ValueError, "q", "storage has 4 bytes"):
        basic.dequantize(opdock.Quantized(shrunk(torch.ones(8, dtype=torch.uint8), 4), 0.5))
    with refused(ValueError, "x", "storage has 0 bytes"):
        basic.add_one(shrunk(torch.tensor(1.0), 0))
    for convert, parts in [
        (torch.Tensor.to_sparse_csr, [torch.Tensor.values, torch.Tensor.crow_indices, torch.Tensor.col_indices]),
        (torch.Tensor.to_sparse_coo, [torch.Tensor._values, torch.Tensor._indices]),
    ]:
        for part in parts:
            with refused(ValueError, "x", "storage has 4 bytes"):
                sparse.to_dense(shrunk(convert(torch.eye(8)), 4, part))


def test_a_weight_that_is_shrunk_before_the_backward_pass(nn, refused):
    weight = torch.ones(8, requires_grad=True)
    y = nn.rms_norm(torch.ones(2, 8, requires_grad=True), weight)
    weight.untyped_storage().resize_(4)
    with refused(ValueError, "weight", "storage has 4 bytes"):
        y.sum().backward()


def test_a_storage_need_only_hold_the_view(basic):
    assert_close(basic.add_one(shrunk(torch.ones(2, 8)[:, ::2], 60)), torch.full([2, 4], 2.0))
    assert_close(basic.add_one(shrunk(torch.ones(8)[:1].expand(5), 4)), torch.full([5], 2.0))
    assert basic.add_one(shrunk(torch.ones(8)[8:], 0)).shape == (0,)
    regathered = shrunk(shrunk(torch.ones(8), 0), 32).fill_(3)
    assert_close(basic.add_one(regathered), torch.full([8], 4.0))


def in_a_transform(transform):
    return lambda call: transform(lambda x: call(x[2:]))(torch.ones(8))


WITHOUT_MEMORY = {
    "functionalize": in_a_transform(torch.func.functionalize),
    "functionalize, negated": lambda call: torch.func.functionalize(lambda x: call(x[2:]._neg_view()))(torch.ones(8)),
    "vmap": lambda call: torch.vmap(lambda x: call(x[2:]))(torch.ones(3, 8)),
    "grad": lambda call: torch.func.grad(lambda x: call(x.detach()[2:]))(torch.ones(8)),
    "a functional tensor": lambda call: call(torch._to_functional_tensor(torch.ones(8))[2:]),
    "a zero tensor": lambda call: call(torch._efficientzerotensor(8)[2:]),
    "meta": lambda call: call(torch.ones(8, device="meta")[2:]),
    "fake": lambda call: call(torch._subclasses.FakeTensorMode().from_tensor(torch.ones(8)[2:])),
    "mkldnn": lambda call: call(torch.ones(6).to_mkldnn()),
}


@pytest.mark.parametrize("run", WITHOUT_MEMORY.values(), ids=WITHOUT_MEMORY)
def test_a_tensor_with_no_memory_of_its_own_is_refused(basic, refused, run):
    good = torch.ones(6)
    for argument, call in [
        ("x", basic.add_one),
        ("y", lambda x: basic.add_one(good, out=x)),
        ("xs", lambda x: basic.concat([good, x])),
    ]:
        with refused(opdock.Error, argument):
            run(call)


def test_functionalize_works_through_torch_ops(basic):
    opdock.torch.register(basic)
    assert_close(in_a_transform(torch.func.functionalize)(torch.ops.basic.add_one), torch.full([6], 2.0))


def test_a_jax_array_is_never_written(in_child):
    in_child("""
        import os, pytest
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax, jax.numpy as jnp

        basic = load("basic")
        a, q = jnp.zeros(4), jnp.zeros(4, jnp.uint8)
        for call in [
            lambda: basic.add_one(jnp.ones(4), out=a),
            lambda: basic.split(np.ones(4, np.float32), sizes=[4], out=[a]),
            lambda: load("inference").accumulate(a, jnp.ones(4)),
            lambda: basic.quantize(jnp.ones(4), scale=1, out=opdock.Quantized(q, 1.0)),
        ]:
            with pytest.raises(ValueError, match=r"put `\\w+`: it is read-only"):
                call()
        assert not a.any() and not q.any()
        y = basic.add_one(a)
        assert isinstance(y, jax.Array) and y.tolist() == [1] * 4
    """)


@pytest.mark.parametrize("interface", ["__array_interface__", "__cuda_array_interface__"])
def test_an_array_with_only_the_legacy_capsule_is_written_unless_it_says_otherwise(basic, refused, interface):
    class Legacy:
        def __init__(self, read_only):
            self.array = np.zeros(4, np.float32)
            setattr(self, interface, {"data": (self.array.ctypes.data, read_only)})

        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

    mutable, immutable = Legacy(read_only=False), Legacy(read_only=True)
    assert_array_equal(basic.add_one(immutable, out=mutable).array, 1)
    with refused(ValueError, "y", "read-only"):
        basic.add_one(mutable, out=immutable)
    assert_array_equal(immutable.array, 0)


def test_writing_through_a_part_bumps_the_version(basic, sparse):
    integers, subclass = torch.zeros(4, dtype=torch.uint8), torch.zeros(4).as_subclass(Subclass)
    basic.quantize(torch.ones(4), scale=1, out=opdock.Quantized(integers, 1.0))
    basic.add_one(torch.ones(4), out=subclass)
    assert integers._version == subclass._version == 1
    for matrix in (torch.eye(2).to_sparse_csr(), torch.eye(2).to_sparse_coo()):
        before = matrix._version
        sparse.relu(matrix, out=matrix)
        assert matrix._version > before
