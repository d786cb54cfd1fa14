"""Reservations and limits. The neighbour fills the whole card, so these must run on their own."""

import json
import sys
import time

import pytest

from tests.gpu.support import only_vramp
from tests.helpers import GIB, MIB, VRAMP, hear, output_of, python, tell

pytestmark = [pytest.mark.gpu, only_vramp]

# Takes all that is free, and when told, goes on taking without pause.
NEIGHBOUR = """
    import ctypes
    cuda, address, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64(), ctypes.c_void_p()
    cuda.cuInit(0)
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    cuda.cuCtxSetCurrent(context)
    def take(size):
        while cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0:
            pass
    for size in (1 << 30, 1 << 25, 1 << 21):
        take(size)
    print(flush=True); input()
    while True:
        take(1 << 21)
"""
TRAINING = """
    import sys, torch
    from tests.gpu.support import batches, block, small_model, train
    print(flush=True); input()
    model, inputs = small_model(), batches(5)
    if sys.argv[1] == "graphs":
        model = torch.compile(model, mode="reduce-overhead")
    train(model, inputs, lambda: block(1 << 30, 1))
    print(flush=True); input()
    for _ in range(4):
        torch.cuda.empty_cache()
        losses = train(model, inputs, lambda: block(1 << 30, 1))
    print(losses[-1])
"""
TWO_RANKS = f"""
    import subprocess as s, sys
    ranks = [s.Popen({python(TRAINING)!r} + ["eager"], stdin=s.PIPE, stdout=s.PIPE) for _ in "ab"]
    for _ in range(2):
        assert all(rank.stdout.readline() for rank in ranks)
        print(flush=True); input()
        for rank in ranks:
            rank.stdin.write(b"\\n"); rank.stdin.flush()
    (loss,) = {{float(rank.stdout.read()) for rank in ranks}}
    print(loss)
"""


@pytest.fixture
def env():
    return {"VRAMP_ENABLE": None, "VRAMP_TREE": None}


@pytest.mark.parametrize(
    ("size", "command"),
    [
        ("3G", [*python(TRAINING), "eager"]),
        ("3G", [*python(TRAINING), "graphs"]),
        ("5G", python(TWO_RANKS)),
    ],
    ids=["eager", "reduce-overhead", "two ranks"],
)
def test_a_reserved_job_finishes_beside_a_greedy_neighbour(start, env, size, command):
    job = start(*VRAMP, "run", "--reserve", size, *command)
    hear(job)
    neighbour = start(*python(NEIGHBOUR))
    hear(neighbour)
    tell(job)
    hear(job)
    (gpu,) = json.loads(output_of(*VRAMP, "status", "--json", env=env))["devices"][:1]
    print(output_of(*VRAMP, "status", env=env))
    tell(neighbour)
    output, errors = job.communicate("\n")
    print(errors)
    assert 0 < float(output) < 1, errors
    assert gpu["unattributed_bytes"] < 128 * MIB


def test_without_a_reservation_it_dies(start):
    job = start(*VRAMP, "run", *python(TRAINING), "eager")
    hear(job)
    hear(start(*python(NEIGHBOUR)))
    assert "out of memory" in job.communicate("\n\n")[1]


@pytest.mark.parametrize("limit", [4, 8])
def test_nvml_never_shows_a_job_above_its_limit(start, limit):
    nvml = pytest.importorskip("pynvml")
    nvml.nvmlInit()
    card = nvml.nvmlDeviceGetHandleByIndex(0)
    before = most = nvml.nvmlDeviceGetMemoryInfo(card).used
    workload = [sys.executable, "bench/workloads.py", "resnet50", "--steps", "2"]
    job = start(*VRAMP, "run", "--limit", f"{limit}G", *workload)
    while job.poll() is None:
        most = max(most, nvml.nvmlDeviceGetMemoryInfo(card).used)
        time.sleep(0.005)
    print(f"{(most - before) / GIB:.3f} GiB under a limit of {limit}")
    assert most - before <= 1.01 * limit * GIB
    assert json.loads(job.stdout.read()).get("out_of_memory", False) == (limit == 4)
