"""Finding the model and the optimizer among a checkpoint's entries. Each `take` also returns the
entries that are left."""

from collections.abc import Callable, Mapping
from typing import Any

from vramp._checkpoint import keys

State = Mapping[Any, Any]

_MODEL_NAMES = ("model", "state_dict", "model_state_dict", "model_state", "module")
_OPTIMIZER_NAMES = ("optimizer", "optimizer_state_dict", "optimizer_state")


def take_model(contents: State, key: str | None, own: State) -> tuple[State, State]:
    wanted = set(keys.plain_names(own).values())

    def shares_keys(entry: Any) -> bool:
        return isinstance(entry, Mapping) and not wanted.isdisjoint(
            keys.plain_names(entry).values()
        )

    if key is None:
        # A usual name wins even if its keys are wrong, or a lookalike such as "ema" would stand in.
        names = [name for name in _MODEL_NAMES if isinstance(contents.get(name), Mapping)]
        if not names and not shares_keys(contents):
            names = [name for name, entry in contents.items() if shares_keys(entry)]
        if not names:
            return contents, {}
        key = _only(names, "model")
    return _take(contents, key, "model", lambda entry: isinstance(entry, Mapping))


def take_optimizer(contents: State, key: str | None) -> tuple[State, State]:
    if key is None:
        if _is_optimizer(contents):
            return contents, {}
        names = [name for name, entry in contents.items() if _is_optimizer(_unlisted(entry))]
        if not names:
            raise ValueError(f"it has no optimizer state among {keys.some(contents)}")
        key = _only([name for name in names if name in _OPTIMIZER_NAMES] or names, "optimizer")
    return _take(contents, key, "optimizer", _is_optimizer)


def _is_optimizer(entry: Any) -> bool:
    return (
        isinstance(entry, Mapping)
        and isinstance(entry.get("state"), Mapping)
        and isinstance(entry.get("param_groups"), list)
    )


def _unlisted(entry: Any) -> Any:
    """Lightning saves a list of optimizers, even of one."""
    return entry[0] if isinstance(entry, list) and len(entry) == 1 else entry


def _only(names: list[Any], role: str) -> Any:
    if len(names) > 1:
        raise ValueError(f"any of {keys.some(names)} could be the {role}. Choose with {role}_key=")
    return names[0]


def _take(contents: State, key: Any, role: str, fits: Callable[[Any], bool]) -> tuple[State, State]:
    entry = _unlisted(contents.get(key))
    if not fits(entry):
        raise ValueError(f"it has no {role} state under {key!r}. It has {keys.some(contents)}")
    return entry, {name: value for name, value in contents.items() if name != key}
