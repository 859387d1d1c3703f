"""Deadlines, and cancelling calls from another thread."""

import math
import numbers
from contextvars import ContextVar
from typing import final

from . import _native
from ._errors import make_error

# The `with` statements that the current thread or task is in, outermost first. The native module reads it.
SCOPES: ContextVar[tuple[_native.Scope, ...]] = ContextVar("opdock.cancellation", default=())


@final
class Cancellation:
    """Stops the calls inside its `with` statement, when it is cancelled or `timeout` seconds after it was made.

    Such a call raises an `opdock.Error` whose `kind` is `Cancelled`, or after the timeout one that is a `TimeoutError`.
    """

    __module__ = "opdock"

    def __init__(self, *, timeout: float | None = None) -> None:
        seconds = math.inf if timeout is None else to_seconds(timeout)
        if math.isnan(seconds):
            raise make_error("WrongValue", "`timeout` must be a number of seconds, got nan")
        # What is left of a caller's own deadline may be negative.
        self._native = _native.Cancellation(max(seconds, 0.0))

    def cancel(self) -> None:
        """Cancels it for good, from any thread. This does not wait for any call."""
        self._native.cancel()

    def check(self) -> None:
        """Raises the error that a call would get from it now, if it was cancelled or has timed out."""
        self._native.check()

    def __enter__(self) -> "Cancellation":
        outer = SCOPES.get()
        SCOPES.set((*outer, self._native.scope(outer[-1] if outer else None)))
        return self

    def __exit__(self, *exception: object) -> None:
        SCOPES.set(SCOPES.get()[:-1])


def to_seconds(timeout: object) -> float:
    if not isinstance(timeout, numbers.Real) or isinstance(timeout, bool):
        raise make_error("WrongType", f"`timeout` must be a number of seconds, got {type(timeout).__name__}")
    try:
        return float(timeout)
    except OverflowError:
        return -math.inf if timeout < 0 else math.inf
