"""Writes a kernel for each form of instruction that the emulator runs, since a fuzzer would not guess them.

PYTHONPATH=tests/python python3 fuzz/seed_ptx.py FOLDER
"""

import sys
from pathlib import Path

from ptx_forms import DECLARATIONS, HEAD, statements

SETUP = (
    "ld.param.b64 %b64, [x]; mov.b128 %b128, {%b64, %b64}; cvt.u16.u32 %b16, %tid.x; cvt.u8.u16 %b8, %b16;"
    " setp.lt.u16 %pred, %b16, 9;"
)
# One register serves as a mask, as an address in shared memory, and as a stride.
WORDS = ["-1", "s", "32"]


def main() -> None:
    folder = Path(sys.argv[1])
    listed, _ = statements(each=4, seed=1)
    for number, form in enumerate(listed):
        for word in WORDS:
            body = "\n".join([DECLARATIONS, SETUP, f"mov.b32 %b32, {word};", *form])
            kernel = f"{HEAD}.entry k(.param .u64 x, .param .u32 n) {{\n{body}\n}}\n"
            (folder / f"form-{number}-{word}").write_text(kernel)


main()
