"""Time against memory under `--spill`, beside `save_on_cpu` and the floor that the link sets.

Each workload runs in three fresh processes: without `--spill`, with it and no cap, and with it at
80% of live memory from the start. They make a cold pass, and then take turns at warm ones. The
third then goes through the other caps. Results are appended to a file as they come.
"""

import argparse
import contextlib
import json
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import summary
import torch
import turns
import workloads

SPILL = {"VRAMP_SPILL": "auto"}
SETTINGS = {"off": {"VRAMP_ENABLE": "1"}, "on": SPILL, "capped": SPILL}
FIRST_SHARE = 0.8
SHARES = (0.9, 0.8, 0.7, 0.6)
# `save_on_cpu` is slow enough to show its time in this share of the steps.
SAVE_ON_CPU_STEPS = 0.1
# At the other caps, a pass has only the steps that a cold one starts within this time.
CURVE_SECONDS = 4.5
Run = dict[str, Any]


def link_speed() -> float:
    """In bytes a second."""
    host = torch.empty(256 << 20, dtype=torch.uint8, pin_memory=True)
    card = host.cuda()
    began = time.perf_counter()
    for _ in range(4):
        card.copy_(host)
    return 4 * host.nbytes / (time.perf_counter() - began)


def work(name: str) -> None:
    workloads.import_libraries(name)
    built: list[workloads.Step] = []

    def answer(
        share: float | None = None,
        count: int = workloads.WORKLOADS[name][1],
        patience: float = math.inf,
        on_cpu: bool = False,
    ) -> Run:
        if share:
            workloads.set_limit(int(share * summary.LIVE_MIB[name] * 2**20))
            if torch.cuda.memory_reserved() > share * summary.LIVE_MIB[name] * 2**20:
                torch.cuda.empty_cache()
        if not built:
            built.append(workloads.prepare(name))
        each: list[tuple[float, int]] = []
        results: list[float] = []

        def measured_step() -> float:
            if sum(took for took, _ in each) < patience:
                torch.cuda.reset_peak_memory_stats()
                began = time.perf_counter()
                results.append(built[0]())
                each.append((time.perf_counter() - began, torch.cuda.max_memory_allocated()))
            return results[-1]

        hooks = torch.autograd.graph.save_on_cpu(True) if on_cpu else contextlib.nullcontext()
        try:
            with hooks:
                seconds, result = workloads.timed_pass(measured_step, count)
        except torch.OutOfMemoryError:
            return {"error": "out of memory"}
        return {"seconds": seconds, "result": result, "steps": each}

    turns.serve(answer)


def passes(workers: dict[str, turns.Worker], options: argparse.Namespace) -> Iterator[Run]:
    def run(kind: str, worker: str, **request: Any) -> Run:
        return {"kind": kind} | request | workers[worker].ask(**request)

    for kind in ("cold", "warm"):
        yield (unlimited := run(f"{kind} off", "off"))
        if "on" in workers:
            yield run(f"{kind} on", "on")
        yield run(f"{kind} capped", "capped", share=FIRST_SHARE)
    for worker in ("on", "off") * (options.rounds - 1) if "on" in workers else ():
        yield run(f"warm {worker}", worker)
    for share in options.shares:
        if share != FIRST_SHARE:
            # The first steps at a new cap make room, and take more pages from the host.
            yield (cold := run("cold capped", "capped", share=share, patience=CURVE_SECONDS))
            if "steps" in cold:
                yield run("warm capped", "capped", share=share, count=len(cold["steps"]))
    count = math.ceil(SAVE_ON_CPU_STEPS * len(unlimited["steps"]))
    for kind in ("cold", "warm") if options.peers else ():
        yield run(f"{kind} save_on_cpu", "off", count=count, on_cpu=True)


def measure(options: argparse.Namespace) -> Iterator[Run]:
    names = [name for name in SETTINGS if options.rounds or name != "on"]
    workers = {
        job: {name: turns.Worker([__file__, "--work", job], SETTINGS[name]) for name in names}
        for job in options.jobs
    }
    for worker in (worker for some in workers.values() for worker in some.values()):
        worker.wait_until_ready()
    machine = {"card": torch.cuda.get_device_name(), "link": link_speed()}
    for job, some in workers.items():
        yield from ({"job": job} | machine | run for run in passes(some, options))
        for worker in some.values():
            worker.close()


