"""The names and strings that programs rely on. Each list may grow, and nothing may leave it."""

import ast
import inspect
import pickle
import re
from pathlib import Path

import pytest

import opdock
import opdock.onnx
import opdock.testing
import opdock.torch
from conftest import HAS_JAX, ROOT
from opdock._errors import make_error

NAMES = {
    opdock: "Cancellation Error Op Plugin Quantized Registration Tensor TensorSpec get_num_threads inspect load "
    "load_bytes set_num_threads",
    opdock.cuda: "Traffic emulate is_emulated take_traffic to_device",
    opdock.onnx: "register translations",
    opdock.testing: "check",
    opdock.torch: "register",
}
if HAS_JAX:
    NAMES[opdock.jax] = "TARGET Functions functions"
KINDS = {
    (TypeError,): "WrongType NoKernel",
    (ValueError,): "WrongValue Limit",
    (AttributeError, LookupError): "NotFound",
    (MemoryError,): "OutOfMemory",
    (TimeoutError,): "TimedOut",
    (): "Failed Panicked Crashed Io InvalidPlugin Incompatible Conflict Trimmed Contract Unsupported "
    "NoDriver OldDriver NoDevice DeviceFault Capture Driver Cancelled",
}


def public(names):
    return {name for name in names if not name.startswith("_")}


@pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)
def test_a_module_shows_only_its_documented_names(module):
    names = NAMES[module].split()
    assert module.__all__ == names
    assert public(dir(module)) - {"cuda", "jax", "onnx", "testing", "torch"} == set(names)
    assert module.__doc__ and all(getattr(module, name).__doc__ for name in names)


def test_attributes(nn):
    assert public(dir(nn)) - {op.name for op in nn} == {"close", "manifest", "name", "path"}
    assert public(dir(nn.softmax)) == {"infer", "name", "plugin", "version"}
    assert public(dir(opdock.Tensor)) == {"device", "dtype", "shape"}
    assert public(vars(opdock.Error)) == {"argument", "kind", "op"}
    assert list(inspect.signature(opdock.Quantized).parameters) == ["array", "scale", "zero_point"]
    assert list(inspect.signature(opdock.Registration).parameters) == ["ops", "skipped"]


def test_error_kinds_are_the_hosts_and_are_documented():
    pinned = set(" ".join(KINDS.values()).split())
    variants = re.search(r"pub enum ErrorKind \{(.*?)^\}", (ROOT / "host/src/error.rs").read_text(), re.S | re.M)[1]
    assert set(re.findall(r"^ +(\w+),$", variants, re.M)) == pinned
    assert pinned <= set(re.findall(r"`(\w+)`", (ROOT / "docs/python.md").read_text()))


def test_each_kind_is_also_its_built_in_exceptions():
    for bases, kinds in KINDS.items():
        for kind in kinds.split():
            error = make_error(kind, "")
            assert tuple(base for each in KINDS for base in each if isinstance(error, base)) == bases


def test_the_stub_has_the_native_modules_names():
    def declared(body):
        return {node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", "__") for node in body}

    def plain(names):
        return {name for name in names if not name.startswith("__")}

    stub = ast.parse(Path(opdock.__file__).with_name("_native.pyi").read_text()).body
    assert plain(declared(stub)) == plain(vars(opdock._native))
    for each in stub:
        if isinstance(each, ast.ClassDef):
            assert plain(declared(each.body)) == plain(vars(getattr(opdock._native, each.name)))


def test_a_stored_pickle_of_an_op_loads(nn):
    plugin = f"copdock._plugin\n_restore\n(V{nn.path}\nc_codecs\nencode\n(Vanother hash\nVlatin1\ntRI00\nNtR"
    with pytest.warns(UserWarning, match="has changed"):
        op = pickle.loads(f"copdock._plugin\n_op_of\n({plugin}Vsoftmax\nI1\ntR.".encode("raw_unicode_escape"))
    assert (op.plugin.path, op.name, op.version) == (nn.path, "softmax", 1)
