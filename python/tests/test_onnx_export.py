"""From `torch.ops` to ONNX Runtime. Expected values come from torch's own ops."""

import runpy
import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch

import opdock
from onnx_graphs import ROOT, plugin_path


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def export(function, inputs, plugins, table=None, **options):
    module = type("Model", (torch.nn.Module,), {"forward": lambda _, *inputs: function(*inputs)})().eval()
    table = table or {key: value for plugin in plugins for key, value in opdock.onnx.translations(plugin).items()}
    return torch.onnx.export(module, inputs, dynamo=True, custom_translation_table=table, verbose=False, **options)


def serve(program, inputs, plugins):
    options = onnxruntime.SessionOptions()
    for plugin in plugins:
        opdock.onnx.register(options, plugin)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    feed = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["export_onnx.py", str(plugin_path("nn")), str(tmp_path / "block.onnx")])
    runpy.run_path(str(ROOT / "python/examples/export_onnx.py"), run_name="__main__")
    assert "length 300" in capsys.readouterr().out

    onnx.checker.check_model(tmp_path / "block.onnx")
    graph = onnx.load(tmp_path / "block.onnx").graph
    assert [node.op_type for node in graph.node if node.domain == "nn"] == ["rms_norm", "rms_norm", "swiglu"]
    assert graph.input[0].type.tensor_type.shape.dim[1].dim_param == "length"


def test_every_kind_of_argument(basic, nn, vision):
    def ours(x, boxes):
        ops = torch.ops
        left, right = ops.basic.split(x, [1, 3], axis=1)
        [whole] = ops.basic.split(x, [4], axis=-1)
        return (
            ops.basic.concat([right, left, whole], axis=1),
            ops.basic.axpb(x, x, alpha=2, k=-3),
            ops.basic.full([2], 2**40 + 1, torch.int64),
            ops.basic.full([], value=0.5),
            ops.nn.rms_norm(x, None, 0.25),
            boxes[ops.vision.nms(boxes, boxes[:, 2], iou_threshold=0.25)],
        )

    def expected(x, boxes):
        return [
            torch.cat([x[:, 1:], x[:, :1], x], dim=1),
            3 * x - 3,
            torch.full([2], 2**40 + 1),
            torch.tensor(0.5),
            torch.nn.functional.rms_norm(x, [4], eps=0.25),
            boxes[[2, 1]],
        ]

    plugins, boxes = [basic, nn, vision], torch.tensor([[0, 0, 2, 2], [0, 0, 4.5, 2], [5, 5, 6, 6]])
    program = export(ours, (torch.randn(3, 4), boxes), plugins, dynamic_shapes=(({0: "rows"}, None),))
    assert {node.domain for node in program.model.graph} >= {"basic", "nn", "vision"}
    inputs = (torch.randn(5, 4), boxes)
    torch.testing.assert_close(serve(program, inputs, plugins), expected(*inputs))


def test_fp8_and_packed_weights(llm):
    def ours(x, scale, weight, scales):
        return torch.ops.llm.quantize_fp8(x, scale).float(), torch.ops.llm.matmul_int4(x, weight, scales)

    x, scale, weight = torch.randn(2, 32), torch.tensor(0.5), torch.full([3, 16], 0xAA, dtype=torch.uint8)
    inputs = (x, scale, weight, torch.ones(3, 1))
    expected = [(x / scale).to(torch.float8_e4m3fn).float(), x @ torch.full([32, 3], 2.0)]
    torch.testing.assert_close(serve(export(ours, inputs, [llm], opset_version=19), inputs, [llm]), expected)


def test_pinned_versions_are_in_the_op_types(basic, signatures):
    def ours(x):
        return torch.ops.signatures.shift(torch.ops.basic.add_one(x))

    plugins, x = [basic, signatures], torch.randn(3, 4)
    first, second = (opdock.onnx.translations(plugin, pin_versions=True) for plugin in plugins)
    program = export(ours, (x,), plugins, first | second)
    onnx.checker.check_model(program.model_proto)
    assert [node.op_type for node in program.model.graph] == ["add_one.v1", "shift.v2"]
    torch.testing.assert_close(serve(program, (x,), plugins), [x + 3])


