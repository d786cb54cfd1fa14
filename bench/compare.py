"""Measures vramp beside PyTorch's three allocators, on one otherwise idle GPU.

Every run is a fresh process. Runs of one job are adjacent, in an order that changes each round.
Results are appended to a file as they come, so an interrupted benchmark loses nothing, and rounds
may be added later. `summary.py` prints the tables again from that file.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import summary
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


def environment(allocator: str) -> dict[str, str]:
    ours = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "VRAMP_ENABLE")
    inherited = {name: value for name, value in os.environ.items() if name not in ours}
    # Libraries that look for a GPU while they are imported must not start CUDA before the fork.
    return inherited | SETTINGS[allocator] | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class Server:
    def __init__(self, allocator: str) -> None:
        self.backend = BACKENDS.get(allocator, "native")
        self.process = subprocess.Popen(
            [sys.executable, str(HERE / "server.py")],
            env=environment(allocator),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def read(self) -> dict[str, Any]:
        assert self.process.stdout
        return dict(json.loads(self.process.stdout.readline()))

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        print(json.dumps(request), file=self.process.stdin, flush=True)
        answer = self.read()
        if answer.get("backend", self.backend) != self.backend:
            sys.exit(f"expected the allocator {self.backend}, but {answer['backend']} ran")
        return answer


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
    install = subprocess.check_output([sys.executable, "-c", script], env=environment("default"))
    return {"seconds": launcher + float(install)}


def measure(jobs: list[str], names: list[str], rounds: int) -> Iterator[dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        servers = {allocator: Server(allocator) for allocator in {CONTESTANTS[n] for n in names}}
        churn = Path(stack.enter_context(tempfile.TemporaryDirectory()), "churn.so")
        torch = _activation.installed_torch()
        subprocess.run(_shim.compile_command(torch, HERE / "churn.cpp", churn), check=True)
        for server in servers.values():
            stack.enter_context(server.process)
            server.read()
        for job in jobs * rounds:
            if job == "start-up":
                yield {"job": job, "allocator": "vramp"} | time_start_up()
                continue
            for name in random.sample(names, len(names)):
                request: dict[str, Any]
                if job in summary.LIVE_MIB:
                    cap = int(1.01 * summary.LIVE_MIB[job] * 2**20)
                    request = {"name": job, "limit": cap if name == "capped" else None}
                elif name in SETTINGS:
                    request = {"library": str(churn)} | summary.CHURNS[job]
                else:
                    continue
                yield {"job": job, "allocator": name} | servers[CONTESTANTS[name]].ask(request)


def main() -> None:
    jobs = [*summary.LIVE_MIB, *summary.CHURNS, "start-up"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--allocators", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--results", type=Path, default=Path("build/results.jsonl"))
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with options.results.open("a") as results:
        for result in measure(options.jobs, options.allocators, options.rounds):
            print(json.dumps(result), file=results, flush=True)
            print(result["job"], result["allocator"], result.get("error", ""), file=sys.stderr)
    print(summary.tables(summary.Results(options.results)))


if __name__ == "__main__":
    main()
