"""Running the user's own loading code, which can't be checked beforehand, with a way back."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from vramp._checkpoint import layout


def load_state_dict(owner: Module | Optimizer, state: Any) -> None:
    try:
        owner.load_state_dict(state)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        name = type(owner).__name__
        raise ValueError(f"{name} refuses it, with {type(error).__name__}: {error}") from error


@contextmanager
def guard(model: Module | None, optimizer: Optimizer | None) -> Iterator[None]:
    """On failure, put back the attributes of both, and the model's values and extra state."""
    modules = list(model.modules()) if model is not None else []
    tables = [vars(owner) for owner in (*modules, optimizer) if owner is not None]
    tables += [table for m in modules for table in (m._parameters, m._buffers, m._modules)]
    contents = [(table, dict(table)) for table in tables if isinstance(table, dict)]
    extras = [(m, deepcopy(m.get_extra_state())) for m in modules if _has_extra_state(m)]

    tensors = list(chain(model.parameters(), model.buffers())) if model is not None else []
    tensors = [tensor for tensor in tensors if not layout.obstacle(tensor)]
    # Work on other streams may still use them, and `load_state_dict` would not wait for it.
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)
    values = [(tensor, tensor.data, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
    try:
        yield
    except BaseException:
        for module, extra in extras:
            module.set_extra_state(extra)
        for table, items in contents:
            table.clear()
            table.update(items)
        for tensor, memory, value in values:
            with torch.inference_mode(memory.is_inference()):
                tensor.data = memory.copy_(value)
        raise


def _has_extra_state(module: Module) -> bool:
    kind = type(module)
    return (
        kind.get_extra_state is not Module.get_extra_state
        and kind.set_extra_state is not Module.set_extra_state
    )
