"""A reservation and a limit, from inside the job.

With no launcher above it, the job starts one beside it, which ends when the job does. So there is
one mechanism, and the job itself never starts CUDA early.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from vramp import _native

_BROKER = "VRAMP_BROKER"
# Set when the reservation is on one of several visible GPUs.
_ONLY = "VRAMP_ONLY_GPU"
_limit: str | None = None


def request(options: dict[str, str]) -> None:
    """Obtain the memory now, waiting if need be. The options are `vramp run`'s."""
    global _limit
    if _BROKER not in os.environ:
        if torch.cuda.is_initialized() and torch.cuda.memory_stats().get("segment.all.peak"):
            raise RuntimeError(
                "a first reservation or limit must come before the first use of the GPU"
            )
        _start_holder(options)
        _limit = options.get("limit")
    elif options.get("limit", _limit) != _limit:
        raise RuntimeError("a limit can't be changed once the job has started")
    elif "reserve" in options:
        _resize(options["reserve"])
    attach()


@functools.cache
def attach() -> None:
    """Take up the terms when CUDA starts. Ray, for one, chooses the GPU only after the import."""
    torch.cuda._lazy_call(_before_the_context)
    ask_driver, open_context = torch.cuda.memory.mem_get_info, torch._C._cuda_setDevice

    def set_device(device: int) -> None:
        torch.cuda.init()
        _native.standing(device)
        open_context(device)

    @functools.wraps(ask_driver)
    def mem_get_info(device: Any = None) -> tuple[int, int]:
        torch.cuda.init()
        gpu = torch.cuda._utils._get_device_index(device, optional=True)
        idle, room = _native.standing(gpu) or (0, sys.maxsize)
        free, total = ask_driver(device)
        return idle + min(free, room), total

    torch.cuda.mem_get_info = torch.cuda.memory.mem_get_info = mem_get_info
    torch._C._cuda_setDevice = set_device


def release() -> None:
    torch.cuda.empty_cache()
    if _BROKER in os.environ:
        for gpu in _reserved_gpus():
            _native.resize(gpu, "0B", 0)


def _reserved_gpus() -> list[int]:
    only = os.environ.get(_ONLY)
    return [int(only)] if only else list(range(torch.cuda.device_count()))


def _own_gpu() -> int:
    """The best guess at where this process will open its context."""
    gpus = _reserved_gpus()
    return gpus[int(os.environ.get("LOCAL_RANK", 0)) % len(gpus)]


def _before_the_context() -> None:
    if _BROKER not in os.environ:
        _start_holder({})
    # Otherwise `set_device`, or the first allocation, shows which GPU it is.
    if len(_reserved_gpus()) == 1 or "LOCAL_RANK" in os.environ:
        _native.standing(_own_gpu())


def _resize(size: str) -> None:
    for gpu in _reserved_gpus():
        capacity = torch.cuda.get_device_properties(gpu).total_memory
        if size != "all" and not _native.resize(gpu, size, capacity):
            raise RuntimeError(f"GPU {gpu} has no room to grow the reservation to {size}")


def _start_holder(options: dict[str, str]) -> None:
    script = str(Path(__file__).parent / "_hook" / "vramp_hook.py")
    command = [sys.executable, script, "hold", *(f"--{k}={v}" for k, v in options.items())]
    # Once CUDA has started, the visible devices can't be narrowed.
    only = _own_gpu() if _native.cuda_has_started() else None
    if only is not None:
        command.append(f"--only={only}")
    # In a session of its own, so that interrupting a notebook's cell does not end the reservation.
    holder = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
    )
    assert holder.stdout
    try:
        with holder.stdout:
            answer = json.loads(holder.stdout.readline() or '{"error": "see the message above"}')
        if "error" in answer:
            raise RuntimeError(f"vramp: {answer['error']}")
    except BaseException:
        holder.kill()
        holder.wait()
        raise
    holder.returncode = 0  # It outlives this object on purpose, so there is nothing to warn of.
    os.environ.update(answer["variables"])
    if only is not None:
        os.environ[_ONLY] = str(only)
