"""Finding out what each live block of a GPU is for, from the objects that Python can see.

Nothing here runs the program's code or touches a tensor's data, so it is safe after a failure.
"""

import gc
import os
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

ROLES = ("parameters", "gradients", "optimizer state", "activations", "workspaces", "other")
_SAVED = "saved for the backward pass"

# A tensor, its role, and its name. The first claim on a block wins.
_Claim = tuple[torch.Tensor, str, str]


@dataclass
class Block:
    bytes: int
    role: str = ""
    name: str = ""
    # Of the tensor that gave it its role, if Python has one.
    shape: tuple[int, ...] | None = None
    dtype: str | None = None


def live_blocks(device: int) -> list[Block]:
    blocks = {
        block["address"]: Block(block["size"])
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == device
        for block in segment["blocks"]
        if block["state"] != "inactive"
    }
    with torch._C.DisableTorchFunction():
        for tensor, role, name in _claims():
            local = vars(tensor).get("_local_tensor", tensor)  # A DTensor's shard.
            if (block := blocks.get(_address(local))) and not block.role:
                block.role, block.name = role, name
                block.shape, block.dtype = tuple(local.shape), str(local.dtype)[len("torch.") :]
    _name_unseen([block for block in blocks.values() if not block.role])
    return list(blocks.values())


def _address(tensor: torch.Tensor) -> int | None:
    if not tensor.is_cuda or tensor.layout != torch.strided or tensor.is_nested:
        return None
    # Wrappers and fake tensors have no memory of their own.
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return None


def _claims() -> Iterator[_Claim]:
    # `isinstance` would ask proxy objects for their class, and so run their code.
    found: dict[type, list[Any]] = {
        torch.nn.Module: [],
        torch.optim.Optimizer: [],
        torch.Tensor: [],
    }
    for candidate in gc.get_objects():
        for kind, objects in found.items():
            if issubclass(type(candidate), kind):
                objects.append(candidate)
    tensors = found[torch.Tensor]
    for tensor in tensors:
        # Under torch 2.8, an object that only C++ kept merely borrows its tensor, until this call.
        tensor._fix_weakref()
    in_modules = dict(_module_tensors(found[torch.nn.Module]))
    names = _variable_names() | in_modules

    def name(tensor: torch.Tensor) -> str:
        return names.get(id(tensor), "")

    weights = in_modules.keys() | {
        id(tensor)
        for optimizer in found[torch.optim.Optimizer]
        for group in vars(optimizer).get("param_groups", ())
        for tensor in group["params"]
    }
    for tensor in tensors:
        if issubclass(type(tensor), torch.nn.Parameter) or id(tensor) in weights:
            yield tensor, "parameters", name(tensor)
    for tensor in tensors:
        if tensor.is_leaf and (gradient := tensor.grad) is not None:
            yield gradient, "gradients", f"{name(tensor)}.grad"
    for optimizer in found[torch.optim.Optimizer]:
        for parameter, state in list(vars(optimizer).get("state", {}).items()):
            for key, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor):
                    yield value, "optimizer state", f"{key} of {name(parameter) or 'a parameter'}"
    on_gpu = [tensor for tensor in tensors if tensor.is_cuda and not tensor.is_nested]
    on_gpu.sort(key=lambda tensor: (not name(tensor), tensor._is_view()))
    for tensor in on_gpu:
        if maker := tensor.grad_fn:
            operation = maker.name().partition("Backward")[0]
            yield tensor, "activations", name(tensor) or f"output of {operation}"
    # A tensor that autograd has saved keeps its Python object, and has a second owner in C++.
    for tensor in on_gpu:
        if name(tensor) or tensor._use_count() == 1:
            yield tensor, "other", name(tensor)
    for tensor in on_gpu:
        yield tensor, "activations", _SAVED


def _variable_names() -> dict[int, str]:
    """By the object's id, from the main module and the frames of the error that ended it."""
    error = getattr(sys, "last_value", None)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else []
    scopes = [("", vars(sys.modules["__main__"]))]
    scopes += [(f" in {frame.f_code.co_name}", frame.f_locals) for frame in frames]
    # Outer scopes have the names that the user chose, so they come last and win.
    return {
        id(value): f"{name}{where}"
        for where, scope in reversed(scopes)
        for name, value in list(scope.items())
        if issubclass(type(value), torch.Tensor)
    }


def _module_tensors(modules: list[torch.nn.Module]) -> Iterator[tuple[int, str]]:
    """The id and the full name of every parameter and buffer."""

    def members(module: torch.nn.Module, kind: str) -> list[tuple[str, Any]]:
        return [item for item in vars(module).get(kind, {}).items() if item[1] is not None]

    children = {id(child) for module in modules for _, child in members(module, "_modules")}
    pending = [("", module) for module in modules if id(module) not in children]
    visited = set()
    while pending:
        prefix, module = pending.pop()
        if id(module) not in visited:
            visited.add(id(module))
            pending += [(f"{prefix}{name}.", child) for name, child in members(module, "_modules")]
            for name, tensor in members(module, "_parameters") + members(module, "_buffers"):
                yield id(tensor), prefix + name


def _name_unseen(blocks: list[Block]) -> None:
    """Only C++ holds these. That is mostly autograd, and cuBLAS, which is known by its sizes."""
    configured = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    is_hopper = torch.cuda.get_device_capability()[0] >= 9
    usual = 32 << 20 if is_hopper else (8 << 20) + (128 << 10)
    workspace = sum(int(kib) * int(count) for kib, count in configured) << 10 or usual
    # There is one for each thread that multiplies matrices: the program's, and autograd's.
    left = 2
    for block in blocks:
        if left and block.bytes == workspace:
            left -= 1
            block.role, block.name = "workspaces", "cuBLAS"
        else:
            block.role, block.name = "activations", _SAVED
