"""The eight workloads: what they hold, by NVML too, and that no bit of their results changes."""

import csv
import fcntl
import gzip
import json
import threading
import time

import pytest

from bench.summary import LIVE_MIB
from tests.gpu.support import only_vramp, outside_the_tree
from tests.helpers import GIB, MIB, ROOT, VRAMP, hear, python

pytestmark = [pytest.mark.gpu, only_vramp]
STEPS = 2

# Every process imports first, and then waits for its turn on the GPU.
WHOLE = """
    import gc, json, os, sys, pynvml, torch
    from bench import workloads
    workloads.import_libraries(sys.argv[1])
    print(flush=True); input()
    report = workloads.run(sys.argv[1])
    gc.collect(); torch.cuda.empty_cache(); pynvml.nvmlInit()
    listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    left = sum(process.usedGpuMemory for process in listed if process.pid == os.getpid())
    print(json.dumps(report | {"overhead": left - torch.cuda.memory_reserved()}), flush=True)
    os._exit(0)
"""
DETERMINISTIC = f"""
    import atexit, json, os, sys, torch
    from bench import workloads
    workloads.import_libraries(sys.argv[1])
    torch.use_deterministic_algorithms(True)
    # Filling new tensors would hide a kernel that depends on what a block held before.
    torch.utils.deterministic.fill_uninitialized_memory = False
    print(flush=True); input()
    report = workloads.run(sys.argv[1], steps={STEPS})
    print(json.dumps(report | {{"on": torch.cuda.get_allocator_backend()}}), flush=True)
    atexit._run_exitfuncs(); os._exit(0)
"""


@pytest.fixture
def env():
    # torchvision would spend minutes compiling its deterministic `roi_align`.
    return outside_the_tree | {"TORCHDYNAMO_DISABLE": 1}


@pytest.fixture
def turn(tmp_path_factory):
    """A file to lock. Beside many other jobs, moving pages is so slow that the pool holds more."""
    with (tmp_path_factory.getbasetemp().parent / "workloads.lock").open("w") as lock:
        yield lock


def live_in_first_steps(name):
    with gzip.open(ROOT / f"bench/traces/{name}.csv.gz", "rt") as trace:
        sizes, live, peak, steps = {}, 0, 0, 0
        for row in csv.DictReader(trace):
            if row["op"] == "alloc":
                live += sizes.setdefault(row["id"], int(row["bytes"]))
            elif row["op"] == "free":
                live -= sizes[row["id"]]
            elif (steps := steps + 1) == STEPS:
                return peak
            peak = max(peak, live)
    raise AssertionError("the trace is too short")


def finish(job, pause=0.03):
    """The job's report, its errors, and the most that NVML showed for it and its children."""
    nvml, psutil = map(pytest.importorskip, ["pynvml", "psutil"])
    nvml.nvmlInit()
    card, outputs, most = nvml.nvmlDeviceGetHandleByIndex(0), [], 0
    # A launcher's last child is the command, after its two sentinels.
    while len(children := psutil.Process(job.pid).children()) < 3 and "run" in job.args:
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.01)
    ids = {job.pid, *(child.pid for child in children)}
    reader = threading.Thread(target=lambda: outputs.extend(job.communicate("\n")))
    reader.start()
    while reader.is_alive():
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(card)
        most = max(most, sum(each.usedGpuMemory or 0 for each in processes if each.pid in ids))
        reader.join(pause)
    assert job.returncode == 0, outputs[1]
    assert most, "NVML does not show the job. In a container, share the host's process ids."
    report = json.loads(outputs[0])
    assert "out_of_memory" not in report
    return report, outputs[1], most


@pytest.mark.parametrize("name", LIVE_MIB)
def test_memory_and_results(start, name, turn):
    pytest.importorskip("peft")
    pytest.importorskip("torch_geometric")
    deterministic = ["env", "CUBLAS_WORKSPACE_CONFIG=:4096:8", *python(DETERMINISTIC), name]
    # The limit's default headroom is 1 GiB.
    limit = int(0.8 * live_in_first_steps(name)) + GIB
    squeezed = ["--limit", f"{limit}B", "--spill", "12G"]
    launchers = [], [*VRAMP, "run"], [*VRAMP, "run", *squeezed]
    short_jobs = [start(*launcher, *deterministic) for launcher in launchers]
    whole_job = start(*VRAMP, "run", *python(WHOLE), name)
    for job in (*short_jobs, whole_job):
        hear(job)
    fcntl.flock(turn, fcntl.LOCK_EX)
    # Each question holds the driver up, and the peak lasts for the whole warm pass.
    whole, _, whole_by_nvml = finish(whole_job, pause=0.3)
    (stock, _, stock_by_nvml), (ours, _, _), (spilled, errors, limited) = map(finish, short_jobs)
    fcntl.flock(turn, fcntl.LOCK_UN)

    # The context and libraries are what is left once the pool is empty. The short stock run has
    # loaded fewer kernels, so it can only show that no large part of that is ours.
    beyond_stock = whole["overhead"] - (stock_by_nvml - stock["peak_reserved"])
    held = [whole["peak_reserved"], whole_by_nvml - whole["overhead"]]
    ratios = [size / (LIVE_MIB[name] * MIB) for size in held]
    print(f"{name}: held {ratios[0]:.4f} of live, {ratios[1]:.4f} by NVML;", end=" ")
    print(f"overhead {beyond_stock // MIB} MiB beyond stock's;", end=" ")
    print(f"{limited / limit:.3f} of its limit; {errors.splitlines()[-1]}")
    assert [report["on"] for report in (stock, ours, spilled)] == ["native", "vramp", "vramp"]
    assert stock["last_result"] == ours["last_result"] == spilled["last_result"]
    assert max(ratios) <= 1.02
    assert beyond_stock < 256 * MIB
    assert "is spilling" in errors
    assert limited <= 1.01 * limit
