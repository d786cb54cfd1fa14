"""Times what `--record` adds to an allocation and its free, beside PyTorch's own history."""

import os
import subprocess
import sys
import tempfile
import time

import summary
import torch

DEPTH = 40
CALLS = 20_000


def nanoseconds(depth: int) -> float:
    if depth:
        return nanoseconds(depth - 1)
    began = time.perf_counter()
    for _ in range(CALLS):
        torch.empty(1024, device="cuda")
    return (time.perf_counter() - began) / CALLS * 1e9


def serve(history: bool) -> None:
    if history:
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=CALLS)
    nanoseconds(DEPTH)
    print(flush=True)
    for _ in sys.stdin:
        print(nanoseconds(DEPTH), flush=True)


def ask(server: "subprocess.Popen[str]") -> float:
    assert server.stdout
    print(file=server.stdin, flush=True)
    return float(server.stdout.readline())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "vramp": {"VRAMP_ENABLE": "1"},
            "vramp, recording": {"VRAMP_RECORD": folder},
            "PyTorch": {},
            "PyTorch, with history": {},
        }
        servers = {
            name: subprocess.Popen(
                [sys.executable, __file__, name],
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for name, variables in settings.items()
        }
        for server in servers.values():
            assert server.stdout
            server.stdout.readline()
        rounds = [[ask(server) for server in servers.values()] for _ in range(7)]
        for server in servers.values():
            server.communicate()
    print(f"torch.empty and its free, {DEPTH} Python frames deep, in ns:")
    for name, times in zip(servers, zip(*rounds, strict=True), strict=True):
        print(f"  {name:<24}{summary.spread(list(times), 0)}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        serve(history="history" in sys.argv[1])
    else:
        main()
