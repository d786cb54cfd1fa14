"""What a reservation costs, and how often a neighbour wins the memory that is let go for a context.

It fills the card, so nothing else may be using that.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import turns

RUN = [sys.executable, "-m", "vramp", "run"]
PIPES: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

JOB = """
import torch
print(flush=True); input()
x = torch.ones(1024, 1024, device="cuda")
print(int((x @ x)[0, 0]))
"""
NEIGHBOUR = """
import ctypes, sys, time
cuda, address, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64(), ctypes.c_void_p()
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
def take_all():
    for size in (1 << 30, 1 << 25, 1 << 21):
        while cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0:
            pass
take_all()
print(flush=True)
while True:
    time.sleep(float(sys.argv[1]))
    take_all()
"""


def hear(process: subprocess.Popen[str]) -> None:
    if not (process.stdout and process.stdout.readline()):
        sys.exit("a process could not start")


def seconds_to_hold(size: str) -> float:
    """From the launcher's start to the command's."""
    began = time.time()
    return float(subprocess.check_output([*RUN, "--reserve", size, "date", "+%s.%N"])) - began


def passes(size: str, rounds: int) -> dict[str, dict[str, float]]:
    request = [
        str(Path(__file__).with_name("worker.py")),
        json.dumps({"name": "gnn", "limit": None}),
    ]
    launchers = {"unreserved": RUN[1:], "reserved": [*RUN[1:], "--reserve", size]}
    workers = [
        (name, turns.Worker([*launcher, sys.executable, *request], {}))
        for _ in range(rounds)
        for name, launcher in launchers.items()
    ]
    for _, worker in workers:
        worker.wait_until_ready()
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in launchers}
    for name, worker in workers:
        runs[name].append(worker.ask())
        worker.close()
    keys = ("cold_s", "warm_s", "peak_reserved")
    return {name: {k: median(run[k] for run in some) for k in keys} for name, some in runs.items()}


def contexts_lost(pause: float, count: int) -> int:
    """Of `count` reserved jobs that start CUDA, one at a time, beside a neighbour that polls."""
    command = [*RUN, "--reserve", "2G", sys.executable, "-c", JOB]
    jobs = [subprocess.Popen(command, stderr=subprocess.PIPE, **PIPES) for _ in range(count)]
    for job in jobs:
        hear(job)
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR, str(pause)], **PIPES) as neighbour:
        hear(neighbour)
        outcomes = []
        for job in jobs:
            outcomes.append(job.communicate("\n"))
            # The neighbour must first take what that job has left behind.
            time.sleep(pause + 0.1)
        neighbour.kill()
    failures = [errors for output, errors in outcomes if output != "1024\n"]
    for cause in {line for errors in failures for line in errors.splitlines() if "Error" in line}:
        print(cause[:200], file=sys.stderr)
    return len(failures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=8, help="for each of the neighbour's paces")
    options = parser.parse_args()
    holding = median(seconds_to_hold("60G") for _ in range(options.rounds))
    print(f"Holding 60 GiB takes {holding:.2f} s.", flush=True)
    print("gnn:", passes("8G", options.rounds), flush=True)
    for pause in (0, 1):
        lost = contexts_lost(pause, options.jobs)
        print(
            f"A neighbour that pauses for {pause} s stops {lost} of {options.jobs} jobs.",
            flush=True,
        )


if __name__ == "__main__":
    main()
