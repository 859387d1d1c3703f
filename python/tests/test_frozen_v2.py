"""What was written and stored with the second release still works."""

import json
import os
import pickle
import platform
import re
import runpy
import shutil
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_allclose

import opdock
from conftest import OPDOCK_BIN, PLUGIN_DIR, ROOT, library

FROZEN = ROOT / "tests/fixtures/v2"
BUILT_THEN = FROZEN / "plugin.x86_64"

# Each model norms the rows of X with WEIGHT, and writes twice the first into the last row of a table.
SLOTS = np.int32([1, -1])
X = np.float32([[3, -3], [1, 1]])
WEIGHT = np.float32([1, 2])
NORMED = [[1, -2], [1, 2]]
TABLE = [[0, 0], [2, -4]]

on_x86_64 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the frozen library is for x86-64")


def run(*command, status=0, cwd=None, **variables):
    environment = os.environ | {"OPDOCK_BIN": str(OPDOCK_BIN)} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def read(file):
    return json.loads((FROZEN / file).read_text())


@pytest.fixture(scope="module")
def frozen2():
    return opdock.load(library("frozen2"))


@pytest.fixture(scope="module")
def c_plugin(tmp_path_factory):
    """It includes the header beside it, and not today's."""
    path = tmp_path_factory.mktemp("frozen") / "libfrozen2_c.so"
    run("cc", "-shared", "-fPIC", FROZEN / "plugin.c", "-o", path)
    return path


def assert_adds_pairs(add_pairs):
    total = np.float32([[1, 2, 3, 4]])
    add_pairs(total, WEIGHT, times=10)
    assert total.tolist() == [[11, 12, 23, 24]]


def test_no_file_was_edited():
    run("sha256sum", "--check", "--strict", "SHA256SUMS", cwd=FROZEN)


def test_the_rust_program():
    assert run(PLUGIN_DIR / "frozen2-host", library("frozen2")) == (FROZEN / "host/expected.txt").read_text()


def test_the_python_program():
    run(sys.executable, FROZEN / "program.py", library("frozen2"))


@pytest.mark.parametrize("headers", ["frozen", "today's"])
def test_the_c_program_and_plugin(headers, tmp_path):
    for source in ["host.c", "plugin.c"]:
        shutil.copy(FROZEN / source, tmp_path)
    folders = [FROZEN] if headers == "frozen" else [ROOT / "abi/include", ROOT / "adapters/c/include"]
    cc = ["cc", "-std=c11", "-Werror=implicit", *(f"-I{folder}" for folder in folders)]
    run(*cc, "-shared", "-fPIC", "plugin.c", "-o", "plugin.so", cwd=tmp_path)
    run(*cc, "host.c", f"-L{PLUGIN_DIR}", "-lopdock_c", f"-Wl,-rpath,{PLUGIN_DIR}", "-o", "host", cwd=tmp_path)
    run(tmp_path / "host", tmp_path / "plugin.so")


def assert_keeps(today, frozen, same=lambda today, frozen: today == frozen, place=""):
    """An object may have gained fields."""
    if isinstance(frozen, dict):
        for key, value in frozen.items():
            assert key in today, f"{place}/{key}"
            assert_keeps(today[key], value, same, f"{place}/{key}")
    elif isinstance(frozen, list) and frozen and isinstance(frozen[0], dict):
        assert len(today) == len(frozen), place
        for at, value in enumerate(frozen):
            assert_keeps(today[at], value, same, f"{place}/{at}")
    else:
        assert same(today, frozen), place


def test_the_manifest_reads_as_that_of_the_plugin_built_today(frozen2):
    assert run(OPDOCK_BIN, "diff", FROZEN / "manifest.json", library("frozen2")) == "no changes\n"
    assert_keeps(frozen2.manifest, read("manifest.json"))


def test_the_stored_manifest(c_plugin):
    stored = opdock.inspect(BUILT_THEN)
    assert stored == opdock.load(c_plugin).manifest
    assert [op["name"] for op in stored["ops"]] == ["conjugate", "lazy", "add_pairs"]
    assert [op["name"] for op in stored["skipped_ops"]] == ["from_the_future"]


@on_x86_64
def test_the_built_library_and_the_pickle_that_holds_it():
    assert_adds_pairs(pickle.loads((FROZEN / "from_bytes.pickle").read_bytes()))
    assert_adds_pairs(opdock.load(BUILT_THEN).add_pairs)


def test_the_module_of_a_wheel(c_plugin):
    module = runpy.run_path(shutil.copy(FROZEN / "packaged.py", c_plugin.parent))
    assert module["plugin"].name == "frozen2_c"
    assert_adds_pairs(module["add_pairs"])


