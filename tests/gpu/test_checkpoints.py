"""`vramp.load_into`, and reloading with plain `torch.load`."""

from contextlib import contextmanager

import pytest
import torch
import vramp
from safetensors.torch import save_file
from torch import nn

from tests.checkpoints import addresses, bits, holding, train
from tests.gpu.support import allow, block, delay, holds, only_vramp, small_model
from tests.helpers import GIB, MIB, output_of, python

pytestmark = pytest.mark.gpu


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "checkpoint"
    (tmp_path / "checkpoint").unlink(missing_ok=True)


@contextmanager
def at_most(extra):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    yield
    assert torch.cuda.max_memory_allocated() - allocated <= extra
    assert torch.cuda.max_memory_reserved() - reserved <= extra


def save(path, model, optimizer):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 7}, path)


def test_identical_bits_with_no_second_copy(path):
    model = nn.Sequential(*(nn.Linear(3001, 3001, device="cuda") for _ in range(3)))
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    save(path, model, optimizer)
    expected, before = bits([model, optimizer]), addresses(model, optimizer)
    train(model, optimizer)
    with at_most(16 * MIB):
        assert vramp.load_into(path, model, optimizer) == {"epoch": 7}
    # As a bool, since pytest would take minutes to describe a difference.
    is_identical = bits([model, optimizer]) == expected
    assert is_identical
    assert addresses(model, optimizer) == before


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}])
def test_a_new_optimizer_resumes_exactly(path, options):
    models = small_model(0), small_model(1)
    saved, restored = ((m, torch.optim.AdamW(m.parameters(), **options)) for m in models)
    train(*saved)
    save(path, *saved)
    vramp.load_into(path, *restored)
    assert restored[1].state[models[1][0].weight]["step"].is_cuda == bool(options)
    train(*saved)
    train(*restored)
    is_identical = bits(restored) == bits(saved)
    assert is_identical


@pytest.mark.parametrize("write", [torch.save, save_file])
def test_conversions_take_no_more_memory(path, write):
    values = torch.randn(32, 64, 64, 64)
    on_gpu = torch.zeros_like(values, device="cuda")
    with_gaps = torch.zeros(32, 64, 64, 128, device="cuda")
    model = holding(
        same=on_gpu,
        narrower=on_gpu.bfloat16(),
        wider=on_gpu.double(),
        channels_last=on_gpu.half().contiguous(memory_format=torch.channels_last),
        gaps=with_gaps[..., ::2],
        host=torch.zeros_like(values).pin_memory(),
    )
    saved = {key: values.clone() for key in model.state_dict()}
    if write is torch.save:
        saved["same"] = values.contiguous(memory_format=torch.channels_last)
    write(saved, path)
    with at_most(16 * MIB):
        vramp.load_into(path, model)
    for key, tensor in model.state_dict().items():
        assert torch.equal(tensor.cpu(), values.to(tensor.dtype)), key
    assert holds(with_gaps[..., 1::2], 0)


def test_queued_work_comes_first_and_later_work_sees_the_result(path):
    torch.save({"x": torch.full([64 * MIB], 3, dtype=torch.uint8)}, path)
    model, earlier, side = holding(x=block(64 * MIB, 1)), block(64 * MIB, 0), torch.cuda.Stream()
    delay(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        delay(500)
        earlier.copy_(model.x)
        model.x.fill_(2)
    vramp.load_into(path, model)
    later = model.x.clone()
    torch.cuda.synchronize()
    assert holds(earlier, 1)
    assert holds(later, 3)
    assert holds(model.x, 3)


def test_a_model_with_hooks_takes_no_second_copy_and_is_put_back(path):
    model = nn.Sequential(*(nn.Linear(2048, 2048, device="cuda") for _ in range(3)))
    model.register_load_state_dict_post_hook(lambda *_: None)
    saved = {key: torch.randn(value.shape) for key, value in model.state_dict().items()}
    torch.save(saved, path)
    with at_most(16 * MIB):
        vramp.load_into(path, model)
    torch.save({"0.weight": torch.zeros(2048, 2048)}, path)
    with pytest.raises(ValueError, match="Missing key"):
        vramp.load_into(path, model)
    assert all(torch.equal(value.cpu(), saved[key]) for key, value in model.state_dict().items())


@only_vramp
def test_running_out_in_torch_load_names_the_second_copy(path):
    model = holding(x=block(128 * MIB, 5))
    torch.save(model.state_dict(), path)
    model.x.zero_()
    allow(16 * MIB)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        torch.load(path)
    (message,) = caught.value.args
    assert message.startswith("CUDA out of memory. Tried to allocate 128.00 MiB.")
    assert all(part in message for part in ("second copy", 'map_location="cpu"', "load_into"))
    vramp.load_into(path, model)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert holds(model.x, 5)


GROW_AND_RELOAD = """
    import sys, torch
    model = torch.nn.Sequential(torch.nn.Linear(260, 260, device="cuda"))
    for width in range(260, 21 * 260, 260):
        torch.save(model.state_dict(), sys.argv[1])
        model.append(torch.nn.Linear(width, width + 260, device="cuda"))
        model.load_state_dict(torch.load(sys.argv[1]), strict=False)
    print(torch.cuda.memory_stats()["requested_bytes.all.peak"], torch.cuda.max_memory_reserved())
"""


@only_vramp
def test_growing_and_reloading_leaves_no_holes(path):
    live, held = map(int, output_of(*python(GROW_AND_RELOAD), path).split())
    assert live > GIB
    assert held <= 1.01 * live
