"""Times `vramp explain` on a 1 GB snapshot, beside Python's unpickling, and on 1 GB logs.

The files are made up, in a temporary folder. It needs no GPU, and about 12 GB of RAM for Python.
"""

import argparse
import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
from multiprocessing import Process
from pathlib import Path
from typing import Any

VRAMP = [sys.executable, "-m", "vramp"]
ERROR = (
    "[rank{}]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a "
    "total capacity of 79.11 GiB of which 1.20 GiB is free. Of the allocated memory 76.00 GiB is "
    "allocated by PyTorch, and 321.37 MiB is reserved by PyTorch but unallocated.\n"
)


def write_snapshot(path: Path, size: int, depth: int) -> None:
    """Shaped like PyTorch's: frames are shared objects, and every event has a list of its own."""
    random.seed(0)
    frames = [
        {"name": f"f{n}", "filename": f"model/part{n % 40}.py", "line": n + 1} for n in range(3000)
    ]
    stacks = [frames[:5] + random.choices(frames, k=depth) if depth else [] for _ in range(1500)]
    sizes = [512 * random.randint(1, 40_000) for _ in stacks]

    def step(number: int) -> list[dict[str, Any]]:
        order = [("alloc", n) for n in range(len(stacks))]
        order += [
            (a, n)
            for n in reversed(range(len(stacks)))
            for a in ("free_requested", "free_completed")
        ]
        return [
            {
                "action": action,
                "addr": (1 << 46) + (n << 25),
                "size": sizes[n],
                "stream": 0,
                "time_us": (1 << 50) + number,
                "frames": stacks[n][::-1],
            }
            for action, n in order
        ]

    step_size = len(pickle.dumps(step(0) + step(1))) - len(pickle.dumps(step(0)))
    trace = [event for number in range(size // step_size + 1) for event in step(number)]
    with path.open("wb") as file:
        pickle.dump({"segments": [], "device_traces": [trace]}, file)


def write_log(path: Path, size: int, errors_in_1000: int) -> None:
    random.seed(0)
    lines = [
        ERROR.format(n % 8)
        if n % 1000 < errors_in_1000
        else f"2026-01-01 12:00:{n % 60:02} [rank {n % 8}] step {n} | loss {random.random():.4f} "
        f"| memory allocated 61.2 GiB | \x1b[32m{random.randint(1, 9999)} tokens/s\x1b[0m\n"
        for n in range(10_000)
    ]
    chunk = "".join(lines).encode()
    with path.open("wb") as file:
        for _ in range(size // len(chunk) + 1):
            file.write(chunk)


def measure(label: str, *command: str | Path) -> None:
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    outcome = f"{time.perf_counter() - began:6.2f} s {usage.ru_maxrss / 1e3:7.0f} MB"
    print(f"  {label:<16}{outcome if status == 0 else 'failed'}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=10**9, help="of each file, in bytes")
    parser.add_argument("--html", type=Path, help="keep the snapshot's page here")
    options = parser.parse_args()
    # It leaves at once, since tearing down the objects would take as long again.
    unpickle = "import os, pickle, sys; kept = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"
    with tempfile.TemporaryDirectory() as folder:
        path, page = Path(folder, "input"), options.html or Path(folder, "page.html")
        for title, write, detail in [
            ("Snapshot without stacks", write_snapshot, 0),
            ("Snapshot with stacks of 45 frames", write_snapshot, 40),
            ("Log with an error in every 1,000 lines", write_log, 1),
            ("Log of nothing but errors", write_log, 1000),
        ]:
            # In a process of its own, because a child's peak memory starts from its parent's.
            writer = Process(target=write, args=(path, options.size, detail))
            writer.start()
            writer.join()
            print(f"{title}, {path.stat().st_size / 1e6:.0f} MB")
            if write is write_snapshot:
                measure("pickle.load", sys.executable, "-c", unpickle, path)
                measure("vramp explain", *VRAMP, "explain", path, "--html", page)
            else:
                measure("vramp explain", *VRAMP, "explain", path)


if __name__ == "__main__":
    main()
