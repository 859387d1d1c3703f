"""The manual's links and commands. `tests/src/docs.rs` has its Rust, and `python/tests/test_docs.py` its Python."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\S*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    """The words of each command in the page's shell blocks."""
    text = "".join(code for language, code in BLOCK.findall(page.read_text()) if language == "sh")
    text = text.replace("\\\n", "").replace("cargo run --release --", "opdock")
    return [words for line in text.splitlines() for part in line.split("&&") if (words := shlex.split(part, True))]


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {link}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\(docs/([\w-]+\.md)\)", prose(ROOT / "README.md"), re.MULTILINE))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands(opdock, page):
    """Those on an example plugin run, on its built library. One that would start cargo is only parsed."""
    for folder in ("abi", "plugins-example", "samples"):
        Path(folder).symlink_to(ROOT / folder)
    for name, shape in {"x": (2, 8), "r": (2, 8), "w": (8,)}.items():
        np.save(f"{name}.npy", np.ones(shape, np.float32))

    for program, *words in commands(page):
        if program == "cc" and "-shared" in words:
            subprocess.run([program, *words], check=True)
        elif program == "opdock":
            command, *arguments = words
            plugin = Path(arguments[0] if arguments else "absent")
            if command not in ("run", "check", "bench", "inspect") or not plugin.exists() or plugin == Path():
                opdock(*words, "--help")
            else:
                opdock(command, opdock.plugin(plugin.name) if plugin.is_dir() else plugin, *arguments[1:])
        elif program.startswith("scripts/"):
            assert (ROOT / program).is_file()
