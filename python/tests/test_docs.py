"""Runs the Python blocks of each page, in order, in an interpreter of its own."""

import re
import subprocess
import sys

import pytest

from conftest import PLUGIN_DIR, ROOT, needs_jax

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]


def case(page):
    uses_jax = any("import jax" in block for block in BLOCK.findall(page.read_text()))
    return pytest.param(page, id=page.name, marks=[needs_jax] if uses_jax else [])


@pytest.mark.parametrize("page", [case(page) for page in PAGES])
def test_page(page, tmp_path):
    text = page.read_text()
    # Each line keeps its number, so that a traceback points into the page.
    lines = [""] * (text.count("\n") + 1)
    for block in BLOCK.finditer(text):
        for number, line in enumerate(block[1].splitlines(), text.count("\n", 0, block.start(1))):
            lines[number] = line.replace("target/release/", f"{PLUGIN_DIR}/")
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text("\n".join(lines))
    done = subprocess.run([sys.executable, script], cwd=ROOT, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
