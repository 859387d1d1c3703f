"""`opdock package`, and the flags of `opdock build`. `scripts/check-wheel` and `scripts/check-platforms` go further."""

import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from base64 import urlsafe_b64encode
from hashlib import sha256
from importlib import metadata
from pathlib import Path

import pytest

CPU = platform.machine()
OTHER_TARGET = {"x86_64": "aarch64", "aarch64": "x86_64"}[CPU] + "-unknown-linux-gnu"

CALLER = """
import numpy as np
import opdock
import bare

x = np.ones((2, 3), np.float32)
op: opdock.Op = bare.blank
assert bare.blank(x, k=2).shape == (2, 3) and op is bare.plugin.blank
bare.plugin_(x)
assert bare.__all__ == ["plugin", "blank", "plugin_"] and bare.__doc__ == 'Ops that \"\"\" write nothing'
"""


@pytest.fixture(autouse=True)
def default_target_folder(monkeypatch):
    monkeypatch.delenv("CARGO_TARGET_DIR", raising=False)


def python(*arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], os.path.abspath("site")])}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300)


def script(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"#!/bin/sh\n{text}\n")
    Path(path).chmod(0o755)
    return os.path.abspath(path)


def test_a_wheel_installs_imports_and_has_types(opdock, mypy_cache):
    opdock.bare_crate("Bare-ops", version="1.2.3-rc.1")
    Path("Bare-ops/LICENSE.txt").write_text("Ours")
    wheel = opdock("package", "Bare-ops", "-o", "out/dist").stdout.strip()
    assert wheel == f"out/dist/bare_ops-1.2.3rc1-py3-none-manylinux_2_28_{CPU}.whl"
    report = " ".join(python("-m", "auditwheel", "show", wheel).stdout.split())
    assert int(re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)_', report)[1]) <= 28

    with zipfile.ZipFile(wheel) as archive:
        *lines, _ = archive.read("bare_ops-1.2.3rc1.dist-info/RECORD").decode().splitlines()
        for line, name in zip(lines, archive.namelist()[:-1], strict=True):
            digest = urlsafe_b64encode(sha256(archive.read(name)).digest()).decode().rstrip("=")
            assert line == f"{name},sha256={digest},{len(archive.read(name))}"

    assert python("-m", "pip", "install", "--no-index", "--no-deps", "--target", "site", wheel).returncode == 0
    [installed] = metadata.distributions(path=["site"])
    assert (installed.metadata["Summary"], installed.requires) == ("Two lines", ["opdock>=0.1.1"])
    assert installed.read_text("licenses/LICENSE.txt") == "Ours"
    assert installed.read_text("licenses/opdock/LICENSE-MIT") == (opdock.root / "LICENSE-MIT").read_text()
    assert opdock("inspect", "site/bare/libbare.so").stderr == ""
    Path("caller.py").write_text(CALLER)
    assert python("caller.py").stderr == ""

    Path("caller.py").write_text(CALLER + 'bare.blank(x, k="two")\nbare.absent\n')
    errors = python("-m", "mypy", "--strict", "--no-error-summary", "--follow-imports=silent", "caller.py").stdout
    assert re.findall(r"\[([a-z-]+)\]$", errors, re.MULTILINE) == ["arg-type", "attr-defined"], errors

    before = Path(wheel).read_bytes()
    opdock("package", "Bare-ops", "-o", "out/dist")
    assert Path(wheel).read_bytes() == before


NEWER_GLIBC = """
unsafe extern "C" { safe fn arc4random() -> i32; }
#[unsafe(no_mangle)]
extern "C" fn number() -> i32 { arc4random() }
"""


@pytest.mark.parametrize(
    ("crate", "advice"),
    [
        ({"plugin": "lambda"}, 'keyword; rename it, as by `plugin!(name = "my_lambda")`'),
        ({"plugin": "random"}, "its standard library has a module of that name"),
        ({"version": "1.0.0-nightly"}, "Python has no version like"),
        ({"more": NEWER_GLIBC}, "`arc4random`, which glibc 2.28 lacks"),
        ({"more": "not Rust"}, "cargo could not build"),
    ],
)
def test_a_wheel_that_would_not_work_is_not_written(opdock, crate, advice):
    quick = {"CARGO_PROFILE_RELEASE_LTO": "false"}
    assert advice in opdock("package", opdock.bare_crate("ops", **crate), "-o", "dist", status=1, env=quick).stderr
    assert not Path("dist").exists()


def test_a_library_that_not_every_system_has_is_refused(opdock):
    subprocess.run(["cc", "-shared", "-fPIC", opdock.root / "tests/fixtures/c/helper.c", "-olibhelper.so"], check=True)
    more = '#[link(name = "helper")] unsafe extern "C" { safe fn helper() -> f32; }\n'
    more += '#[unsafe(no_mangle)] extern "C" fn number() -> f32 { helper() }\n'
    env = {"RUSTFLAGS": f"-L{Path.cwd()}", "LD_LIBRARY_PATH": str(Path.cwd()), "CARGO_PROFILE_RELEASE_LTO": "false"}
    done = opdock("package", opdock.bare_crate("ops", more=more), "-o", "dist", status=1, env=env)
    assert "libhelper.so, which not every system has" in done.stderr


def test_what_is_missing_is_named_with_its_remedy(opdock):
    opdock.bare_crate("ops")
    rust = Path(subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip(), "bin")
    # Away from any environment's cargo-zigbuild.
    alone = shutil.copy(opdock.binary, ".")

    def refusal(*arguments, **env):
        env = {"HOME": os.getcwd(), "PATH": f"{rust}{os.pathsep}{os.path.abspath('bin')}", **env}
        done = subprocess.run([alone, *arguments], env=env, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (1, "")
        return done.stderr.splitlines()[-1]

    def rustc_with_std_in(folder):
        return script("bin/wrapped", f'case "$*" in *target-libdir*) echo {folder};; *) exec rustc "$@";; esac')

    assert "give --target x86_64-unknown-linux-gnu or" in refusal("build", "ops", "--target", "aarch64-apple-darwin")
    cross = ("build", "ops", "--target", OTHER_TARGET)
    assert f"rustup target add {OTHER_TARGET}" in refusal(*cross, RUSTC=rustc_with_std_in("absent"))
    assert "give --portable" in refusal(*cross, RUSTC=rustc_with_std_in("/"))
    assert "apt install gcc`" in refusal("build", "ops")
    assert "pip install cargo-zigbuild" in refusal("package", "ops", "-o", "dist")
    script("bin/cargo-zigbuild", "exit 1")
    assert "cannot run zig" in refusal("build", "ops", "--portable")
    assert not Path("dist").exists()


def test_a_debug_build(opdock):
    crate = opdock.bare_crate("ops")
    with open("ops/Cargo.toml", "a") as manifest:
        manifest.write("[profile.dev]\ndebug = false\n")
    library = opdock("build", crate, "--debug", "--target", f"{CPU}-unknown-linux-gnu").stdout.strip()
    assert library.endswith(f"{CPU}-unknown-linux-gnu/debug/libops.so")
    assert "lib.rs" in subprocess.check_output(["gdb", "-batch", "-ex", "info line ops::run", library], text=True)
    assert opdock("inspect", library).stderr == ""
