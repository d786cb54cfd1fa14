"""`vramp.load_into` on the CPU. Most tests compare it with torch's own way of loading."""

import argparse
import json
import os
import pickle
import signal
import sys
import threading
import zipfile

import pytest
import torch
import vramp
from safetensors.torch import save_file, save_model
from torch import nn
from vramp import _native
from vramp._checkpoint import copies

from tests.checkpoints import addresses, bits, holding, network, train
from tests.helpers import ROOT, output_of, python


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def read_directly(monkeypatch):
    """The size of each range that went through Rust."""
    sizes, read_ranges = [], _native.read_ranges

    def spy(paths, orders, *tuning):
        sizes.extend(order[2] for order in orders)
        read_ranges(paths, orders, *tuning)

    monkeypatch.setattr(_native, "read_ranges", spy)
    return sizes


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


@pytest.mark.parametrize("write", [torch.save, save_file])
def test_every_bit_of_every_dtype(path, write):
    dtypes = [torch.uint8, torch.int16, torch.int64, torch.uint32, torch.float8_e4m3fn]
    dtypes += [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
    noise = torch.randint(256, (2 * copies.PIECE_BYTES + 24,), dtype=torch.uint8)
    saved = {f"t{index}": noise.clone().view(dtype) for index, dtype in enumerate(dtypes)}
    saved |= {"flag": torch.tensor(True), "empty": torch.ones(0, 3)}
    write(saved, path)
    model = holding(**{key: torch.zeros_like(value) for key, value in saved.items()})
    vramp.load_into(path, model)
    assert bits(model) == bits(saved)


LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "gaps": lambda x: x.repeat_interleave(2, dim=3)[..., ::2],
    "offset": lambda x: torch.cat([x * 0, x])[len(x) :],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("target", LAYOUTS)
@pytest.mark.parametrize("source", LAYOUTS)
def test_layouts_and_conversions(path, monkeypatch, source, target, dtype):
    monkeypatch.setattr(copies, "_CONVERSION_BYTES", 100)
    monkeypatch.setattr(copies, "_SCATTER_BYTES", 12)
    values = torch.randn(2, 3, 4, 5)
    torch.save({"x": LAYOUTS[source](values)}, path)
    model = holding(x=LAYOUTS[target](torch.zeros_like(values, dtype=dtype)))
    strides = model.x.stride()
    vramp.load_into(path, model)
    assert bits(model.x) == bits(values.to(dtype))
    assert model.x.stride() == strides
    if model.x._base is not None:
        assert model.x._base.count_nonzero() == values.count_nonzero()


def test_expanded_and_conjugated_sources(path):
    saved = {"row": torch.arange(3.0).expand(2, 3), "z": torch.randn(4, dtype=torch.cfloat).conj()}
    torch.save(saved, path)
    model = holding(row=torch.zeros(2, 3), z=torch.zeros(4, dtype=torch.cfloat))
    vramp.load_into(path, model)
    assert bits(model) == bits(saved)


def tied(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda model, path: torch.save(model.state_dict(), path),
        lambda model, path: save_file({k: v.clone() for k, v in model.state_dict().items()}, path),
        lambda model, path: save_model(model, str(path)),
    ],
)
def test_tied_weights(path, write, hooked):
    saved, model = tied(0), tied(1)
    if hooked:
        model.register_load_state_dict_post_hook(lambda *_: None)
    write(saved, path)
    vramp.load_into(path, model)
    assert bits(model) == bits(saved)
    assert model[0].weight is model[1].weight


def test_two_values_for_a_tied_weight_are_refused(path):
    torch.save(tied(0).state_dict() | {"1.weight": torch.ones(6, 4)}, path)
    refuses(path, "ties '0.weight' to '1.weight'", tied(1))


def test_overlapping_views(path):
    flat = torch.zeros(6)
    model = holding(flat=flat, part=flat[2:4])
    torch.save({"flat": torch.ones(6), "part": torch.full([2], 2.0)}, path)
    vramp.load_into(path, model)
    assert flat.tolist() == [1, 1, 2, 2, 1, 1]
    save_file({"flat": torch.arange(6.0)}, path)
    vramp.load_into(path, model)
    assert model.part.tolist() == [2, 3]
    save_file({"part": torch.ones(2)}, path)
    refuses(path, "missing from the file: 'flat'", model)


def parallel(model):
    """It has DDP's keys, and needs no process group."""
    return nn.ModuleDict({"module": model})


