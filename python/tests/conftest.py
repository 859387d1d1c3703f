"""Finds the built plugins in OPDOCK_PLUGIN_DIR, and the command line in OPDOCK_BIN."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import opdock

ROOT = Path(__file__).resolve().parents[2]
PLUGIN_DIR = Path(os.environ.get("OPDOCK_PLUGIN_DIR", ROOT / "target" / "release")).resolve()
OPDOCK_BIN = Path(os.environ.get("OPDOCK_BIN", PLUGIN_DIR / "opdock")).resolve()

# Child processes run in other folders, and must find this very package.
os.environ["PYTHONPATH"] = str(Path(opdock.__file__).parents[1])

# Without cached bytecode, each interpreter spends most of its start compiling torch.
if sys.dont_write_bytecode:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    sys.pycache_prefix = os.environ.setdefault("PYTHONPYCACHEPREFIX", str(ROOT / "target" / "pycache"))
# Tests run side by side, so torch's idle threads must not spin, nor its compiler start a pool of interpreters.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

IS_STRESS = "OPDOCK_STRESS" in os.environ
HAS_JAX = sys.version_info >= (3, 11)
needs_jax = pytest.mark.skipif(not HAS_JAX, reason="version: JAX 0.10 needs Python 3.11")


def library(name):
    return PLUGIN_DIR / f"lib{name}.so"


def _plugin_fixture(package, name=None):
    return pytest.fixture(lambda: opdock.load(library(package)), scope="session", name=name or package)


basic = _plugin_fixture("basic")
formulas = _plugin_fixture("formulas")
llm = _plugin_fixture("llm")
nn = _plugin_fixture("nn")
vision = _plugin_fixture("vision")
sparse = _plugin_fixture("sparse")
faulty = _plugin_fixture("faulty")
signatures = _plugin_fixture("signatures")
inference = _plugin_fixture("inference")
cases = _plugin_fixture("python_cases", "cases")


@pytest.fixture
def in_child(tmp_path):
    """Runs a script in a new interpreter, where `load("nn")` loads a plugin, and gives what it printed."""

    def run(script, *, through=(), timeout=180):
        prelude = f"import numpy as np, opdock\nload = lambda name, **options: opdock.load(f'{PLUGIN_DIR}/lib{{name}}.so', **options)\n"  # noqa: E501
        file = tmp_path / "child.py"
        file.write_text(prelude + textwrap.dedent(script))
        command = [*through, sys.executable, file]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=timeout, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def build_c(tmp_path):
    """Builds the C example, with pieces of its text replaced."""

    def build(file="libc_plugin.so", replacements=None):
        source = (ROOT / "plugins-example/c/scale.c").read_text()
        for old, new in (replacements or {}).items():
            assert old in source
            source = source.replace(old, new)
        command = ["cc", "-shared", "-fPIC", f"-I{ROOT}/abi/include", "-xc", "-", "-o", tmp_path / file]
        subprocess.run(command, input=source, text=True, check=True)
        return tmp_path / file

    return build


@pytest.fixture
def refused():
    """Asserts that a block raises an `opdock.Error` of a built-in kind too, which names the argument."""

    @contextlib.contextmanager
    def check(kind, argument, match=None):
        with pytest.raises(opdock.Error, match=match) as caught:
            yield
        assert isinstance(caught.value, kind)
        assert caught.value.argument == argument
        assert f"`{argument}`" in str(caught.value)

    return check
