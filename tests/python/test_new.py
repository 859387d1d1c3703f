"""`opdock new`"""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest


def succeeds(*command, folder="."):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(("name", "flags"), [("my-ops", []), ("GpuOps", ["--cuda"])])
def test_a_new_crate_is_clean_passes_and_runs(opdock, monkeypatch, name, flags):
    crate = Path("a folder", name)
    opdock("new", name, *flags)
    os.renames(name, crate)
    # These files are as old as the command that held them, so cargo need not build again what an earlier run has built.
    for file in crate.rglob("*"):
        os.utime(file, (opdock.binary.stat().st_mtime,) * 2)
    # The workspace's lock file and release folder save building most dependencies again.
    shutil.copy(opdock.root / "Cargo.lock", crate)
    monkeypatch.setenv("CARGO_TARGET_DIR", str(opdock.root / "target"))
    succeeds("cargo", "fmt", "--check", folder=crate)
    assert "1 passed" in succeeds("cargo", "test", "--release", folder=crate)
    succeeds("cargo", "clippy", "--release", "--all-targets", "--", "-D", "warnings", folder=crate)
    assert "abi_stable" not in succeeds("cargo", "tree", folder=crate)
    assert "passed    add_one" in opdock("check", crate).stdout

    np.save("x.npy", np.array([1, -2.5], np.float32))
    opdock("run", crate, f"{name.replace('-', '_')}::add_one", "-i", "x=x.npy", "-o", "y=y.npy")
    assert np.load("y.npy").tolist() == [2, -1.5]

    if flags:
        report = succeeds(opdock.root / "scripts/emulated-cuda", opdock.binary, "check", crate)
        assert "cuda (x: f32)" in opdock("inspect", crate).stdout and "not run: kernel" not in report
        assert ".ptx" in succeeds(crate / "cuda/build-ptx", "--help")


def test_where_the_sdk_comes_from(opdock):
    def dependency(name, *flags):
        opdock("new", name, *flags)
        return next(line for line in Path(name, "Cargo.toml").read_text().splitlines() if line.startswith("opdock-sdk"))

    local = f'opdock-sdk = {{ path = "{opdock.root}/sdk", default-features = false }}'
    assert dependency("a", "--sdk", os.path.relpath(opdock.root / "sdk")) == local
    assert dependency("b", "--sdk", opdock.root) == local
    assert (
        dependency("c", "--sdk", 'file:///a "b"')
        == r'opdock-sdk = { git = "file:///a \"b\"", default-features = false }'
    )
    assert "--sdk" in opdock("new", "d", "--sdk", opdock.root / "host", status=1).stderr
    assert not Path("d").exists()


def test_the_ci_script_covers_cuda_kernels(opdock):
    def commands(name, *flags):
        opdock("new", name, *flags)
        return [line.split(" #")[0] for line in Path(name, "ci.sh").read_text().splitlines() if "opdock " in line]

    assert commands("plain") == ["opdock check . --emulate", "opdock package . -o dist"]
    assert commands("gpu", "--cuda")[:2] == ["opdock ptx --check", "opdock check . --emulate"]


def test_the_copied_crates_stand_alone(opdock):
    opdock("new", "ops")
    assert os.access("ops/ci.sh", os.X_OK)
    assert [file for file in Path("ops").rglob("*") if file.is_file() and str(opdock.root) in file.read_text()] == []
    copy = Path("ops/opdock-crates").absolute()
    manifests = list(copy.glob("*/Cargo.toml"))
    assert {"abi", "formula", "sdk", "simd"} <= {manifest.parent.name for manifest in manifests}
    assert (copy / "formula/cuda/math.ptx").exists()

    def described(manifest):
        found = json.loads(
            succeeds("cargo", "metadata", "--no-deps", "--format-version=1", "--manifest-path", manifest)
        )
        [package] = [each for each in found["packages"] if each["manifest_path"] == str(manifest)]
        needs = [each for each in package["dependencies"] if each["kind"] is None]
        for each in needs:
            each["path"] = each.get("path") and os.path.relpath(each["path"], manifest.parent)
        return needs, [package[key] for key in ("name", "version", "edition", "rust_version", "license", "features")]

    for manifest in manifests:
        assert described(manifest) == described(opdock.root / manifest.relative_to(copy))


def test_an_upgrade_replaces_the_copy_and_loses_no_edit(opdock):
    opdock("new", "ops")
    copy = Path("ops/opdock-crates")

    def contents():
        return {str(file.relative_to(copy)): file.read_text() for file in copy.rglob("*") if file.is_file()}

    fresh = contents()
    (copy / "abi/src/lib.rs").write_text(fresh["abi/src/lib.rs"], newline="\r\n")
    assert "already" in opdock("upgrade", "ops").stdout

    record = json.loads(fresh["copy.json"]) | {"version": "0.0.1"}
    for name in ("sdk/src/lib.rs", "sdk/src/gone.rs"):
        (copy / name).write_text("old")
        record["files"][name] = hashlib.sha256(b"old").hexdigest()
    (copy / "copy.json").write_text(json.dumps(record))
    (copy / "sdk/src/error.rs").write_text("mine")
    (copy / "notes").write_text("mine")
    before = contents()
    assert "were edited: sdk/src/error.rs; give --force" in opdock("upgrade", "ops", status=1).stderr
    assert contents() == before
    assert "was that of opdock 0.0.1" in opdock("upgrade", "ops", "--force").stdout
    assert contents() == fresh | {"notes": "mine"}

    record["files"]["../Cargo.toml"] = ""
    (copy / "copy.json").write_text(json.dumps(record))
    assert "outside its folder" in opdock("upgrade", "ops", "--force", status=1).stderr
    assert "`opdock new` made" in opdock("upgrade", status=1).stderr


def test_a_name_that_python_cannot_import_gets_a_warning(opdock):
    assert "`opdock package` will refuse it" in opdock("new", "random").stderr


def test_an_empty_folder_serves(opdock, monkeypatch):
    Path("here").mkdir()
    monkeypatch.chdir("here")
    opdock("new", ".")
    assert 'name = "here"' in Path("Cargo.toml").read_text()


def test_a_folder_with_only_a_repository_serves(opdock):
    Path("cloned/.git").mkdir(parents=True)
    Path("cloned/.git/HEAD").write_text("mine")
    opdock("new", "cloned")
    assert 'name = "cloned"' in Path("cloned/Cargo.toml").read_text()
    assert Path("cloned/.git/HEAD").read_text() == "mine"


def test_nothing_is_overwritten(opdock):
    Path("used").mkdir()
    Path("used/.notes").write_text("mine")
    Path("file").write_text("mine")
    assert "not empty" in opdock("new", "used", status=1).stderr
    assert "as a folder" in opdock("new", "file", status=1).stderr
    assert os.listdir("used") == [".notes"] and Path("file").read_text() == "mine"


@pytest.mark.parametrize("name", ["2fast", "my ops", "a.b", 'a"b', "größe", "fn", "test", "opdock-sdk"])
def test_a_name_that_is_no_crate_name(opdock, name):
    assert "is no crate name" in opdock("new", name, status=1).stderr
    assert os.listdir() == []
