"""Plugins and their ops."""

import itertools
import json
import keyword
import os
import warnings
import weakref
from collections.abc import Iterator
from functools import cached_property
from inspect import Signature
from pathlib import Path
from typing import Any, final

from . import _native
from ._errors import Error, make_error
from ._infer import Algebra, infer
from ._loading import Options, file_name
from ._schema import Schema, pack
from ._wiring import Wiring


class _Build:
    """One load of a plugin's file, which its `Plugin` and its ops share.

    It refers to them only weakly. With no cycle, dropping the last of them ends an isolated plugin's worker at once.
    """

    def __init__(self, source: str | bytes, options: Options) -> None:
        self.native = options.load(source)
        self.name = self.native.name
        self.options = options
        # What another process loads: the absolute path, or else the bytes.
        self.source = self.native.path or source
        self._plugin: weakref.ref[Plugin] | None = None
        self._ops: weakref.WeakValueDictionary[tuple[str, int | None], Op] = weakref.WeakValueDictionary()
        _LIVE.setdefault((self.native.sha256, options), self)

    def close(self) -> None:
        key = (self.native.sha256, self.options)
        if _LIVE.get(key) is self:
            _LIVE.pop(key, None)
        self.native.close()

    def plugin(self) -> "Plugin":
        plugin = self._plugin() if self._plugin else None
        if plugin is None:
            plugin = Plugin(self)
            self._plugin = weakref.ref(plugin)
        return plugin

    def op(self, name: str, version: int | None = None) -> "Op":
        """With no version, the newest."""
        op = self._ops.get((name, version))
        if op is None:
            op = Op(self, name, version)
            op = self._ops[name, version] = self._ops.setdefault((name, op.version), op)
        return op


@_native.with_vectorcall
@final
class Op(_native.Op):
    """One version of one op, from a `Plugin`. Call it with its inputs by position or name, and its params by name."""

    __module__ = "opdock"

    name: str
    """The second part of `plugin::op`."""
    version: int
    """It rises with each change that breaks callers."""

    _build: _Build
    _schema: Schema
    __name__: str
    __qualname__: str
    __signature__: Signature

    def __new__(cls, build: _Build, name: str, version: int | None) -> "Op":
        op = super().__new__(cls, build.native, name, version)
        op._build, op._schema = build, Schema.from_json(op._schema_json())
        op.name, op.version = op._schema.name, op._schema.version
        op.__name__, op.__qualname__ = op.name, f"{build.name}.{op.name}"
        op.__signature__, op.__doc__ = op._schema.signature(), op._schema.docstring()
        return op

    @property
    def plugin(self) -> "Plugin":
        """The build that it belongs to."""
        return self._build.plugin()

    def infer(self, /, *args: Any, **kwargs: Any) -> Any:
        """What this call would return, with a `TensorSpec` for each tensor. It checks the arguments, and reads no data.

        An input is anything with a `shape` and a `dtype`, such as an array or a `TensorSpec`. It stands for a dense
        tensor.
        """
        inputs, params = self._arrange(*args, **kwargs)
        outputs = infer(self, inputs, params, self._schema.visible, Algebra())
        return pack(list(itertools.compress(outputs, self._schema.visible)))

    @property
    def _full_name(self) -> str:
        return f"{self._build.name}::{self.name}"

    @cached_property
    def _backward_op(self) -> "Op":
        wiring = self._backward()
        return self._build.op(wiring.name, wiring.version)

    @cached_property
    def _wiring(self) -> Wiring:
        """If the op has no backward op, that is an error only in the backward pass."""
        try:
            return Wiring(self._schema, (self._backward(), self._backward_op._schema))
        except Error:
            return Wiring(self._schema, None)

    def __reduce__(self) -> tuple[object, ...]:
        return _op_of, (self.plugin, self.name, self.version)

    def __repr__(self) -> str:
        return f"<opdock.Op {self._full_name}{self.__signature__}>"


