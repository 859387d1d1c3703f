"""Runs `opdock check`, and answers for the reference while it does."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import _command
from .._errors import make_error
from .._params import simplify
from .._plugin import Op
from ._reference import Reference, to_numpy

# How long to wait for a worker, before looking whether the command has ended.
_POLL_SECONDS = 0.02


def check(
    op: Op,
    reference: Callable[..., Any] | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    case: str | None = None,
    time_limit: float = 60.0,
    emulate: bool = False,
) -> dict[str, Any]:
    """Runs `opdock check --strict` on `op`, and compares each call that it makes with `reference`.

    `reference` is called as the op is: with its inputs by position, `None` for an absent one, and all params by name.
    It gets NumPy arrays, or torch tensors if it fails on those, and floats are 64 bits wide. It returns the op's
    outputs, and either writes into the mutated inputs or returns their new values after the outputs. For a call that it
    does not cover, it returns `NotImplemented`.

    `inputs` are real arrays to start from, and every call has the `params`. `tolerance` takes the place of that of the
    call's dtypes. `case` repeats one failure, as its message gives it. `time_limit` is in seconds. With `emulate`,
    CUDA kernels run on the emulator.

    A fault, or an op that was never run or never compared, is an `AssertionError`. Otherwise it returns the op's part
    of the JSON report, whose `reached` says what was covered.
    """
    __tracebackhide__ = True
    if not isinstance(op, Op):
        raise make_error("WrongType", f"`op` must be an op of a loaded plugin, got {type(op).__name__}")
    if reference is not None and not callable(reference):
        raise make_error("WrongType", f"`reference` must be a function, got {type(reference).__name__}")
    if tolerance is not None and not 0 <= tolerance < float("inf"):
        raise make_error("WrongValue", f"`tolerance` must be a finite number from 0, got {tolerance}")

    answers = Reference(op._schema, reference, tolerance) if reference else None
    with tempfile.TemporaryDirectory(prefix="opdock-") as folder:
        flags = ["--json", "--strict", f"--seed={seed}", f"--time-limit={time_limit}"]
        flags += [*_input_flags(inputs or {}, Path(folder)), *_param_flags(op, params or {})]
        flags += [] if case is None else [f"--case={case}"]
        flags += ["--emulate"] if emulate else []
        command = [_command.path(), "check", _library(op, Path(folder)), f"{op.name}@{op.version}", *flags]
        report = _run(command, answers, folder)

    own: dict[str, Any] = report["ops"][0]
    findings = report["findings"] + own["findings"]
    if findings:
        cause = answers.error if answers and any(each["kind"] == "reference" for each in findings) else None
        raise AssertionError("\n".join([f"{op._full_name} fails:", *map(_describe, findings)])) from cause
    if own["status"] != "passed":
        raise AssertionError("\n  ".join([f"{op._full_name} was never run:", *own["gaps"]]))
    if answers and not answers.compared and case is None:
        raise AssertionError(f"{op._full_name} was never compared: the reference covers none of its calls")
    return own


def _library(op: Op, folder: Path) -> str:
    source = op._build.source
    if isinstance(source, str):
        return source
    file = folder / "plugin.so"
    file.write_bytes(source)
    return str(file)


def _input_flags(inputs: Mapping[str, Any], folder: Path) -> Iterator[str]:
    for at, (name, given) in enumerate(inputs.items()):
        for item, array in enumerate(given if isinstance(given, list | tuple) else [given]):
            file = folder / f"{at}-{item}.npy"
            np.save(file, to_numpy(array), allow_pickle=False)
            yield f"--input={name}={file}"


def _param_flags(op: Op, params: Mapping[str, Any]) -> Iterator[str]:
    declared = {param.keyword: param for param in op._schema.params}
    for keyword, given in params.items():
        param = declared.get(keyword)
        value = simplify(given, param.type if param else "")
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        yield f"--param={param.name if param else keyword}={text}"


def _run(command: list[str], answers: Reference | None, folder: str) -> Any:
    address = os.path.join(folder, "reference")
    with (
        socket.socket(socket.AF_UNIX) as listener,
        tempfile.TemporaryFile() as stdout,
        tempfile.TemporaryFile() as stderr,
    ):
        listener.bind(address)
        listener.listen()
        listener.settimeout(_POLL_SECONDS)
        flags = [f"--reference={address}"] if answers else []
        process = subprocess.Popen([*command, *flags], stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        try:
            while answers and process.poll() is None:
                # A worker may be ended at any moment, and the next one then connects.
                with contextlib.suppress(TimeoutError, ConnectionError, EOFError):
                    connection, _ = listener.accept()
                    with connection:
                        answers.serve(connection)
            process.wait()
        finally:
            process.kill()
            process.wait()
        stdout.seek(0)
        stderr.seek(0)
        report = stdout.read()
        if not report:
            raise make_error("Failed", stderr.read().decode(errors="replace").strip().removeprefix("error: "))
    return json.loads(report)


def _describe(finding: dict[str, str]) -> str:
    lines = [f"  {finding['kind']}: {finding['message']}"]
    if "recipe" in finding:
        lines += [f"    case: {finding['case']}", f"    reproduce with: case={finding['recipe']!r}"]
    return "\n".join(lines)
