"""The handlers against XLA's own header. JAX finds no GPU in the emulator, so a caller in C stands in for it."""

import subprocess
from importlib.util import find_spec
from pathlib import Path

from conftest import ROOT, needs_jax
from opdock import _native

pytestmark = needs_jax

INCLUDE = f"-I{find_spec('jaxlib').submodule_search_locations[0]}/include"
NAMES_IN_XLA = {"bool": "PRED", "bfloat": "BF", "float": "F", "uint": "U", "int": "S", "complex": "C", "_": ""}


def name_in_xla(name):
    for ours, theirs in NAMES_IN_XLA.items():
        name = name.replace(ours, theirs)
    return f"XLA_FFI_DataType_{name.upper()}"


def test_offsets_constants_and_dtypes_are_the_headers():
    facts = _native.xla_layout() + [(name_in_xla(name), number) for name, number in _native.xla_dtypes()]
    assert ("offsetof(XLA_FFI_Buffer, data)", 24) in facts
    assert ("XLA_FFI_DataType_F8E4M3FN", 20) in facts
    checks = [f'_Static_assert({expression} == {value}, "{expression}");' for expression, value in facts]
    source = "\n".join(['#include "xla/ffi/api/c_api.h"', *checks])
    subprocess.run(["cc", INCLUDE, "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)


def test_a_cuda_op_runs_on_xlas_stream(in_child, tmp_path):
    source = Path(__file__).with_name("xla_caller.c")
    subprocess.run(["cc", INCLUDE, "-shared", "-fPIC", source, "-o", tmp_path / "caller.so"], check=True)
    script = """
        import ctypes, json
        from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
        from opdock import _native

        driver, caller = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("./caller.so")
        caller.call.restype = ctypes.c_char_p
        context, stream = c_void_p(), c_void_p()
        assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(byref(context), 1) == 0
        assert driver.cuCtxSetCurrent(context) == driver.cuStreamCreate(byref(stream), 1) == 0
        for name in ("basic", "inference"):
            _native.offer_to_xla(name, load(name)._native)
        F32, I32, SIZE = 11, 4, c_size_t(8)

        # The emulator runs a stream's work only when something waits for that stream.
        def upload(values, dtype=np.float32):
            address, values = c_void_p(), np.array(values, dtype)
            assert driver.cuMemAlloc_v2(byref(address), SIZE) == 0
            assert driver.cuMemcpyHtoDAsync_v2(address, values.ctypes, SIZE, stream) == 0
            return address.value

        def download(address, dtype=np.float32):
            values = np.empty(2, dtype)
            assert driver.cuMemcpyDtoHAsync_v2(values.ctypes, c_void_p(address), SIZE, stream) == 0
            return values.tolist()

        # Exported programs hold such descriptions, so these must always run.
        def call(name, outputs, buffers, dtypes=(F32,) * 3, on=stream, **changes):
            plugin, op = name.split("::")
            description = {"opdock_xla_call": 1, "plugin": plugin, "build": "elsewhere", "op": op, "op_version": 1,
                           "params": {}, "inputs": [True, True], "outputs": outputs, **changes}
            handler, text = c_void_p(dict(_native.xla_handlers())["CUDA"]), json.dumps(description).encode()
            failure = caller.call(handler, on, 1, text, 3, (c_void_p * 3)(*buffers), (c_int * 3)(*dtypes), c_int64(2))
            return failure and failure.decode()

        x, z, y = upload([1, 2]), upload([10, 20]), upload([0, 0])
        assert driver.cuStreamSynchronize(stream) == 0
        assert call("basic::axpb", [True], [x, z, y], params={"alpha": 3.0}) is None
        assert driver.cuStreamQuery(stream) != 0
        assert download(y) == [13, 26]

        assert call("inference::assign", [], [y, upload([5, 6]), y]) is None
        assert call("inference::assign", [], [y, y, y]) is None
        assert download(y) == [5, 6]
        assert call("inference::upload", [True], [x, upload([7, 8], np.int32), y], (F32, I32, I32)) is None
        assert download(y, np.int32) == [7, 8]

        assert call("basic::axpb", [True], [x, z, y], on=None) == "XLA has no stream"
        assert call("basic::axpb", [True], [x, z, y], (F32, I32, F32)).startswith("3: basic::axpb: input `z`")
        assert "aliased" in call("inference::assign", [], [x, z, y])
        assert "a buffer for each tensor" in call("basic::axpb", [False], [x, z, y])
        assert "other arguments" in call("basic::axpb", [], [x, z, y])
        assert "newer opdock" in call("basic::axpb", [True], [x, z, y], opdock_xla_call=2, params="of a new kind")
        assert call("nn::softmax", [True], [x, z, y]).startswith("5: this program uses the plugin `nn`")
    """
    in_child(script, through=[ROOT / "scripts/emulated-cuda"])