@pytest.mark.filterwarnings("ignore:.*has changed since it was pickled")
def test_pickles():
    # It is text, so the plugin's folder can be changed.
    objects = pickle.loads((FROZEN / "objects.pickle").read_bytes().replace(b"/tmp/ops", bytes(PLUGIN_DIR)))
    assert objects["in_place"](WEIGHT).tolist() == [0, 3]
    assert objects["in_place"].plugin._build.options.in_place
    with objects["isolated"] as isolated:
        assert isolated.polynomial(WEIGHT).tolist() == [0, 3]
        assert isolated._build.options[:3] == (True, 60.0, 2)
    assert objects["spec"] == opdock.TensorSpec((2, None), "f8e4m3")
    assert objects["traffic"].sectors_written == 2
    assert isinstance(objects["error"], opdock.Error) and objects["error"].kind == "Cancelled"


def test_the_saved_call_and_the_usage_file(tmp_path):
    tensors = {"table": np.zeros((2, 2), ml_dtypes.float8_e4m3fn), "slots": SLOTS, "rows": X}
    safetensors.numpy.save_file(tensors, tmp_path / "in.safetensors")
    command = [OPDOCK_BIN, "run", library("frozen2"), "--call", FROZEN / "call.json"]
    command += [f"-i{name}=in.safetensors" for name in tensors]
    usage = shutil.copy(FROZEN / "usage.json", tmp_path)
    assert "[0.0, 0.0, 1.5, -1.5]" in run(*command, cwd=tmp_path, OPDOCK_TRACE=usage)
    # Had it not found the kernel there, it would have added it.
    assert read(usage) == read("usage.json")


def test_the_copy_of_the_sdk_is_upgraded_unless_it_was_edited(tmp_path):
    copy = shutil.copytree(FROZEN / "opdock-crates", tmp_path / "opdock-crates")
    file = copy / "abi/src/elements/mod.rs"
    text = file.read_text()
    file.write_text(f"{text}// An edit.\n")
    run(OPDOCK_BIN, "upgrade", tmp_path, status=1)
    file.write_text(text)
    assert "was that of opdock 0.1.1" in run(OPDOCK_BIN, "upgrade", tmp_path)
    assert (copy / "sdk/src/lib.rs").read_text() == (ROOT / "sdk/src/lib.rs").read_text()


@pytest.mark.parametrize(
    ("file", "arguments", "status"),
    [
        ("check.json", ["check", "lazy", "add_pairs"], 1),
        ("bench.json", ["bench", "advance", "--dim=n=8"], 0),
        ("bench_emulated.json", ["bench", "advance", "--dim=n=8", "--emulate"], 0),
    ],
)
def test_a_report_keeps_its_fields_and_their_types(file, arguments, status, c_plugin):
    plugin = c_plugin if arguments[0] == "check" else library("frozen2")
    report = json.loads(run(OPDOCK_BIN, arguments[0], plugin, *arguments[1:], "--json", status=status))
    assert report["report_version"] == read(file)["report_version"]
    assert_keeps(report, read(file), lambda today, frozen: type(today) is type(frozen))


def test_the_case_of_a_finding_finds_it_again(c_plugin):
    [then] = read("check.json")["ops"][0]["findings"]
    report = json.loads(run(OPDOCK_BIN, "check", c_plugin, "lazy", "--case", then["recipe"], "--json", status=1))
    [now] = report["ops"][0]["findings"]
    assert now["kind"] == then["kind"] == "unwritten"
    assert re.findall(r"\w+ \[\d+\]", now["case"]) == ["f32 [1]", "i32 [3]"]


def test_the_onnx_model(frozen2):
    options = onnxruntime.SessionOptions()
    opdock.onnx.register(options, frozen2)
    session = onnxruntime.InferenceSession(FROZEN / "model.onnx", options)
    [table] = session.run(None, {"table": np.zeros_like(X), "slots": SLOTS, "x": X, "weight": WEIGHT})
    assert_allclose(table, TABLE, rtol=1e-6)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="version: torch 2.16 saved these programs")
@pytest.mark.parametrize("file", ["step.pt2", "decomposed.pt2"])
def test_a_torch_program(frozen2, file):
    opdock.torch.register(frozen2)
    table = torch.zeros(2, 2)
    normed = torch.export.load(FROZEN / file).module()(table, *map(torch.tensor, [SLOTS, X, WEIGHT]))
    assert_allclose(normed, NORMED, rtol=1e-6)
    assert_allclose(table, TABLE, rtol=1e-6)


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="version: JAX 0.10 saved these programs")
def test_the_jax_programs(frozen2):
    opdock.jax.functions(frozen2)
    step, weigh = (jax.export.deserialize((FROZEN / file).read_bytes()) for file in ["step.jax", "weigh.jax"])
    assert_allclose(step.call(np.zeros_like(X), SLOTS, X, WEIGHT), TABLE, rtol=1e-6)
    assert jax.grad(lambda factor: weigh.call(WEIGHT, factor).sum())(np.float32(5)) == 3
