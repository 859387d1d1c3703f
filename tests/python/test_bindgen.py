"""`opdock bindgen`: its output is linted, compiled and called."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = ["basic", "formulas", "llm", "nn", "sparse", "vision"]
FIXTURES = Path(__file__).parents[1] / "fixtures/bindgen"
TRICKY = FIXTURES / "tricky.json"


def succeeds(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def build_tricky(compile_c):
    def build(library, edit=lambda ops: None):
        manifest = json.loads(TRICKY.read_text())
        edit(manifest["ops"])
        listed = ",".join(map(str, json.dumps(manifest).encode()))
        return compile_c("bindgen/tricky.c", library, f"-DMANIFEST={listed}")

    return build


def generate(opdock, language, name_pattern):
    sources = {name: opdock.plugin(name) for name in [*EXAMPLES, "inference"]} | {"tricky": TRICKY}
    for name, source in sources.items():
        opdock("bindgen", source, "--lang", language, "-o", name_pattern.format(name))
    return [name_pattern.format(name) for name in sources]


def test_rust_wrappers_are_clean_and_call_ops(opdock, build_tricky):
    files = generate(opdock, "rust", "{}.rs")
    for edition in ["2021", "2024"]:
        succeeds("rustfmt", "--check", "--edition", edition, *files)

    build_tricky("same.so")
    build_tricky("extended.so", lambda ops: ops[1]["params"].append({"name": "more", "type": "i64", "default": 1}))
    build_tricky("broken.so", lambda ops: ops[1]["params"][0].update(type="i64"))
    # The host's own build serves, where cargo would build it again with other features.
    built = opdock.binary.parent / "deps"
    host = max(built.glob("libopdock_host-*.rlib"), key=os.path.getmtime)
    flags = ["--edition=2024", "-Dwarnings", f"-Ldependency={built}", f"--extern=opdock_host={host}"]
    succeeds("clippy-driver", *flags, shutil.copy(FIXTURES / "caller.rs", "."))
    succeeds("./caller", opdock.plugin("basic").parent, ".")

    shared = "mod inference; fn misuse(op: inference::Accumulate, x: &opdock_host::Tensor) { _ = op.call(x, x); }"
    Path("misuse.rs").write_text(shared)
    done = subprocess.run(["rustc", *flags, "--crate-type=lib", "misuse.rs"], capture_output=True, text=True)
    assert "expected `TensorMut<'_>`, found `&Tensor`" in done.stderr

    Path("lib.rs").write_text('//! Documented.\ninclude!("tricky.rs");')
    succeeds("rustdoc", *flags, "-Dmissing_docs", "lib.rs")
    assert "running 0 tests" in succeeds("rustdoc", "--test", *flags, "lib.rs")


def test_python_modules_are_clean_and_call_ops(opdock, build_tricky, mypy_cache):
    files = generate(opdock, "python", "{}_ops.py")
    for settings in [["--isolated"], ["--config", opdock.root / "ruff.toml"]]:
        succeeds(sys.executable, "-m", "ruff", "check", *settings, *files)
        succeeds(sys.executable, "-m", "ruff", "format", "--diff", *settings, *files)

    caller = shutil.copy(FIXTURES / "caller.py", ".")
    succeeds(sys.executable, caller, opdock.plugin("basic").parent, build_tricky("./tricky.so"))
    Path("mypy.ini").write_text(
        f"[mypy]\nstrict = True\nfollow_imports = silent\nmypy_path = {opdock.root}/python\n"
        "[mypy-torch.*,onnx.*,onnxruntime.*]\nfollow_imports = skip\n"
    )
    succeeds(sys.executable, "-m", "mypy", caller, *files)


def test_markdown_keeps_descriptions_as_text(opdock):
    opdock("bindgen", TRICKY, "--lang", "markdown", "-o", "pages")
    page = Path("pages/tricky.md").read_text()
    assert r"\<script\>alert(1)\</script\> \[link\](x)" in page
    assert "\n```" not in page and "\0" not in page and "\u202e" not in page
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        assert len({len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}) == 1, table
    titles = re.findall(r"^## `(.*)`", page, re.MULTILINE)
    assert titles == ["class", "float", "float version 1", "new", "option", "type"]


@pytest.mark.parametrize("name", [*EXAMPLES, "toolkits", "c"])
def test_the_op_reference_is_current(opdock, compile_c, name):
    library = compile_c("../../plugins-example/c/scale.c", "./c.so") if name == "c" else opdock.plugin(name)
    opdock("bindgen", library, "--lang", "markdown", "-o", "page.md")
    committed = (opdock.root / f"docs/ops/{name}.md").read_text()
    assert Path("page.md").read_text() == committed, "run scripts/update-op-reference"


@pytest.mark.parametrize("language", ["rust", "python", "markdown"])
def test_a_library_and_its_manifest_give_the_same_output(opdock, language):
    manifest = json.loads(opdock("inspect", opdock.plugin("basic"), "--json").stdout)
    manifest["ops"].reverse()
    Path("manifest.json").write_text(json.dumps(manifest, indent=1, sort_keys=True), "utf-8-sig", newline="\r\n")
    opdock("bindgen", opdock.plugin("basic"), "--lang", language, "-o", "a.out")
    opdock("bindgen", "manifest.json", "--lang", language, "-o", "b.out")
    assert Path("a.out").read_bytes() == Path("b.out").read_bytes()


def test_only_its_own_output_is_replaced(opdock):
    def bindgen(source, output, status=0):
        return opdock("bindgen", source, "--lang", "python", "-o", output, status=status).stderr

    bindgen(TRICKY, "ops.py")
    before = Path("ops.py").read_text()
    Path("cut.json").write_text(TRICKY.read_text()[:900])
    assert "cut.json: malformed manifest" in bindgen("cut.json", "ops.py", status=1)
    assert Path("ops.py").read_text() == before
    bindgen(opdock.plugin("nn"), "ops.py")
    assert "rms_norm" in Path("ops.py").read_text()

    Path("mine.py").write_text("precious = True\n")
    assert "did not write it" in bindgen(TRICKY, "mine.py", status=1)
    assert Path("mine.py").read_text() == "precious = True\n"


def test_stdout_is_refused_as_the_output(opdock):
    done = opdock("bindgen", TRICKY, "--lang", "python", "-o", "-", status=1)
    assert "does not write to stdout" in done.stderr
    assert done.stdout == "" and os.listdir() == []
