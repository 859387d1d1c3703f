"""`Op.infer`: shapes and dtypes with no data."""

import numpy as np
import pytest

from opdock import TensorSpec


def test_arrays_and_specs_give_what_a_call_would_return(nn, basic, llm):
    assert nn.rms_norm.infer(np.empty((2, 8), np.float16), weight=TensorSpec((8,), "f16"), eps=1.0) == TensorSpec(
        (2, 8), "f16"
    )
    assert basic.matmul_scale.infer(TensorSpec((1 << 20, 3), "f32"), TensorSpec((3, 1 << 20), "f32")).shape == (
        1 << 20,
        1 << 20,
    )
    parts = basic.split.infer(TensorSpec((2, 5), "i32"), sizes=[2, 3], axis=1)
    assert parts == [TensorSpec((2, 2), "i32"), TensorSpec((2, 3), "i32")]
    assert basic.concat.infer(tuple(parts), axis=1) == TensorSpec((2, 5), "i32")
    assert basic.full.infer(shape=[4], dtype=np.int8) == TensorSpec((4,), "i8")
    assert (
        llm.add_rms_norm.infer(TensorSpec((2, 8), "bf16"), TensorSpec((2, 8), "bf16"), TensorSpec((8,), "bf16")) is None
    )


def test_a_size_that_depends_on_the_data_is_none(vision):
    assert vision.nms.infer(TensorSpec((9, 4), "f32"), TensorSpec((9,), "f32"), iou_threshold=0.5) == TensorSpec(
        (None,), "i64"
    )


def test_what_a_call_would_refuse_is_refused(nn, refused):
    x = TensorSpec((2, 8), "f32")
    with refused(ValueError, "weight"):
        nn.rms_norm.infer(x, TensorSpec((7,), "f32"))
    with refused(ValueError, "eps"):
        nn.rms_norm.infer(x, eps=-1.0)
    with refused(TypeError, "x", "a shape and a dtype"):
        nn.rms_norm.infer("text")
    with pytest.raises(TypeError, match="`out`"):
        nn.rms_norm.infer(x, out=x)
