"""The steps of the check. Each runs the tests whose names contain `only`, and its docstring is its title."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from compatibility.folders import OLD_PACKAGES, ROOT, WORK, Folders, emptied, environment
from compatibility.runners import Outcomes, cargo_test, pytest

FIRST_RELEASE = "29b1733"
SEMVER_CHECKS = "0.51.0"
PUBLIC_CRATES = ["opdock-abi", "opdock-host", "opdock-sdk", "opdock-simd"]

RUST_TARGETS = {
    "abi/tests/header.rs": "header",
    "abi/tests/manifest.rs": "manifest",
    "sdk/tests/declarations.rs": "declarations",
    "sdk/tests/misuse.rs": "misuse",
    "sdk/tests/views.rs": "views",
    "tests/e2e/main.rs": "e2e",
}

# The old tests that call plugins in every way, and build none.
RUST_CALLS = ["basic::", "cuda::kernels::", "cuda::nn::", "frozen::", "isolated_calls::", "ops::", "signatures::"]
PYTHON_CALLS = ["calls", "frozen", "onnx_nodes", "torch_ops"]
PYTHON_KERNELS = ["nn_kernels", "sparse_kernels", "vision_kernels"]


def semver_checks() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opdock"
    root = cache / f"cargo-semver-checks-{SEMVER_CHECKS}"
    program = root / "bin/cargo-semver-checks"
    if not program.exists():
        # Optimizing it takes longer than many runs of it would save.
        install = ["cargo", "install", "--locked", "--debug", f"--root={root}", f"cargo-semver-checks@{SEMVER_CHECKS}"]
        subprocess.run(install, env=os.environ | {"CARGO_PROFILE_DEV_DEBUG": "0"}, check=True)
    return program


def api(_: Folders, only: str) -> Outcomes:
    """cargo-semver-checks finds no break in the Rust API."""
    outcomes: Outcomes = {}
    for crate in (crate for crate in PUBLIC_CRATES if only in crate):
        # As a minor release, whatever the version numbers say: none of them excuses a break.
        options = [f"--package={crate}", f"--baseline-rev={FIRST_RELEASE}", "--release-type=minor"]
        status = subprocess.run([semver_checks(), "semver-checks", *options], cwd=ROOT).returncode
        outcomes[crate] = "failed" if status else "passed"
    return outcomes


def rust(folders: Folders, only: str) -> Outcomes:
    """The first release's Rust tests pass on today's code."""
    tree = folders.old_tests
    variables = environment(folders.today.host() | folders.today.plugins() | folders.rebuilt_fixtures)
    outcomes: Outcomes = {}
    for main, target in RUST_TARGETS.items():
        outcomes |= cargo_test(tree, main, [*OLD_PACKAGES, f"--test={target}", "--", only], variables)
    return outcomes | cargo_test(tree, "tests/src/docs.rs", [*OLD_PACKAGES, "--doc", "--", f"docs::{only}"], variables)


def python(folders: Folders, only: str) -> Outcomes:
    """The first release's tests of the command and the Python package pass on today's code."""
    tree = folders.old_tests
    variables = environment(folders.today.host() | folders.today.plugins() | folders.rebuilt_fixtures)
    # One test compiles a program against the host's library, which it expects beside the command.
    libraries = Path(variables["OPDOCK_BIN"]).with_name("deps")
    libraries.unlink(missing_ok=True)
    libraries.symlink_to(folders.today.products / "deps")
    return pytest(tree, ["tests/python"], only, variables) | pytest(tree, ["python/tests"], only, variables)


def old_plugins(folders: Folders, only: str) -> Outcomes:
    """The first release's built plugins run in today's host."""
    tree = folders.old_tests
    variables = environment(folders.today.host() | folders.rebuilt_fixtures | folders.old.plugins())
    outcomes: Outcomes = {}
    for library in (name for name in folders.old.plugins() if only in str(name)):
        inspect: list[str | Path] = [folders.today.products / "opdock", "inspect", folders.old.products / library]
        status = subprocess.run(inspect, stdout=subprocess.DEVNULL).returncode
        outcomes[f"loading {library}"] = "failed" if status else "passed"

    filters = [only] if only else RUST_CALLS
    outcomes |= cargo_test(tree, "tests/e2e/main.rs", [*OLD_PACKAGES, "--test=e2e", "--", *filters], variables)
    files = [f"python/tests/test_{topic}.py" for topic in PYTHON_CALLS + PYTHON_KERNELS]
    return outcomes | pytest(tree, files, only, variables)


def old_host(folders: Folders, only: str) -> Outcomes:
    """Today's plugins run in the first release's host, which does not see what is new in them."""
    tree = folders.old_tests
    variables = environment(folders.old.host() | folders.today.plugins())
    kernels = [f"python/tests/test_{topic}.py" for topic in PYTHON_KERNELS]
    return (
        pytest(ROOT, ["tests/compatibility/test_old_host.py"], only, variables)
        | pytest(tree, ["tests/python/test_example_ops.py"], only, variables)
        | pytest(tree, kernels, only, variables)
    )


def stored(folders: Folders, only: str) -> Outcomes:
    """What is stored with the first release opens today, and gives the same results."""
    folder = emptied(WORK / "stored")
    variables = environment(folders.old.host() | folders.old.plugins())
    subprocess.run([sys.executable, Path(__file__).with_name("store.py")], cwd=folder, env=variables, check=True)

    outcomes: Outcomes = {}
    for age, plugins in [("old", folders.old.plugins()), ("new", folders.today.plugins())]:
        variables = environment(folders.today.host() | plugins) | {"STORED_FOLDER": str(folder), "STORED_PLUGINS": age}
        results = pytest(ROOT, ["tests/compatibility/test_stored.py"], only or "test_", variables)
        outcomes |= {f"{test}, with the {age} plugins": outcome for test, outcome in results.items()}
    return outcomes


def project(folders: Folders, _: str) -> Outcomes:
    """A project from the first release's `opdock new` builds with today's SDK, and passes today's check."""
    tree = folders.old_tests
    folder = emptied(WORK / "first_project")
    subprocess.run([folders.old.products / "opdock", "new", folder, "--cuda", "--sdk", tree], check=True)
    # With the versions and settings of the other steps, it shares their builds.
    shutil.copy(tree / "Cargo.lock", folder)
    variables = environment() | {"CARGO_TARGET_DIR": str(tree / "target"), "CARGO_PROFILE_DEV_DEBUG": "false"}
    library = tree / "target/debug/libfirst_project.so"
    commands: dict[str, list[str | Path]] = {
        "cargo test": ["cargo", "test"],
        "cargo build": ["cargo", "build"],
        "opdock check": [folders.today.products / "opdock", "check", library, "--strict", "--emulate"],
    }
    statuses = {name: subprocess.run(each, cwd=folder, env=variables).returncode for name, each in commands.items()}
    return {name: "failed" if status else "passed" for name, status in statuses.items()}


STEPS: dict[str, Callable[[Folders, str], Outcomes]] = {
    "api": api,
    "rust": rust,
    "python": python,
    "old-plugins": old_plugins,
    "old-host": old_host,
    "stored": stored,
    "project": project,
}
