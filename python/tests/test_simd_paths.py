"""The kernels' tests again, on the instruction sets that this CPU would not choose."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from conftest import IS_STRESS

# Without AVX-512, AVX2 is either the default path or absent.
PATHS = ["portable", "avx2"] if torch.backends.cpu.get_cpu_capability() == "AVX512" else ["portable"]
# The tests of the largest tensors, which take almost half of the time.
LONG = "round_the_cache or several_tasks_share"


def run_kernel_tests(path):
    files = sorted(Path(__file__).parent.glob("test_*_kernels.py"))
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *files]
    if not IS_STRESS:
        command += ["-k", f"not ({LONG})"]
    return subprocess.run(command, env=os.environ | {"OPDOCK_SIMD": path}, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def runs():
    with ThreadPoolExecutor(len(PATHS)) as pool:
        return dict(zip(PATHS, pool.map(run_kernel_tests, PATHS), strict=True))


@pytest.mark.parametrize("path", PATHS)
def test_the_kernels_on_a_slower_path(runs, path):
    assert runs[path].returncode == 0, runs[path].stdout + runs[path].stderr
