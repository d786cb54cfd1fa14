"""The host monitor, with the real driver and NVML."""

import pytest

from tests.gpu.support import only_vramp
from tests.helpers import MIB, VRAMP
from tests.watching import JOBS, recorded, said, until, warned

pytestmark = [pytest.mark.gpu, only_vramp]

# Each job starts apart from any enclosing one, since a warning is given once in a job.
APART = {"VRAMP_JOB": None, "VRAMP_RECORD": None}


def test_workers_with_contexts_are_warned_of(tmp_path):
    command = [*VRAMP, "run", "--record", tmp_path, *JOBS, "workers_on_the_gpu", "spawn"]
    result = until(warned, *command, env=APART)
    print(result.stderr)
    assert result.returncode == 0
    (warning,) = said(result)
    assert "of 2 DataLoader workers" in warning
    found = recorded(tmp_path)["worker_context"]
    print(found)
    # The parent never used the GPU.
    assert {process["worker"] for process in found["processes"] if process["contexts"]} == {True}
    # A size is unknown where NVML gives the host's process ids.
    size = found["workers"]["gpu_bytes"]
    assert size is None or 100 * MIB < size < 2048 * MIB


def test_forks_of_a_parent_on_the_gpu_are_healthy_and_its_pinned_memory_is_seen(tmp_path):
    def pinned():
        processes = recorded(tmp_path).get(None, {}).get("processes", [])
        return sum(process["pinned_bytes"] for process in processes)

    command = [*VRAMP, "run", "--record", tmp_path, *JOBS, "pinned"]
    result = until(lambda _: pinned() >= 512 * MIB, *command, env=APART, timeout=25)
    print(result.stderr, recorded(tmp_path))
    assert (result.returncode, said(result)) == (0, [])
    # A context pins some memory for itself.
    assert 512 * MIB <= pinned() < 768 * MIB
