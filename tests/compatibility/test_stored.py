"""What `store.py` made with the first release, in today's host. The step `stored` runs it on two sets of plugins."""

import json
import os
import pickle
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import opdock
from compatibility.store import (
    CALLS,
    PLUGINS,
    TORCH_PLUGINS,
    command,
    facts,
    flags,
    forward_and_backward,
    library,
    serve,
    torch_schemas,
)

STORED = Path(os.environ["STORED_FOLDER"])
# Today's examples have other kernels, and more ops. The rest are the old source, built then or today.
UNCHANGED = PLUGINS if os.environ["STORED_PLUGINS"] == "old" else ["frozen"]
X = np.load(STORED / "x.npy")


@pytest.fixture(autouse=True)
def in_the_folder(monkeypatch):
    monkeypatch.chdir(STORED)


@pytest.fixture(scope="module")
def registered():
    for name in TORCH_PLUGINS:
        opdock.torch.register(opdock.load(library(name)))


def read(file):
    return json.loads(Path(file).read_text())


def assert_same(actual, expected, plugin="nn"):
    actual, expected = np.asarray(actual), np.asarray(expected)
    if plugin in UNCHANGED or expected.dtype.kind != "f":
        assert_array_equal(actual, expected, strict=True)
    else:
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)


def result(op, name="y"):
    return np.load(f"{op}.npz")[name]


def test_the_host_is_todays():
    assert "ABI 1.0" not in command("doctor") and hasattr(opdock, "inspect")


@pytest.mark.parametrize("name", PLUGINS)
def test_a_manifest(name):
    command("diff", f"{name}.manifest.json", library(name))
    if name in UNCHANGED:
        assert json.loads(command("inspect", "--json", library(name))) == read(f"{name}.manifest.json")


@pytest.mark.parametrize(("full_name", "inputs", "params", "output"), CALLS, ids=[call[0] for call in CALLS])
def test_a_saved_call_and_its_usage_file(full_name, inputs, params, output, tmp_path):
    name, op = full_name.split("::")
    usage = shutil.copy(f"{name}.usage.json", tmp_path)
    arguments = [f"--call={op}.call.json", *flags("-i", inputs), f"-o{output}={tmp_path}/result.npz"]
    command("run", library(name), *arguments, f"--save-call={tmp_path}/call.json", OPDOCK_TRACE=usage)

    actual, expected = np.load(tmp_path / "result.npz"), np.load(f"{op}.npz")
    assert sorted(actual) == sorted(expected)
    for key in expected:
        assert_same(actual[key], expected[key], name)
    assert read(tmp_path / "call.json") == read(f"{op}.call.json")

    before, after = read(f"{name}.usage.json"), read(usage)
    assert after["kernels"] == before["kernels"]
    assert all(region in after["regions"] for region in before["regions"])
    assert after == before or name not in UNCHANGED


def test_a_generated_python_module():
    nn = runpy.run_path("typed_nn.py")["load"](library("nn"))
    assert_same(nn.softmax(X, axis=0), result("softmax"))


@pytest.mark.filterwarnings("ignore:.*has changed since it was pickled")
def test_pickles():
    objects = pickle.loads(Path("objects.pickle").read_bytes())
    assert_same(objects["plugin"].softmax(X, axis=0), result("softmax"))
    assert objects["op"].version == 2
    assert objects["op"]([np.int32([1]), np.int32([2])]).tolist() == [[1], [2]]
    assert_same(objects["isolated"](X, np.load("z.npy")), result("swiglu"))
    assert objects["isolated"].plugin._build.options[:2] == (True, 60.0)
    assert_same(opdock.load(library("basic")).dequantize(objects["quantized"]), result("dequantize"))
    assert "rms_norm" in objects["registration"].ops and objects["registration"].skipped == {}
    assert [facts(error) for error in objects["errors"]] == read("errors.json")
    assert len({type(error) for error in objects["errors"]}) == 6


def test_every_name_in_torch_has_its_schema(registered):
    # A SymInt takes every int.
    assert set(read("schemas.json")) - {schema.replace("SymInt", "int") for schema in torch_schemas()} == set()


@pytest.mark.parametrize("file", ["block.pt2", "decomposed.pt2"])
def test_a_torch_program_and_its_gradient(registered, file):
    module = torch.export.load(file).module()
    y, gradient = torch.load("results.pt")["block"]
    with torch.no_grad():
        assert_same(module(torch.from_numpy(X)), y)
    assert_same(forward_and_backward(module, torch.from_numpy(X))[1], gradient)


def test_a_torch_program_with_lists(registered):
    assert_same(torch.export.load("lists.pt2").module()(torch.from_numpy(X)), torch.load("results.pt")["lists"])


@pytest.mark.parametrize("file", ["block.onnx", "pinned.onnx", "lists.onnx"])
def test_an_onnx_model(file):
    assert_same(serve(file, X)[0], np.load(f"{file}.npy"))
