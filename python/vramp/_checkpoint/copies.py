"""Writing saved tensors into live ones."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from vramp import _native
from vramp._checkpoint import layout
from vramp._checkpoint.files import Files

_MIB = 1 << 20
# Each thread gets two pinned buffers of a piece each. Pinning is slow, so the ring is small.
THREADS = 16
PIECE_BYTES = 2 * _MIB
# The host converts this much at a time.
_CONVERSION_BYTES = 16 * _MIB
# A target with gaps needs a temporary on its GPU. Above this, PyTorch reserves 20 MiB for one.
_SCATTER_BYTES = _MIB

_PARTLY = "so the model and the optimizer may be partly restored. Load again before using them."


class Copy(NamedTuple):
    target: torch.Tensor
    source: torch.Tensor


class Plan(NamedTuple):
    """How to restore a model or an optimizer."""

    copies: list[Copy]
    # Restores what the copies don't.
    load_rest: Callable[[], None] = lambda: None
    # False if `load_rest` runs the user's code, which may yet refuse the checkpoint.
    is_checked: bool = True


def mismatch(target: torch.Tensor, source: Any) -> str | None:
    """Why `source` can't be copied into `target`."""
    if not layout.is_plain(source):
        kind = "a meta, sparse, quantized or subclassed tensor" if torch.is_tensor(source) else None
        return f"is saved as {kind or type(source).__name__}"
    if source.shape != target.shape:
        return f"is saved with the shape {list(source.shape)}, but has {list(target.shape)}"
    if not _converts(source.dtype, target.dtype):
        return f"is saved as {source.dtype}, which does not convert to {target.dtype}"
    return None


def run(copies: list[Copy], files: Files) -> None:
    """Make copies that have no `mismatch`. Where targets overlap, the later one wins."""
    copies = [copy for copy in copies if copy.target.numel()]
    targets = [copy.target for copy in copies]
    shared = layout.overlapping(targets)
    paths: dict[str, int] = {}
    orders, conversions = [], []
    for index, copy in enumerate(copies):
        order = layout.memory_order(copy.target)
        target, source = (tensor.detach().permute(order) for tensor in copy)
        place = files.locate(source)
        if place and index not in shared and _have_same_bytes(target, source):
            file = paths.setdefault(place[0], len(paths))
            gpu = target.device.index if target.is_cuda else None
            orders.append((file, place[1], target.nbytes, gpu, target.data_ptr()))
        else:
            conversions.append(Copy(target, source))

    # Work on any stream may still use the targets, or the blocks that new ones were given.
    _synchronize(targets)
    # Autograd must refuse a backward pass that saved the old values.
    torch.autograd.graph.increment_version(targets)
    try:
        _native.read_ranges(list(paths), orders, THREADS, PIECE_BYTES)
        # Unlike no_grad, this mode also lets tensors that were made under it be written.
        with torch.inference_mode():
            for copy in conversions:
                most = _CONVERSION_BYTES if copy.target.is_contiguous() else _SCATTER_BYTES
                for target, source in _pieces(copy, most):
                    # A blocking copy converts on the host, and so takes no GPU memory.
                    target.copy_(source)
        _synchronize(targets)
        if files.have_changed():
            raise RuntimeError("the file was written to while it was being read")
    except Exception as error:
        raise RuntimeError(f"load_into failed ({error}), {_PARTLY}") from error
    except BaseException:
        warnings.warn(f"load_into was interrupted, {_PARTLY}", RuntimeWarning, stacklevel=4)
        raise


@functools.cache
def _converts(source: torch.dtype, target: torch.dtype) -> bool:
    if source == target:
        return True
    if source.is_complex and not target.is_complex:
        return False
    try:
        torch.empty(1, dtype=source, device="cpu").to(target)
    except RuntimeError:
        return False
    return True


def _have_same_bytes(target: torch.Tensor, source: torch.Tensor) -> bool:
    return (target.dtype, target.shape) == (source.dtype, source.shape) and all(
        tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
        for tensor in (target, source)
    )


def _pieces(copy: Copy, most_bytes: int) -> Iterator[Copy]:
    target, source = copy
    if target.nbytes <= most_bytes:
        yield copy
    elif len(target) == 1:
        yield from _pieces(Copy(target[0], source[0]), most_bytes)
    else:
        rows = max(1, most_bytes * len(target) // target.nbytes)
        for start in range(0, len(target), rows):
            part = slice(start, start + rows)
            yield from _pieces(Copy(target[part], source[part]), most_bytes)


def _synchronize(targets: list[torch.Tensor]) -> None:
    gpus = {target.device.index for target in targets if target.is_cuda}
    # A GPU may be copying to or from pinned memory.
    if torch.cuda.is_initialized() and not gpus and any(target.is_pinned() for target in targets):
        gpus.add(torch.cuda.current_device())
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
