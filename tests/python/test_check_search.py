"""`opdock check` on ops with structure: what it finds by itself, what help it takes, and what it says it reached."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from conftest import ROOT

sys.path.append(str(ROOT / "tests"))
from planted import faults

# The attention op is slow, so its faults are left to `scripts/measure-check`.
FAULTS = [fault for fault in faults.FAULTS if not fault.needs_reference and fault.op != "attention"]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    return {source: faults.build(source, folder) for source in {fault.source for fault in FAULTS}}


@pytest.fixture(scope="module")
def declared(compile_c, tmp_path_factory):
    return compile_c("check/declared.c", tmp_path_factory.mktemp("check") / "declared.so")


def check(opdock, library, op, *flags, **options):
    return json.loads(opdock("check", library, op, *flags, "--json", **options).stdout)["ops"][0]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_is_found_and_repeated(opdock, libraries, fault):
    planted = {"PLANTED": fault.name}
    finding = check(opdock, libraries[fault.source], fault.op, status=1, env=planted)["findings"][0]
    again = subprocess.run(finding["reproduce"], shell=True, capture_output=True, text=True, env=os.environ | planted)
    assert again.returncode == 1 and f"case: {finding['case']}\n" in again.stdout


def test_the_same_ops_pass_with_no_fault(opdock, libraries):
    for source, library in libraries.items():
        opdock("check", library, *{fault.op for fault in FAULTS if fault.source == source}, "--strict")


@pytest.mark.parametrize(
    ("fault", "smallest"),
    [
        ("matmul_skips_corner_tile", "a: f32 [33, 1]; b: f32 [1, 33]"),
        ("store_writes_whole_vectors", "[1, 1, 1, 17]"),
        ("norm_scales_input_in_place", "x: f32 [129]; weight: f32 [129]"),
    ],
)
def test_a_failure_is_shrunk_and_passes_once_it_is_mended(opdock, libraries, fault, smallest):
    op = fault.split("_")[0]
    [finding] = check(opdock, libraries["first"], op, status=1, env={"PLANTED": fault})["findings"]
    assert smallest in finding["case"].replace("f64", "f32")
    assert check(opdock, libraries["first"], op, "--case", finding["recipe"])["status"] == "passed"


@pytest.mark.parametrize("seed", range(5))
def test_a_sum_in_a_16_bit_float_is_found(opdock, libraries, declared, seed):
    planted = {"PLANTED": "segments_sum_in_bf16"}
    in_bf16 = check(opdock, libraries["first"], "segments", "--seed", seed, status=1, env=planted)
    in_f16 = check(opdock, declared, "sums_in_f16", "--seed", seed, status=1)
    assert [finding["kind"] for finding in in_bf16["findings"] + in_f16["findings"]] == ["dtype", "dtype"]
    assert check(opdock, declared, "sums", "--seed", seed)["status"] == "passed"


def test_a_choosy_op_is_reached_with_no_help(opdock, libraries):
    reached = check(opdock, libraries["first"], "attention")["reached"]
    # With a `d` of 0 the output is empty, so the host does not ask the kernel.
    assert reached["sizes"]["d"]["ran"] == [0, 32, 64, 128]
    assert {"1", "odd", "over 256"} <= set(reached["sizes"]["d"]["not_run"])
    assert reached["sizes"]["block"]["ran"] == [8, 16]
    assert reached["sizes"]["hq"]["not_run"] == []
    assert reached["inputs"]["lengths"]["integers"]["limit"] == "up to block * m"
    assert reached["always_equal"] == [] and reached["independent"] == {"ran": ["s"], "not_run": []}


@pytest.mark.parametrize(
    ("op", "limits"),
    [
        ("paged_attention", {"block_tables": "below blocks", "lengths": "up to block * m"}),
        ("rotary", {"positions": "below p"}),
        ("write_cache", {"slots": "below blocks * block"}),
    ],
)
def test_indices_cover_their_whole_range(opdock, op, limits):
    reached = check(opdock, opdock.plugin("llm"), op, "--time-limit=60")["reached"]
    for name, limit in limits.items():
        integers = reached["inputs"][name]["integers"]
        assert integers["limit"] == limit and integers["lowest"] <= 0 and integers["highest"] >= 2**16
    assert reached["always_equal"] == []
    assert all(size["ran"][-1] > 256 for size in reached["sizes"].values())


def test_the_report_says_what_did_not_run(opdock, declared):
    reached = check(opdock, declared, "needs_mode_a")["reached"]
    assert reached["params"] == {"mode": {"ran": ["a"], "not_run": ["b"]}}
    assert reached["kernels"] == {"ran": ["cpu (x: f32) -> (y: f32)"], "not_run": []}
    assert 'mode "b"' in opdock("check", declared, "needs_mode_a").stdout.split("not reached: ")[1]


def test_strict_fails_for_an_op_that_never_ran(opdock, declared):
    assert "UNTESTED  locked" in opdock("check", declared, "locked", "needs_mode_a").stdout
    assert "1 passed, 1 untested" in opdock("check", declared, "locked", "needs_mode_a", "--strict", status=1).stdout
    opdock("check", declared, "needs_mode_a", "--strict")


def test_strict_fails_for_a_trimmed_op(opdock, declared):
    assert "trimmed   left_out" in opdock("check", declared, "left_out", "sums").stdout
    assert "1 passed, 1 untested" in opdock("check", declared, "left_out", "sums", "--strict", status=1).stdout


def test_empty_tensors_alone_are_no_pass(opdock, declared):
    report = check(opdock, declared, "only_empty", status=1)
    assert report["status"] == "untested" and "x has elements" in report["gaps"][0]


def test_an_example_is_run_and_varied(opdock, declared):
    sizes = check(opdock, declared, "with_example")["reached"]["sizes"]["n"]
    assert {5, 12} <= set(sizes["ran"]) and sizes["ran"][-1] > 256
    [finding] = check(opdock, declared, "with_example_and_fault", status=1)["findings"]
    assert finding["case"] == 'x: f32 [41]; key: i32 [] = [77777]; word="sesame"'
    assert check(opdock, declared, "needs_range")["cases"] > 20


def test_an_example_that_is_refused_is_listed(opdock, declared):
    assert check(opdock, declared, "stale_example")["gaps"] == ["example 1: n is odd"]


def test_real_inputs_are_run_and_varied(opdock, declared):
    np.save("key.npy", np.int32(77777))
    np.save("x.npy", np.ones(777, np.float32))
    for files in [["-i", "key=key.npy"], ["-i", "key=key.npy", "-i", "x=x.npy"]]:
        sizes = check(opdock, declared, "locked", *files, "-p", "word=sesame")["reached"]["sizes"]["n"]["ran"]
        assert len(sizes) > 10 and (777 in sizes) == ("x=x.npy" in files)


def test_a_file_of_f32_stands_for_bf16(opdock, declared):
    np.save("x.npy", np.ones(777, np.float32))
    assert check(opdock, declared, "only_bf16", "-i", "x=x.npy")["reached"]["dtypes"]["ran"] == ["bf16"]
    np.save("x.npy", np.ones(777, np.float64))
    assert "no kernel for x: f64" in opdock("check", declared, "only_bf16", "-i", "x=x.npy", status=1).stderr


def test_a_fault_in_real_inputs_is_repeated_with_them(opdock, libraries):
    np.save("x.npy", np.full((3, 300), 2, np.float32))
    planted = {"PLANTED": "norm_scales_input_in_place"}
    [finding] = check(opdock, libraries["first"], "norm", "-i", "x=x.npy", status=1, env=planted)["findings"]
    again = subprocess.run(finding["reproduce"], shell=True, capture_output=True, text=True, env=os.environ | planted)
    assert again.returncode == 1 and "x=x.npy" in finding["reproduce"] and "input-changed" in again.stdout


def test_wrong_help(opdock, declared):
    def refusal(*flags, status=1):
        return opdock("check", declared, *flags, status=status).stderr

    np.save("key.npy", np.int32(1))
    np.save("float.npy", np.float32(1))
    assert "refuses the given inputs: the key is wrong" in refusal("locked", "-i", "key=key.npy", "-p", "word=sesame")
    assert "no kernel for key: f32 []" in refusal("locked", "-i", "key=float.npy")
    assert "missing.npy" in refusal("locked", "-i", "key=missing.npy")
    assert "`word`" in refusal("locked", "-p", "ward=1")
    assert "expected one of a, b" in refusal("needs_mode_a", "-p", "mode=c")
    assert "for one op" in refusal("locked", "with_example", "-p", "word=a")
    refusal("-p", "word=a", status=2)
    refusal("locked", "--case", "{", status=2)
    other = '{"version":1,"kernel":0,"shapes":[[[2]]],"fills":["signed"],"seed":0}'
    assert "not one of `locked`" in refusal("locked", "--case", other)
    from_file = other.replace('"signed"', '"file"')
    assert "needs the `-i` for `x`" in refusal("stale_example", "--case", from_file)
    assert "version 2" in refusal("locked", "--case", '{"version":2}', status=2)


def test_a_case_that_is_refused_says_why(opdock, declared):
    case = '{"version":1,"kernel":0,"shapes":[[[3]]],"fills":["signed"],"seed":0}'
    assert check(opdock, declared, "stale_example", "--case", case)["gaps"] == ["the case: n is odd"]


def test_bench_times_an_example(opdock, declared):
    def shape(*flags):
        return json.loads(opdock("bench", declared, "with_example", "--json", *flags).stdout)["inputs"][0]["shape"]

    assert [shape(), shape("--example", 2), shape("--example", 2, "--dim", "n=99")] == [[5], [12], [99]]
    assert "the word is wrong" in opdock("bench", declared, "with_example", "-p", "word=no", status=1).stderr
    assert "no example 3" in opdock("bench", declared, "with_example", "--example", 3, status=1).stderr


def test_bench_invents_the_inputs_that_are_not_given(opdock):
    np.save("x.npy", np.ones((3, 64), np.float16))
    report = json.loads(opdock("bench", opdock.plugin("llm"), "matmul_int4", "-ix=x.npy", "--json").stdout)
    x, weight, scales = report["inputs"]
    assert (x["shape"], weight["shape"][1], scales["shape"][1], scales["dtype"]) == ([3, 64], 32, 2, "f16")
    np.save("x.npy", np.ones((3, 64), np.int8))
    assert "for the given inputs" in opdock("bench", opdock.plugin("llm"), "matmul_int4", "-ix=x.npy", status=1).stderr


def test_a_claim_to_broadcast_is_tested(opdock, declared):
    reached = check(opdock, declared, "adds")["reached"]
    assert reached["checks"]["broadcast"] > 20 and reached["independent"] == {"ran": ["..."], "not_run": []}
    for op, kind in [("adds_position", "independence"), ("doubles_a_scalar", "broadcast")]:
        assert [finding["kind"] for finding in check(opdock, declared, op, status=1)["findings"]] == [kind]


def test_all_nans_are_alike(opdock, declared):
    assert check(opdock, declared, "gives_nan")["status"] == "passed"


def test_the_time_limit_leaves_cases_out_and_says_so(opdock, declared):
    report = check(opdock, declared, "needs_mode_a", "--time-limit", "1e-9")
    assert report["cases"] == 1 and "the time was up" in report["gaps"][0]


@pytest.mark.parametrize(("op", "words"), [("overruns_scratch", "past the end of scratch"), ("reads_scratch", "reads")])
def test_scratch_is_guarded(opdock, declared, op, words):
    [finding] = check(opdock, declared, op, status=1)["findings"]
    assert words in finding["message"] and "scratch" in finding["message"]


@pytest.mark.parametrize(
    ("op", "kinds"),
    [
        ("waits", ["capture"]),
        ("waits_and_says_so", []),
        ("misses_the_graph", ["capture"]),
        ("overruns_cuda_scratch", ["out-of-bounds"]),
    ],
)
def test_cuda_kernels_keep_what_they_declare(opdock, declared, op, kinds):
    report = check(opdock, declared, op, "--emulate", status=int(bool(kinds)))
    assert [finding["kind"] for finding in report["findings"]] == kinds
    assert kinds or report["reached"]["kernels"]["not_run"] == []
