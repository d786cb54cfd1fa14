"""`--record` and PyTorch's own snapshots, from real programs on the simulated driver."""

import gzip
import json
import os
import pickle
import signal
import sys

import pytest

from tests.helpers import MIB, ROOT, VRAMP, output_of, python, run, vramp_lines

JOB = ROOT / "tests/leaky_job.py"
LEAKING_LINE = next(
    n for n, line in enumerate(JOB.read_text().splitlines(), 1) if "The leak" in line
)


def explain(*paths):
    return json.loads(output_of(*VRAMP, "explain", *paths, "--json"))["devices"]


@pytest.fixture
def record(simulated, tmp_path):
    def record(*arguments, prefix=(), **variables):
        command = [*VRAMP, "run", "--record", tmp_path / "récordings", *prefix, sys.executable, JOB]
        record.result = run(*command, *arguments, env=simulated | variables)
        return tmp_path / "récordings"

    return record


def assert_leak_is_found(device):
    (leak,) = device["leaks"]
    assert (leak["file"], leak["line"]) == (str(JOB), LEAKING_LINE)
    assert (leak["bytes"], leak["bytes_per_step"]) == (12 * MIB, MIB)


@pytest.mark.parametrize("steps", ["optimizer", "loader", "manual", "unmarked"])
def test_a_recording_traces_the_leak_to_its_line(record, steps):
    (device,) = explain(record(steps, "leak"))
    assert_leak_is_found(device)
    assert (device["steps"], device["steps_inferred"]) == (12, steps == "unmarked")
    assert not device["cut_off"]


def test_a_healthy_run_has_no_leak_and_its_larger_batch_is_found(record):
    (device,) = explain(record("optimizer"))
    assert device["leaks"] == []
    assert device["peak_step"] == 7
    # In MiB: the layers, the head, and the last step's head, which is still live.
    assert device["excess"]["larger_by"] == pytest.approx((72 + 24 + 8) / (24 + 8 + 8), abs=0.01)
    assert device["lingering"][0]["bytes"] >= 8 * MIB


def test_a_snapshot_traces_the_leak_in_every_protocol(simulated, tmp_path):
    dump = tmp_path / "snapshot.pickle"
    output_of(sys.executable, JOB, "unmarked", "leak", env=simulated | {"SNAPSHOT": dump})
    (expected,) = explain(dump)
    assert_leak_is_found(expected)
    snapshot = pickle.loads(dump.read_bytes())
    assert expected["reserved_bytes"] == sum(s["total_size"] for s in snapshot["segments"])
    for protocol in range(6):
        data = pickle.dumps(snapshot, protocol)
        dump.write_bytes(gzip.compress(data) if protocol % 2 else data)
        assert explain(dump) == [expected], protocol
        dump.write_bytes(pickle.dumps(snapshot["segments"], protocol))
        assert explain(dump)[0]["allocated_bytes"] == expected["allocated_bytes"]
    dump.write_bytes(data)
    replay = json.loads(output_of(*VRAMP, "replay", dump, "--json"))
    assert replay["peak_live_bytes"] == expected["peak_live_bytes"]
    assert replay["peak_held_bytes"] < replay["recorded_held_bytes"]


def test_a_killed_job_reads_up_to_the_cut(record):
    (device,) = explain(record("optimizer", "leak", "kill"))
    assert record.result.returncode == 128 + 9
    assert device["cut_off"]
    assert_leak_is_found(device)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_job_with_no_step_that_is_killed_has_recorded_its_memory(simulated, tmp_path, number):
    script = f"""
        import os, time, torch
        kept = torch.empty(25 << 20, device="cuda")
        time.sleep(1)
        os.kill(os.getpid(), {number:d})
    """
    result = run(*VRAMP, "run", "--record", tmp_path, *python(script), env=simulated)
    assert result.returncode == 128 + number
    (device,) = explain(tmp_path)
    assert (device["peak_live_bytes"], device["cut_off"]) == (100 * MIB, True)


def test_a_forked_child_that_ends_normally_leaves_a_whole_recording(simulated, tmp_path):
    script = """
        import multiprocessing, torch
        work = lambda: torch.empty(25 << 20, device="cuda")
        multiprocessing.get_context("fork").Process(target=work).start()
    """
    output_of(*VRAMP, "run", "--record", tmp_path, *python(script), env=simulated)
    (device,) = explain(tmp_path)
    assert (device["peak_live_bytes"], device["cut_off"]) == (100 * MIB, False)


def test_a_full_disk_stops_the_recording_and_not_the_job(record):
    folder = record("optimizer", "fill-disk")
    assert (record.result.returncode, record.result.stdout) == (0, "finished\n")
    assert sum("stopped recording" in line for line in vramp_lines(record.result)) == 1
    assert explain(folder)[0]["cut_off"]


def test_a_recording_is_never_overwritten(record, tmp_path):
    taken = f'echo mine > $VRAMP_RECORD/rank3-{os.uname().nodename}-$$.vramp; exec "$@"'
    folder = record("manual", prefix=["sh", "-c", taken, "sh"], RANK=3)
    new, old = sorted(folder.iterdir())
    assert old.read_text() == "mine\n"
    assert explain(new)[0]["rank"] == 3


def test_a_folder_that_cannot_be_written_stops_the_launch():
    result = run(*VRAMP, "run", "--record", "/dev/null/recordings", "echo", "ran")
    assert (result.returncode, result.stdout) == (125, "")
    assert "can't record in" in result.stderr


def test_the_variable_alone_records_and_the_failure_is_kept(simulated, tmp_path):
    script = "import torch; torch.empty(1 << 30, device='cuda')"
    run(sys.executable, "-c", script, env=simulated | {"VRAMP_RECORD": "here"}, cwd=tmp_path)
    (failure,) = json.loads(output_of(*VRAMP, "explain", tmp_path / "here", "--json"))["failures"]
    assert failure["cause"] == "too_big_for_device"


def test_each_call_path_keeps_its_own_stack(tmp_path):
    """Known stacks are recognised from CPython's private frames. TEST_PYTHONS adds versions."""
    script = """
        import ctypes, itertools, sys, threading
        from vramp import _native
        _native.start_recording(sys.argv[1])
        note, addresses = ctypes.CDLL(_native.__file__).vramp_note_allocation, itertools.count(1)
        def through(size): note(0, *map(ctypes.c_uint64, (0, next(addresses), size)), False)
        through.__code__ = through.__code__.replace(co_filename="site-packages/library.py")
        def generator():
            while True: yield through(100)
        def work(values):
            for _ in range(1000):
                through(1)
                through(10)
                next(values)
        thread = threading.Thread(target=work, args=(generator(),))
        thread.start(); work(generator()); thread.join()
        for line in range(50):
            exec(compile("\\n" * line + "through(1000)", "made up", "exec"))
        _native.report_at_exit(False)
    """
    for number, interpreter in enumerate(
        [sys.executable, *os.environ.get("TEST_PYTHONS", "").split()]
    ):
        output_of(interpreter, *python(script)[1:], tmp_path / str(number))
        at_peak = explain(tmp_path / str(number))[0]["at_peak"]
        expected = [(9, 200_000), (13, 20_000), (12, 2000)] + [(line, 1000) for line in range(1, 8)]
        assert [(share["line"], share["bytes"]) for share in at_peak] == expected, interpreter
