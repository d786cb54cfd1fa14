"""Reservations and limits. The neighbour fills the whole card, so these must run on their own."""

import json
import sys
import time

import pytest

from tests.gpu.support import only_vramp, outside_the_tree
from tests.helpers import GIB, MIB, ROOT, VRAMP, hear, output_of, python, run, tell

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
LEAVES_6_GB = """
    import torch
    free, _ = torch.cuda.mem_get_info()
    most = torch.empty(free - 6_000_000_000, dtype=torch.uint8, device="cuda")
    print(flush=True); input()
"""
# Each library and each kernel takes memory of its own when it is first used.
FIRST_USES = """
    import torch
    print(flush=True); input()
    ballast = [torch.full((1 << 24,), index, device="cuda") for index in range(64)]
    x = torch.randn(512, 512, device="cuda")
    heads = x.half().view(1, 8, 512, 64)
    for use in (
        lambda: x @ x,
        lambda: torch.nn.Conv2d(8, 8, 3).cuda()(x.view(2, 8, 128, 128)).sum().backward(),
        lambda: torch.nn.LSTM(512, 64).cuda()(x),
        lambda: torch.fft.fft2(x),
        lambda: torch.linalg.svd(x),
        lambda: x.to_sparse_csr() @ x,
        lambda: torch.special.bessel_j0(x).sort().values.cumsum(1).topk(3),
        lambda: torch.nn.functional.scaled_dot_product_attention(heads, heads, heads),
    ):
        for each in ballast:
            each.add_(1)
        use()
    assert all(each.min() == each.max() == index + 8 for index, each in enumerate(ballast))
    print("right")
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
    return outside_the_tree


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


def test_a_job_that_needs_more_than_its_limit_runs_out_within_it(start):
    nvml = pytest.importorskip("pynvml")
    nvml.nvmlInit()
    card = nvml.nvmlDeviceGetHandleByIndex(0)
    before = most = nvml.nvmlDeviceGetMemoryInfo(card).used
    script = "import torch; blocks = [torch.ones(1 << 20, device='cuda') for _ in range(1024)]"
    job = start(*VRAMP, "run", "--limit", "4G", *python(script))
    while job.poll() is None:
        most = max(most, nvml.nvmlDeviceGetMemoryInfo(card).used)
        time.sleep(0.005)
    assert 3 * GIB < most - before <= 1.01 * 4 * GIB
    assert "reached its --limit" in job.stderr.read()


def test_the_torchrun_recipe(env):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launcher = [*VRAMP, "run", "--reserve", "6G", "--gpus", "1"]
    result = run(*launcher, *torchrun, "-m", "tests.gpu.distributed", "gloo", env=env, cwd=ROOT)
    print(result.stderr)
    assert result.stdout.count("matched on vramp") == 2
    assert "of the 6.00 GiB reserved" in result.stderr


def test_the_ray_recipe(env):
    pytest.importorskip("ray")
    script = f"""
        import subprocess, ray

        @ray.remote(num_gpus=1, runtime_env={{"env_vars": {{"VRAMP_RESERVE": "4G"}}}})
        def task():
            import torch
            total = torch.ones(1 << 28, device="cuda").sum().item()
            torch.cuda.empty_cache()
            return total, subprocess.check_output({[*VRAMP, "status", "--json"]}, text=True)

        ray.init(address="local", num_cpus=1, include_dashboard=False, log_to_driver=False)
        print(*ray.get(task.remote()))
    """
    printed = output_of(*python(script), env=env | {"RAY_USAGE_STATS_ENABLED": 0})
    total, status = printed.split(maxsplit=1)
    holders = json.loads(status)["devices"][0]["holders"]
    assert float(total) == 1 << 28
    assert any(3.4 * GIB < holder["bytes"] < 4.2 * GIB for holder in holders), holders


def test_a_spilling_job_that_has_filled_the_card_can_still_start_libraries(start):
    neighbour = start(*python(LEAVES_6_GB))
    job = start(*VRAMP, "run", "--spill", "12G", *python(FIRST_USES))
    hear(job)
    hear(neighbour)
    tell(job)
    output, errors = job.communicate()
    assert output.strip() == "right", errors
    assert "spilling" in errors
