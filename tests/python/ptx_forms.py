"""Statements of PTX made from the emulator's table of forms, and from small changes to them."""

import itertools
import random
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

TABLE = Path(__file__).parents[2] / "emulator/src/program/forms.txt"
TYPE = re.compile(r"pred|[bus]\d+(x2)?|(b?f|tf)\d+(x2)?|e\dm\d(x2)?")

HEAD = ".version 8.8\n.target sm_100a\n.address_size 64\n.shared .align 16 .b8 s[64];\n"
REGISTERS = ["pred", "b8", "b16", "b32", "b64", "b128"]
DECLARATIONS = " ".join(f".reg .{name} %{name};" for name in REGISTERS)
OTHER_OPERANDS = [*(f"%{name}" for name in REGISTERS), "%laneid", "s"]
# ptxas wants these in one place, and the emulator takes modifiers in any order.
PLACED = {"to", "cta", "aligned", "async", "warp", "pack", "load", "store", "mma", *"abcd"}

# `0` and `1` are registers of the instruction's first and second type, `v` is its vector, and `w` is twice as wide.
OPERANDS = {
    "mov not cnot brev abs neg rcp sqrt rsqrt sin cos lg2 ex2 tanh cvta": "0 0",
    "add sub addc subc mul mul24 div rem min max and or xor copysign bmsk szext": "0 0 0",
    "mad madc mad24 fma sad shf prmt dp4a dp2a fns": "0 0 0 0",
    "vadd2 vsub2 vavrg2 vabsdiff2 vmin2 vmax2 vset2": "0 0 0 0",
    "vadd4 vsub4 vavrg4 vabsdiff4 vmin4 vmax4 vset4": "0 0 0 0",
    "popc clz bfind": "%b32 0",
    "shl shr": "0 0 %b32",
    "lop3": "0 0 0 0 7",
    "bfe": "0 0 %b32 %b32",
    "bfi": "0 0 0 %b32 %b32",
    "setp": "%pred 0 0",
    "set": "0 1 1",
    "selp": "0 0 0 %pred",
    "slct": "0 0 0 1",
    "testp": "%pred 0",
    "cvt": "0 1",
    "isspacep": "%pred %b64",
    "ld ldu": "v [%b64]",
    "st red": "[%b64] v",
    "atom": "v [%b64] v",
    "prefetch": "[%b64]",
    "createpolicy": "%b64",
    "cp": "[%b32] [%b64] 16",
    "nanosleep activemask": "%b32",
    "bar barrier": "%b32 %b32",
    "shfl": "0 0 0 0 %b32",
    "vote": "0 %pred %b32",
    "match": "%b32 0 %b32",
    "redux": "0 0 %b32",
    "movmatrix": "%b32 %b32",
}
# A modifier that changes them.
OPERANDS_WITH = {
    "mul.wide": "w 0 0",
    "mad.wide": "w 0 0 w",
    "atom.cas": "0 [%b64] 0 0",
    "cp.commit_group": "",
    "cp.wait_all": "",
    "cp.wait_group": "1",
    "bar.warp": "%b32",
    "bar.red": "0 %b32 %pred",
    "barrier.red": "0 %b32 %pred",
    "cvt.pack": "%b32 1 1",
}


def forms() -> Iterator[list[list[str]]]:
    """For each word of a form, what it can be. An empty string leaves it out."""
    lists: dict[str, list[str]] = {}

    def choices(word: str) -> list[str]:
        names = [each for name in word.strip("{}").split("|") for each in lists.get(name, [name])]
        return [*names, ""] if word.startswith("{") else names

    for line in TABLE.read_text().splitlines():
        if " = " in line:
            name, word = line.split(" = ")
            lists[name] = choices(word)
        elif line and not line.startswith("#"):
            yield [choices(word) for word in line.split()]


def bits(name: str) -> int:
    element = 8 if name.startswith("e") else int(re.findall(r"\d+", name)[0])
    return element * (2 if name.endswith("x2") else 1)


