"""`opdock.Cancellation`, and Ctrl-C in a long kernel."""

import asyncio
import subprocess
import threading

import numpy as np
import pytest

import opdock
from conftest import ROOT

# With this pause for each element, a call would take minutes.
LONG, PAUSE = np.zeros(500_000, np.float32), 1000
ONE = np.ones(1, np.float32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("slow") / "slow.so"
    source = ROOT / "tests/fixtures/c/slow.c"
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{ROOT}/abi/include", source, "-o", path], check=True)
    return path


@pytest.mark.parametrize("isolate", [False, True])
def test_a_timeout_and_another_thread_each_stop_a_running_call(path, isolate):
    slow = opdock.load(path, isolate=isolate)
    with pytest.raises(TimeoutError, match="slow::add_one: it passed its deadline"), opdock.Cancellation(timeout=0.05):
        slow.add_one(LONG, pause=PAUSE)

    cancellation = opdock.Cancellation()
    threading.Timer(0.05, cancellation.cancel).start()
    with pytest.raises(opdock.Error) as caught, cancellation:
        slow.add_one(LONG, pause=PAUSE)
    with pytest.raises(opdock.Error) as checked:
        cancellation.check()
    assert caught.value.kind == checked.value.kind == "Cancelled"
    assert slow.add_one(ONE) == 2


def test_a_stopped_call_does_not_begin_and_an_outer_scope_counts(basic):
    y, inner = np.zeros(1, np.float32), opdock.Cancellation(timeout=1000)
    with inner:
        assert basic.add_one(ONE) == 2
    with opdock.Cancellation(timeout=-1), inner, pytest.raises(TimeoutError):
        basic.add_one(ONE, out=y)
    assert y == 0
    inner.check()


def test_a_scope_is_its_own_tasks_alone_and_follows_it_to_a_thread(basic):
    async def call(timeout):
        with opdock.Cancellation(timeout=timeout):
            await asyncio.sleep(0)
            return await asyncio.to_thread(basic.add_one, ONE)

    async def both():
        return await asyncio.gather(call(None), call(0), return_exceptions=True)

    patient, late = asyncio.run(both())
    assert patient == 2
    assert isinstance(late, TimeoutError)


@pytest.mark.parametrize("timeout", ["1", True, np.nan])
def test_wrong_timeouts(timeout):
    with pytest.raises(opdock.Error, match="`timeout` must be a number"):
        opdock.Cancellation(timeout=timeout)


def test_ctrl_c_interrupts_a_long_kernel(path, in_child):
    script = f"""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        slow = opdock.load({str(path)!r})
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            slow.add_one(np.zeros({len(LONG)}, np.float32), pause=100 * {PAUSE})
        except KeyboardInterrupt:
            print(slow.add_one(np.ones(1, np.float32)))
    """
    assert in_child(script, timeout=60) == "[2.]\n"


def test_ctrl_c_interrupts_a_native_kernel_of_torch_ops(path, in_child):
    script = f"""
        import os, signal, threading, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        opdock.torch.register(opdock.load({str(path)!r}))
        with torch.inference_mode():
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                torch.ops.slow.add_one(torch.zeros({len(LONG)}), pause=100 * {PAUSE})
            except KeyboardInterrupt:
                print(torch.ops.slow.add_one(torch.ones(1)).item())
    """
    assert in_child(script, timeout=60) == "2.0\n"


def ones(*shape):
    return np.ones(shape, np.float32)


def apart(count):
    """Boxes that do not overlap, so that each is compared with all before it."""
    return np.float32(3 * np.arange(count)[:, None] + [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("plugin", "op", "inputs"),
    [
        ("basic", "matmul_scale", lambda: [ones(4096, 4096)] * 2),
        ("sparse", "spmm", lambda: [ones(4096, 4096)] * 2),
        ("vision", "nms", lambda: [apart(200_000), ones(200_000)]),
    ],
)
def test_an_example_that_would_take_seconds_gives_up(request, plugin, op, inputs):
    # A kernel that never asks would run to its end, and the call would succeed.
    op, inputs = request.getfixturevalue(plugin)[op], inputs()
    with pytest.raises(TimeoutError), opdock.Cancellation(timeout=0.03):
        op(*inputs)
