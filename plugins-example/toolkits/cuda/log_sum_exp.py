"""A Triton kernel. Running this file writes its PTX beside it, and needs no GPU."""

from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

BLOCK = tl.constexpr(512)
LOWEST = tl.constexpr(-3.4028234e38)
# src/log_sum_exp.rs has these two as well.
SHORT_WIDTH = tl.constexpr(128)
SHORT_ROWS = tl.constexpr(8)


@triton.jit
def of_long_row(x: tl.tensor, y: tl.tensor, width: tl.tensor) -> None:
    """A program takes a row. Each warp starts at a sector's boundary, wherever the row does."""
    row = tl.program_id(0).to(tl.int64)
    start = x + row * width
    lead = start.to(tl.int64) % 32 // 4
    largest = tl.full([BLOCK], LOWEST, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    for left in range(-lead, width, BLOCK):
        columns = left + tl.arange(0, BLOCK)
        values = tl.load(start + columns, mask=(columns >= 0) & (columns < width), other=-float("inf"))
        new_largest = tl.maximum(largest, values)
        total = total * tl.exp(largest - new_largest) + tl.exp(values - new_largest)
        largest = new_largest
    overall = tl.max(largest)
    tl.store(y + row, overall + tl.log(tl.sum(total * tl.exp(largest - overall))))


@triton.jit
def of_short_rows(x: tl.tensor, y: tl.tensor, height: tl.tensor, width: tl.tensor) -> None:
    """Short rows share sectors, and so do their results. A program reads several as one span."""
    first = tl.program_id(0).to(tl.int64) * SHORT_ROWS
    at = tl.arange(0, SHORT_ROWS * SHORT_WIDTH)
    span = tl.load(x + first * width + at, mask=at < tl.minimum(height - first, SHORT_ROWS) * width, other=0.0)
    column = at % SHORT_WIDTH
    padded = tl.where(
        column < width, tl.gather(span, at // SHORT_WIDTH * width.to(tl.int32) + column, 0), -float("inf")
    )
    values = tl.reshape(padded, [SHORT_ROWS, SHORT_WIDTH])
    largest = tl.maximum(tl.max(values, 1), LOWEST)
    rows = first + tl.arange(0, SHORT_ROWS)
    tl.store(y + rows, largest + tl.log(tl.sum(tl.exp(values - largest[:, None]), 1)), mask=rows < height)


@triton.jit
def log_sum_exp(x: tl.tensor, y: tl.tensor, height: tl.tensor, width: tl.tensor) -> None:
    if width <= SHORT_WIDTH:
        of_short_rows(x, y, height, width)
    else:
        of_long_row(x, y, width)


if __name__ == "__main__":
    # Line numbers would put this folder's path into the PTX.
    triton.knobs.compilation.disable_line_info = True
    signature = {"x": "*fp32", "y": "*fp32", "height": "i64", "width": "i64"}
    source = triton.compiler.ASTSource(log_sum_exp, signature)
    # The oldest driver that opdock takes reads PTX 8.1.
    options = {"num_warps": 4, "ptx_version": 81, "enable_fp_fusion": True}
    kernel = triton.compile(source, GPUTarget("cuda", 80, 32), options=options)
    Path(__file__).with_suffix(".ptx").write_text(kernel.asm["ptx"])
    print(f"it takes {32 * kernel.metadata.num_warps} threads and {kernel.metadata.shared} bytes of shared memory")
