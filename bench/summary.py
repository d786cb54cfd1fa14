"""Prints the results of `compare.py` as Markdown tables, and draws their chart."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

# The peak of requested bytes under PyTorch's default allocator. It is fixed, so that an allocator
# which talks cuDNN into a larger workspace can't flatter its own ratio.
LIVE_MIB = {
    "resnet50": 5823,
    "llama_varlen": 24449,
    "lora_checkpointed": 7203,
    "generate": 3189,
    "detection": 8255,
    "moe": 13973,
    "gnn": 6324,
    "streams": 5652,
}
CHURNS = {
    f"churn-{name}-{threads}": {"least": least, "most": most, "threads": threads, "live": 512}
    for threads in (1, 8)
    for name, least, most in (("small", 4 << 10, 32 << 10), ("large", 3 << 20, 24 << 20))
} | {
    f"churn-{live}-blocks": {"least": 4 << 10, "most": 32 << 10, "threads": 1, "live": live}
    for live in (10_000, 100_000)
}
PEERS = ("default", "expandable", "async")
ALLOCATORS = (*PEERS, "vramp")
# The memory fraction limits what `async` allocates, but not what it holds.
SQUEEZED = ("default", "expandable", "vramp")

# A column's title, whose time it shows, and the allocators whose fastest that is divided by.
Ratios = dict[str, tuple[str, Sequence[str]]]


class Results:
    def __init__(self, path: Path) -> None:
        self.runs: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
        for line in path.read_text().splitlines():
            run = json.loads(line)
            self.runs[run["job"], run["allocator"]].append(run)

    def values(self, job: str, allocator: str, key: str) -> list[float]:
        return [run[key] for run in self.runs[job, allocator] if key in run]

    def median(self, job: str, allocator: str, key: str) -> float | None:
        values = self.values(job, allocator, key)
        return median(values) if values else None

    def held(self, job: str, allocator: str) -> float | None:
        """The worst run's, as a multiple of live."""
        peaks = self.values(job, allocator, "peak_reserved")
        return max(peaks) / (LIVE_MIB[job] << 20) if peaks else None

    def held_by_nvml(self, job: str) -> float | None:
        """vramp's, plus all that NVML sees beyond the default run's context and libraries."""
        held, ours = self.held(job, "vramp"), self.median(job, "vramp", "beyond_reserved")
        usual = self.median(job, "default", "beyond_reserved")
        return held + (ours - usual) / (LIVE_MIB[job] << 20) if held and ours and usual else None

    def ratios(self, job: str, allocator: str, others: Iterable[str], key: str) -> list[float]:
        """One for each round, against whichever of the others has the fastest median."""
        own = self.values(job, allocator, key)
        pairs = (zip(own, self.values(job, other, key), strict=False) for other in others)
        each = ([ours / theirs for ours, theirs in rounds] for rounds in pairs)
        return max(filter(None, each), key=median, default=[])

    def agreement(self, job: str) -> str:
        stock = [
            v for name in ("default", "control") for v in self.values(job, name, "last_result")
        ]
        ours = self.values(job, "vramp", "last_result")
        if not stock or not ours:
            return "-"
        if len({*stock, *ours}) == 1:
            return "identical"
        middle = median(stock)
        off, noise = max(abs(v - middle) for v in ours), max(stock) - min(stock)
        return f"within {off / abs(middle):.0e} (default varies by {noise / abs(middle):.0e})"

    def spread(self, job: str, allocator: str, key: str, digits: int) -> str:
        if any("out_of_memory" in run or "error" in run for run in self.runs[job, allocator]):
            return "fails"
        return spread(self.values(job, allocator, key), digits)


