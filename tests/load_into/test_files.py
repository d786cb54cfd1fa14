"""Checkpoints' formats and entries, and files that are damaged or unsafe."""

import argparse
import os
import pickle
import zipfile

import pytest
import torch
import vramp
from safetensors.torch import save_file

from tests.checkpoints import bits, holding, network
from tests.load_into.support import refuses, save, save_shards, trained


def rewrite_zip(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(name, change(name, data))


def save_without_checksums(state, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, path)
    finally:
        torch.serialization.set_crc32_options(True)


def save_legacy(state, path):
    torch.save({}, path, _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        pytest.skip("this torch refuses the format under weights_only=True")
    torch.save(state, path, _use_new_zipfile_serialization=False)


DIRECT_WRITERS = {
    "torch": torch.save,
    "no checksums": save_without_checksums,
    "zipped again": lambda state, path: (torch.save(state, path), rewrite_zip(path)),
    "safetensors": save_file,
    "shards": save_shards,
    "bin shards": lambda state, path: save_shards(state, path, "pytorch_model.bin", torch.save),
    "folder": lambda state, path: (path.mkdir(), save_file(state, path / "model.safetensors")),
}


WRITERS = DIRECT_WRITERS | {
    "legacy": save_legacy,
    "compressed": lambda state, path: (
        torch.save(state, path),
        rewrite_zip(path, compression=zipfile.ZIP_DEFLATED),
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_format(path, writer, read_directly):
    saved, model = trained(0)[0], network(1)
    WRITERS[writer](saved.state_dict(), path)
    assert vramp.load_into(path, model) == {}
    assert bits(model) == bits(saved)
    everything = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert sum(read_directly) == (everything if writer in DIRECT_WRITERS else 0)


def test_a_file_from_a_big_endian_machine_is_swapped_and_left_alone(path):
    values = torch.arange(5.0)
    torch.save({"x": torch.from_numpy(values.numpy().byteswap())}, path)
    rewrite_zip(path, lambda name, data: b"big" if name.endswith("/byteorder") else data)
    model, before = holding(x=torch.zeros(5)), path.read_bytes()
    vramp.load_into(path, model)
    assert torch.equal(model.x, values)
    assert path.read_bytes() == before


def test_other_entries_are_returned_and_outlive_the_file(path):
    extras = {"epoch": 3, "rng": torch.get_rng_state(), "ema": network(2).state_dict()}
    save(path, *trained(0), **extras)
    returned = vramp.load_into(path, *trained(1))
    path.write_bytes(bytes(path.stat().st_size))
    assert bits(returned) == bits(extras)


def test_entries_are_found_by_name_or_content_and_never_guessed(path):
    (saved, saved_optimizer), (model, optimizer) = trained(0), trained(1)
    state = saved.state_dict()
    torch.save({"net": state, "optimizer_states": [saved_optimizer.state_dict()]}, path)
    assert vramp.load_into(path, model, optimizer) == {}
    assert bits([model, optimizer]) == bits([saved, saved_optimizer])

    torch.save({"student": state, "teacher": network(2).state_dict()}, path)
    refuses(path, "'student', 'teacher' could be the model.*model_key=", model)
    refuses(path, "no model state under 'pupil'", model, model_key="pupil")
    assert list(vramp.load_into(path, model, model_key="teacher")) == ["student"]
    assert bits(model) == bits(network(2))

    torch.save({"model": {"other": torch.ones(1)}, "ema": state}, path)
    refuses(path, "not in the model: 'other'", model)

    torch.save({"a": saved_optimizer.state_dict(), "b": trained(3)[1].state_dict()}, path)
    refuses(path, "optimizer_key=", optimizer=optimizer)
    vramp.load_into(path, optimizer=optimizer, optimizer_key="b")
    assert bits(optimizer) == bits(trained(3)[1])


def test_a_trainer_folder_has_the_optimizer_too(path):
    saved, restored = trained(0), trained(1)
    save_shards(saved[0].state_dict(), path)
    refuses(path, "none of optimizer.pt", *restored, error=FileNotFoundError)
    torch.save(saved[1].state_dict(), path / "optimizer.pt")
    vramp.load_into(path, *restored)
    assert bits(restored) == bits(saved)


@pytest.mark.parametrize("write", [torch.save, save_file, save_legacy])
def test_a_file_cut_off_anywhere_changes_nothing(path, write):
    write(network(0).state_dict(), path)
    model = network(1)
    for length in [*range(path.stat().st_size - 1, 12, -37), *range(12, -1, -1)]:
        os.truncate(path, length)
        refuses(path, "cut off|is neither", model)


def test_a_short_record_is_refused(path):
    torch.save(network(0).state_dict(), path)
    rewrite_zip(path, lambda name, data: data[:-4] if name.endswith("/data/1") else data)
    refuses(path, "damaged", network(1))


def test_broken_folders(path):
    model, index = network(1), path / "model.safetensors.index.json"
    save_shards(network(0).state_dict(), path)
    for text, message in {
        "{": "not valid JSON",
        "[]": 'no "weight_map"',
        '{"weight_map": {"0.bias": "../other"}}': "not in its folder",
        '{"weight_map": {"0.bias": 1}}': "not in its folder",
        '{"weight_map": {"0.bias": "0-model.safetensors"}}': "which lacks it",
    }.items():
        (path / "bad.json").write_text(text)
        refuses(path / "bad.json", message, model)
    shard = path / "2-model.safetensors"
    os.truncate(shard, shard.stat().st_size - 1)
    refuses(path, "2-model.safetensors is cut off", model)
    shard.unlink()
    refuses(path, "2-model.safetensors", model, error=FileNotFoundError)
    index.unlink()
    refuses(path, "has none of", model, error=FileNotFoundError)


@pytest.mark.parametrize("write", [torch.save, save_legacy])
def test_no_code_in_a_file_runs(path, tmp_path, write, monkeypatch):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    write({"model": network(0).state_dict(), "x": Payload()}, path)
    refuses(path, "mkdir", network(1))
    assert not (tmp_path / "ran").exists()


def test_allowed_classes_load(path):
    torch.save({"model": network(0).state_dict(), "args": argparse.Namespace(rate=1)}, path)
    refuses(path, "safe_globals", network(1))
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert vramp.load_into(path, network(1))["args"].rate == 1
