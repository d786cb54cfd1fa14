"""A GPU memory manager for PyTorch. Importing it does nothing, and does not import torch."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from vramp._report import Report

__all__ = ["install", "load_into", "release", "report", "step"]

_ENABLE = "VRAMP_ENABLE"
_RECORD = "VRAMP_RECORD"
_SPILL = "VRAMP_SPILL"
_SPILL_CHECKED = "VRAMP_SPILL_CHECKED"
_TRIAL_WORKSPACE = "VRAMP_TRIAL_WORKSPACE"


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
        spill: How much host memory to borrow when a GPU is full, such as "32G".
        trial_workspace: The most workspace that `cudnn.benchmark` may try, such as "2G" or "all".
        record: A folder in which each process records its allocations, for `vramp explain`.

    Raises:
        RuntimeError: CUDA has already started on another allocator, or a reservation, a limit or
            the memory to spill to can't be had.
        ValueError: A size is malformed.
        OSError: `record` can't be written.
    """
    from vramp import _activation, _recording, _terms

    options = {"reserve": reserve, "limit": limit, "gpus": gpus, "wait": wait}
    required = bool(reserve or limit) or _has_terms()
    installed = _activation.activate(required=required)
    if required:
        _terms.request({name: str(value) for name, value in options.items() if value is not None})
    os.environ[_ENABLE] = "1" if installed else "0"
    if installed:
        _apply(spill, trial_workspace)
    if installed and (folder := record or os.environ.get(_RECORD)):
        os.environ[_RECORD] = str(_recording.start(folder))
    return installed


def release() -> None:
    """Give all idle GPU memory back to the card, and end the reservation. `install` renews it."""
    from vramp import _terms

    _terms.release()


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
    """Mark the end of a step, in a loop that has no optimizer.

    Recordings count it. Under `spill`, long-lived tensors move from the host to the card here.
    """
    from vramp import _native

    _native.end_step("manual")
    if _native.has_stranded():
        from vramp import _spill

        _spill.safe_point()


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


def _apply(spill: str | None = None, trial_workspace: str | None = None) -> None:
    """Take these settings, or else the environment's, and pass them on to child processes."""
    from vramp import _native

    if size := trial_workspace or os.environ.get(_TRIAL_WORKSPACE):
        _native.bound_trials(size)
        os.environ[_TRIAL_WORKSPACE] = size
    if size := spill or os.environ.get(_SPILL):
        from vramp import _spill

        if size != os.environ.get(_SPILL):
            os.environ.pop(_SPILL_CHECKED, None)
        _spill.start(size)
        os.environ.update({_SPILL: size, _SPILL_CHECKED: "1"})


def _has_terms() -> bool:
    return any(os.environ.get(f"VRAMP_{name}") for name in ("RESERVE", "LIMIT", "BROKER"))


def _autoload() -> None:
    """Run by PyTorch at the end of `import torch`, in every program of the environment."""
    folder = os.environ.get(_RECORD)
    is_set = folder or _has_terms() or any(map(os.environ.get, (_SPILL, _TRIAL_WORKSPACE)))
    if os.environ.get(_ENABLE, "1" if is_set else "0") != "1":
        return
    from vramp import _activation, _native, _recording, _terms

    if not _activation.activate_or_decline(required=_has_terms()):
        # Children would only repeat the attempt, perhaps a slow compilation, and the message.
        os.environ[_ENABLE] = "0"
        return
    if _has_terms():
        _terms.attach()
    _apply()
    if folder:
        try:
            os.environ[_RECORD] = str(_recording.start(folder))
        except OSError as error:
            _native.print_once(f"can't record in {folder!r}: {error}. The job goes on.")
