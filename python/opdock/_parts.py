"""What the native module is given of an argument that it cannot read by itself."""

import logging
from dataclasses import dataclass
from typing import Any


# A frozen one takes several times as long to make.
@dataclass(slots=True)
class Parts:
    """A tensor as plain NumPy arrays, plain torch tensors or DLPack capsules."""

    values: Any
    structure: tuple[str, tuple[int, ...], Any, Any] | None = None
    """A sparse tensor's format, shape, rows and columns."""
    quantization: tuple[float, int] | None = None
    origin: Any = None
    """The object whose kind the results should have, unless it is NumPy's or torch's."""
    copy: tuple[int, str] | None = None
    """If converting it took a copy, of how many bytes and why."""


def log_copy(level: str, message: str) -> None:
    getattr(logging.getLogger("opdock.copy"), level)("%s", message)
