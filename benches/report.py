"""Shows results as text, as Markdown and as a chart."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benches.harness import Result

PEERS = ["apache-tvm-ffi", "onnxruntime", "torch", "jax", "numpy", "scipy"]
SCALES = {
    "seconds": [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
    "bytes": [(2.0**20, "MiB"), (2.0**10, "KiB"), (1.0, "B")],
    "count": [(1.0, "")],
}


def quantity(value: float, unit: str) -> str:
    scale, suffix = next((step for step in SCALES[unit] if value >= step[0]), SCALES[unit][-1])
    scaled = value / scale
    return f"{scaled:,.0f} {suffix}".strip() if scaled >= 100 else f"{scaled:.3g} {suffix}".strip()


def cells(result: Result) -> list[str]:
    target = "" if result.target is None else f"{result.target:g}x"
    ours, theirs = (
        quantity(result.ours, result.unit),
        quantity(result.theirs, result.unit),
    )
    return [result.work, ours, result.peer, theirs, f"{result.ratio:.2f}x", target]


def line(result: Result) -> str:
    work, ours, peer, theirs, ratio, target = cells(result)
    verdict = f"at most {target}" + ("  MISSED" if result.missed else "") if target else ""
    return f"  {work:<58} {ours:>10}  {peer:>22} {theirs:>10}  {ratio:>7}  {verdict}".rstrip()


def installed_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _cpu_field(name: str) -> str:
    found = re.search(rf"^{name}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def cpu_flags() -> list[str]:
    return _cpu_field("flags").split()


def cpu() -> str:
    """A virtual machine may hide the CPU's name, but not its family and model."""
    if platform.machine() != "x86_64":
        return platform.machine()
    widest = "AVX-512" if "avx512f" in cpu_flags() else "AVX2" if "avx2" in cpu_flags() else "SSE2"
    return f"{_cpu_field('model name')} (family {_cpu_field('cpu family')}, model {_cpu_field('model')}, {widest})"


def machine() -> str:
    peers = ", ".join(f"{name} {installed_version(name)}" for name in PEERS)
    return f"{cpu()}, {len(os.sched_getaffinity(0))} cores; {peers}."


def markdown(suites: Mapping[str, Sequence[Result]]) -> str:
    lines = [machine()]
    for title, results in suites.items():
        lines += [
            "",
            f"### {title}",
            "",
            "| Work | opdock | Beside | Theirs | Ratio | At most |",
        ]
        lines.append("|---|--:|---|--:|--:|--:|")
        lines += [f"| {' | '.join(cells(each))}{' **missed**' if each.missed else ''} |" for each in results]
    return "\n".join(lines) + "\n"


def chart(results: Sequence[Result], path: Path) -> None:
    """Draws a bar for each ratio that has a target."""
    import matplotlib  # Slow to import, and seldom needed.
    from matplotlib.figure import Figure

    shown = [result for result in results if result.target is not None]
    rows = range(len(shown))
    figure = Figure(figsize=(10, 1 + 0.24 * len(shown)), layout="constrained")
    axes = figure.subplots()
    colors = ["#c2452d" if result.missed else "#2f7d9e" for result in shown]
    axes.barh(rows, [result.ratio - 1 for result in shown], left=1, color=colors)
    axes.plot(
        [result.target or 0 for result in shown],
        rows,
        "k|",
        markersize=11,
        label="target",
    )
    axes.set_yticks(rows, [f"{result.work} / {result.peer}" for result in shown], fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(
        xlabel="opdock over the peer (left is better; red missed its target)",
        ylim=(len(shown), -1),
    )
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opdock"}):
        figure.savefig(path, metadata={"Date": None})
