"""A seeded property: a call gives the same results and errors with the fast paths as without them."""

import random
from collections import Counter

import numpy as np
import onnxruntime
import pytest
import torch

import opdock
import opdock.onnx
from onnx_graphs import node, session
from opdock import _native

# Each op's inputs, and values of its params, of which some are wrong.
OPS = {
    ("basic", "add_one"): (["x"], {}),
    ("basic", "axpb"): (["x", "z"], {"alpha": [2.0, 2, -0.0, "2"], "k": [3, True, 1 << 70]}),
    ("basic", "matmul_scale"): (["a", "b"], {"scale": [0.5, None]}),
    ("basic", "concat"): (["xs"], {}),
    ("basic", "dequantize"): (["q"], {}),
    ("inference", "accumulate"): (["total", "x"], {}),
    ("inference", "exchange"): (["state", "x"], {}),
    ("inference", "count"): (["x", "counter"], {}),
    ("inference", "increment"): (["x"], {}),
    ("inference", "swap"): (["a", "b"], {}),
    ("inference", "spoil"): (["x"], {}),
    ("inference", "copy"): (["x"], {}),
    ("nn", "rms_norm"): (["x", "weight"], {"eps": [0.5, -1.0]}),
    ("nn", "softmax"): (["x"], {"axis": [0, -1, 7]}),
}
SHAPES = [(), (3,), (3, 3), (3, 3), (2, 3), (0, 3), (1, 1, 1, 1, 1, 1, 3)]
DTYPES = [np.float32, np.float32, np.float32, np.float64, np.int32, np.complex64]


def read_only(x):
    x.flags.writeable = False
    return x


def shrunk(x):
    tensor = torch.tensor(x)
    tensor.untyped_storage().resize_(1)
    return tensor


USUAL = [np.asarray, torch.from_numpy]
UNUSUAL = [
    read_only,
    shrunk,
    memoryview,
    lambda x: None,
    lambda x: x.T,
    lambda x: x.astype(x.dtype.newbyteorder()),
    lambda x: np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape),
    lambda x: np.lib.stride_tricks.as_strided(x, strides=[0] * x.ndim),
    lambda x: torch.from_numpy(x.T),
    lambda x: torch.from_numpy(x).conj(),
    lambda x: torch.from_numpy(x)._neg_view(),
    lambda x: torch.from_numpy(x).to("meta"),
    lambda x: torch.nn.Parameter(torch.from_numpy(x), requires_grad=x.dtype.kind == "f"),
]


def summary(value):
    if isinstance(value, torch.Tensor) and (value.is_meta or value.untyped_storage().nbytes() == 1):
        return value._version
    if isinstance(value, torch.Tensor):
        return value._version, value.requires_grad, summary(value.numpy(force=True))
    if value is None:
        return None
    array = np.asarray(value)
    return type(value), array.dtype, array.shape, array.tobytes()


def outcome(plugins, seed):
    """All that a caller can see of the call that `seed` stands for."""
    chance = random.Random(seed)
    (plugin, name), (names, params) = chance.choice(list(OPS.items()))
    shape, dtype, usual = chance.choice(SHAPES), chance.choice(DTYPES), chance.choice(USUAL)
    pools = {each: np.arange(40).astype(each) for each in DTYPES}

    def argument():
        own_shape = shape if chance.random() < 0.9 else chance.choice(SHAPES)
        pool = pools[dtype if chance.random() < 0.9 else chance.choice(DTYPES)]
        # Arguments are cut from one pool, so some overlap.
        start = chance.choice([0, 1, 10, 20, 30])
        x = pool[start : start + int(np.prod(own_shape))].reshape(own_shape)
        return (usual if chance.random() < 0.75 else chance.choice(USUAL + UNUSUAL))(x)

    arguments = {each: argument() for each in names + chance.choice([[], [], ["out"]])}
    keywords = arguments | {each: chance.choice(values) for each, values in params.items() if chance.random() < 0.3}
    positional = [keywords.pop(each) for each in names[: chance.randint(0, len(names))]]
    try:
        result = plugins[plugin][name](*positional, **keywords)
        seen = "result", result is arguments.get("out"), summary(result)
    except opdock.Error as error:
        seen = "error", type(error), error.kind, error.argument, str(error)
    return *seen, [summary(each) for each in arguments.values()]


@pytest.fixture
def without_fast_paths():
    def run(function, *arguments):
        _native.set_fast_paths(False)
        try:
            return function(*arguments)
        finally:
            _native.set_fast_paths(True)

    return run


def test_fast_paths_change_no_result_and_no_error(basic, nn, inference, without_fast_paths):
    plugins, kinds = {"basic": basic, "nn": nn, "inference": inference}, Counter()
    for seed in range(3000):
        expected = without_fast_paths(outcome, plugins, seed)
        # The second call finds the plan of the first.
        for _ in range(2):
            assert outcome(plugins, seed) == expected, f"seed {seed}"
        kinds[expected[0]] += 1
    assert min(kinds["result"], kinds["error"]) > 500


def test_the_switch_turns_the_shortcut_off(nn, without_fast_paths):
    """The shortcut asks whether a tensor needs a gradient, and when it declines, the general call asks again."""

    def questions():
        asked = []

        class Counts(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                asked.append(function)
                return function(*args, **(kwargs or {}))

        with Counts():
            nn.swiglu(x, memoryview(x_array))
        return len(asked)

    x, x_array = torch.ones(3, requires_grad=True).requires_grad_(False), np.ones(3, np.float32)
    nn.softmax(x)
    assert without_fast_paths(questions) < questions()


def test_a_node_of_onnx_runtime_gives_the_same_without_them(basic, without_fast_paths):
    options = onnxruntime.SessionOptions()
    opdock.onnx.register(options, basic)
    inputs = {"x": (np.float32, ["n"]), "z": (np.float32, ["m"])}
    graph = session([node("basic::axpb", ["x", "z"])], inputs, session_options=options)

    def run(n, m):
        try:
            return graph.run(None, {"x": np.arange(n, dtype=np.float32), "z": np.ones(m, np.float32)})[0].tolist()
        except Exception as error:
            return str(error)

    sizes = [(3, 3), (3, 3), (3, 4), (5, 5), (0, 0), (3, 3)]
    seen = [run(*each) for each in sizes]
    assert seen == [without_fast_paths(run, *each) for each in sizes]
    assert [isinstance(each, str) for each in seen] == [n != m for n, m in sizes]
