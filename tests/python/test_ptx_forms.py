"""The emulator runs no statement that ptxas refuses."""

import ctypes
import itertools
import os
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from conftest import PLUGIN_DIR
from ptx_forms import DECLARATIONS, HEAD, statements

START = f"{HEAD}.entry k() {{ {DECLARATIONS}\n"


def refused_by_ptxas(ptxas, lines):
    """It names each wrong line, until one that it cannot parse."""
    refused = set()
    while True:
        # The last line is wrong, so nothing is compiled, and its error shows that ptxas got that far.
        Path("k.ptx").write_text(START + "\n".join([*lines, "add.u32 %pred, 1, 1; }"]))
        errors = subprocess.run([ptxas, "-arch=sm_100a", "k.ptx"], capture_output=True, text=True).stderr
        wrong = {int(line) - START.count("\n") - 1 for line in re.findall(r"line (\d+); (?:error|fatal)", errors)}
        refused |= {lines[at] for at in wrong if at < len(lines)}
        if max(wrong) == len(lines):
            return refused
        lines = lines[max(wrong) + 1 :]


def accepted_by_emulator(lines):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    cuda = ctypes.CDLL(str(PLUGIN_DIR / "libopdock_libcuda.so"))
    handle = ctypes.c_void_p()
    result = ctypes.byref(handle)
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(result, 0) == cuda.cuCtxSetCurrent(handle) == 0

    def links(line):
        return cuda.cuModuleLoadData(result, f"{START}{line} }}".encode()) == 0 and (
            cuda.cuModuleGetFunction(result, handle, b"k") == 0
        )

    return set(filter(links, lines))


def test_each_form_runs_and_nothing_that_ptxas_refuses(opdock):
    # This installs the newer ptxas.
    Path("empty.cu").write_text("")
    opdock("ptx", "--arch=100")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    ptxas = cache / "opdock/cuda-12.9.86/cuda_nvcc/bin/ptxas"

    listed, changed = statements(each=200, seed=1)
    lines = sorted({*itertools.chain(*listed), *changed})
    # A process that has loaded this library has no other CUDA driver.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        accepted = process.submit(accepted_by_emulator, lines).result()
    refused = refused_by_ptxas(ptxas, lines)
    assert len(refused) > len(lines) / 3
    assert sorted(accepted & refused) == []
    assert [form[0] for form in listed if accepted.isdisjoint(form)] == []
