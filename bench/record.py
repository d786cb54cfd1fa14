"""Times what `--record` adds to an allocation and its free, beside PyTorch's own history."""

import sys
import tempfile
import time

import summary
import torch
import turns

DEPTH = 40
CALLS = 20_000


def nanoseconds(depth: int) -> float:
    if depth:
        return nanoseconds(depth - 1)
    began = time.perf_counter()
    for _ in range(CALLS):
        torch.empty(1024, device="cuda")
    return (time.perf_counter() - began) / CALLS * 1e9


def work(history: bool) -> None:
    if history:
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=CALLS)
    nanoseconds(DEPTH)
    turns.serve(lambda: {"ns": nanoseconds(DEPTH)})


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "vramp": {"VRAMP_ENABLE": "1"},
            "vramp, recording": {"VRAMP_RECORD": folder},
            "PyTorch": {},
            "PyTorch, with history": {},
        }
        workers = [turns.Worker([__file__, name], settings[name]) for name in settings]
        for worker in workers:
            worker.wait_until_ready()
        rounds = [[worker.ask()["ns"] for worker in workers] for _ in range(7)]
        for worker in workers:
            worker.close()
    print(f"torch.empty and its free, {DEPTH} Python frames deep, in ns:")
    for name, times in zip(settings, zip(*rounds, strict=True), strict=True):
        print(f"  {name:<24}{summary.spread(list(times), 0)}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        work(history="history" in sys.argv[1])
    else:
        main()
