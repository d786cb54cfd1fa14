"""Runs several workloads at once on one card, all under one allocator, and then under the next.

They take some 55 GiB together under the default allocator, so nothing else may be using the card.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import compare
import summary
import turns

JOBS = ("resnet50", "generate", "detection", "moe", "gnn")
# Under `async`, cuDNN's autotuning takes the whole card, and the other jobs would die of that.
# `capped` shows what it would cost to stay within 1.01 of live.
ALLOCATORS = ("default", "expandable", "vramp", "capped")


def together(jobs: list[str], allocator: str) -> list[dict[str, Any]]:
    workers = [compare.start(compare.workload(job, allocator)) for job in jobs]
    for worker in workers:
        worker.wait_until_ready()
    with ThreadPoolExecutor(len(workers)) as threads:
        runs = list(threads.map(turns.Worker.ask, workers))
    for worker in workers:
        worker.close()
    print(allocator, *map(json.dumps, runs), sep="\n", file=sys.stderr)
    return runs


def cell(job: str, run: dict[str, Any]) -> str:
    if "warm_s" not in run:
        return "fails"
    held = run["peak_reserved"] / (summary.LIVE_MIB[job] << 20)
    return f"{held:.3f} in {run['cold_s'] + run['warm_s']:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=summary.LIVE_MIB, default=list(JOBS))
    jobs = parser.parse_args().jobs
    compare.warm_up(jobs)
    columns = [map(cell, jobs, together(jobs, allocator)) for allocator in ALLOCATORS]
    title = "Peak held memory as a multiple of live, and the time of both passes:"
    print(summary.table(title, ["Workload", *ALLOCATORS], zip(jobs, *columns, strict=True)))


if __name__ == "__main__":
    main()
