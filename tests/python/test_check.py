"""`opdock check`: it finds each planted bug, and none in correct ops."""

import json
import os
import pty
import shlex
import subprocess

import pytest

PLANTED = {
    "skips_tail": "unwritten",
    "skips_zeros": "unwritten",
    "accumulates": "unwritten",
    "empty_sum": "unwritten",
    "skips_sparse_value": "unwritten",
    "overruns": "out-of-bounds",
    "underruns": "out-of-bounds",
    "overreads": "out-of-bounds",
    "overruns_own_output": "out-of-bounds",
    "changes_input": "input-changed",
    "counts_calls": "nondeterministic",
    "drops_remainder": "threads",
    "reverses": "in-place",
    "ignores_strides": "strides",
    "needs_alignment": "strides",
    "drops_last_entry": "format",
    "overwrites_repeats": "format",
    "wrong_slope": "gradient",
    "leaks_gradient": "gradient",
    "never_allocates": "contract",
    "needs_both_outputs": "crash",
    "segfaults": "crash",
    "aborts": "crash",
    "exits": "crash",
    "hangs": "hang",
}


@pytest.fixture(scope="module")
def planted(compile_c, tmp_path_factory):
    return compile_c("check/planted.c", tmp_path_factory.mktemp("check") / "it's planted; $HOME.so")


def check(opdock, *args, status=0):
    return {op["op"]: op for op in json.loads(opdock("check", *args, "--json", status=status).stdout)["ops"]}


def emulated(opdock, command):
    return subprocess.run(
        [opdock.root / "scripts/emulated-cuda", *command], capture_output=True, text=True, timeout=600
    )


@pytest.mark.parametrize("op", PLANTED)
def test_a_planted_bug_is_found_and_reproduced(opdock, planted, op):
    flags = ["--timeout", "2"] if op == "hangs" else []
    report = check(opdock, planted, op, *flags, status=1)[op]
    [finding] = report["findings"]
    assert (report["status"], finding["kind"]) == ("failed", PLANTED[op])

    again = subprocess.run(finding["reproduce"], shell=True, capture_output=True, text=True, timeout=60)
    assert again.returncode == 1
    assert f"  {finding['kind']}: " in again.stdout and f"case: {finding['case']}\n" in again.stdout


def test_a_false_claim_of_independence_is_found(opdock):
    claim = ('"name": "scale",', '"name": "scale", "independent": ["..."],')
    assert check(opdock, opdock.c_plugin(claim))["scale"]["status"] == "passed"

    by_position = opdock.c_plugin(claim, ("k * x[i]", "k * x[i] + i"))
    [finding] = check(opdock, by_position, status=1)["scale"]["findings"]
    assert finding["kind"] == "independence" and "in two pieces along axis" in finding["message"]


def test_a_finding_says_where_on_a_small_case(opdock, planted):
    ops = check(opdock, planted, "overruns", "changes_input", "aborts", status=1)
    overrun, changed, abort = (op["findings"][0] for op in ops.values())
    assert "just past the end of output `y`" in overrun["message"] and "3" in overrun["case"].split("=")[0]
    assert "input `x` at [0" in changed["message"] and " = [" in changed["case"]
    assert "SIGABRT" in abort["message"] and "giving up" in abort["message"]


@pytest.mark.parametrize(("op", "kind"), [("differs_on_cuda", "device"), ("overruns_on_cuda", "out-of-bounds")])
def test_cuda_kernels_are_checked_where_there_is_a_driver(opdock, planted, op, kind):
    done = emulated(opdock, [opdock.binary, "check", planted, op, "--json"])
    [finding] = json.loads(done.stdout)["ops"][0]["findings"]
    assert finding["kind"] == kind and finding["case"].endswith("on cuda:0")
    assert f"  {kind}: " in emulated(opdock, shlex.split(finding["reproduce"])).stdout


def test_kernels_that_cannot_run_here_are_listed(opdock, planted):
    done = opdock("check", planted, "differs_on_cuda", env={"CUDA_VISIBLE_DEVICES": "", "LD_LIBRARY_PATH": ""})
    assert "not run: kernel cuda (x: f32) -> (y: f32): " in done.stdout


def test_a_gradient_that_the_backward_op_lacks_is_listed(opdock):
    gaps = check(opdock, opdock.plugin("python_cases"), "moments")["moments"]["gaps"]
    assert [gap for gap in gaps if "gradient" in gap] == [
        "the gradient of `shift`: the backward op has no `grad_shift`"
    ]


def test_each_mode_of_the_faulty_plugin_is_found(opdock):
    findings = check(opdock, opdock.plugin("faulty"), "fault", "--timeout", "2", status=1)["fault"]["findings"]
    found = {finding["case"].split('"')[-2]: finding["kind"] for finding in findings}
    assert found == {"panic": "panic", "segfault": "crash", "abort": "crash", "hang": "hang"}


