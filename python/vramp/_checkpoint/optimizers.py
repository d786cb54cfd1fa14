"""Checking a saved optimizer against a live one, and planning its restoration.

The plan is a state dict in which each saved tensor is replaced by the one that will receive it.
`load_state_dict` adopts those without copying, since they have the dtype and device that it wants.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch.optim import Optimizer

from vramp._checkpoint import copies, keys, layout, undo


def plan(optimizer: Optimizer, saved: Mapping[Any, Any]) -> copies.Plan:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, parameter in enumerate(parameters):
        if obstacle := layout.obstacle(parameter):
            raise ValueError(f"the optimizer's parameter {index} {obstacle}")
    if _loads_itself(optimizer):
        private = deepcopy(saved)
        return copies.Plan([], lambda: undo.load_state_dict(optimizer, private), is_checked=False)

    _check_groups(optimizer.param_groups, saved["param_groups"])
    targets = _Targets(optimizer)
    state, groups = {}, []
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        groups.append(targets.for_group(group, saved_group))
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            if index in saved["state"]:
                state[index] = targets.for_state(
                    parameter, index, saved_group, saved["state"][index]
                )
    state |= deepcopy({key: value for key, value in saved["state"].items() if key not in state})
    state_dict = {"state": state, "param_groups": groups}
    _rehearse(optimizer, state_dict)

    def load_rest() -> None:
        optimizer.load_state_dict(state_dict)
        # That cloned the groups, but a captured graph reads the learning rate where it was.
        for group, planned in zip(optimizer.param_groups, groups, strict=True):
            group.update({key: value for key, value in planned.items() if torch.is_tensor(value)})

    return copies.Plan(targets.copies, load_rest)


def _loads_itself(optimizer: Optimizer) -> bool:
    return (
        getattr(optimizer.load_state_dict, "__func__", None) is not Optimizer.load_state_dict
        or bool(optimizer._optimizer_load_state_dict_pre_hooks)
        or bool(optimizer._optimizer_load_state_dict_post_hooks)
    )


def _check_groups(groups: list[dict[str, Any]], saved_groups: list[Any]) -> None:
    if not all(isinstance(g, Mapping) and isinstance(g.get("params"), list) for g in saved_groups):
        raise ValueError("its optimizer's param_groups are not lists of parameters")
    sizes, saved_sizes = ([len(group["params"]) for group in of] for of in (groups, saved_groups))
    if sizes != saved_sizes:
        raise ValueError(
            f"its optimizer has groups of {saved_sizes} parameters, and this one of {sizes}"
        )


def _rehearse(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Load into a stand-in, to meet any refusal before the first write."""
    name = type(optimizer).__name__
    # copy.copy would go through `__getstate__`, which drops most attributes.
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), defaults=dict(optimizer.defaults))
    try:
        stand_in.load_state_dict(state_dict)
    except Exception as error:
        raise ValueError(f"{name} refuses its optimizer state, with {error!r}") from error
    # Loading adds this default to every optimizer, whether it has that option or not.
    options = optimizer.defaults.keys() - {"differentiable"}
    for group, loaded in zip(optimizer.param_groups, stand_in.param_groups, strict=True):
        if lacking := sorted((options & group.keys()) - loaded.keys()):
            raise ValueError(f"its optimizer is not {name}: it lacks {keys.some(lacking)}")


class _Targets:
    """Chooses the tensor that receives each saved one: the existing one if it can, or a new one."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.copies: list[copies.Copy] = []
        self._optimizer = optimizer
        # The groups bring in the parameters, which no state may write through.
        existing = list(_tensors([optimizer.state, optimizer.param_groups]))
        shared = layout.overlapping(existing)
        self._reusable = {
            id(tensor)
            for index, tensor in enumerate(existing)
            if index not in shared and not layout.obstacle(tensor)
        }

    def for_group(self, group: dict[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        planned = deepcopy(dict(saved))
        for key, value in planned.items():
            if layout.is_plain(value) and isinstance(old := group.get(key), torch.Tensor):
                planned[key] = self._receive(repr(key), value, old, value, value.dtype, old.device)
        return planned

    def for_state(
        self, parameter: torch.Tensor, index: Any, group: dict[str, Any], saved: Any
    ) -> Any:
        def visit(key: Any, value: Any, old: Any) -> Any:
            if isinstance(value, dict):
                olds = old if isinstance(old, dict) else {}
                return {name: visit(name, item, olds.get(name)) for name, item in value.items()}
            if type(value) in (list, tuple):
                items = dict(enumerate(old)) if isinstance(old, list | tuple) else {}
                return type(value)(visit(None, x, items.get(i)) for i, x in enumerate(value))
            name = f"{key!r} of parameter {index}"
            if torch.is_tensor(value) and value.is_meta:
                raise ValueError(f"the optimizer's {name} is saved as a meta tensor")
            if not layout.is_plain(value):
                return deepcopy(value)
            wanted = _state_shape(type(self._optimizer), key, parameter, old, value)
            if value.shape != wanted:
                raise ValueError(
                    f"the optimizer's {name} is saved with the shape {list(value.shape)}, "
                    f"but needs {list(wanted)}"
                )
            # The rule for casting differs between releases, so ask it about an empty tensor.
            cast = Optimizer._process_value_according_to_param_policy(
                parameter, value.new_empty(0), index, [group], key
            )
            dtype, device = cast.dtype, cast.device
            if key == "step" and device != parameter.device and layout.is_plain(old):
                # The rule leaves this one where the file put it, which here is always the host.
                device = old.device
            # Fused kernels need the state laid out as the parameter is.
            is_alike = layout.is_plain(parameter) and value.shape == parameter.shape
            return self._receive(name, value, old, parameter if is_alike else value, dtype, device)

        return visit(None, saved, self._optimizer.state.get(parameter))

    def _receive(
        self,
        name: str,
        value: torch.Tensor,
        old: Any,
        like: torch.Tensor,
        dtype: torch.dtype,
        device: torch.device,
    ) -> torch.Tensor:
        wanted = value.shape, dtype, device
        fits = id(old) in self._reusable and (old.shape, old.dtype, old.device) == wanted
        target: torch.Tensor = old if fits else torch.empty_like(like, dtype=dtype, device=device)
        if mismatch := copies.mismatch(target, value):
            raise ValueError(f"the optimizer's {name} {mismatch}")
        self.copies.append(copies.Copy(target, value))
        return target


def _state_shape(
    kind: type[Optimizer], key: Any, parameter: torch.Tensor, old: Any, saved: torch.Tensor
) -> torch.Size:
    """The shape that a tensor of state must have. Where any will do, that is the saved one."""
    if key == "step":
        return saved.shape
    if kind is torch.optim.LBFGS or not kind.__module__.startswith("torch.optim"):
        return old.shape if isinstance(old, torch.Tensor) else saved.shape
    if key in ("row_var", "col_var"):
        # Adafactor reduces one of the last two dimensions.
        reduced = parameter.dim() - (1 if key == "row_var" else 2)
        return torch.Size(1 if i == reduced else size for i, size in enumerate(parameter.shape))
    return parameter.shape if saved.dim() else saved.shape


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if layout.is_plain(value):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
