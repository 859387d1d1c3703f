"""The cost of one call from Rust, and from C.

Each has one f32 element. The peer is tvm-ffi in C++, with the same checks.
"""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benches import tvm_peer
from benches.driver import Driver
from benches.harness import ROOT, Result, build, race

# The calls in one batch, for the cases that differ from the rest.
CALLS = {
    "add_one_queued": 1_000_000,
    "add_one_unplanned": 20_000,
    "add_one_new_shapes": 40_000,
    "add_one_every_step": 20_000,
    "look_up": 40_000,
}

# What is measured, our case, the peer's, the result of both, and the target.
ROWS = [
    ("Checked add_one, output given", "add_one", "add_one", 4, 0.6),
    ("Checked axpb, output given", "axpb", "axpb", 12, 0.6),
    ("Prepared add_one", "add_one_prepared", "add_one", 4, 0.3),
    ("Prepared axpb", "axpb_prepared", "axpb", 12, 0.3),
    ("Checked add_one, on views made anew", "add_one_on_views", "add_one_on_views", 4, 0.8),
    ("Checked add_one, planned afresh for a new shape", "add_one_new_shapes", "add_one_new_shapes", 4, 8),
    ("Checked add_one, planned afresh for rank 13", "add_one_unplanned", "add_one", 4, 8),
    (
        "Checked add_one, allocating its output",
        "add_one_allocating",
        "add_one_allocating",
        4,
        0.8,
    ),
    ("add_one queued on a CPU stream", "add_one_queued", "add_one", 4, 15),
]
# The cases that are also called from C, with their results.
C_CASES = [("add_one", 4), ("axpb", 12)]


def many_ops(count: int) -> Path:
    """A plugin with this many ops."""
    library = ROOT / "target" / f"libmany{count}.so"
    source = ROOT / "tests" / "fixtures" / "c" / "many.c"
    subprocess.check_call(
        [
            "cc",
            "-shared",
            "-fPIC",
            f"-I{ROOT}/abi/include",
            f"-DOPS={count}",
            source,
            "-o",
            library,
        ]
    )
    return library


def c_driver() -> Path:
    """A program that calls `basic` through the C library."""
    folder, program = build("adapters/c").parent, ROOT / "target" / "c-driver"
    paths = [f"-I{ROOT}/adapters/c/include", f"-L{folder}", f"-Wl,-rpath,{folder}"]
    subprocess.check_call(["cc", "-O3", ROOT / "benches/c/driver.c", *paths, "-lopdock_c", "-o", program])
    return program


def per_call(**contestants: tuple[Driver, str, float]) -> dict[str, float]:
    """Seconds for one call."""
    counts = {name: CALLS.get(case, 200_000) for name, (_, case, _) in contestants.items()}
    batches = {name: driver.batch(case, counts[name], result) for name, (driver, case, result) in contestants.items()}
    rounds = 7 if max(counts.values()) >= 1_000_000 else 60
    return {name: seconds / counts[name] for name, seconds in race(batches, rounds, batch_seconds=0.001).items()}


def run() -> Iterator[Result]:
    program, basic = build("benches/native"), build("plugins-example/basic")
    ours, theirs = Driver(program, basic), Driver(tvm_peer.driver(), tvm_peer.library())

    for work, case, peer_case, result, target in ROWS:
        times = per_call(ours=(ours, case, result), theirs=(theirs, peer_case, result))
        yield Result(work, times["ours"], "tvm-ffi", times["theirs"], target)

    from_c = Driver(c_driver(), basic)
    for case, result in C_CASES:
        times = per_call(ours=(from_c, case, result), theirs=(theirs, case, result))
        yield Result(f"Checked {case} from C, on DLPack tensors", times["ours"], "tvm-ffi", times["theirs"], 1.0)

    times = per_call(ours=(ours, "add_one_every_step", 4), theirs=(theirs, "add_one_new_shapes", 4))
    yield Result("Checked add_one of a new shape, with every fast path off", times["ours"], "tvm-ffi", times["theirs"])

    times = per_call(two=(ours, "add_one_on_two_threads", 4), one=(ours, "add_one", 4))
    yield Result("add_one on each of two threads", times["two"], "one", times["one"], 1.2)

    times = per_call(crowded=(Driver(program, basic, many_ops(10_000)), "look_up", 4), plain=(ours, "look_up", 4))
    yield Result("Look-up among 10,000 ops", times["crowded"], "a dozen", times["plain"], 1.2)

    if shutil.which("valgrind") is None:
        print("  valgrind is not installed, so instructions are not counted")
        return
    for work, case, peer_case, _, _ in ROWS[:-1]:
        yield Result(
            f"{work}: instructions",
            ours.instructions(case),
            "tvm-ffi",
            theirs.instructions(peer_case),
            unit="count",
        )
    for case, _ in C_CASES:
        work = f"Checked {case} from C, on DLPack tensors: instructions"
        yield Result(work, from_c.instructions(case), "tvm-ffi", theirs.instructions(case), unit="count")
