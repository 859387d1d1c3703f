"""`opdock ptx`. Its first run installs NVIDIA's compiler."""

import os
from pathlib import Path

KERNEL = 'extern "C" __global__ void set(float* y) { *y = VALUE; }\n'


def test_it_writes_checks_and_takes_headers(opdock):
    Path("headers").mkdir()
    Path("headers/value.h").write_text("#define VALUE 2.0f\n")
    Path("a b").mkdir()
    Path("a b/set.cu").write_bytes(("\ufeff#include <value.h>\n" + KERNEL).replace("\n", "\r\n").encode())
    assert "value.h" in opdock("ptx", status=1).stderr
    assert "out of date" in opdock("ptx", "--check", "-I", "headers", status=1).stderr

    assert "wrote" in opdock("ptx", "-Iheaders", "--cubin=90").stderr
    ptx = Path("a b/set.ptx").read_text()
    assert ".target sm_80" in ptx and ".entry set(" in ptx
    assert Path("a b/set.sm_90.cubin").read_bytes().startswith(b"\x7fELF")
    # As earlier versions left it.
    Path("a b/set.ptx").write_text(ptx + "\n.visible .global .b8 opdock_source_0123;\n")
    assert opdock("ptx", "a b/set.cu", "--check", "-Iheaders", "--cubin=sm_90").stderr == ""

    Path("headers/value.h").write_text("#define VALUE 3.0f\n")
    assert "out of date" in opdock("ptx", "--check", "-Iheaders", status=1).stderr


def test_architectures(opdock):
    Path("set.cu").write_text(KERNEL.replace("VALUE", "1"))
    for architecture in ("90a", "100"):
        opdock("ptx", "--arch", architecture, "--deny-spills")
        assert f".target sm_{architecture}\n" in Path("set.ptx").read_text()
    assert "knows no architecture 81" in opdock("ptx", "--arch=81", status=1).stderr
    assert "such as 80" in opdock("ptx", "--arch=hopper", status=2).stderr
    assert "ptxas refuses" in opdock("ptx", "--arch=90", "--cubin=80", status=1).stderr


def test_a_failure_writes_nothing(opdock):
    assert "no .cu file" in opdock("ptx", status=1).stderr
    assert "cannot read absent" in opdock("ptx", "absent", status=1).stderr
    Path("a.cu").write_text(KERNEL.replace("VALUE", "1"))
    Path("b.cu").write_text(KERNEL)
    assert "b.cu does not compile" in opdock("ptx", status=1).stderr
    assert sorted(path.name for path in Path().iterdir()) == ["a.cu", "b.cu"]


def test_a_standard_header_is_refused_with_what_works_instead(opdock):
    kernel = KERNEL.replace("VALUE", "sizeof(cuda::std::int64_t)")
    Path("set.cu").write_text("#include <cstdint>\n" + kernel)
    assert "<cuda/std/cstdint>" in opdock("ptx", status=1).stderr
    Path("set.cu").write_text("#include <cuda/std/cstdint>\n" + kernel)
    opdock("ptx")


def test_a_build_warns_of_a_source_that_was_edited_since(opdock):
    crate = opdock.bare_crate("ops")
    Path("ops/set.cu").write_text(KERNEL.replace("VALUE", "1"))
    opdock("ptx")
    assert "newer than its PTX" not in opdock("build", crate).stderr

    os.utime("ops/set.ptx", (0, 0))
    opdock("ptx", "--check")
    assert "set.cu is newer than its PTX" in opdock("build", crate).stderr
    # The PTX is current, as after an edit of a comment.
    assert "wrote" not in opdock("ptx").stderr
    assert "newer than its PTX" not in opdock("build", crate).stderr


def test_spills_can_be_denied(opdock):
    Path("wide.cu").write_text("""
        extern "C" __global__ void __launch_bounds__(1024, 2) wide(volatile float* y) {
            float held[64];
            #pragma unroll
            for (int i = 0; i < 64; ++i) held[i] = y[i];
            #pragma unroll
            for (int i = 0; i < 64; ++i) y[i] = held[63 - i];
        }""")
    assert "spilled" in opdock("ptx", "--deny-spills", status=1).stderr


def test_integer_dot_products_become_instructions(opdock):
    for call, instruction in [("__dp4a", "dp4a.s32.s32"), ("__dp2a_hi", "dp2a.hi.s32.s32")]:
        Path("dot.cu").write_text(f'extern "C" __global__ void dot(int* x) {{ *x = {call}(x[0], x[1], x[2]); }}')
        opdock("ptx")
        opdock("ptx", "--check")
        assert instruction in Path("dot.ptx").read_text()