def test_an_optional_output_that_is_absent(nn):
    def gradient(grad, x):
        inverse_rms = (x.square().mean(-1) + 1e-5).rsqrt()
        return torch.ops.nn.rms_norm_backward(grad, x, None, inverse_rms)[0]

    grad, x = torch.randn(3, 4), torch.randn(3, 4)
    expected = torch.func.vjp(lambda x: torch.nn.functional.rms_norm(x, [4], eps=1e-5), x)[1](grad)
    torch.testing.assert_close(serve(export(gradient, (grad, x), [nn]), (grad, x), [nn]), expected)


@pytest.mark.parametrize("value", [1e300, 2**63])
def test_a_param_that_no_attribute_can_hold(basic, value):
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"param `value`: ONNX has only f32 and i64"):
        export(lambda x: x + torch.ops.basic.full([1], value, torch.float64), (torch.ones(1),), [basic])


def test_every_kind_of_mutated_input(inference):
    cases = opdock.load(plugin_path("onnx_cases"))

    def ours(x, state, counter, other):
        ops = torch.ops.inference
        previous = ops.exchange(state, x)
        ops.accumulate(state[:, 1], previous[:, 0])
        torch.ops.onnx_cases.bump_all(torch.tensor([0.5]), [state, other])
        return previous, ops.count(x, counter), ops.count(x), state, counter, other

    def inputs(rows):
        return torch.randn(rows, 4), torch.randn(rows, 4), torch.tensor([7]), torch.randn(rows, 4)

    rows = {0: torch.export.Dim.DYNAMIC}
    program = export(ours, inputs(3), [inference, cases], dynamic_shapes=((rows, rows, None, rows),))
    nodes = [node.op_type for node in program.model.graph if node.domain]
    assert nodes == ["exchange", "accumulate", "bump_all", "count", "count"]

    x, state, counter, other = given = inputs(5)
    new_state = x + 0.5
    new_state[:, 1] += state[:, 0]
    expected = [state, x, x, new_state, counter + 1, other + 0.5]
    torch.testing.assert_close(serve(program, given, [inference, cases]), expected)


def test_a_mutating_op_that_can_be_no_node_is_refused_with_the_reason(inference):
    def ours(weight, gradient):
        torch.ops.inference.descend([weight], [gradient])
        return weight

    with pytest.raises(torch.onnx.OnnxExporterError, match=r"inference::descend cannot be exported to ONNX: .*list"):
        export(ours, (torch.ones(2), torch.ones(2)), [inference])


def test_a_mutating_op_beside_a_weight_still_compiles_after_its_export(llm):
    weight = torch.nn.Parameter(torch.randn(8))

    def ours(x, residual):
        torch.ops.llm.add_rms_norm(x, residual, weight, eps=0.25)
        return x, residual

    x, residual = torch.randn(3, 8), torch.randn(3, 8)
    table = opdock.onnx.translations(llm, pin_versions=True)
    with torch.no_grad():
        expected = [torch.nn.functional.rms_norm(x + residual, [8], weight, 0.25), x + residual]
        program = export(ours, (x.clone(), residual.clone()), [llm], table)
        assert [node.op_type for node in program.model.graph] == ["add_rms_norm.v1"]
        torch.testing.assert_close(serve(program, (x, residual), [llm]), expected)

        torch.compile(ours, backend="aot_eager", fullgraph=True)(x, residual)
    torch.testing.assert_close([x, residual], expected)


def test_a_gap_among_the_mutated_inputs_is_refused(tmp_path):
    source = (ROOT / "plugins-example/c/accumulate.c").read_text().replace("c_accumulate", "two_mutated")
    source = source.replace(r"\"mutated\": true", r"\"mutated\": true, \"optional\": true")
    source = source.replace(r"\"shape\": \"[d]\"", r"\"shape\": \"[d]\", \"mutated\": true")
    command = ["cc", "-shared", "-fPIC", f"-I{ROOT}/abi/include", "-xc", "-", "-o", tmp_path / "libtwo.so"]
    subprocess.run(command, input=source, text=True, check=True)

    def ours(x):
        torch.ops.two_mutated.accumulate(None, x)
        return x

    with pytest.raises(torch.onnx.OnnxExporterError, match="input `total`: to export a call that has `x`"):
        export(ours, (torch.ones(2),), [opdock.load(tmp_path / "libtwo.so")])