WRAPPERS = {
    "bare": lambda model: model,
    "parallel": parallel,
    "compiled": torch.compile,
    "both": lambda model: torch.compile(parallel(model)),
    "both, reversed": lambda model: parallel(torch.compile(model)),
    "by layer": lambda model: nn.Sequential(*map(torch.compile, model)),
}


@pytest.mark.parametrize("target", WRAPPERS)
@pytest.mark.parametrize("source", WRAPPERS)
def test_prefixes(path, source, target, read_directly):
    saved, model = trained(0)[0], network(1)
    torch.save(WRAPPERS[source](saved).state_dict(), path)
    vramp.load_into(path, WRAPPERS[target](model))
    assert bits(model) == bits(saved)
    assert len(read_directly) == len(model.state_dict())


def test_a_real_ddp_model(path, tmp_path):
    torch.save(network(0).state_dict(), path)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(network(1))
        vramp.load_into(path, model)
        assert bits(model.module) == bits(network(0))

        from torch.distributed.tensor import distribute_module, init_device_mesh

        sharded = distribute_module(network(1), init_device_mesh("cpu", (1,)))
        with pytest.raises(ValueError, match=r"'0\.weight' is a DTensor"):
            vramp.load_into(path, sharded)
    finally:
        torch.distributed.destroy_process_group()


def test_a_child_that_is_really_called_module(path):
    def build(seed):
        model = parallel(nn.Linear(2, 2))
        model.register_buffer("weight", torch.full([2, 2], seed))
        return model

    saved, model = build(1), build(2)
    torch.save(parallel(saved).state_dict(), path)
    vramp.load_into(path, model)
    assert bits(model) == bits(saved)


def test_batch_norm_keeps_its_count_only_for_an_unversioned_file(path):
    state, model = network(0).state_dict(), trained(1)[0]
    del state["1.num_batches_tracked"]
    torch.save(state, path)
    refuses(path, "missing from the file: '1.num_batches_tracked'", model)
    save_file(state, path)
    vramp.load_into(path, model)
    assert bits(model) == bits(state | {"1.num_batches_tracked": torch.tensor(2)})


OPTIMIZERS = [
    (torch.optim.AdamW, {}),
    (torch.optim.AdamW, {"fused": True, "amsgrad": True}),
    (torch.optim.SGD, {"momentum": 0.9}),
    (torch.optim.SGD, {}),
    (torch.optim.NAdam, {}),
    (torch.optim.ASGD, {}),
    (torch.optim.Adagrad, {}),
    (torch.optim.Adafactor, {}),
    (torch.optim.RMSprop, {"centered": True, "momentum": 0.5}),
    (torch.optim.LBFGS, {"max_iter": 3}),
]


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_training_resumes_exactly(path, kind, options, steps):
    saved, restored = trained(0, kind, **options), trained(1, kind, steps, **options)
    save(path, *saved)
    vramp.load_into(path, *restored)
    path.write_bytes(b"")
    assert bits(restored) == bits(saved)
    train(*saved)
    train(*restored)
    assert bits(restored) == bits(saved)


def test_every_tensor_stays_where_it_is(path):
    saved = trained(0, lr=torch.tensor(0.5))
    model, optimizer = trained(1, lr=torch.tensor(0.25))
    before, rate = addresses(model, optimizer), optimizer.param_groups[0]["lr"]
    save(path, *saved)
    vramp.load_into(path, model, optimizer)
    assert bits([model, optimizer]) == bits(saved)
    assert addresses(model, optimizer) == before
    assert optimizer.param_groups[0]["lr"] is rate


def test_optimizer_state_is_cast_as_torch_casts_it(path):
    save(path, *trained(0))
    models = [network(1).bfloat16() for _ in range(2)]
    ours, theirs = (torch.optim.AdamW(model.parameters()) for model in models)
    assert list(vramp.load_into(path, optimizer=ours)) == ["model"]
    theirs.load_state_dict(torch.load(path)["optimizer"])
    assert bits(ours) == bits(theirs)


def test_state_that_shares_memory_is_replaced(path):
    saved, (model, optimizer) = trained(0), trained(1)
    for parameter, state in optimizer.state.items():
        state["exp_avg"] = parameter.detach()
        state["step"] = optimizer.state[model[0].weight]["step"]
    saved[1].state[saved[0][0].weight]["step"] += 5
    save(path, *saved)
    vramp.load_into(path, model, optimizer)
    assert bits([model, optimizer]) == bits(saved)


def test_a_checkpoint_from_before_the_first_step_clears_the_state(path):
    saved, restored = trained(0, steps=0), trained(1)
    save(path, *saved)
    vramp.load_into(path, *restored)
    assert bits(restored) == bits(saved)


