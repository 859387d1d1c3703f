"""ONNX Runtime as a contestant, with its best settings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnxruntime
from numpy.typing import NDArray
from onnx import NodeProto, helper

import opdock

NAME = "ONNX Runtime"
Array = NDArray[Any]


def session(
    nodes: Sequence[NodeProto],
    inputs: Mapping[str, Array],
    output_type: int,
    threads: int,
    *plugins: opdock.Plugin,
    optimize: bool = True,
) -> onnxruntime.InferenceSession:
    """A session for a graph whose output is `y`."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    graph = helper.make_graph(nodes, "peer", declared, [helper.make_tensor_value_info("y", output_type, None)])
    opsets = [helper.make_opsetid("", 23), *(helper.make_opsetid(plugin.name, 1) for plugin in plugins)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for plugin in plugins:
        opdock.onnx.register(options, plugin)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def into(
    y: Array,
    nodes: Sequence[NodeProto],
    inputs: Mapping[str, Array],
    threads: int,
    *plugins: opdock.Plugin,
    optimize: bool = True,
) -> Callable[[], object]:
    """A call that runs the graph into `y`, with its tensors bound beforehand and never copied."""
    runner = session(nodes, inputs, helper.np_dtype_to_tensor_dtype(y.dtype), threads, *plugins, optimize=optimize)
    binding = runner.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    return lambda: runner.run_with_iobinding(binding)
