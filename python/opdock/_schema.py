"""An op's schema, and the signature and docstring that come from it.

Two schemas are equal when they are called alike and infer alike.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from inspect import Parameter, Signature
from struct import unpack
from typing import Any

from ._native import keywords

_ANNOTATIONS: dict[str, Any] = {
    "bool": bool,
    **dict.fromkeys(["i32", "i64", "u32", "u64"], int),
    **dict.fromkeys(["f32", "f64"], float),
    "scalar": int | float,
}
_RELATIONS = ["rank", "shape_of", "dtype_of", "length_of"]


@dataclass(frozen=True)
class Argument:
    """An input or an output."""

    name: str
    keyword: str
    optional: bool
    is_list: bool
    intermediate: bool
    mutated: bool
    on_cpu: bool
    derived: bool
    shape: str | None
    shape_of: str | None
    relations: tuple[object, ...]
    dtypes: tuple[str, ...] = field(compare=False)
    formats: tuple[str, ...] = field(compare=False)
    description: str = field(compare=False)

    def describe(self) -> str:
        formats = "" if self.formats == ("dense",) else " | ".join(self.formats)
        facts = ["list of" if self.is_list else "", formats, " | ".join(self.dtypes), self.shape]
        marks = {"written in place": self.mutated, "on the CPU": self.on_cpu, "optional": self.optional}
        return ", ".join([" ".join(filter(None, facts)), *(mark for mark, applies in marks.items() if applies)])


@dataclass(frozen=True)
class Param:
    """A value that is bound before a call. `default` is None where it has none."""

    name: str
    keyword: str
    type: str
    is_list: bool
    optional: bool
    default: Any = field(compare=False)
    # Unlike the value, its text is equal to itself for NaN.
    default_text: str
    choices: tuple[str, ...] = field(compare=False)
    bounds: tuple[Any, Any] = field(compare=False)
    description: str = field(compare=False)

    @property
    def required(self) -> bool:
        return self.default is None and not self.optional

    @property
    def annotation(self) -> Any:
        item = _ANNOTATIONS.get(self.type, str)
        whole = Sequence[item] if self.is_list else item  # type: ignore[valid-type]
        return whole | None if self.optional else whole

    def describe(self) -> str:
        item = " | ".join(map(repr, self.choices)) or self.type
        default = None if self.default is None else self.default_text
        details = {"at least": self.bounds[0], "at most": self.bounds[1], "default": default}
        facts = [f"list of {item}" if self.is_list else item]
        facts += [f"{name} {value}" for name, value in details.items() if value is not None]
        return ", ".join(facts) + (", optional" if self.optional else "")


@dataclass(frozen=True)
class Schema:
    """One version of one op."""

    name: str
    version: int
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    params: tuple[Param, ...]
    backward: str | None
    trimmed: bool
    uncapturable: bool = field(compare=False)
    stateful: bool = field(compare=False)
    dependent_axis: Param | None = field(compare=False)
    broadcasts: int | None = field(compare=False)
    kernels: list[dict[str, Any]] = field(compare=False)
    description: str = field(compare=False)

    @classmethod
    def from_json(cls, text: str) -> "Schema":
        op = json.loads(text, object_hook=decode_float)
        names = [each["name"] for each in op["inputs"] + op["params"]]
        spelled = dict(zip(names, keywords(names), strict=True))
        params = tuple(_param(each, spelled[each["name"]]) for each in op["params"])
        return cls(
            name=op["name"],
            version=op["version"],
            inputs=tuple(_argument(each, spelled[each["name"]]) for each in op["inputs"]),
            outputs=tuple(_argument(each, each["name"]) for each in op["outputs"]),
            params=params,
            backward=op.get("backward"),
            trimmed=op.get("trimmed", False),
            uncapturable=op.get("uncapturable", False),
            stateful=op.get("stateful", False),
            dependent_axis=next((each for each in params if each.name == op.get("dependent_axis")), None),
            broadcasts=op.get("broadcasts"),
            kernels=op["kernels"],
            description=op.get("description", ""),
        )

    @cached_property
    def visible(self) -> list[bool]:
        """Whether a caller gets each output."""
        return [not output.intermediate for output in self.outputs]

    @cached_property
    def has_intermediates(self) -> bool:
        return not all(self.visible)

    @cached_property
    def mutates(self) -> bool:
        return any(each.mutated for each in self.inputs)

    @property
    def visible_outputs(self) -> list[Argument]:
        return [output for output in self.outputs if not output.intermediate]

    @property
    def required_input_count(self) -> int:
        """Only the optional inputs after the last required one can have a default."""
        return max((at + 1 for at, each in enumerate(self.inputs) if not each.optional), default=0)

    def signature(self) -> Signature:
        inputs = [
            Parameter(
                each.keyword,
                Parameter.POSITIONAL_OR_KEYWORD,
                default=Parameter.empty if at < self.required_input_count else None,
            )
            for at, each in enumerate(self.inputs)
        ]
        params = [
            Parameter(
                each.keyword,
                Parameter.KEYWORD_ONLY,
                default=Parameter.empty if each.required else each.default,
                annotation=each.annotation,
            )
            for each in self.params
        ]
        return Signature([*inputs, *params, Parameter("out", Parameter.KEYWORD_ONLY, default=None)])

    def docstring(self) -> str:
        def section(title: str, entries: Sequence[Argument | Param]) -> str:
            lines = [f"    {e.keyword} ({e.describe()}): {e.description}" for e in entries]
            return "\n".join([f"{title}:", *(line.rstrip(": ") for line in lines)]) if lines else ""

        sections = [
            f"{self.name}{self.signature()}",
            self.description,
            section("Args", self.inputs + self.params),
            section("Returns", self.visible_outputs),
        ]
        return "\n\n".join(filter(None, sections))


def pack(values: list[Any]) -> Any:
    """As a function returns them: nothing, the one value, or a tuple."""
    if not values:
        return None
    return values[0] if len(values) == 1 else tuple(values)


def decode_float(entry: dict[str, Any]) -> Any:
    """A manifest writes a float that is not finite as `{"float": "inf"}`."""
    if entry.keys() != {"float"}:
        return entry
    text = entry["float"]
    return unpack(">d", bytes.fromhex(text[2:]))[0] if text.startswith("0x") else float(text)


def _argument(entry: dict[str, Any], spelling: str) -> Argument:
    return Argument(
        name=entry["name"],
        keyword=spelling,
        optional=entry.get("optional", False),
        is_list=entry.get("list", False),
        intermediate=entry.get("intermediate", False),
        mutated=entry.get("mutated", False),
        on_cpu=entry.get("on_cpu", False),
        derived=entry.get("derived", False),
        shape=entry.get("shape"),
        shape_of=entry.get("shape_of"),
        relations=tuple(map(entry.get, _RELATIONS)),
        dtypes=tuple(entry.get("dtypes", ())),
        formats=tuple(entry.get("formats", ())),
        description=entry.get("description", ""),
    )


def _param(entry: dict[str, Any], spelling: str) -> Param:
    return Param(
        name=entry["name"],
        keyword=spelling,
        type=entry["type"],
        is_list=entry.get("list", False),
        optional=entry.get("optional", False),
        default=entry.get("default"),
        default_text=repr(entry.get("default")),
        choices=tuple(entry.get("choices", ())),
        bounds=(entry.get("min"), entry.get("max")),
        description=entry.get("description", ""),
    )
