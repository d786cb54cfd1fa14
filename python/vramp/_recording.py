"""Starting a recording, and telling it where the program's steps end."""

import functools
import multiprocessing.util
import weakref
from pathlib import Path

from vramp import _native, _patches


def start(folder: Path) -> None:
    """A process has one recording, so a second call only tells its children of the folder."""
    _native.start_recording(folder)
    _watch_steps()


@functools.cache
def _watch_steps() -> None:
    _watch_optimizers()
    _patches.end_steps_at_batches()
    # Such a child ends with `os._exit`, which skips `atexit`.
    multiprocessing.util.register_after_fork(_native, _finish_with_this_process)


def _finish_with_this_process(_: object) -> None:
    multiprocessing.util.Finalize(None, _native.finish_recording, exitpriority=0)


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
