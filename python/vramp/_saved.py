"""Hooks that show paging which tensors autograd has saved, and leave its behaviour as it was.

Any saved-tensor hook changes four things, and each is put back here:

- Autograd stops checking for in-place changes.
- It no longer sees an input whose `.data` was swapped.
- A custom function gets a new object for each saved input, without that input's attributes.
- `torch.func` refuses to run.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C import _autograd
from torch._C._dynamo import eval_frame
from torch.autograd.function import BackwardCFunction

from vramp import _native

_Function = TypeVar("_Function", bound=Callable[..., Any])

# These ask for an address only to launch a kernel at once.
_LAUNCHERS = ("triton.", "torch._inductor.")

# Whether addresses that the program asks for are being pinned.
_is_pinning = False
_this_thread = threading.local()


def untraced(function: _Function) -> _Function:
    """Keep `torch.compile` from compiling a function that it finds running."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


class Packed:
    """What autograd holds in place of a saved tensor."""

    __slots__ = ("attributes", "original", "paging", "tensor", "version")

    @untraced
    def __init__(self, tensor: torch.Tensor) -> None:
        global _is_pinning
        self.original = weakref.ref(tensor)
        self.attributes = vars(tensor) or None
        self.paging = None
        if tensor.is_leaf and (tensor.requires_grad or not tensor.is_cuda):
            self.tensor = tensor
        else:
            # An output refers to the node that saves it, so holding it would leak the graph.
            self.tensor = tensor.detach()
            # A subclass's `detach` need not make a tensor that nobody else can reach.
            if tensor.is_cuda and type(self.tensor) is torch.Tensor:
                if not _is_pinning:
                    _is_pinning = True
                    _native.pin_all()
                    _look_for_peers()
                self.paging = _native.save(self.tensor, self.tensor._cdata)
        self.version = self.tensor._version

    @untraced
    def input_of(self, node: object) -> torch.Tensor | None:
        """The very tensor that was saved, if it is alive. Autograd keeps no output of the node."""
        original = self.original()
        if original is None:
            return None
        original._fix_weakref()  # type: ignore[attr-defined]
        maker = original.grad_fn
        return original if maker is None or (node is not None and maker is not node) else None

    @untraced
    def unpack(self) -> torch.Tensor:
        tensor = self.tensor
        if tensor._version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{tensor.dtype} {list(tensor.shape)}] is at version "
                f"{tensor._version}; expected version {self.version} instead. Hint: "
                "torch.autograd.set_detect_anomaly(True) finds the operation that saved it."
            )
        if self.paging:
            tensor = tensor.detach()
            self.paging.unpack()
        if (unpacked := getattr(_this_thread, "unpacked", None)) is not None:
            unpacked.append(self)
        original = self.input_of(torch._C._current_autograd_node())
        return tensor if original is None else original


@untraced
def _look_for_peers() -> None:
    """A receive that is posted early may wait for a peer, and that for our later work."""
    group = torch.distributed
    has_group = group.is_available() and group.is_initialized()
    _native.set_alone(not ((has_group and group.get_world_size() > 1) or "mpi4py" in sys.modules))


def watch(wanted: bool) -> None:
    """Turn the calling thread's hooks on or off. While the program has its own on, do nothing."""
    global _is_pinning
    top = _autograd._top_saved_tensors_default_hooks(True)
    if wanted and top is None and _autograd._saved_tensors_hooks_is_enabled():
        _autograd._push_saved_tensors_default_hooks(Packed, Packed.unpack)
    elif not wanted and top is not None and top[0] is Packed:
        _autograd._pop_saved_tensors_default_hooks()
    _look_for_peers()
    # Graphs may outlive the hooks, and their tensors can still be paged.
    _is_pinning = _is_pinning and (wanted or _native.has_saved())


def install() -> None:
    for owner in (torch.Tensor, torch.UntypedStorage):
        owner.data_ptr = _pinning(owner.data_ptr)  # type: ignore[method-assign, assignment]
    _autograd._saved_tensors_hooks_disable = _yielding(_autograd._saved_tensors_hooks_disable)
    BackwardCFunction.saved_tensors = property(_saved_tensors)  # type: ignore[assignment]


def _pinning(data_ptr: Callable[[Any], int]) -> Callable[[Any], int]:
    """A bare address does not count as a reference, but its block must stay where it is."""

    @functools.wraps(data_ptr)
    @untraced
    def pinning(self: Any) -> int:
        address = data_ptr(self)
        if _is_pinning:
            caller = sys._getframe().f_back
            if not (caller and caller.f_globals.get("__name__", "").startswith(_LAUNCHERS)):
                _native.pin(address)
        return address

    return pinning


def _yielding(disable: Callable[..., None]) -> Callable[..., None]:
    """Forbidding hooks raises if any are on, so ours go first. A backward pass brings them back."""

    @functools.wraps(disable)
    @untraced
    def yielding(error_message: str, fail_if_non_empty: bool = True) -> None:
        if fail_if_non_empty:
            watch(False)
        disable(error_message, fail_if_non_empty)

    return yielding


@untraced
def _saved_tensors(context: Any) -> tuple[torch.Tensor | None, ...]:
    outer, unpacked = getattr(_this_thread, "unpacked", None), list[Packed]()
    _this_thread.unpacked = unpacked
    try:
        tensors = list(torch._C._FunctionBase.saved_tensors.__get__(context))  # type: ignore[attr-defined]
    finally:
        _this_thread.unpacked = outer
    places = [place for place, tensor in enumerate(tensors) if tensor is not None]
    # Under the program's own hooks the counts differ, and PyTorch keeps no identity either.
    if len(unpacked) == len(places):
        for place, packed in zip(places, unpacked, strict=True):
            if (original := packed.input_of(context)) is not None:
                tensors[place] = original
            elif packed.attributes:
                vars(tensors[place]).update(packed.attributes)
    return tuple(tensors)