def test_a_wrong_optimizer_is_refused(path):
    for steps in (0, 1):
        save(path, *trained(0, torch.optim.SGD, steps, momentum=0.9))
        refuses(path, "AdamW", *trained(1))
        save(path, network(0), trained(0, width=9)[1])
        refuses(path, r"'exp_avg' of parameter 0 .* \[9, 4\]", *trained(1, steps=steps))
    save(path, *trained(0))
    refuses(path, "is not SGD: it lacks .*'momentum'", *trained(1, torch.optim.SGD))
    model = network(1)
    refuses(path, r"groups of \[6\].* \[2\]", model, torch.optim.AdamW(model[0].parameters()))
    torch.save(model.state_dict(), path)
    refuses(path, "no optimizer state", *trained(1))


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


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"2.bias": None}, "missing from the file: '2.bias'"),
        ({"3.bias": torch.ones(3)}, "not in the model: '3.bias'"),
        ({"2.bias": torch.ones(1)}, r"'2.bias' is saved with the shape \[1\], but has \[3\]"),
        ({"2.bias": 1.5}, "'2.bias' is saved as float"),
        ({"2.bias": torch.ones(3, device="meta")}, "'2.bias' is saved as a meta"),
        ({"2.bias": torch.ones(3).to_sparse()}, "'2.bias' is saved as a meta, sparse"),
        ({"2.bias": torch.ones(3, dtype=torch.cfloat)}, "does not convert"),
        ({"_orig_mod.2.bias": torch.ones(3)}, "'2.bias' twice"),
    ],
)
def test_a_wrong_state_dict_changes_nothing(path, change, message):
    model, optimizer = trained(0)
    state = {k: v for k, v in (model.state_dict() | change).items() if v is not None}
    torch.save({"model": state, "optimizer": optimizer.state_dict()}, path)
    refuses(path, message, *trained(1))


def test_only_a_transformers_model_is_told_about_renamed_keys(path):
    class PreTrainedModel(torch.nn.LayerNorm):
        pass

    class Bert(PreTrainedModel):
        pass

    torch.save({"0.gamma": torch.ones(2), "0.beta": torch.ones(2)}, path)
    refuses(path, "save_original_format=False", torch.nn.Sequential(Bert(2)))
    refuses(path, "'0.gamma', '0.beta'$", torch.nn.Sequential(torch.nn.LayerNorm(2)))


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


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(2, 2, device="meta"), "meta device"),
        (lambda: nn.LazyLinear(2), "no shape yet"),
        (lambda: holding(weight=torch.zeros(2).expand(2, 2), bias=torch.zeros(2)), "expanded"),
    ],
)
def test_models_without_memory_of_their_own_are_refused(path, build, message):
    torch.save(nn.Linear(2, 2).state_dict(), path)
    with pytest.raises(ValueError, match=message):
        vramp.load_into(path, build())


def test_wrong_arguments(path):
    model, optimizer = trained(0)
    for arguments in ([], [model.state_dict()], [optimizer, model], [model, model]):
        with pytest.raises(TypeError):
            vramp.load_into(path, *arguments)
    refuses(path, "checkpoint", model, error=FileNotFoundError)
    torch.save([1], path)
    refuses(path, "holds a list", model)


class Calibrated(nn.Linear):
    def __init__(self, scale):
        super().__init__(2, 2)
        self.scale = torch.tensor(scale)

    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]
        if self.scale < 0:
            raise ValueError("a negative scale")


def test_extra_state(path):
    saved, model = Calibrated(2.0), Calibrated(3.0)
    torch.save(parallel(saved).state_dict(), path)
    vramp.load_into(path, model)
    path.write_bytes(bytes(path.stat().st_size))
    assert bits(model) == bits(saved)
    torch.save(Calibrated(-1.0).state_dict(), path)
    refuses(path, "a negative scale", model)


def test_load_hooks_run_once_and_see_what_torch_shows_them(path):
    seen = []

    def upgrade(module, state, prefix, metadata, *_):
        seen.append(metadata["version"])
        state[prefix + "bias"] = state.pop(prefix + "half_bias").mul_(2)

    saved, model = network(0), network(1)
    model[2].register_load_state_dict_pre_hook(upgrade)
    model.register_load_state_dict_post_hook(lambda module, _: seen.append(bits(module)))
    state = saved.state_dict()
    state["2.half_bias"] = state.pop("2.bias") / 2
    torch.save(state, path)
    vramp.load_into(path, parallel(torch.compile(model)))
    assert seen == [1, bits(saved)]
    assert bits(model) == bits(saved)


