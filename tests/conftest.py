import contextlib
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest
import torch

from tests import fake_cuda
from tests.helpers import ROOT, environment

# So that a case which differs from stock PyTorch shows how.
pytest.register_assert_rewrite("tests.autograd_cases", "tests.recompute_cases")


def pytest_collection_modifyitems(items):
    # Counting devices goes through NVML, and so leaves CUDA unstarted.
    if torch.cuda.device_count() == 0:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="this machine has no NVIDIA GPU"))


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    return fake_cuda.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def simulated(fake_driver):
    """Variables under which a process sees one simulated GPU of 512 MiB, and no real one."""
    # The GPU's memory is a file. In `tmp_path`, which pytest keeps, each run would leave gigabytes.
    with tempfile.TemporaryDirectory() as gpus:
        own = {"FAKE_CUDA_DIR": Path(gpus), "VRAMP_QUEUE": f"-{uuid.uuid4().hex[:8]}"}
        yield fake_driver | own | {"CUDA_VISIBLE_DEVICES": None, "SLURM_JOB_ID": None}


@pytest.fixture
def start(env):
    """Starts processes under the module's `env`, and kills them afterwards."""
    processes = []

    def start(*command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(
            subprocess.Popen(command, env=environment(env), cwd=ROOT, text=True, **pipes)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
        for pipe in (process.stdin, process.stdout, process.stderr):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()
