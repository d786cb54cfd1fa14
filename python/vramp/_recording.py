"""Starting a recording, and telling it where the program's steps end."""

import functools
import weakref
from pathlib import Path
from typing import Any

from vramp import _native


def start(folder: Path) -> None:
    """A process has one recording, so a second call only tells its children of the folder."""
    _native.start_recording(folder)
    _watch_steps()


@functools.cache
def _watch_steps() -> None:
    _watch_optimizers()
    _watch_loaders()


def _watch_optimizers() -> None:
    """A program may step several optimizers in each of its steps, so only the first counts."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    leader: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not leader:
            leader.add(optimizer)
        if optimizer in leader:
            _native.end_step("optimizer")

    register_optimizer_step_post_hook(after_step)


def _watch_loaders() -> None:
    """Asking for a batch ends the step of the one before. DataLoader has no hook for that."""
    from torch.utils.data.dataloader import _BaseDataLoaderIter as Batches

    next_batch = Batches.__next__

    @functools.wraps(next_batch)
    def after_step(batches: Any) -> Any:
        if batches._num_yielded:
            _native.end_step("loader")
        return next_batch(batches)

    Batches.__next__ = after_step  # type: ignore[method-assign, assignment]
