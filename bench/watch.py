"""Measures the share of a core that `vramp run` spends on watching, for jobs of several sizes."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

VRAMP = [sys.executable, "-m", "vramp"]
JOB = """
import sys, time, torch
held = b"x" * (int(sys.argv[1]) << 20)
class Zeros(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.zeros(1000)
loader = torch.utils.data.DataLoader(Zeros(), num_workers=int(sys.argv[2]))
began = time.monotonic()
for _ in loader:
    time.sleep(0.05)
    if time.monotonic() > began + float(sys.argv[3]):
        print(flush=True)
        sys.stdin.read()
        break
"""


def watching_seconds(launcher: int) -> float:
    """The time that the monitor's thread and the sentinels have run, in the kernel too."""
    children = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
    tasks = [*Path(f"/proc/{launcher}/task").iterdir(), *(Path("/proc", pid) for pid in children)]
    names = ("vramp-watch\n", "signal-sentinel\n")
    tasks = [task for task in tasks if (task / "comm").read_text() in names]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def share(mebibytes: int, workers: int, seconds: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        job = [sys.executable, "-c", JOB, str(mebibytes), str(workers), str(seconds)]
        began = time.monotonic()
        with subprocess.Popen(
            [*VRAMP, "run", "--record", folder, *job],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as launcher:
            assert launcher.stdout
            launcher.stdout.readline()
            return watching_seconds(launcher.pid) / (time.monotonic() - began)


def milliseconds(*command: str) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    return (time.perf_counter() - began) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="how long each job loads data")
    parser.add_argument("--mebibytes", type=int, default=1024, help="the larger jobs' dataset")
    options = parser.parse_args()
    added = [milliseconds(*VRAMP, "run", "true") - milliseconds("true") for _ in range(21)]
    print(f"Starting and exiting add {median(added):.0f} ms.")
    print("dataset, MiB  workers  of a core")
    for mebibytes, workers in [(0, 0), (options.mebibytes, 4), (options.mebibytes, 32)]:
        print(f"{mebibytes:12}  {workers:7}  {share(mebibytes, workers, options.seconds):9.2%}")


if __name__ == "__main__":
    main()
