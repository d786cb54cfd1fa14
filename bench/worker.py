"""Makes one measurement for `compare.py`, under whichever allocator it was started with.

Its argument is the request, as JSON.
"""

import ctypes
import json
import sys
from typing import Any

import pynvml
import summary
import torch
import turns
import workloads
from least import least as least_memory


def used_on_card() -> int:
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties().uuid}")
    return int(pynvml.nvmlDeviceGetMemoryInfo(card).used)


def run_workload(name: str, limit: int | None) -> dict[str, Any]:
    report = workloads.run(name, limit=limit)
    stats = torch.cuda.memory_stats()
    # What NVML counts and the allocator doesn't: the context, libraries, and any hidden cost.
    report["beyond_reserved"] = used_on_card() - stats["reserved_bytes.all.current"]
    report["remaps"] = stats["num_device_alloc"] - stats["segment.all.allocated"]
    return report


def run_churn(library: str, least: int, most: int, threads: int, live: int) -> dict[str, Any]:
    torch.empty(1, device="cuda")
    churn = ctypes.CDLL(library).churn
    churn.restype = ctypes.c_double
    return {
        "ns": churn(
            ctypes.c_size_t(least), ctypes.c_size_t(most), live, threads, 400_000 // min(threads, 4)
        )
    }


def measure(request: dict[str, Any]) -> dict[str, Any]:
    if "library" in request:
        report = run_churn(**request)
    elif "name" in request:
        report = run_workload(**request)
    else:
        report = {job: multiple for job in summary.LIVE_MIB if (multiple := least_memory(job))}
    return report | {
        "backend": torch.cuda.get_allocator_backend(),
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
    }


def main() -> None:
    request = json.loads(sys.argv[1])
    if "name" in request:
        workloads.import_libraries(request["name"])
    turns.serve(lambda: measure(request))


if __name__ == "__main__":
    main()
