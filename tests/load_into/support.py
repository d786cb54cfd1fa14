"""What the tests of `load_into` on the CPU share."""

import json

import pytest
import torch
import vramp
from safetensors.torch import save_file

from tests.checkpoints import bits, network, train


def refuses(path, match, model=None, optimizer=None, error=ValueError, **options):
    before = bits([model, optimizer])
    with pytest.raises(error, match=match):
        vramp.load_into(path, model, optimizer, **options)
    assert bits([model, optimizer]) == before


def trained(seed, kind=torch.optim.AdamW, steps=2, width=8, **options):
    model = network(seed, width)
    optimizer = kind(model.parameters(), **{"lr": 0.01 * (seed + 1)} | options)
    train(model, optimizer, steps)
    return model, optimizer


def save(path, model, optimizer, **extras):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **extras}, path)


def save_shards(state, folder, name="model.safetensors", write=save_file):
    folder.mkdir()
    weight_map = {key: f"{index % 3}-{name}" for index, key in enumerate(state)}
    for shard in set(weight_map.values()):
        write({key: state[key] for key in state if weight_map[key] == shard}, folder / shard)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": weight_map}))
