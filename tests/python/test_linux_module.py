"""Only `host/src/linux/` uses what is particular to Linux."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LINUX = r"\b(libc(?!\.so)|rustix|memmap2|os::linux|libloading::os)\b|[\"]/(proc|dev|sys)\b"
# A front end may use the standard library's Unix extensions, which macOS has too. The host keeps even those together.
UNIX = r"\bos::(unix|fd|\{)"


def uses(pattern, file):
    code = file.read_text().split("#[cfg(test)]\nmod tests")[0]
    lines = [line.strip() for line in code.splitlines() if not line.strip().startswith("//")]
    return [f"{file.relative_to(ROOT)}: {line}" for line in lines if re.search(pattern, line)]


@pytest.mark.parametrize("folder", ["abi", "adapters", "cli", "formula", "host", "python", "sdk", "simd"])
def test_no_other_module_calls_linux(folder):
    files = set((ROOT / folder).glob("**/src/**/*.rs")) - set((ROOT / "host/src/linux").iterdir())
    pattern = f"{LINUX}|{UNIX}" if folder == "host" else LINUX
    assert files
    assert [use for file in sorted(files) for use in uses(pattern, file)] == []


def test_the_patterns_find_the_modules_own_uses():
    assert all(uses(pattern, ROOT / "host/src/linux/process.rs") for pattern in [LINUX, UNIX])
