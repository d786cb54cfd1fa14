"""What the pager must be told of, since it happens outside PyTorch's dispatcher."""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

from vramp import _native

_Function = TypeVar("_Function", bound=Callable[..., Any])

# These functions only compare addresses that they read at one time, or look at their alignment. Any
# other caller may keep an address, and so pins its tensor. They are listed by module.
_COMPARERS = {
    "accelerate.utils.modeling": {"id_tensor_storage"},
    "diffusers.utils.torch_utils": {"id_tensor_storage"},
    "huggingface_hub.serialization._torch": {"storage_ptr", "_get_unique_id", "_end_ptr"},
    "peft.utils.other": {"id_tensor_storage"},
    "safetensors.torch": {"storage_ptr", "_end_ptr", "_filter_shared_not_shared", "_is_complete"},
    "torch._dynamo.utils": {"clone_input", "skip_frame_if_in_functorch_mode"},
    "torch._inductor.utils": {
        "copy_misaligned_inputs",
        "remove_unaligned_input_idxs",
        "is_same_tensor",
    },
    "torch._tensor": {"__deepcopy__", "_reduce_ex_internal"},
    "torch.distributed.fsdp._fully_shard._fsdp_param": {"reset_sharded_param"},
    "torch.serialization": {"persistent_id", "persistent_load", "load_tensor"},
    "transformers.modeling_utils": {"_end_ptr", "_find_disjoint", "_find_identical"},
    "transformers.pytorch_utils": {"id_tensor_storage"},
    "vramp._roles": {"_address"},
}


def untraced(function: _Function) -> _Function:
    """Keep `torch.compile` from compiling a function that it finds running."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


@untraced
def _only_compares(frame: FrameType | None) -> bool:
    # A typed storage only passes the call on.
    while frame and frame.f_globals.get("__name__") == "torch.storage":
        frame = frame.f_back
    names = _COMPARERS.get(frame.f_globals.get("__name__", ""), ()) if frame else ()
    return frame is not None and frame.f_code.co_name in names


@untraced
def _tensors_on(values: Iterable[object]) -> list[torch.Tensor]:
    """The pager can't change a storage that only Python refers to. These refer to them too."""
    storages = [each for each in values if isinstance(each, torch.UntypedStorage)]
    if not storages:
        return []
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        large = [each for each in storages if _native.peek(each) is not None]
        return [torch.empty(0, dtype=torch.uint8, device=each.device).set_(each) for each in large]


def exposing(data_ptr: Callable[[Any], int]) -> Callable[[Any], int]:
    """Wrap a method that gives the address of a tensor or a storage."""

    @functools.wraps(data_ptr)
    @untraced
    def address(self: Any) -> int:
        if (base := _native.peek(self)) is not None:
            if not _only_compares(sys._getframe().f_back):
                _references = _tensors_on([self])
                _native.expose(self)
                # A lazy clone gets a block of its own only when it is asked for its address.
                if (found := data_ptr(self)) and _native.peek(self) != base:
                    _native.expose(self)
                return found
            if not isinstance(self, torch.Tensor):
                return base
            return base + int(self.storage_offset()) * self.element_size() if self.numel() else 0
        return data_ptr(self)

    return address


