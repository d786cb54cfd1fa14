"""The staging buffers, and the advice in `torch.load`, on the simulated driver."""

import sys
import textwrap

import pytest

from tests.helpers import ROOT, VRAMP, output_of

PRELUDE = """
import ctypes, os, pytest, torch, vramp
from tests.checkpoints import bits, holding
MIB = 1 << 20
driver = ctypes.CDLL("libcuda.so.1")

def noise(size):
    return torch.randint(256, (size,), dtype=torch.uint8)
"""


@pytest.fixture
def check(simulated, tmp_path):
    def run(script, launcher=(*VRAMP, "run"), **variables):
        text = f"{PRELUDE}path = {str(tmp_path / 'file')!r}\n{textwrap.dedent(script)}\nprint('ok')"
        env = simulated | variables
        assert output_of(*launcher, sys.executable, "-c", text, env=env, cwd=ROOT) == "ok"

    return run


@pytest.mark.parametrize("launcher", [(), (*VRAMP, "run")])
def test_staging_buffers_fill_two_gpus_and_the_host(check, launcher):
    script = """
        sizes = [41 * MIB + 3, 1, 2 * MIB, 0, 7 * MIB - 1, 999, 5 * MIB]
        saved = {f"t{index}": noise(size) for index, size in enumerate(sizes)}
        places = ["cuda:0", "cuda:1", "cpu"] * 3
        model = holding(**{k: torch.empty_like(saved[k], device=places.pop(0)) for k in saved})
        torch.save(saved, path)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        vramp.load_into(path, model)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
        assert bits(model) == bits(saved)
        assert driver.uploads_finished() > 25 and driver.pinned_buffers() == 0
    """
    check(script, launcher, FAKE_CUDA_GPUS=2)


def test_optimizer_state_is_created_once_and_converted_without_temporaries(check):
    check("""
        saved = torch.nn.Linear(1024, 3000)
        saved_optimizer = torch.optim.AdamW(saved.parameters())
        for parameter in saved.parameters():
            moments = {name: torch.rand_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            saved_optimizer.state[parameter] = {"step": torch.tensor(3.0), **moments}
        torch.save({"model": saved.state_dict(), "optimizer": saved_optimizer.state_dict()}, path)

        for dtype in (torch.float32, torch.bfloat16):
            model = torch.nn.Linear(1024, 3000, device="meta", dtype=dtype).to_empty(device="cuda")
            optimizer = torch.optim.AdamW(model.parameters())
            for created in (4, 0):
                before = torch.cuda.memory_stats()["allocation.all.allocated"]
                vramp.load_into(path, model, optimizer)
                assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + created
            saved_optimizer.state.clear()
            saved.to(dtype)
            saved_optimizer.load_state_dict(torch.load(path)["optimizer"])
            assert bits([model, optimizer]) == bits([saved, saved_optimizer])
            state = optimizer.state[model.weight]
            assert state["exp_avg"].is_cuda and not state["step"].is_cuda
    """)


def test_a_driver_failure_is_an_error_and_frees_the_buffers(check):
    check("""
        saved = {"x": noise(20 * MIB)}
        torch.save(saved, path)
        model = holding(x=torch.empty_like(saved["x"], device="cuda"))
        calls = ["cuStreamCreate", "cuMemHostAlloc", "cuEventCreate", "cuEventSynchronize"]
        for call in [*calls, "cuMemcpyHtoDAsync_v2"]:
            os.environ["FAKE_CUDA_FAIL"] = call
            with pytest.raises(RuntimeError, match=f"failure .from {call.removesuffix('_v2')}"):
                vramp.load_into(path, model)
            assert driver.pinned_buffers() == 0
        os.environ["FAKE_CUDA_FAIL"] = "cuEventRecord"
        vramp.load_into(path, model)
        assert bits(model) == bits(saved)
    """)


def test_running_out_in_torch_load_names_the_second_copy(check):
    check(
        """
        from torch import load
        from vramp import _patches
        _patches.advise_on_load()
        _patches.advise_on_load()

        model = holding(x=torch.empty(40 * MIB, dtype=torch.uint8, device="cuda"))
        torch.save(model.state_dict(), path)
        for options in ({}, {"map_location": "cuda"}, {"mmap": True}):
            with pytest.raises(torch.OutOfMemoryError) as caught:
                load(path, **options)
            (message,) = caught.value.args
            assert message.startswith("CUDA out of memory. Tried to allocate 40.00 MiB. GPU 0")
            assert message.count("second copy") == 1
            assert 'map_location="cpu"' in message and "vramp.load_into" in message
        with pytest.raises(torch.OutOfMemoryError) as caught:
            model.x.clone()
        assert "torch.load" not in str(caught.value)
        assert bits(load(path, map_location="cpu")) == bits(model)
        vramp.load_into(path, model)
    """,
        FAKE_CUDA_PAGES=32,
    )