def test_a_build_that_aborts_on_panic_fails(opdock, compile_c):
    library = compile_c("check/planted.c", "./aborts.so", "-DABORTS")
    report = json.loads(opdock("check", library, "correct", "--json", status=1).stdout)
    assert [finding["kind"] for finding in report["findings"]] == ["panic-abort"]


def test_an_op_that_takes_nothing_is_untested(opdock, planted):
    ops = check(opdock, planted, "correct", "refuses")
    assert [op["status"] for op in ops.values()] == ["passed", "untested"]
    text = opdock("check", planted, "refuses", status=1).stdout
    assert "UNTESTED  refuses" in text and "the password is wrong" in text and "passed" not in text


@pytest.mark.parametrize("seed", [0, 5])
def test_awkward_ops_pass(opdock, compile_c, seed):
    ops = check(opdock, compile_c("check/awkward.c", "./awkward.so"), "--seed", seed)
    assert {op["status"] for op in ops.values()} == {"passed"}


@pytest.mark.parametrize("name", ["basic", "formulas", "llm", "nn", "sparse", "vision"])
def test_every_cpu_kernel_and_gradient_of_an_example_passes(opdock, name):
    for op in check(opdock, opdock.plugin(name), "--time-limit=60").values():
        assert op["status"] == "passed", op
        assert [gap for gap in op["gaps"] if not gap.startswith("kernel cuda") and "large cases" not in gap] == []


@pytest.mark.parametrize(("name", "op"), [("basic", "axpb"), ("basic", "full"), ("nn", "swiglu"), ("sparse", "spmm")])
def test_cuda_kernels_of_the_examples_pass_on_the_emulated_driver(opdock, name, op):
    done = emulated(opdock, [opdock.binary, "check", opdock.plugin(name), op])
    assert done.returncode == 0 and "not run: kernel" not in done.stdout, done.stdout + done.stderr


def test_the_seed_decides_the_cases(opdock, planted):
    cases = [
        check(opdock, planted, "underruns", "--seed", seed, status=1)["underruns"]["findings"] for seed in [5, 5, 6]
    ]
    assert cases[0] == cases[1] and cases[0][0]["case"] != cases[2][0]["case"]


def test_a_terminal_gets_a_progress_bar(opdock, planted):
    ours, theirs = pty.openpty()
    command = [opdock.binary, "check", planted, "correct"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env={**os.environ, "TERM": "xterm"}) as child:
        child.communicate(timeout=60)
    os.set_blocking(ours, False)
    assert b" cases  correct" in os.read(ours, 65536)
    assert opdock("check", planted, "correct").stderr == ""


def test_wrong_usage(opdock, planted):
    assert "did you mean `correct`" in opdock("check", planted, "corect", status=1).stderr
    assert "no case 9999" in opdock("check", planted, "correct", "--case", 9999, status=1).stderr
    assert "missing.so" in opdock("check", "missing.so", status=1).stderr
    opdock("check", planted, "--case", 1, status=2)
    opdock("check", planted, "--timeout", 0, status=2)


@pytest.fixture(scope="module")
def planted_inference(compile_c, tmp_path_factory):
    return compile_c("check/inference.c", tmp_path_factory.mktemp("check") / "inference.so")


@pytest.mark.parametrize(
    ("op", "kind", "words"),
    [
        ("overruns", "out-of-bounds", "just past the end of input `total`"),
        ("changes_input", "input-changed", "input `x`"),
        ("counts_calls", "nondeterministic", "`total` at"),
        ("counts_threads", "threads", "`total` at"),
        ("writes_gaps", "out-of-bounds", "between the elements of input `total`"),
        ("reads_gaps", "strides", "with gaps between rows"),
        ("drops_nibble_on_threads", "threads", "`y` at"),
        ("two_steps", "threads", "is 1.25, not 1.0"),
        ("imaginary_threads", "threads", ", 1] is 2.0, not 1.0"),
    ],
)
def test_a_bug_in_an_op_for_inference_is_found(opdock, planted_inference, op, kind, words):
    findings = check(opdock, planted_inference, op, status=1)[op]["findings"]
    assert any(finding["kind"] == kind and words in finding["message"] for finding in findings), findings


def test_mutated_inputs_are_restored_and_fp8_may_round_either_way(opdock, planted_inference):
    assert {op["status"] for op in check(opdock, planted_inference, "adds", "one_step").values()} == {"passed"}


@pytest.mark.parametrize("op", ["copy", "count", "descend", "exchange", "mask_pairs", "pair_sums", "put_rows", "swap"])
def test_ops_with_each_new_feature_pass(opdock, op):
    report = check(opdock, opdock.plugin("inference"), op)[op]
    assert report["status"] == "passed" and all("large cases" in gap for gap in report["gaps"]), report
