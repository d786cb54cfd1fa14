"""A GPU memory manager for PyTorch. Importing it does nothing, and does not import torch."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from vramp._report import Report

__all__ = ["install", "load_into", "release", "report", "step"]


def install(
    *,
    reserve: str | None = None,
    limit: str | None = None,
    gpus: int | None = None,
    wait: str | None = None,
    spill: str | None = None,
    trial_workspace: str | None = None,
    record: str | os.PathLike[str] | None = None,
) -> bool:
    """Make vramp PyTorch's CUDA allocator, here and in the processes that this one starts.

    Call it before the first use of CUDA. Calling it again is harmless. Returns False, after one
    line on standard error that says why, if the program has to run on PyTorch's own allocator.

    Args:
        reserve: Memory to hold until the program ends, such as "20G". A later call resizes it.
        limit: A cap on the program's whole use of each GPU.
        gpus: How many GPUs to reserve on.
        wait: How long to wait for room, such as "30m". Ctrl-C interrupts the wait.
        spill: How much host memory to borrow when a GPU is full: "32G", "50%" or "auto". It may be
            set or changed after the GPU is in use, if vramp was installed before that.
        trial_workspace: The most workspace that `cudnn.benchmark` may try, such as "2G" or "all".
        record: A folder in which each process records its allocations, for `vramp explain`.

    Raises:
        RuntimeError: CUDA has already started on another allocator, or a reservation, a limit or
            the memory to spill to can't be had.
        ValueError: A size is malformed.
        OSError: `record` can't be written.
    """
    from vramp import _activation

    quota = {"reserve": reserve, "limit": limit, "gpus": gpus, "wait": wait}
    others = {"spill": spill, "trial_workspace": trial_workspace, "record": record}
    return _activation.install(quota, others)


def release() -> None:
    """Give all idle GPU memory back to the card, and end the reservation. `install` renews it."""
    from vramp import _quota

    _quota.release()


def report(device: int | None = None) -> Report:
    """Say where a GPU's memory is now, and what would free the most. Print it, or use `to_dict()`.

    Args:
        device: The GPU's index. The default is the current one.

    Raises:
        RuntimeError: vramp is not managing that GPU, or the program has not used it yet.
    """
    from vramp import _report

    return _report.build(device)


def step() -> None:
    """Mark the end of a step for a recording, in a loop that has no optimizer."""
    from vramp import _native

    _native.end_step("manual")


def load_into(
    path: str | os.PathLike[str],
    model: torch.nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    model_key: str | None = None,
    optimizer_key: str | None = None,
) -> dict[str, Any]:
    """Restore a checkpoint into the tensors that exist, with no second copy on the GPU.

    Returns the checkpoint's other entries, such as the epoch, with their tensors on the CPU.

    Args:
        path: A `torch.save` file, a safetensors file, or a Hugging Face folder or index.
        model: The module to restore.
        optimizer: The optimizer to restore. Its state is created if it has none yet.
        model_key: The entry that holds the model, where the checkpoint has several.
        optimizer_key: Likewise for the optimizer.

    Raises:
        ValueError: The checkpoint is damaged, unsafe or does not fit. Nothing has changed.
        OSError: A file can't be opened. Nothing has changed.
        RuntimeError: Copying failed partway, so the tensors may be partly restored.
    """
    from vramp import _checkpoint

    return _checkpoint.load_into(path, model, optimizer, model_key, optimizer_key)


def _autoload() -> None:
    """Run by PyTorch at the end of `import torch`, in every program of the environment."""
    if any(name.startswith("VRAMP_") for name in os.environ):
        from vramp import _activation

        _activation.autoload()
