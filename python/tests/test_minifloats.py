"""The conversions of the 8-bit floats against torch's, and of the 4-bit one, which torch lacks, against ml_dtypes'."""

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e8m0": torch.float8_e8m0fnu}
NIBBLES = {"e2m1_low": 0, "e2m1_high": 4}
BYTES = np.arange(256, dtype=np.uint8)

# Every value and every tie of these types ends in 16 zeros. So this has each, with the f32s on both sides of it.
UPPER_HALVES = np.arange(1 << 16, dtype=np.uint32) << 16
FLOATS = (UPPER_HALVES[:, None] | np.uint32([0, 1, 0x8000, 0xFFFF])).view(np.float32)


def assert_same_floats(actual, expected):
    assert_array_equal(actual, expected, strict=True)
    numbers = ~np.isnan(expected)
    assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("kind", FP8)
def test_every_fp8_widens_as_in_torch(cases, kind):
    expected = torch.from_numpy(BYTES).view(FP8[kind]).float().numpy()
    assert_same_floats(cases.from_minifloat(BYTES, kind=kind), expected)


@pytest.mark.parametrize("kind", FP8)
def test_floats_round_to_fp8_as_in_torch(cases, kind):
    if kind == "e8m0" and torch.__version__ < "2.16":
        pytest.skip("version: an older torch rounds up what lies just above 2^-127")
    expected = torch.from_numpy(FLOATS).to(FP8[kind]).view(torch.uint8).numpy()
    assert_array_equal(cases.to_minifloat(FLOATS, kind=kind), expected, strict=True)


@pytest.mark.parametrize("kind", NIBBLES)
def test_every_fp4_widens_as_in_ml_dtypes(cases, kind):
    expected = (BYTES >> NIBBLES[kind] & 0xF).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    assert_same_floats(cases.from_minifloat(BYTES, kind=kind), expected)


@pytest.mark.parametrize("kind", NIBBLES)
def test_floats_round_to_fp4_as_in_ml_dtypes(cases, kind):
    with np.errstate(invalid="ignore"):
        expected = FLOATS.astype(ml_dtypes.float4_e2m1fn).view(np.uint8) << NIBBLES[kind]
    assert_array_equal(cases.to_minifloat(FLOATS, kind=kind), expected, strict=True)
