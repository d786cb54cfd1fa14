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

import torch

from vramp import _native, _patches

_limit: str | None = None


def request(options: dict[str, str]) -> None:
    """Obtain the memory now, waiting if need be. The options are `vramp run`'s."""
    global _limit
    if not _native.settings().has_broker:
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
    """Take up the quota when CUDA starts. Ray, for one, chooses the GPU only after the import."""
    torch.cuda._lazy_call(_before_the_context)
    _patches.count_the_quota()


def release() -> None:
    torch.cuda.empty_cache()
    if _native.settings().has_broker:
        for gpu in _reserved_gpus():
            _native.resize(gpu, "0B", 0)


def _reserved_gpus() -> list[int]:
    only = _native.settings().only_gpu
    return list(range(torch.cuda.device_count())) if only is None else [only]


def _own_gpu() -> int:
    """The best guess at where this process will open its context."""
    gpus = _reserved_gpus()
    return gpus[int(os.environ.get("LOCAL_RANK", 0)) % len(gpus)]


def _before_the_context() -> None:
    if not _native.settings().has_broker:
        _start_holder({})
    # Otherwise `set_device`, or the first allocation, shows which GPU it is.
    if len(_reserved_gpus()) == 1 or "LOCAL_RANK" in os.environ:
        _native.quota_status(_own_gpu())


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
    _native.note_broker(answer["broker"], only)
    os.environ.update([*answer["variables"], *_native.settings().variables])
