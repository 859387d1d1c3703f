"""Each example op beside its peer, on any arguments. Making a match compares the two results.

Both sides allocate their result, and it is row-major on both.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

import opdock
from benches.harness import Result, build, race

Call = Callable[[], Any]
PYTORCH = "PyTorch"

_DTYPE_NAMES = {torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Match:
    work: str
    ours: Call
    peer: str
    theirs: Call

    def race(self, target: float | None = None, rounds: int = 41) -> Result:
        times = race({"ours": self.ours, "theirs": self.theirs}, rounds)
        threads = torch.get_num_threads()
        work = f"{self.work}, {threads} thread{'s' * (threads > 1)}"
        return Result(work, times["ours"], self.peer, times["theirs"], target)


@cache
def plugin(name: str) -> Any:
    return opdock.load(build(f"plugins-example/{name}"))


def use_threads(count: int) -> None:
    opdock.set_num_threads(count)
    torch.set_num_threads(count)


def keep_freed_memory() -> None:
    """Has the C library reuse large blocks as opdock does, so that no peer is timed on its page faults."""
    trim_threshold, most_mappings = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(most_mappings, 0)


def with_torch(work: str, ours: Call, theirs: Call) -> Match:
    """The match of two calls that return their results."""
    assert_alike(ours(), theirs())
    return Match(work, ours, PYTORCH, theirs)


def assert_alike(ours: Any, theirs: Any) -> None:
    """Allows for a peer that rounds each step to a 16-bit type, or sums in another order."""
    if not isinstance(theirs, Tensor):
        for our_part, their_part in zip(ours, theirs, strict=True):
            assert_alike(our_part, their_part)
        return
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    tolerance = max(4 * torch.finfo(theirs.dtype).eps, 1e-4) if theirs.is_floating_point() else 0
    difference = ours.double() - theirs.double()
    # Where all terms cancel, a result is only rounding errors.
    assert difference.norm() <= tolerance * theirs.double().norm().clamp(min=1e-6), (
        f"the results differ by {difference.norm()}"
    )


def described(tensor: Tensor) -> str:
    """Such as `bf16 [8,64] sliced`."""
    dtype = _DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype).removeprefix("torch."))
    layout = "" if tensor.is_contiguous() else " sliced" if tensor.stride(-1) == 1 else " transposed"
    return f"{dtype} [{','.join(map(str, tensor.shape))}]{layout}"


def row_major_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)
