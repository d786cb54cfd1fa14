"""Advice for a `torch.load` that runs out of GPU memory."""

import functools
from collections.abc import Callable
from typing import Any

_ADVICE = (
    "This happened inside torch.load, which puts the whole checkpoint on the GPU: a second copy, "
    'if the model is there already. Pass map_location="cpu" to torch.load, or restore in place '
    "with vramp.load_into(path, model=..., optimizer=...)."
)

_installed = False


def install() -> None:
    """Add the advice to such errors from now on. It may be called during `import torch`."""
    global _installed
    if _installed:
        return
    _installed = True
    import torch

    # `torch.load` looks this up for each storage, however the program imported `load` itself.
    restore: Callable[..., Any] = torch.serialization.default_restore_location

    @functools.wraps(restore)
    def restore_or_advise(*arguments: Any, **options: Any) -> Any:
        try:
            return restore(*arguments, **options)
        except torch.OutOfMemoryError as error:
            # Batch-size finders match the type, a single argument and the opening sentences.
            error.args = (f"{error}\n{_ADVICE}",)
            raise

    torch.serialization.default_restore_location = restore_or_advise
