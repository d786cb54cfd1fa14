"""A GPU memory manager for PyTorch. Importing it does nothing, and does not import torch."""

import os

__all__ = ["install"]

_ENABLE = "VRAMP_ENABLE"


def install() -> bool:
    """Make vramp PyTorch's CUDA allocator, here and in the processes that this one starts.

    Call it before the first use of CUDA. Calling it again is harmless. Returns False, after one
    line on standard error that says why, if the program has to run on PyTorch's own allocator.

    Raises:
        RuntimeError: CUDA has already started on another allocator.
    """
    from vramp import _activation

    installed = _activation.activate(explain_if_unused=True)
    os.environ[_ENABLE] = "1" if installed else "0"
    return installed


def _autoload() -> None:
    """Run by PyTorch at the end of `import torch`, in every program of the environment."""
    if os.environ.get(_ENABLE) != "1":
        return
    from vramp import _activation

    if not _activation.activate_or_decline():
        # Children would only repeat the attempt, perhaps a slow compilation, and the message.
        os.environ[_ENABLE] = "0"
