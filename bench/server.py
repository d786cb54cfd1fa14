"""Runs measurements for `compare.py`, under whichever allocator it was started with.

Imports take longer than most runs, so they happen once, and each run is a fork that starts CUDA
afresh. A request is a line of JSON on standard input, and its answer a line on standard output.
"""

import ctypes
import importlib
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import pynvml
import torch
import workloads

LIBRARIES = (
    "peft",
    "torch_geometric.nn.models",
    "torchvision",
    "transformers.models.llama.modeling_llama",
    "transformers.models.mixtral.modeling_mixtral",
)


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


def run_churn(library: str, least: int, most: int, threads: int) -> dict[str, Any]:
    torch.empty(1, device="cuda")
    churn = ctypes.CDLL(library).churn
    churn.restype = ctypes.c_double
    return {"ns": churn(ctypes.c_size_t(least), ctypes.c_size_t(most), 512, threads, 400_000)}


def measure(request: dict[str, Any]) -> dict[str, Any]:
    report = run_churn(**request) if "library" in request else run_workload(**request)
    return report | {
        "backend": torch.cuda.get_allocator_backend(),
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
    }


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the libraries print must stay out of the answers.
    for library in LIBRARIES:
        importlib.import_module(library)
    print("{}", file=answers, flush=True)
    for line in sys.stdin:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            try:
                answer = child.submit(measure, json.loads(line)).result()
            except RuntimeError as error:
                answer = {"error": str(error)}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
