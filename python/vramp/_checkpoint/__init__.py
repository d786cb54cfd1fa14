"""`vramp.load_into`: read the checkpoint's outline, check everything, and only then write."""

import os
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from vramp import _paging
from vramp._checkpoint import copies, entries, folders, models, optimizers, undo
from vramp._checkpoint.files import Files


def load_into(
    path: str | os.PathLike[str],
    model: torch.nn.Module | None,
    optimizer: torch.optim.Optimizer | None,
    model_key: str | None,
    optimizer_key: str | None,
) -> dict[str, Any]:
    if model is None and optimizer is None:
        raise TypeError("load_into needs a model, an optimizer or both")
    if not isinstance(model, torch.nn.Module | None):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}"
        )

    with Files() as files, _paging.holding():
        try:
            rest = folders.read(files, Path(path), with_optimizer=optimizer is not None)
            model_plan = optimizer_plan = copies.Plan([])
            if optimizer is not None:
                saved, rest = entries.take_optimizer(rest, optimizer_key)
                optimizer_plan = optimizers.plan(optimizer, saved)
            if model is not None:
                own = models.state_of(model)
                saved, rest = entries.take_model(rest, model_key, own)
                model_plan = models.plan(model, own, saved)
            # What outlives this call must not map the file, which the next save overwrites.
            extras = deepcopy(dict(rest))

            with ExitStack() as on_failure:
                if not (model_plan.is_checked and optimizer_plan.is_checked):
                    on_failure.enter_context(undo.guard(model, optimizer))
                model_plan.load_rest()
                copies.run(model_plan.copies + optimizer_plan.copies, files)
                optimizer_plan.load_rest()
        except ValueError as error:
            raise ValueError(f"can't load {os.fspath(path)}: {error}") from error.__cause__
    return extras
