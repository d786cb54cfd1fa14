"""Checking a saved state dict against a model, and planning its restoration."""

from collections.abc import Mapping
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm

from vramp._checkpoint import copies, keys, layout, undo

# The implementations that only copy tensors, given the right keys.
_STOCK_METHODS = {
    "state_dict": [Module],
    "load_state_dict": [Module],
    "_save_to_state_dict": [Module],
    "_load_from_state_dict": [Module, _NormBase, _InstanceNorm],
    "get_extra_state": [Module],
    "set_extra_state": [Module],
}
_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_SHOWN = 8
_PRETRAINED_CURE = (
    "transformers renames and drops some keys as it loads. Read such a file with from_pretrained,"
    " and write your own with save_pretrained(save_original_format=False)."
)


def state_of(model: Module) -> dict[str, Any]:
    # Asking this wrapper for its state would gather the whole model, and wait for other ranks.
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise ValueError("the model is sharded by FSDP (use torch.distributed.checkpoint)")
    for path, module in model.named_modules():
        for name, tensor in chain(module._parameters.items(), module._buffers.items()):
            if tensor is None or name in module._non_persistent_buffers_set:
                continue
            if obstacle := layout.obstacle(tensor):
                raise ValueError(f"the model's {f'{path}.{name}'.lstrip('.')!r} {obstacle}")
    return model.state_dict()


def plan(model: Module, own: Mapping[str, Any], saved: Mapping[Any, Any]) -> copies.Plan:
    state = keys.translate(saved, own)
    ties = _ties(own)
    for tied in ties:
        _complete_tie(tied, own, state)
    if _loads_itself(model):
        # Hooks may keep or change what they are given, so that can't be the mapped file.
        private = deepcopy(state)
        return copies.Plan([], lambda: undo.load_state_dict(model, private), is_checked=False)

    _keep_batch_counts(model, own, state)
    _check(model, own, state)
    repeats = {key for tied in ties for key in tied[1:]}
    wanted = [key for key in own if key in state and key not in repeats]
    return copies.Plan([copies.Copy(own[key], state[key]) for key in wanted])


def _loads_itself(model: Module) -> bool:
    """Whether loading it is more than a copy into each tensor."""
    for module in model.modules():
        if any(getattr(module, hooks) for hooks in _HOOKS):
            return True
        for name, owners in _STOCK_METHODS.items():
            method = getattr(getattr(module, name), "__func__", None)
            if all(method is not getattr(owner, name) for owner in owners):
                return True
    return not all(map(layout.is_plain, chain(model.parameters(), model.buffers())))


def _ties(own: Mapping[str, Any]) -> list[list[str]]:
    """The groups of keys that name one tensor."""
    groups: dict[Any, list[str]] = {}
    for key, value in own.items():
        if layout.is_plain(value) and value.numel():
            groups.setdefault(layout.identity(value), []).append(key)
    return [group for group in groups.values() if len(group) > 1]


def _complete_tie(tied: list[str], own: Mapping[str, Any], state: dict[str, Any]) -> None:
    """Fill in the names that the file leaves out, and refuse two values for one tensor."""
    target = own[tied[0]]
    present = [key for key in tied if key in state and not copies.mismatch(target, state[key])]
    if not present:
        return
    for key in present[1:]:
        if not _have_same_bits(state[present[0]], state[key], target.dtype):
            raise ValueError(
                f"the model ties {present[0]!r} to {key!r}, but their saved values differ"
            )
    for key in tied:
        state.setdefault(key, state[present[0]])


def _have_same_bits(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype) -> bool:
    def bits(tensor: torch.Tensor) -> torch.Tensor:
        values = tensor.detach().to(dtype).resolve_conj().resolve_neg().contiguous()
        return values.as_strided([values.numel()], [1]).view(torch.uint8)

    is_one_view = layout.identity(first) == layout.identity(second)
    return is_one_view or torch.equal(bits(first), bits(second))


def _keep_batch_counts(model: Module, own: Mapping[str, Any], state: dict[str, Any]) -> None:
    """As `load_state_dict` does, for files from before batch norm had its counter."""
    for path, module in model.named_modules(remove_duplicate=False):
        key = f"{path}.num_batches_tracked".lstrip(".")
        is_old = keys.metadata(state).get(path, {}).get("version", 1) < 2
        if isinstance(module, _NormBase) and is_old and key in own and key not in state:
            state[key] = own[key].to("cpu", copy=True)


def _check(model: Module, own: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    problems = []
    if missing := [key for key in own if key not in state]:
        # safetensors also drops a view of part of a tensor that it keeps.
        kept = [layout.span(own[key]) for key in own if key in state and layout.is_dense(own[key])]
        spans = {key: layout.span(own[key]) for key in missing}
        missing = [key for key in missing if not any(span.contains(spans[key]) for span in kept)]
    if missing:
        problems.append(f"missing from the file: {keys.some(missing)}")
    if unexpected := [key for key in state if key not in own]:
        problems.append(f"not in the model: {keys.some(unexpected)}")
    for key, target in own.items():
        if key in state and (mismatch := copies.mismatch(target, state[key])):
            problems.append(f"{key!r} {mismatch}")
    if len(problems) > _SHOWN:
        problems[_SHOWN:] = [f"and {len(problems) - _SHOWN} more"]
    if unexpected and _is_from_transformers(model):
        problems.append(_PRETRAINED_CURE)
    if problems:
        raise ValueError("\n  ".join(["it does not fit the model:", *problems]))


def _is_from_transformers(model: Module) -> bool:
    kinds = (kind for module in model.modules() for kind in type(module).__mro__)
    return any(kind.__name__ == "PreTrainedModel" for kind in kinds)
