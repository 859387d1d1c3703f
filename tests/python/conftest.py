"""Drives the built `opdock` binary, in a fresh folder for each test."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("OPDOCK_BIN", ROOT / "target/release/opdock")).resolve()
PLUGIN_DIR = Path(os.environ.get("OPDOCK_PLUGIN_DIR", ROOT / "target/release")).resolve()


class Opdock:
    binary = BINARY
    root = ROOT

    def __call__(self, *args, status=0, env=None):
        done = subprocess.run(
            [BINARY, *map(str, args)], capture_output=True, text=True, timeout=300, env={**os.environ, **(env or {})}
        )
        assert done.returncode == status, done.stderr
        return done

    def plugin(self, name):
        library = PLUGIN_DIR / f"lib{name}.{'dylib' if sys.platform == 'darwin' else 'so'}"
        assert library.exists(), f"build the example plugins first: {library} is missing"
        return library

    def c_plugin(self, *edits):
        """Compiles the C example, after replacing each pair's first text with its second."""
        source = (ROOT / "plugins-example/c/scale.c").read_text()
        for old, new in edits:
            old, new = (text.replace('"', '\\"') for text in (old, new))
            assert old in source
            source = source.replace(old, new)
        Path("scale.c").write_text(source)
        subprocess.run(["cc", "-shared", "-fPIC", "-I", ROOT / "abi/include", "scale.c", "-o", "c.so"], check=True)
        return "c.so"

    def bare_crate(self, folder, plugin="bare", version="1.2.3", more=""):
        """Writes a plugin's crate that builds at once. `more` is added to its source."""
        source = Path(shutil.copytree(ROOT / "tests/fixtures/bare", Path(folder, "src")))
        (source / "lib.rs").write_text((source / "lib.rs").read_text() + more)
        (source / "manifest.json").write_text((source / "manifest.json").read_text().replace("bare", plugin))
        package = f'name = "{Path(folder).name}"\nversion = "{version}"\nedition = "2024"\ndescription = "Two\\nlines"'
        Path(folder, "Cargo.toml").write_text(f'[package]\n{package}\n[lib]\ncrate-type = ["cdylib"]\n[workspace]\n')
        return folder

    def run(self, op, flags="", *more, **options):
        """Runs `plugin::op`, and gives its stdout."""
        return self("run", self.plugin(op.split("::")[0]), op, *flags.split(), *more, **options).stdout

    def refusal(self, op, flags="", *more):
        """Runs `plugin::op`, which must fail, and gives its stderr."""
        done = self("run", self.plugin(op.split("::")[0]), op, *flags.split(), *more, status=1)
        assert done.stdout == ""
        return done.stderr

    def call(self, op, output, inputs, **params):
        """Runs `plugin::op` on arrays and sparse matrices, through files, and gives one output."""
        flags = [f"-p{name}={value}" for name, value in params.items()]
        for name, value in inputs.items():
            if scipy.sparse.issparse(value):
                scipy.sparse.save_npz(f"{name}.npz", value)
            else:
                np.savez(f"{name}.npz", value)
            flags.append(f"-i{name}={name}.npz")
        self.run(op, f"-o {output}=result.npz", *flags)
        with np.load("result.npz") as result:
            return result[output] if output in result else scipy.sparse.load_npz("result.npz")


@pytest.fixture
def opdock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Opdock()


@pytest.fixture
def mypy_cache(monkeypatch, request):
    """Keeps mypy's cache for this test's next run. It takes half a minute to read the frameworks' types."""
    monkeypatch.setenv("MYPY_CACHE_DIR", str(ROOT / "target/mypy-cache" / request.node.name))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def compile_c():
    """Builds a library from a C file under tests/fixtures."""

    def build(source, library, *flags):
        common = ["-O1", "-shared", "-fPIC", "-Wall", "-Werror", f"-I{ROOT}/abi/include"]
        subprocess.run(["cc", *common, *flags, ROOT / "tests/fixtures" / source, "-lm", "-o", library], check=True)
        return library

    return build
