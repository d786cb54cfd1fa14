"""The least memory in which each workload's trace replays through the real allocator."""

import bisect
import csv
import gzip
from collections import defaultdict
from pathlib import Path

import summary
import torch

# Multiples of live memory.
LADDER = (1.0025, 1.005, 1.0075, 1.01, 1.02, 1.04, 1.06, 1.1, 1.15, 1.25, 1.5)


def fits(rows: list[list[str]], cap: float) -> bool:
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    streams = defaultdict[str, torch.cuda.Stream](torch.cuda.Stream)
    live = {}
    try:
        for op, block, size, stream in rows:
            if op == "alloc":
                handle = streams[stream].cuda_stream
                live[block] = torch._C._cuda_cudaCachingAllocator_raw_alloc(int(size), handle)
            elif op == "free":
                torch._C._cuda_cudaCachingAllocator_raw_delete(live.pop(block))
    except torch.OutOfMemoryError:
        return False
    finally:
        for address in live.values():
            torch._C._cuda_cudaCachingAllocator_raw_delete(address)
        torch.cuda.empty_cache()
    return True


def least(job: str) -> float | None:
    """The lowest rung of the ladder that fits, found by bisection."""
    with gzip.open(Path(__file__).parent / "traces" / f"{job}.csv.gz", "rt") as trace:
        rows = list(csv.reader(trace))[1:]
    live = summary.LIVE_MIB[job] << 20
    rung = bisect.bisect_left(LADDER, True, key=lambda multiple: fits(rows, multiple * live))
    return LADDER[rung] if rung < len(LADDER) else None
