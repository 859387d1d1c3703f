"""What `python/hatch_build.py` gathers. `scripts/check-wheel` really builds it, which takes minutes."""

import json
import os
import platform
import subprocess
import sys
import zipfile
from pathlib import Path

from conftest import ROOT

# Makes an empty file for each library and program of the packages that it is asked to build.
LINKER = """
import json, os, pathlib, sys
flags = [word.split("=") for word in sys.argv if "=" in word]
folder = pathlib.Path(os.environ["CARGO_TARGET_DIR"], dict(flags)["--target"].removesuffix(".2.28"), "release")
folder.mkdir(parents=True)
for name in (name for flag, package in flags if flag == "--package" for name in json.loads({results!r})[package]):
    (folder / name).touch(0o755)
"""


def results_of_each_package():
    metadata = subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"], cwd=ROOT)
    names = {"cdylib": "lib{}.so", "bin": "{}"}
    return {
        package["name"]: [
            names[kind].format(target["name"])
            for target in package["targets"]
            for kind in target["kind"]
            if kind in names
        ]
        for package in json.loads(metadata)["packages"]
    }


def test_the_wheel_has_the_package_the_command_the_headers_and_the_libraries(tmp_path):
    linker = tmp_path / "cargo-zigbuild"
    linker.write_text(f"#!{sys.executable}" + LINKER.format(results=json.dumps(results_of_each_package())))
    linker.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "CARGO_TARGET_DIR": str(tmp_path / "target")}
    command = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"]
    subprocess.run(command, cwd=ROOT / "python", env=environment, check=True)

    with zipfile.ZipFile(tmp_path / f"opdock-0.1.1-cp310-abi3-manylinux_2_28_{platform.machine()}.whl") as wheel:
        names = [name for name in wheel.namelist() if ".dist-info/" not in name]
    modules = [str(file.relative_to(ROOT / "python")) for file in (ROOT / "python/opdock").rglob("*.py")]
    headers = [*ROOT.glob("abi/include/*.h"), *ROOT.glob("adapters/*/include/*.h")]
    others = "_native.abi3.so _native.pyi py.typed lib/libopdock_c.so lib/libopdock_ort.so lib/pkgconfig/opdock_c.pc"
    expected = [*modules, "opdock-0.1.1.data/scripts/opdock", *(f"opdock/include/{it.name}" for it in headers)]
    assert sorted(names) == sorted(expected + [str(Path("opdock", name)) for name in others.split()])