def test_a_model_with_hooks_is_put_back_when_it_refuses(path):
    def replace(module, *_):
        module.running_mean = torch.ones(8)
        module.running_var.resize_(20)

    model, optimizer = trained(1)
    model[1].register_load_state_dict_pre_hook(replace)
    before = addresses(model, optimizer)
    save(path, *trained(0))
    refuses(path, "size mismatch for 1.running_var", model, optimizer)
    assert addresses(model, optimizer)[:5] == before[:5]


def test_an_optimizer_with_hooks_loads_itself_after_the_model(path):
    saved, (model, optimizer), seen = trained(0), trained(1), []
    optimizer.register_load_state_dict_pre_hook(lambda *_: seen.append(bits(model)))
    save(path, network(2), trained(2, torch.optim.SGD, momentum=0.9)[1])
    refuses(path, "AdamW refuses it", model, optimizer)
    save(path, *saved)
    vramp.load_into(path, model, optimizer)
    path.write_bytes(bytes(path.stat().st_size))
    assert bits([model, optimizer]) == bits(saved)
    assert seen[-1] == bits(saved[0])


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
        lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
        lambda: nn.LSTM(3, 3),
        lambda: nn.TransformerEncoderLayer(4, 2, 4),
        pytest.param(
            lambda: torch.jit.script(nn.Linear(3, 3)),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript"),
        ),
        lambda: torch.optim.swa_utils.AveragedModel(nn.Linear(3, 3)),
    ],
)
def test_torchs_own_modules(path, build):
    saved, model = build(), build()
    torch.save(saved.state_dict(), path)
    vramp.load_into(path, model)
    assert bits(model) == bits(saved)


def test_a_pending_backward_pass_is_invalidated(path):
    model = network(1)
    torch.save(network(0).state_dict(), path)
    loss = model(torch.randn(5, 4)).sum()
    vramp.load_into(path, model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_model_made_in_inference_mode(path, dtype):
    with torch.inference_mode():
        model = network(1).to(dtype)
    torch.save(network(0).state_dict(), path)
    vramp.load_into(path, model)
    assert bits(model) == bits(network(0).to(dtype))


def before_reading(monkeypatch, action):
    read_ranges = _native.read_ranges
    monkeypatch.setattr(_native, "read_ranges", lambda *all: (action(), read_ranges(*all)))


def test_a_file_renamed_over_the_checkpoint_is_not_mixed_in(path, tmp_path, monkeypatch):
    model = network(1)
    torch.save(network(0).state_dict(), path)
    torch.save(network(2).state_dict(), tmp_path / "newer")
    before_reading(monkeypatch, lambda: os.replace(tmp_path / "newer", path))
    vramp.load_into(path, model)
    assert bits(model) == bits(network(0))


@pytest.mark.parametrize("length", [100, 100_000])
def test_a_file_rewritten_during_the_load_is_reported(path, monkeypatch, length):
    save_file(network(0).state_dict(), path)
    before_reading(monkeypatch, lambda: os.truncate(path, length))
    with pytest.raises(RuntimeError, match="may be partly restored"):
        vramp.load_into(path, network(1))


def test_ctrl_c_stops_the_copy_and_says_so(path, monkeypatch, request):
    # A shell starts its background jobs with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    model = holding(x=torch.zeros(1 << 25, dtype=torch.uint8))
    torch.save({"x": torch.ones_like(model.x)}, path)
    # Two million reads leave time to interrupt. The thread runs only if the GIL is released.
    monkeypatch.setattr(copies, "PIECE_BYTES", 16)
    monkeypatch.setattr(copies, "THREADS", 1)

    def interrupt_once_begun():
        while not model.x[0]:
            pass
        signal.raise_signal(signal.SIGINT)

    before_reading(monkeypatch, threading.Thread(target=interrupt_once_begun, daemon=True).start)
    with pytest.warns(RuntimeWarning, match="partly restored"), pytest.raises(KeyboardInterrupt):
        vramp.load_into(path, model)
    assert (model.x[0], model.x[-1]) == (1, 0)


def test_importing_vramp_does_not_import_torch():
    script = "import sys, vramp._checkpoint_advice; vramp.load_into; print('torch' in sys.modules)"
    assert output_of(*python(script)) == "False"


def test_the_example_runs():
    printed = output_of(sys.executable, ROOT / "examples/reload_checkpoint.py")
    assert printed.endswith("The weights are identical.")
