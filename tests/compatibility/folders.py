"""Mixes the first release with today's tree, in folders under target/ that later runs reuse."""

import filecmp
import os
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "target/compatibility"

OLD_TESTS = [
    "abi/tests/**/*",
    "sdk/tests/**/*",
    "tests/Cargo.toml",
    "tests/e2e/**/*",
    "tests/src/**/*",
    "tests/fixtures/**/*",
    "tests/python/*.py",
    "python/tests/*.py",
    "fuzz/seeds/**/*",
    # The tests compile and run the examples, and the manual's snippets.
    "python/examples/*.py",
    "README.md",
    "docs/*.md",
]
"""What is taken from the first release. The emulated CUDA driver is today's, as a machine's driver would be."""

OLD_FIXTURES = ["assorted", "faulty", "frozen", "onnx_cases", "python_cases", "signatures", "versioned"]
OLD_PACKAGES = [
    f"--package={name}" for name in [*OLD_FIXTURES, "frozen-host", "opdock-abi", "opdock-sdk", "opdock-tests"]
]
"""Every cargo command names them all, so that each dependency is built with one set of features."""

Files = dict[Path, Path]
"""Where each file of a folder comes from."""


@dataclass(frozen=True)
class Build:
    source: Path
    products: Path

    def host(self) -> Files:
        """The command, the ONNX Runtime library and the Python package."""
        package = matching(self.source, ["python/opdock/**/*.py", "python/opdock/*.pyi", "python/opdock/py.typed"])
        native = {Path("python/opdock/_native.abi3.so"): self.products / "libopdock_python.so"}
        return package | native | {Path(name): self.products / name for name in ["opdock", "libopdock_ort.so"]}

    def plugins(self) -> Files:
        libraries = matching(self.products, ["lib*.so"])
        return {name: file for name, file in libraries.items() if not name.name.startswith("libopdock_")}


class Folders:
    """Each is made when a step first needs it."""

    def __init__(self, base: Path, built: Path | None) -> None:
        self.old = Build(base, base / "target/release")
        self._built = built

    @cached_property
    def today(self) -> Build:
        if self._built is not None:
            return Build(ROOT, self._built.resolve())
        subprocess.run(
            ["cargo", "build", "--release", "--workspace", "--locked", "--target-dir=target"], cwd=ROOT, check=True
        )
        return Build(ROOT, ROOT / "target/release")

    @cached_property
    def old_tests(self) -> Path:
        """Today's tree, with the first release's tests in the place of its own."""
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
        # Today's fixtures stay beside the old ones, since the workspace names them.
        replaced = matching(ROOT, [pattern for pattern in OLD_TESTS if not pattern.startswith("tests/fixtures")])
        kept = {Path(name): ROOT / name for name in names if (ROOT / name).is_file() and Path(name) not in replaced}
        return mirror(WORK / "tree", kept | matching(self.old.source, OLD_TESTS))

    @cached_property
    def rebuilt_fixtures(self) -> Files:
        """The first release's test plugins and its frozen program, built with today's SDK and host."""
        subprocess.run(["cargo", "build", *OLD_PACKAGES], cwd=self.old_tests, env=environment(), check=True)
        names = [*(f"lib{name}.so" for name in OLD_FIXTURES), "frozen-host"]
        return {Path(name): self.old_tests / "target/debug" / name for name in names}


def environment(products: Files | None = None) -> dict[str, str]:
    """The variables by which tests find a host and plugins, once `products` are gathered in one folder."""
    variables = {name: value for name, value in os.environ.items() if name != "CARGO_TARGET_DIR"}
    if products is None:
        return variables
    folder = mirror(WORK / "products", products)
    return variables | {
        "OPDOCK_PLUGIN_DIR": str(folder),
        "OPDOCK_BIN": str(folder / "opdock"),
        "PYTHONPATH": str(folder / "python"),
        "RUST_BACKTRACE": "0",
    }


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def matching(root: Path, patterns: Iterable[str]) -> Files:
    return {file.relative_to(root): file for pattern in patterns for file in root.glob(pattern) if file.is_file()}


def mirror(folder: Path, files: Mapping[Path, Path]) -> Path:
    """Makes `folder` hold just `files` and its own target/. Files that are right stay, so cargo rebuilds little."""
    for parent, children, names in os.walk(folder):
        if Path(parent) == folder and "target" in children:
            children.remove("target")
        for name in names:
            if Path(parent, name).relative_to(folder) not in files:
                Path(parent, name).unlink()
    for relative, source in files.items():
        copy = folder / relative
        if not (copy.exists() and filecmp.cmp(source, copy, shallow=False)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.unlink(missing_ok=True)
            shutil.copy(source, copy)
    return folder