@untraced
def _leaves(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _leaves(value)
        elif isinstance(value, dict):
            yield from _leaves(value.values())
        else:
            yield value


def as_operator(function: Callable[..., Any], *, keeps: bool = True) -> Callable[..., Any]:
    """Wrap native code that may write each tensor that it sees. With `keeps`, those are pinned."""

    @functools.wraps(function)
    @untraced
    def call(*arguments: Any, **options: Any) -> Any:
        _references = _tensors_on(arguments)
        _native.begin_operator(id(function), not keeps, [*_leaves((arguments, options))], [])
        result = None
        try:
            result = function(*arguments, **options)
        finally:
            _native.end_operator([*_leaves((result, arguments, options))])
        return result

    return call


def after_restoring(function: Callable[..., Any], *, for_good: bool) -> Callable[..., Any]:
    """Wrap a function before which every dropped tensor must be made again."""

    @functools.wraps(function)
    @untraced
    def call(*arguments: Any, **options: Any) -> Any:
        _native.forget_recipes(for_good)
        return function(*arguments, **options)

    return call


def launching(run: Callable[..., Any], reads: Callable[[Any], list[int]]) -> Callable[..., Any]:
    """Wrap the method that launches a kernel. `reads` finds the arguments that it only reads."""

    @functools.wraps(run)
    @untraced
    def launch(kernel: Any, *arguments: Any, **options: Any) -> Any:
        _native.begin_operator(id(kernel), True, [*arguments, *options.values()], reads(kernel))
        try:
            return run(kernel, *arguments, **options)
        finally:
            _native.end_operator([])

    return launch


@contextmanager
def holding() -> Iterator[None]:
    """No tensor whose address is read inside moves until the end, and each may be written."""
    _native.begin_operator(0, True, [], [])
    try:
        yield
    finally:
        _native.end_operator([])


def distrust(module: ModuleType) -> None:
    """Wrap an extension's functions and methods, unless vramp knows what they do."""
    if not _native.is_foreign_library(getattr(module, "__file__", None) or ""):
        return
    owners: list[Any] = [module]
    for owner in owners:
        for name, value in list(vars(owner).items()):
            if isinstance(value, BuiltinFunctionType) and isinstance(owner, ModuleType):
                setattr(owner, name, as_operator(value))
            elif type(value).__name__ == "instancemethod":
                setattr(owner, name, as_operator(value.__func__))
            elif isinstance(value, staticmethod) and type(owner).__name__ == "pybind11_type":
                setattr(owner, name, staticmethod(as_operator(value.__func__)))
            elif isinstance(value, type | ModuleType) and value not in owners:
                home = value.__module__ if isinstance(value, type) else value.__name__
                if f"{home}.".startswith(f"{module.__name__}."):
                    owners.append(value)


def distrusting(find: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that finds an operator by its name, and returns it first."""
    above_hook = r"(?m)^(Autograd|CompositeImplicit).*registered at (?!/dev/null|\S*\.py)"

    @functools.wraps(find)
    def find_and_wrap(name: str, *overload: str) -> Any:
        found = find(name, *overload)
        if found and found[0] and _native.is_unknown_operator(name):
            names = (f"{name}.{each}".rstrip(".") for each in overload or found[1])
            if any(re.search(above_hook, torch._C._dispatch_dump(each)) for each in names):
                return as_operator(found[0]), *found[1:]
        return found

    return find_and_wrap


class Parts(dict[Any, Any]):
    """An optimizer's groups of tensors, each cut into parts that fit on the card together."""

    def items(self) -> Iterator[Any]:  # type: ignore[override]
        for key, (lists, indices) in super().items():
            for part in _parts(key[0], lists):
                yield key, ([tensors[part] for tensors in lists], indices[part])

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (group for _, group in self.items())


def _parts(device: torch.device | None, lists: list[list[Any]]) -> Iterator[slice]:
    most = _native.list_bytes(device.index) if device and device.type == "cuda" else None
    start = total = 0
    if most and _is_uniform(lists):
        for index in range(len(lists[0])):
            here = sum(some[index].nbytes for some in lists if some and some[index] is not None)
            if total and total + here > most:
                yield slice(start, index)
                start, total = index, 0
            total += here
    yield slice(start, None)


def _is_uniform(lists: list[list[Any]]) -> bool:
    """Other lists take a slower kernel, which rounds differently. A part of them might not."""
    return all(
        tensor is None
        or not tensor.dim()
        or (tensor.layout == torch.strided and tensor.stride() == model.stride())
        for tensors in lists
        for tensor, model in zip(tensors, lists[0], strict=False)
    )