def register(name: str) -> str:
    return "%pred" if name == "pred" else f"%b{max(bits(name), 8)}"


def vector(item: str, count: int) -> str:
    return "{" + ", ".join([item] * count) + "}"


def matrix_operands(words: list[str], types: list[str]) -> list[str]:
    m, n, k = next(map(int, found.groups()) for word in words if (found := re.fullmatch(r"m(\d+)n(\d+)k(\d+)", word)))

    def fragment(role: str, name: str) -> str:
        elements = {"a": m * k, "b": k * n}.get(role, m * n)
        size = max(bits(name), 32)
        repeats = words[0] == "wmma" and role in "ab" and name == "f16"
        return vector(f"%b{size}", 8 if repeats else elements * bits(name) // (32 * size))

    if "mma" in words:
        d, *factors, c = types
        return [fragment(role, name) for role, name in zip("dabc", [d, *(factors or ["f16"] * 2), c], strict=True)]
    held = fragment(next(word for word in words if word in "abcd"), types[0])
    return [held, "[%b64]", "%b32"] if "load" in words else ["[%b64]", held, "%b32"]


def operands(words: list[str]) -> list[str]:
    name = words[0]
    types = [word for word in words if TYPE.fullmatch(word)]
    count = next((int(word[1]) for word in words if re.fullmatch(r"[vx]\d", word)), 0)
    if name in ("mma", "wmma"):
        return matrix_operands(words, types)
    if name in ("ldmatrix", "stmatrix"):
        return [vector("%b32", count), "[%b64]"][:: 1 if name == "ldmatrix" else -1]

    usual = next((pattern for names, pattern in OPERANDS.items() if name in names.split()), "")
    pattern = next((OPERANDS_WITH[key] for word in words if (key := f"{name}.{word}") in OPERANDS_WITH), usual).split()
    if name in ("set", "setp") and {"and", "or", "xor"} & set(words):
        pattern.append("%pred")
    if name == "cvt" and (len(types) == 3 or (types[0].endswith("x2") and types[1] == "f32")):
        pattern.append("1")
    if "L2::cache_hint" in words:
        pattern.append("%b64")

    def operand(letter: str) -> str:
        if letter == "v":
            return vector(register(types[0]), count) if count else register(types[0])
        if letter == "w":
            return f"%b{2 * bits(types[0])}"
        return register(types[int(letter)]) if letter in "01" and types else letter

    return [operand(letter) for letter in pattern]


def statement(words: list[str], given: list[str]) -> str:
    return f"{'.'.join(words)} {', '.join(given)};"


def statements(each: int, seed: int) -> tuple[list[list[str]], list[str]]:
    """Up to `each` statements of each form, and each of those with another modifier and with another operand."""
    draw = random.Random(seed)
    # These need labels or functions.
    table = [form for form in forms() if not {"bra", "brx"} & set(form[0])]
    vocabulary: dict[str, set[str]] = {}
    for names, *modifiers in table:
        for name in names:
            vocabulary.setdefault(name, set()).update(*modifiers, ["", "ftz", "sat", "rn", "u8", "b32", "u64", "f32"])

    listed, changed = [], []
    for form in table:
        everything = list(itertools.product(*form))
        listed.append([])
        for chosen in draw.sample(everything, min(each, len(everything))):
            words = [word for word in chosen if word]
            given = operands(words)
            listed[-1].append(statement(words, given))
            if given:
                at = draw.randrange(len(given))
                other = re.sub(r"%\w+", draw.choice(OTHER_OPERANDS), given[at])
                changed.append(statement(words, [*given[:at], other, *given[at + 1 :]]))

            # It takes a modifier's place, or goes at the end.
            at = draw.randint(1, len(words))
            words[at : at + 1] = filter(None, [draw.choice(sorted(vocabulary[words[0]] - PLACED))])
            # With no type or no shape left, the operands stay as they were.
            with suppress(IndexError, StopIteration, ValueError):
                given = operands(words)
            changed.append(statement(words, given))
    return listed, [each for each in changed if "{}" not in each]
