"""`opdock.testing.check`: an op beside a NumPy or torch function."""

import re
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import opdock
from conftest import OPDOCK_BIN, ROOT

sys.path.append(str(ROOT / "tests"))
from planted import faults, references

PLANTED = [fault for fault in faults.FAULTS if fault.name in ("attention_head_modulo", "matmul_drops_tail_of_k")]


@pytest.fixture(autouse=True)
def command(monkeypatch):
    monkeypatch.setenv("OPDOCK_BIN", str(OPDOCK_BIN))


def rms_norm(x, weight, *, eps):
    y = x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    return y if weight is None else y * weight


def test_a_numpy_reference(nn):
    report = opdock.testing.check(nn.rms_norm, rms_norm)
    assert report["reached"]["checks"]["reference"] > 50
    assert set(report["reached"]["dtypes"]["ran"]) == {"f16", "bf16", "f32", "f64"}


def test_a_torch_reference(nn):
    opdock.testing.check(nn.swiglu, lambda gate, up: torch.nn.functional.silu(gate) * up)


def test_a_list_of_outputs(basic):
    opdock.testing.check(basic.split, lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis)[: len(sizes)])


def test_sparse_tensors_are_dense_in_the_reference(sparse):
    opdock.testing.check(sparse.relu, lambda x: np.maximum(x, 0))


def test_paged_attention_agrees_with_numpy(llm):
    opdock.testing.check(llm.paged_attention, references.attention)


def test_mutated_inputs_are_written_or_returned(llm):
    def written(key_cache, value_cache, key, value, slots):
        kept = slots >= 0
        for cache, new in [(key_cache, key), (value_cache, value)]:
            cache.reshape(-1, *cache.shape[2:])[slots[kept]] = new[kept]

    def returned(x, residual, weight, *, eps):
        return rms_norm(x + residual, weight, eps=eps), x + residual

    opdock.testing.check(llm.write_cache, written)
    opdock.testing.check(llm.add_rms_norm, returned)
    with pytest.raises(AssertionError, match="its `key_cache`"):
        opdock.testing.check(llm.write_cache, lambda *inputs: None)


def test_a_difference_is_shrunk_and_repeated(basic):
    def wrong(x):
        return x + (2 if x.size > 20 else 1)

    with pytest.raises(AssertionError, match="the reference disagrees") as caught:
        opdock.testing.check(basic.add_one, wrong)
    case = re.search(r"case='(.*)'", str(caught.value))[1]
    with pytest.raises(AssertionError, match=r"of 2[1-8] elements differ"):
        opdock.testing.check(basic.add_one, wrong, case=case)
    opdock.testing.check(basic.add_one, lambda x: x + 1, case=case)


@pytest.mark.parametrize("fault", PLANTED, ids=lambda each: each.name)
def test_a_planted_fault_is_found(fault, tmp_path):
    library = faults.build(fault.source, tmp_path)
    assert "reference" in faults.findings(OPDOCK_BIN, library, fault.op, 0, fault=fault.name, with_reference=True)


def test_real_inputs_params_and_a_tolerance(nn):
    seen = []

    def nearly(x, weight, *, eps):
        seen.append((x.shape, eps))
        return rms_norm(x, weight, eps=eps) * 1.01

    given = {"inputs": {"x": torch.ones(11, 13)}, "params": {"eps": 0.25}}
    opdock.testing.check(nn.rms_norm, nearly, tolerance=0.05, **given)
    assert seen[0][0] == (11, 13) and {eps for _, eps in seen} == {0.25}
    with pytest.raises(AssertionError, match="the reference disagrees"):
        opdock.testing.check(nn.rms_norm, nearly, **given)


@pytest.mark.parametrize("x", [torch.full((2, 5), 3, dtype=torch.bfloat16), np.full((2, 5), 3, ml_dtypes.bfloat16)])
def test_real_inputs_of_bf16(nn, x):
    seen = []

    def watching(x, weight, *, eps):
        seen.append(x.tolist())
        return rms_norm(x, weight, eps=eps)

    opdock.testing.check(nn.rms_norm, watching, inputs={"x": x}, time_limit=1e-9)
    assert seen[0] == [[3] * 5] * 2


def test_a_reference_that_fails_or_covers_nothing(nn):
    with pytest.raises(AssertionError, match="the reference fails: ZeroDivisionError") as caught:
        opdock.testing.check(nn.swiglu, lambda gate, up: 1 // 0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(AssertionError, match="returned 2 results"):
        opdock.testing.check(nn.swiglu, lambda gate, up: (gate, up))
    with pytest.raises(AssertionError, match="never compared"):
        opdock.testing.check(nn.swiglu, lambda gate, up: NotImplemented)


def test_an_op_that_never_runs_or_crashes_fails(faulty):
    with pytest.raises(AssertionError, match="never run"):
        opdock.testing.check(faulty.fault, params={"mode": "error"})
    with pytest.raises(AssertionError, match="SIGSEGV"):
        opdock.testing.check(faulty.fault, params={"mode": "segfault"})


def test_wrong_arguments(nn):
    with pytest.raises(TypeError, match="`op` must be"):
        opdock.testing.check(nn, rms_norm)
    with pytest.raises(opdock.Error, match="`eps`"):
        opdock.testing.check(nn.rms_norm, params={"epsilon": 1})