def spread(values: list[float], digits: int = 3) -> str:
    """The median, and half the range."""
    if len(values) < 2:
        return number(values[0] if values else None, digits)
    return f"{median(values):.{digits}f} ± {(max(values) - min(values)) / 2:.{digits}f}"


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return f"{title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def memory_table(results: Results) -> str:
    rows = [
        [
            job,
            f"{live:,}",
            *(number(results.held(job, name)) for name in ALLOCATORS),
            number(results.held_by_nvml(job)),
            results.agreement(job),
        ]
        for job, live in LIVE_MIB.items()
    ]
    header = ["Workload", "Live, MiB", *ALLOCATORS, "vramp by NVML", "vramp's result"]
    return table("Peak held memory, as a multiple of live:", header, rows)


def time_table(results: Results, title: str, key: str, ratios: Ratios) -> str:
    columns = [
        [results.ratios(job, name, others, key) for job in LIVE_MIB]
        for name, others in ratios.values()
    ]
    rows = [
        [job, *(results.spread(job, name, key, 2) for name in ALLOCATORS), *map(spread, row)]
        for job, *row in zip(LIVE_MIB, *columns, strict=True)
    ]
    known = [[median(rounds) for rounds in column if rounds] for column in columns]
    means = [number(geometric_mean(column) if column else None) for column in known]
    rows.append(["geometric mean", *[""] * len(ALLOCATORS), *means])
    return table(title, ["Workload", *ALLOCATORS, *ratios], rows)


def tables(results: Results) -> str:
    runs = [run for runs in results.runs.values() for run in runs]
    machines = sorted({f"{run['card']}, torch {run['torch']}" for run in runs if "card" in run})
    control: Ratios = {"control / default": ("control", ["default"])}
    usual: Ratios = {"vramp / default": ("vramp", ["default"])}
    warm: Ratios = {
        "vramp / fastest peer": ("vramp", PEERS),
        "capped / vramp": ("capped", ["vramp"]),
    }
    churns = [[job, *(results.spread(job, n, "ns", 0) for n in ALLOCATORS)] for job in CHURNS]
    least = [
        [job, *(number(results.median("least", n, job), 4) for n in SQUEEZED)] for job in LIVE_MIB
    ]
    parts = [
        "; ".join(machines) + "\n",
        memory_table(results),
        table("Least memory, as a multiple of live:", ["Workload", *SQUEEZED], least),
        time_table(results, "Warm pass, in seconds:", "warm_s", usual | warm | control),
        time_table(results, "Cold pass, in seconds:", "cold_s", usual | control),
        table("One free and one allocation, in ns:", ["Sizes, threads", *ALLOCATORS], churns),
        f"Start-up adds {results.spread('start-up', 'vramp', 'seconds', 3)} s.",
    ]
    return "\n".join(parts)


def pyplot() -> Any:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "vramp", "font.size": 9}
    return pyplot


def draw(results: Results, path: Path) -> None:
    figure, axes = pyplot().subplots(figsize=(8, 5), layout="constrained")
    labels = ("default", "expandable_segments", "cudaMallocAsync", "vramp")
    colours = ("#999999", "#4477aa", "#66ccee", "#ee6677")
    # A bar that would dwarf the others stops at the edge. Its label has the real figure.
    edge = 60
    for place, (name, label, colour) in enumerate(zip(ALLOCATORS, labels, colours, strict=True)):
        held = [results.held(job, name) for job in LIVE_MIB]
        extra = [100 * (multiple - 1) if multiple else 0 for multiple in held]
        rows = [row + 0.2 * place - 0.3 for row in range(len(LIVE_MIB))]
        bars = axes.barh(rows, [min(e, edge) for e in extra], 0.2, label=label, color=colour)
        axes.bar_label(bars, [f"{e:,.1f}%" if e else "" for e in extra], padding=2, fontsize=7)
    axes.set_yticks(range(len(LIVE_MIB)), list(LIVE_MIB))
    axes.set(xlim=(0, edge), xlabel="Peak memory held beyond live tensors, % (less is better)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    results = Results(options.results)
    print(tables(results))
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
