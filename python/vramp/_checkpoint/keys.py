"""Matching keys across the prefixes that DDP and `torch.compile` add."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

_COMPILED = "_orig_mod"
_PARALLEL = "module"
_SHOWN = 5

_Name = tuple[str, ...]


def plain_names(state: Mapping[Any, Any]) -> dict[Any, _Name]:
    """Each key's parts, as they would be without wrappers."""
    depth = _wrappers(state)
    return {key: _parts(key)[depth:] for key in state}


def translate(saved: Mapping[Any, Any], own: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """`saved`, under the keys that the model uses."""
    depth = _wrappers(own)
    # The model's spelling of each key, and of each module on the way to one. A wrapper and the
    # module in it have the same plain name, and the inner one, which comes later, wins.
    spellings: dict[_Name, list[str]] = {(): []}
    for key in own:
        parts = key.split(".")
        for end in range(1, len(parts) + 1):
            spellings[_parts(".".join(parts[:end]))[depth:]] = parts[:end]

    translated = OrderedDict[str, Any]()
    is_verbatim = all(key in own for key in saved)
    for key, name in plain_names(saved).items():
        # An unknown key stays with its nearest module, whose hooks may know it.
        known = next(end for end in range(len(name), -1, -1) if name[:end] in spellings)
        spelled = key if is_verbatim else ".".join([*spellings[name[:known]], *name[known:]])
        if spelled in translated:
            raise ValueError(f"it has {spelled!r} twice, under different prefixes")
        translated[spelled] = saved[key]

    # Modules read their version from this attribute.
    saved_depth = _wrappers(saved)
    versions = {_parts(path)[saved_depth:]: version for path, version in metadata(saved).items()}
    paths = {path: _parts(path)[depth:] for path in metadata(own)}
    vars(translated)["_metadata"] = {
        path: dict(versions[name]) for path, name in paths.items() if name in versions
    }
    return translated


def metadata(state: Mapping[Any, Any]) -> Mapping[str, Any]:
    return getattr(state, "_metadata", None) or {}


def some(keys: Iterable[Any]) -> str:
    names = [repr(key) for key in keys]
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more if names else "nothing"


def _parts(key: Any) -> _Name:
    return tuple(part for part in str(key).split(".") if part != _COMPILED) if key != "" else ()


def _wrappers(state: Mapping[Any, Any]) -> int:
    """How many times `module.` starts every key. On only some keys, it is an ordinary name."""
    names, depth = [_parts(key)[:-1] for key in state], 0
    while names and all(name[depth : depth + 1] == (_PARALLEL,) for name in names):
        depth += 1
    return depth
