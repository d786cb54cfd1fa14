"""Which files make up a checkpoint: one, or the shards of a Hugging Face folder."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from vramp._checkpoint.files import Files

# In the order in which Hugging Face's libraries prefer them.
_WEIGHTS = [
    name + suffix
    for name in (
        "model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
    )
    for suffix in ("", ".index.json")
]
# As Trainer and Accelerate name them.
_OPTIMIZERS = ["optimizer.pt", "optimizer.bin"]


def read(files: Files, path: Path, *, with_optimizer: bool) -> Mapping[Any, Any]:
    if not path.is_dir():
        return _read_shards(files, path) if path.suffix == ".json" else _read_file(files, path)
    weights = read(files, _first(path, _WEIGHTS), with_optimizer=False)
    if not with_optimizer:
        return weights
    return {"model": weights, "optimizer": _read_file(files, _first(path, _OPTIMIZERS))}


def _first(folder: Path, names: list[str]) -> Path:
    for name in names:
        if (folder / name).exists():
            return folder / name
    raise FileNotFoundError(f"{folder} has none of {', '.join(names)}")


def _read_file(files: Files, path: Path) -> Mapping[Any, Any]:
    contents = files.read(path)
    if not isinstance(contents, Mapping):
        raise ValueError(f"{path.name} holds a {type(contents).__name__}, not a dict")
    return contents


def _read_shards(files: Files, index: Path) -> dict[str, Any]:
    shards: dict[str, Mapping[Any, Any]] = {}
    weights = {}
    for key, name in _weight_map(index).items():
        if name not in shards:
            shards[name] = _read_file(files, index.parent / name)
        if key not in shards[name]:
            raise ValueError(f"{index.name} puts {key!r} in {name}, which lacks it")
        weights[key] = shards[name][key]
    return weights


def _weight_map(index: Path) -> dict[str, str]:
    try:
        contents = json.loads(index.read_bytes())
    except ValueError as error:
        raise ValueError(f"{index.name} is not valid JSON: {error}") from None
    weight_map = contents.get("weight_map") if isinstance(contents, dict) else None
    if not isinstance(weight_map, dict):
        raise ValueError(f'{index.name} is not an index of shards: it has no "weight_map"')
    for name in weight_map.values():
        if not isinstance(name, str) or PurePath(name).is_absolute() or ".." in name.split("/"):
            raise ValueError(f"{index.name} names the shard {name!r}, which is not in its folder")
    return weight_map
