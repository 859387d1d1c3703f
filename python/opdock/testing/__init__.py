"""Tests an op against a NumPy or torch function, on the calls that `opdock check` finds."""

from ._check import check

__all__ = ["check"]
