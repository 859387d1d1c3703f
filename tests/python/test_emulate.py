"""`--emulate`, with nothing on the PATH and no driver."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

BARE = {"PATH": "", "EMULATED_CUDA_MAX_STEPS": "1000000"}
FAULTS = {
    "out of bounds": ('-DLIMIT="gt"', "thread (5, 0, 0) of block (0, 0, 0), at PTX line 9", "argument 0 (input `x`)"),
    "only to be read": ('-DEXTRA="st.global.f32 [%x], %v;"', "line 10", "argument 0 (input `x`)"),
    "misaligned": ('-DEXTRA="ld.global.f32 %v, [%x+2];"', "line 10", "byte 2 of argument 0 (input `x`)"),
    "never written": ('-DEXTRA="ld.global.f32 %v, [%y];"', "line 10", "argument 1 (output `y`)"),
    "race": ('-DEXTRA="ld.param.u64 %y, [y];"', "thread (1, 0, 0)", "line 11", "argument 1 (output `y`)"),
    "barrier": ('-DEXTRA="setp.eq.u64 %p, %i, 0; @%p bar.sync 0;"', "thread (1, 0, 0)", "line 10"),
    "does not end": ('-DEXTRA="L: bra L;"', "line 10", "EMULATED_CUDA_MAX_STEPS"),
    "lacks": ('-DEXTRA="wgmma.fence.sync.aligned;"', "line 10", "`wgmma.fence.sync.aligned`"),
}


@pytest.fixture
def twice(opdock, compile_c):
    np.save("x.npy", np.arange(5, dtype=np.float32))
    return lambda *flags: compile_c("c/twice_on_cuda.c", Path("libtwice.so").resolve(), *flags)


def test_each_command_labels_its_results(opdock, twice):
    plugin = twice()
    done = opdock("run", plugin, "twice", "-ix=x.npy", "-oy=y.npy", "--emulate", env=BARE)
    assert np.load("y.npy").tolist() == [0, 2, 4, 6, 8] and done.stderr.startswith("emulated: ")
    for command in (["bench", plugin, "twice", "--emulate"], ["check", plugin, "--emulate"]):
        report = opdock(*command, env=BARE).stdout
        assert report.splitlines()[-1].startswith("emulated: ") and "not run: kernel" not in report
        assert json.loads(opdock(*command, "--json", env=BARE).stdout)["emulated"] is True
    assert json.loads(opdock("bench", plugin, "twice", "--json").stdout)["emulated"] is False
    assert opdock("run", plugin, "twice", "-ix=x.npy", "--emulate", "--device=cpu").stderr == ""


def test_with_no_driver_each_command_names_the_flag(opdock, twice):
    report = opdock("doctor").stdout
    if "no CUDA driver" not in report:
        pytest.skip("gpu: this machine has a CUDA driver")
    plugin = twice()
    assert "--emulate" in report
    assert "--emulate" in opdock("check", plugin).stdout
    assert "--emulate" in opdock("run", plugin, "twice", "-ix=x.npy", "--device=cuda", status=1).stderr
    assert "--emulate" in opdock("bench", plugin, "twice", "--device=cuda", status=1).stderr


def test_bench_gives_counts_and_no_times(opdock, twice):
    command = ["bench", twice(), "twice", "--dim=...=1001", "--emulate"]
    report = json.loads(opdock(*command, "--json").stdout)
    assert (report["sectors_read"], report["sectors_written"], report["bank_conflicts"]) == (126, 126, 0)
    assert [launch["kernel"] for launch in report["launches"]] == ["twice"]
    assert not [name for name in report if name.endswith("_ns")]
    text = opdock(*command).stdout
    assert "126 sectors read" in text and "median" not in text


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_fails_the_run_and_says_where(opdock, twice, kind):
    flag, *words = FAULTS[kind]
    done = opdock("run", twice(flag), "twice", "-ix=x.npy", "-oy=y.npy", "--emulate", status=1, env=BARE)
    assert all(word in done.stderr for word in [kind, "the emulator found", "kernel `twice`", *words]), done.stderr
    assert not Path("y.npy").exists()


@pytest.mark.parametrize("kind", ["out of bounds", "race", "lacks"])
def test_check_finds_a_fault_and_can_repeat_it(opdock, twice, kind):
    report = json.loads(opdock("check", twice(FAULTS[kind][0]), "--emulate", "--json", status=1, env=BARE).stdout)
    finding = report["ops"][0]["findings"][0]
    assert kind in finding["message"]
    assert kind in opdock(*shlex.split(finding["reproduce"])[1:], status=1, env=BARE).stdout
