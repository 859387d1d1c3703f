"""The op of `vision`, beside ONNX Runtime's."""

import numpy as np
import torch
from onnx import TensorProto
from onnx.helper import make_node

from benches import onnx_peer
from benches.matches import Match, plugin


def nms(random: np.random.Generator, count: int, field: int) -> Match:
    """Boxes of 20 to 120 pixels, whose corners lie in a square of `field` pixels."""
    corners = random.uniform(0, field, (count, 2))
    boxes = np.hstack([corners, corners + random.uniform(20, 120, (count, 2))]).astype(np.float32)
    scores = random.permutation(count).astype(np.float32)
    inputs = {
        "boxes": boxes[None],
        "scores": scores[None, None],
        "most": np.array([count]),
        "iou": np.array([0.5], np.float32),
    }
    nodes = [make_node("NonMaxSuppression", list(inputs), ["y"])]
    op, session = plugin("vision").nms, onnx_peer.session(nodes, inputs, TensorProto.INT64, torch.get_num_threads())
    assert np.array_equal(op(boxes, scores), session.run(None, inputs)[0][:, 2])
    work = f"nms of {count:,} boxes in {field:,} pixels"
    return Match(work, lambda: op(boxes, scores), onnx_peer.NAME, lambda: session.run(None, inputs))
