"""Measures vramp beside PyTorch's three allocators, on one otherwise idle GPU.

Every run is a fresh process. Runs of one job are adjacent, in an order that changes each round.
Results are appended to a file as they come, so an interrupted benchmark loses nothing, and rounds
may be added later. `summary.py` prints the tables again from that file.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import summary
import turns
from vramp import _activation, _shim

HERE = Path(__file__).parent
SETTINGS = {
    "default": {},
    "expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "async": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    "vramp": {"VRAMP_ENABLE": "1"},
}
BACKENDS = {"async": "cudaMallocAsync", "vramp": "vramp"}
# `control` repeats the default, to show the noise. `capped` is vramp within 1.01 of live memory.
CONTESTANTS = {name: name for name in SETTINGS} | {"control": "default", "capped": "vramp"}


class Run(NamedTuple):
    job: str
    contestant: str
    request: dict[str, Any]


def time_start_up() -> dict[str, Any]:
    """The launcher's own time, and that of installing the cached shim in a process."""
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "vramp", "run", "true"], stderr=subprocess.DEVNULL, check=True
    )
    launcher = time.perf_counter() - began
    script = (
        "import time, torch; began = time.perf_counter(); import vramp; assert vramp.install();"
        "print(time.perf_counter() - began, flush=True); import os; os._exit(0)"
    )
    install = subprocess.check_output([sys.executable, "-c", script], env=turns.environment({}))
    return {"seconds": launcher + float(install)}


def workload(job: str, contestant: str) -> Run:
    cap = int(1.01 * summary.LIVE_MIB[job] * 2**20)
    return Run(job, contestant, {"name": job, "limit": cap if contestant == "capped" else None})


def start(run: Run) -> turns.Worker:
    arguments = [str(HERE / "worker.py"), json.dumps(run.request)]
    return turns.Worker(arguments, SETTINGS[CONTESTANTS[run.contestant]])


def plan(jobs: list[str], contestants: list[str], churn: Path) -> Iterator[Run]:
    for job in jobs:
        for name in random.sample(contestants, len(contestants)):
            if job in summary.LIVE_MIB:
                yield workload(job, name)
            elif job in summary.CHURNS and name in SETTINGS:
                yield Run(job, name, {"library": str(churn)} | summary.CHURNS[job])
            elif job == "least" and name in summary.SQUEEZED:
                yield Run(job, name, {})


def take_turns(runs: list[Run]) -> Iterator[dict[str, Any]]:
    """Imports take longer than most runs, so the processes start together. Then each runs alone."""
    workers = [start(run) for run in runs]
    for worker in workers:
        worker.wait_until_ready()
    for run, worker in zip(runs, workers, strict=True):
        answer = worker.ask()
        worker.close()
        backend = BACKENDS.get(CONTESTANTS[run.contestant], "native")
        if answer.get("backend", backend) != backend:
            sys.exit(f"expected the allocator {backend}, but {answer['backend']} ran")
        yield {"job": run.job, "allocator": run.contestant} | answer


def warm_up(jobs: list[str]) -> None:
    """The first use of a library reads it from disk, and fills the driver's cache of kernels.

    No allocator should pay for that, so a short run of each workload comes first.
    """
    script = [sys.executable, str(HERE / "workloads.py"), "--steps=1"]
    for process in [subprocess.Popen([*script, job], stdout=subprocess.DEVNULL) for job in jobs]:
        process.wait()


def measure(jobs: list[str], contestants: list[str], together: int) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        churn, torch = Path(folder, "churn.so"), _activation.installed_torch()
        with subprocess.Popen(_shim.compile_command(torch, HERE / "churn.cpp", churn)):
            _shim.build(torch)
        warm_up([job for job in summary.LIVE_MIB if job in jobs])
        runs = list(plan(jobs, contestants, churn))
        for first in range(0, len(runs), together):
            yield from take_turns(runs[first : first + together])
    for _ in range(jobs.count("start-up")):
        yield {"job": "start-up", "allocator": "vramp"} | time_start_up()


def main() -> None:
    jobs = [*summary.LIVE_MIB, *summary.CHURNS, "least", "start-up"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--allocators", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--together", type=int, default=16, help="processes to start at once")
    parser.add_argument("--results", type=Path, default=Path("build/results.jsonl"))
    options = parser.parse_args()
    # The least memory does not vary, so it is measured once.
    jobs = options.jobs + [job for job in options.jobs if job != "least"] * (options.rounds - 1)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with options.results.open("a") as results:
        for result in measure(jobs, options.allocators, options.together):
            print(json.dumps(result), file=results, flush=True)
            print(result["job"], result["allocator"], result.get("error", ""), file=sys.stderr)
    print(summary.tables(summary.Results(options.results)))


if __name__ == "__main__":
    main()
