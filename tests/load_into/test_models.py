"""Restoring models: keys, ties, wrappers and hooks."""

import pytest
import torch
import vramp
from safetensors.torch import save_file, save_model
from torch import nn

from tests.checkpoints import addresses, bits, holding, network
from tests.load_into.support import refuses, save, trained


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