class Curve:
    """One workload's results. Times are multiples of a warm pass without `--spill`."""

    def __init__(self, job: str, runs: list[Run]) -> None:
        self.job, self.runs = job, [run for run in runs if run["job"] == job and "seconds" in run]
        self.unlimited = self.of("warm off")[0]
        self.base = median(run["seconds"] for run in self.of("warm off"))

    def of(self, kind: str, share: float | None = None) -> list[Run]:
        return [run for run in self.runs if run["kind"] == kind and run.get("share") == share]

    def time(self, kind: str, share: float | None = None) -> float | None:
        def total(runs: list[Run], count: int) -> float:
            return float(median(sum(took for took, _ in run["steps"][:count]) for run in runs))

        if not (runs := self.of(kind, share)):
            return None
        count = len(runs[0]["steps"])
        return total(runs, count) / total(self.of("warm off"), count)

    def floor(self, share: float) -> float:
        """If each step sent its excess out and back once, all behind its kernels."""
        count = max((len(run["steps"]) for run in self.of("warm capped", share)), default=None)
        cap, steps = share * summary.LIVE_MIB[self.job] * 2**20, self.unlimited["steps"][:count]
        least = sum(max(took, 2 * (peak - cap) / self.unlimited["link"]) for took, peak in steps)
        return float(least / sum(took for took, _ in steps))

    def save_on_cpu(self) -> tuple[float, float] | None:
        """Its memory and its time, against the same steps without it."""
        for run in self.of("warm save_on_cpu"):
            usual = self.unlimited["steps"][: len(run["steps"])]
            (times, peaks), (usual_times, usual_peaks) = (
                zip(*s, strict=True) for s in (run["steps"], usual)
            )
            return max(peaks) / max(usual_peaks), sum(times) / sum(usual_times)
        return None

    def difference(self) -> str:
        """Of the last loss at 80%, and with no cap, from the one without `--spill`."""
        runs = self.of("warm capped", FIRST_SHARE)[:1] + self.of("warm on")[:1]
        return ", ".join(f"{abs(run['result'] / self.unlimited['result'] - 1):.0e}" for run in runs)


def table(curves: list[Curve]) -> str:
    def row(curve: Curve) -> list[str]:
        times = [curve.time("warm capped", share) for share in SHARES]
        floors = [f"{curve.floor(share):.2f}" for share in SHARES]
        peer = curve.save_on_cpu()
        return [
            curve.job,
            f"{curve.base:.2f}",
            summary.number(curve.time("warm on")),
            *(f"{summary.number(t, 2)} ({floor})" for t, floor in zip(times, floors, strict=True)),
            f"{peer[1]:.2f} at {peer[0]:.0%}" if peer else "-",
            curve.difference(),
        ]

    first = curves[0].unlimited
    title = f"{first['card']}, link {first['link'] / 1e9:.0f} GB/s. Floors are in brackets."
    shares = [f"{share:.0%}" for share in SHARES]
    header = ["Workload", "Off, s", "No cap", *shares, "save_on_cpu", "Result differs by"]
    idle = [time for curve in curves if (time := curve.time("warm on"))] or [float("nan")]
    mean = f"Geometric mean with no cap: {geometric_mean(idle):.3f}"
    return f"{summary.table(title, header, map(row, curves))}\n{mean}"


def draw(curves: list[Curve], path: Path) -> None:
    figure, grid = summary.pyplot().subplots(2, 4, figsize=(9, 4.6), layout="constrained")
    for curve, axes in zip(curves, grid.flat, strict=False):
        percents = [100, *(100 * share for share in SHARES)]
        times = [curve.time("warm on"), *(curve.time("warm capped", share) for share in SHARES)]
        axes.plot(percents, times, "o-", color="#ee6677", label="vramp run --spill")
        floors = [1, *map(curve.floor, SHARES)]
        axes.plot(percents, floors, "--", color="#999999", label="the link's floor")
        if peer := curve.save_on_cpu():
            axes.plot(100 * peer[0], peer[1], "s", color="#4477aa", label="save_on_cpu")
        axes.set(title=curve.job, ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.invert_xaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("GPU memory, % of live", fontsize=9)
    figure.supylabel("Warm time, as a multiple of unlimited", fontsize=9)
    legend = grid.flat[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="*", choices=summary.LIVE_MIB, default=summary.LIVE_MIB)
    parser.add_argument("--shares", nargs="*", type=float, choices=SHARES, default=SHARES)
    parser.add_argument("--rounds", type=int, default=3, help="warm passes with no cap")
    parser.add_argument(
        "--peers", action=argparse.BooleanOptionalAction, default=True, help="save_on_cpu"
    )
    parser.add_argument("--results", type=Path, default=Path("build/spill.jsonl"))
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(options.work)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with options.results.open("a") as results:
        for run in measure(options) if options.jobs else ():
            print(json.dumps(run), file=results, flush=True)
            outcome = run.get("seconds", run.get("error"))
            print(run["job"], run["kind"], run.get("share", ""), outcome, file=sys.stderr)
    runs = [json.loads(line) for line in options.results.read_text().splitlines()]
    measured = {run["job"] for run in runs if run["kind"] == "warm off"}
    curves = [Curve(job, runs) for job in summary.LIVE_MIB if job in measured]
    print(table(curves))
    if options.chart:
        draw(curves, options.chart)


if __name__ == "__main__":
    main()
