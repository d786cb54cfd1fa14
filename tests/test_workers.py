"""The host monitor, on real DataLoaders under real limits."""

import re
import shutil
import sys

import pytest

from tests.confinement import memory_limit, privately, shared_memory
from tests.helpers import MIB, VRAMP, output_of, python, run
from tests.watching import JOBS, held, recorded, said, until, warned

LIMIT = 900 * MIB


@pytest.fixture
def limited():
    with memory_limit(LIMIT) as prefix:
        yield prefix


@pytest.fixture(scope="module")
def killed_at_the_limit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    with memory_limit(LIMIT) as prefix:
        nested = [*VRAMP, "run", "--record", folder, *VRAMP, "run"]
        return run(*prefix, *nested, *JOBS, "copy_on_read"), folder


def test_a_kill_at_the_limit_is_foretold_and_explained_once(killed_at_the_limit):
    result, _ = killed_at_the_limit
    warning, death = said(result)
    assert "Host memory (RAM) is on course to run out" in warning
    assert "ran out, and the kernel killed" in death
    assert "of 900.00 MiB in use under the cgroup's limit" in death
    for words in ["  3 DataLoader workers", "A worker costs", "would fit", "copy-on-read"]:
        assert words in result.stderr.split(death)[1]


def test_the_figures_of_a_kill_are_recorded(killed_at_the_limit):
    _, folder = killed_at_the_limit
    found = recorded(folder)
    assert set(found) == {"ram_running_out", "ram_kill", None}
    death = found["ram_kill"]
    assert (death["limit"], death["ram"]["size_bytes"]) == ("cgroup", LIMIT)
    assert 0.8 * LIMIT < held(death) < 1.05 * LIMIT
    workers = death["workers"]
    assert (workers["count"], workers["copy_on_read"]) == (3, True)
    assert workers["full_ram_bytes"] > 300 * MIB
    assert workers["fit_in_ram"] <= 1
    assert output_of(*VRAMP, "explain", folder).startswith(death["summary"])


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_page_shows_a_kill(killed_at_the_limit, tmp_path):
    from playwright.sync_api import sync_playwright

    output_of(*VRAMP, "explain", killed_at_the_limit[1], "--html", tmp_path / "page.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((tmp_path / "page.html").as_uri())
        assert "Host memory (RAM) ran out" in page.text_content("h1")
        assert "3 DataLoader workers" in page.locator(".host").first.text_content()


def test_a_job_that_is_killed_at_once_is_named_harmlessly(limited):
    script = r"""
        import time
        open("/proc/self/comm", "wb").write(b"a\x1b[2J\xff) b")
        time.sleep(1)
        b"x" * (1 << 30)
    """
    result = run(*limited, *VRAMP, "run", *python(script), "secret")
    assert result.returncode == 128 + 9
    assert re.search(r"the kernel killed process \d+ \(a.\[2J.\) b\)", said(result)[-1])
    assert "\x1b" not in result.stderr
    assert "secret" not in result.stderr


def test_a_big_dataset_and_a_full_page_cache_are_healthy(limited, tmp_path):
    result = run(*limited, *VRAMP, "run", "--record", tmp_path, *JOBS, "big_dataset", LIMIT)
    assert (result.returncode, said(result)) == (0, []), result.stderr
    (peak,) = recorded(tmp_path).values()
    assert 0.75 * LIMIT < peak["ram"]["used_bytes"] < 0.9 * LIMIT
    assert (peak["workers"]["count"], peak["workers"]["copy_on_read"]) == (2, False)


def test_the_peak_has_a_worker_that_added_little(tmp_path):
    result = run(*VRAMP, "run", "--record", tmp_path, *JOBS, "late_worker")
    assert (result.returncode, said(result)) == (0, []), result.stderr
    assert recorded(tmp_path)[None]["workers"]["count"] == 2


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_peak_without_workers_is_found_and_so_is_their_cost(when, tmp_path):
    result = run(*VRAMP, "run", "--record", tmp_path, *JOBS, "spike", when)
    assert (result.returncode, said(result)) == (0, []), result.stderr
    peak = recorded(tmp_path)[None]
    assert held(peak) > 600 * MIB
    assert [process["worker"] for process in peak["processes"]] == [False]
    assert peak["workers"]["count"] == 2
    assert peak["advice"][0].startswith("A worker costs")


def test_pages_that_only_workers_share_are_counted_once(tmp_path):
    def has_both(_):
        return held(recorded(tmp_path).get(None, {})) > 1200 * MIB

    result = until(has_both, *VRAMP, "run", "--record", tmp_path, *JOBS, "rewriting_parent")
    assert (result.returncode, said(result)) == (0, []), result.stderr
    peak = recorded(tmp_path)[None]
    assert 1200 * MIB < held(peak) < 1800 * MIB
    assert peak["workers"]["count"] == 2


def test_workers_are_not_taken_for_those_of_another_loader(tmp_path):
    with memory_limit(2400 * MIB) as prefix:
        result = run(*prefix, *VRAMP, "run", "--record", tmp_path, *JOBS, "two_loaders")
    assert (result.returncode, said(result)) == (0, []), result.stderr
    peak = recorded(tmp_path)[None]
    assert peak["workers"]["count"] == 6
    assert held(peak) == pytest.approx(peak["ram"]["used_bytes"], rel=0.15)


def test_copy_on_read_with_room_to_spare_is_recorded_without_a_warning(tmp_path):
    def has_copied(_):
        workers = recorded(tmp_path).get(None, {}).get("workers")
        return workers and workers["copied_bytes"] > 150 * MIB

    result = until(has_copied, *VRAMP, "run", "--record", tmp_path, *JOBS, "copy_on_read_at_once")
    assert (result.returncode, said(result)) == (0, []), result.stderr
    workers = recorded(tmp_path)[None]["workers"]
    assert workers["copy_on_read"]
    assert workers["copied_bytes"] == pytest.approx(400_000 * 464, rel=0.25)


def test_batches_that_fill_shared_memory_are_warned_of(tmp_path):
    command = [*VRAMP, "run", "--record", tmp_path, *JOBS, "deep_prefetch"]
    result = until(warned, *shared_memory(48 * MIB), *command)
    assert re.match(r"warning: Shared memory .* of 48.00 MiB", said(result)[0]), result.stderr
    workers = recorded(tmp_path)["shared_running_out"]["workers"]
    assert workers["shared_bytes"] == pytest.approx(23 * MIB, rel=0.1)
    assert workers["fit_in_shared"] in (1, 2)


def test_a_bus_error_in_full_shared_memory_is_explained():
    result = run(*shared_memory(48 * MIB), *VRAMP, "run", *JOBS, "bus_error_in_shared_memory")
    assert len(said(result)) == 2, result.stderr
    warning, death = said(result)
    assert warning.startswith("warning: Shared memory")
    assert re.match(r"Shared memory .* ran out.* of 48.00 MiB in use", death)
    for words in ["batches from 2 DataLoader workers", "size, 1 would fit", "--shm-size"]:
        assert words in result.stderr.split(death)[1]


@pytest.mark.parametrize(
    ("job", "signal"), [("killed_worker", "Killed"), ("bus_error_in_a_cut_off_file", "Bus error")]
)
def test_other_deaths_are_not_blamed_on_memory(job, signal):
    result = run(*VRAMP, "run", *JOBS, job)
    assert f"killed by signal: {signal}" in result.stderr
    assert said(result) == []


def test_a_plain_kill_near_the_limit_is_not_blamed_on_it(limited):
    script = f"""
        import os, time
        held = b"x" * {LIMIT * 85 // 100}
        time.sleep(0.6)
        os.kill(os.getpid(), 9)
    """
    result = run(*limited, *VRAMP, "run", *python(script))
    assert (result.returncode, said(result)) == (128 + 9, [])


def test_a_kernel_that_tells_nothing_does_no_harm():
    hidden = privately("mount -t tmpfs tmpfs /proc")
    result = run(*hidden, *VRAMP, "run", "sh", "-c", "sleep 0.7; kill -9 $$")
    assert (result.returncode, said(result)) == (128 + 9, [])
    assert "panicked" not in result.stderr


@pytest.fixture
def env(simulated):
    return simulated | {"FAKE_CUDA_CONTEXT_MIB": 612, "FAKE_CUDA_GPUS": 2}


@pytest.mark.parametrize(("offset", "size"), [(0, " of 612.00 MiB"), (1 << 24, "")])
def test_workers_with_contexts_are_warned_of_whichever_ids_nvml_gives(env, offset, size):
    env["FAKE_CUDA_PID_OFFSET"] = offset
    result = until(warned, *VRAMP, "run", *JOBS, "workers_on_the_gpu", "fork", env=env)
    (warning,) = said(result)
    assert re.match(rf"warning: . of 2 DataLoader workers holds? a GPU context{size},", warning)


def test_other_children_may_use_the_gpu(env, tmp_path):
    result = run(*VRAMP, "run", "--record", tmp_path / "r", *JOBS, "child_on_the_gpu", env=env)
    assert (result.returncode, said(result)) == (0, []), result.stderr
    assert recorded(tmp_path / "r")[None]["workers"]["gpu_bytes"] is None


RANK = """
    import ctypes, os, sys, time
    driver, rank = ctypes.CDLL("libcuda.so.1"), int(os.environ["RANK"])
    for gpu in {rank, 0 if sys.argv[1] == "astray" else rank}:
        driver.cudaSetDevice(gpu)
        assert driver.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1)) == 0
    sys.stdin.read() if sys.argv[1] == "astray" else time.sleep(3.5)
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def test_a_rank_on_another_ranks_gpu_is_named(env):
    result = until(
        warned, *VRAMP, "run", *TORCHRUN, "--no-python", *python(RANK), "astray", env=env
    )
    assert said(result) == ["warning: Ranks hold 612.00 MiB on GPU 0, which is another rank's."]
    assert re.search(r"612.00 MiB  process \d+ \(python.*, rank 1\)", result.stderr)


def test_ranks_on_their_own_gpus_are_healthy(env):
    result = run(*VRAMP, "run", *TORCHRUN, "--no-python", *python(RANK), "home", env=env)
    assert (result.returncode, said(result)) == (0, []), result.stderr