class Plugin:
    """One build of a plugin, from `opdock.load`.

    Its ops are attributes. `plugin["name"]` gives one too, `plugin["name", 1]` an older version,
    and iterating gives the newest version of each.
    """

    __module__ = "opdock"

    def __init__(self, build: _Build) -> None:
        self._build, self._native = build, build.native
        manifest = json.loads(build.native.manifest_json)
        names = sorted({op["name"] for op in manifest["ops"]})
        self._ops = {name: build.op(name) for name in names}
        self.__doc__ = manifest.get("description", Plugin.__doc__)
        for name, op in self._ops.items():
            vars(self).setdefault(name, op)
        for name in filter(keyword.iskeyword, names):
            vars(self).setdefault(f"{name}_", self._ops[name])

    # Unlike a plain property, these give way to an op with the same name.

    @cached_property
    def name(self) -> str:
        """The first part of `plugin::op`."""
        return self._native.name

    @cached_property
    def path(self) -> Path | None:
        """The absolute path that it was loaded from, unless it came as bytes."""
        path = self._native.path
        return None if path is None else Path(path)

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """The schema of all its ops, as `opdock inspect --json` prints it."""
        return dict(json.loads(self._native.manifest_json))

    def close(self) -> None:
        """Ends an isolated plugin's workers. Calls that are running finish, and later ones fail.

        A plugin in this process has no workers, and goes on working.
        """
        self._build.close()

    def __enter__(self) -> "Plugin":
        return self

    def __exit__(self, *exception: object) -> None:
        self._build.close()

    def __getattr__(self, name: str) -> Op:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: str | tuple[str, int]) -> Op:
        match key:
            case str():
                # The host words the error, and takes no lone surrogate.
                return self._ops.get(key) or self._build.op(key.encode(errors="backslashreplace").decode())
            case (str() as name, int() as version):
                newest = self[name]
                if not 0 <= version < 2**32:
                    raise make_error("NotFound", f"{newest._full_name}: the version is out of range", newest._full_name)
                return self._build.op(name, version)
        raise make_error("WrongType", f"expected an op's name, or its name and version, got {type(key).__name__}")

    def __iter__(self) -> Iterator[Op]:
        return iter(self._ops.values())

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._ops

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self._build.source, self._native.sha256, *self._build.options)

    def __repr__(self) -> str:
        path = self._native.path
        return f"<opdock.Plugin {self._native.name} from {'bytes' if path is None else repr(path)}>"


_LIVE: weakref.WeakValueDictionary[tuple[bytes, Options], _Build] = weakref.WeakValueDictionary()


def load(
    path: str | os.PathLike[str],
    *,
    isolate: bool | None = None,
    timeout: float | None = None,
    workers: int | None = None,
    in_place: bool = False,
    sha256: str | bytes | None = None,
) -> Plugin:
    """Loads a plugin from its library file. Like `import`, this runs the file's code.

    A rebuilt file gives the new code, while plugins and ops from earlier loads stay on the old.

    With `isolate`, the plugin runs in a worker process. A crash is then an `opdock.Error`, and so is a call that takes
    more than `timeout` seconds; the next call gets a fresh worker. `workers` implies `isolate`, and lets that many
    calls run at once.

    `in_place` maps the file itself and not a copy, so that profilers find it. It must then never be overwritten.

    With `sha256`, a file with another hash is refused before any of it runs, here and wherever the plugin is unpickled.
    """
    return _Build(file_name(path), Options.checked(isolate, timeout, workers, in_place, sha256)).plugin()


def load_bytes(
    library: bytes | bytearray | memoryview,
    *,
    isolate: bool | None = None,
    timeout: float | None = None,
    workers: int | None = None,
    sha256: str | bytes | None = None,
) -> Plugin:
    """As `load`, from the contents of a library's file. Nothing is written to a disk. A pickle carries the bytes."""
    if not isinstance(library, bytes | bytearray | memoryview):
        raise make_error("WrongType", f"`library` must be bytes, got {type(library).__name__}")
    return _Build(bytes(library), Options.checked(isolate, timeout, workers, False, sha256)).plugin()


def inspect(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The manifest that `opdock build` or `opdock package` stored in a library for any CPU. None of its code runs."""
    file = file_name(path)
    manifest = _native.Plugin.stored_manifest(file)
    if manifest is None:
        advice = "build it with `opdock build`, or if you trust its code, use `opdock.load(path).manifest`"
        raise make_error("InvalidPlugin", f"`{file}` has no stored manifest; {advice}")
    return dict(json.loads(manifest))


# Pickles name the two functions below, so their names and arguments must stay.


def _restore(source: str | bytes, sha256: bytes, *fields: Any) -> Plugin:
    options = Options(*fields)
    build = _LIVE.get((sha256, options)) or _Build(source, options)
    if build.native.sha256 != sha256:
        warnings.warn(f"{build.native.path} has changed since it was pickled; using the new code", stacklevel=2)
    return build.plugin()


def _op_of(plugin: Plugin, name: str, version: int) -> Op:
    return plugin[name, version]
