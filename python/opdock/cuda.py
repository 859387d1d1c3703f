"""Runs CUDA kernels with no GPU, on an emulator that finds their faults and counts their memory traffic.

opdock.cuda.emulate()
y = nn.softmax(opdock.cuda.to_device(x))
np.from_dlpack(y, device="cpu")
"""

import dataclasses as _dataclasses

from . import _native

__all__ = ["Traffic", "emulate", "is_emulated", "take_traffic", "to_device"]


@_dataclasses.dataclass(frozen=True)
class Traffic:
    """What one emulated launch asked of memory. A sector is 32 aligned bytes.

    `sectors_read` and `sectors_written` count each warp's requests, with no cache.
    The `distinct_` counts have each sector once.
    """

    kernel: str
    sectors_read: int
    sectors_written: int
    distinct_sectors_read: int
    distinct_sectors_written: int
    bank_conflicts: int


def emulate() -> None:
    """Makes the emulator this process's CUDA driver. Call it before any other use of CUDA through opdock.

    A fault in a kernel is then an `opdock.Error` of the kind `DeviceFault`, from the next wait for the device.
    """
    _native.emulate_cuda()


def is_emulated() -> bool:
    """Whether results on a CUDA device come from the emulator."""
    return _native.cuda_is_emulated()


def take_traffic() -> list[Traffic]:
    """Runs the emulator's queued work, and gives the counts of each launch since the last call."""
    return [Traffic(kernel, *counts) for kernel, counts in _native.take_cuda_traffic()]


def to_device(array: object, device: str = "cuda") -> _native.Tensor:
    """A copy of a dense array on a device. PyTorch sees no GPU in the emulator, so this is how tensors get there."""
    return _native.copy_to_device(array, device)
