"""Copying into tensors: dtypes, layouts, and what can interrupt it."""

import os
import signal
import threading

import pytest
import torch
import vramp
from safetensors.torch import save_file
from vramp import _native
from vramp._checkpoint import copies

from tests.checkpoints import bits, holding, network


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
