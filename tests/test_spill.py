"""`--spill`, on a simulated card of 512 MiB."""

import json
import re

import psutil
import pytest

from tests.helpers import MIB, ROOT, VRAMP, output_of, python, run, vramp_lines

PRELUDE = """
        import ctypes, os, time, torch, vramp
        from vramp import _native
        from tests.helpers import MIB, wait_until
        driver = ctypes.CDLL(None)
        def empty(mib):
            return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
        def filled(mib, value):
            return torch.full((mib * MIB,), value, dtype=torch.uint8).cuda()
        def holds(tensor, value):
            return tensor.cpu().equal(torch.full_like(tensor, value, device="cpu"))
        def all_hold(tensors):
            return all(holds(tensor, value) for value, tensor in enumerate(tensors))
        def refusal(mib):
            try:
                empty(mib)
            except torch.OutOfMemoryError as error:
                return str(error)
        def host_pages():
            "The simulated driver keeps each of them in a file in memory."
            links = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
            return sum("memfd:page" in link for link in links)
"""

# 40 layers of 16 MiB.
LARGE_MODEL = """
        import tests.fake_cuda.kernels
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(40)))
        model.requires_grad_(False)
        inputs = torch.randn(1, 2048)
        expected = model(inputs)
        model.to("cuda")
"""


@pytest.fixture
def job(simulated):
    """Runs a script that must succeed."""

    def job(script, *options, spill="1G", **variables):
        options = [*options, "--spill", spill] if spill else options
        command = [*VRAMP, "run", *options, *python(PRELUDE + script)]
        result = run(*command, env=simulated | variables, cwd=ROOT)
        assert result.returncode == 0, result.stderr
        return result

    return job


def test_tensors_keep_their_bytes_as_they_move(job):
    script = """
        tensors = [filled(50, 255) for _ in range(14)]
        assert all(holds(tensor, 255) for tensor in tensors)
        for value, tensor in enumerate(tensors):
            tensor.copy_(torch.full_like(tensor, value, device="cpu"))
        assert all_hold(tensors) and all_hold(tensors)
    """
    started, peaks, summary = vramp_lines(job(script))
    assert "is spilling to host memory" in started
    assert "peak held" in peaks
    assert re.search(r"needed 700.00 MiB.* of host memory.* paged .*iB out and .*iB in", summary)
    assert "operators on host memory" not in summary


def test_a_model_larger_than_the_card_runs_and_is_told_its_slowdown_once(job):
    script = """
        # The job is judged over some seconds, after a few passes.
        for _ in range(12):
            assert model(inputs.cuda()).cpu().equal(expected)
            time.sleep(0.2)
    """
    lines = vramp_lines(job(LARGE_MODEL + script))
    (settled,) = [line for line in lines if "times as long" in line]
    assert re.search(r"needs 64\d.\d+ MiB and has 4\d\d.\d+ MiB", settled)
    assert "operators on host memory" not in lines[-1]


def test_one_request_may_take_both_the_card_and_the_host(job):
    script = """
        pattern = torch.arange(700 * MIB // 8)
        for _ in range(2):
            large = pattern.cuda()
            assert large.cpu().equal(pattern)
            del large
            torch.cuda.empty_cache()
            assert (torch.cuda.memory_reserved(), host_pages()) == (0, 0)
        assert refusal(1000)
        assert holds(filled(400, 1), 1)
    """
    job(script, spill="400M")


@pytest.mark.parametrize("spill", ["auto", "50%"])
def test_its_size_may_follow_the_hosts(job, spill):
    script = """
        assert all_hold([filled(100, value) for value in range(6)])
        print(refusal(1 << 24))
    """
    message = job(script, spill=spill).stdout
    size = float(re.search(r"--spill holds .* of its ([\d.]+) GiB", message)[1]) * (1 << 30)
    share = 1 if spill == "auto" else 0.5
    assert 0 < size <= share * psutil.virtual_memory().total + 10 * MIB


def test_install_may_start_it_after_an_error_and_raise_it_later(job):
    script = """
        tensors = [filled(100, value) for value in range(4)]
        assert refusal(200)
        vramp.install(spill="300M")
        assert not refusal(200)
        tensors += [filled(100, value) for value in range(4, 6)]
        assert "of its 300.00 MiB" in refusal(400)
        vramp.install(spill="1G")
        tensors += [filled(100, value) for value in range(6, 10)]
        assert all_hold(tensors)
    """
    assert "spilled to at most" in job(script, spill=None).stderr


def test_beyond_its_size_the_usual_error_says_to_raise_it(job):
    script = """
        tensors = [filled(100, value) for value in range(6)]
        print(refusal(200))
        assert all_hold(tensors)
    """
    message = job(script, spill="250M").stdout
    assert message.startswith("CUDA out of memory. Tried to allocate 200.00 MiB.")
    assert "of its 250.00 MiB. Raise --spill" in message


def test_the_error_suggests_it_only_where_it_would_help(job):
    script = """
        kept = filled(400, 1)
        for mib in (200, 1 << 20):
            print("`vramp run --spill 1G`" in refusal(mib))
    """
    assert job(script, spill=None).stdout == "True\nFalse\n"


def test_a_size_that_the_host_lacks_is_refused_at_the_start(simulated):
    result = run(*VRAMP, "run", "--spill", "900T", "echo", "started", env=simulated)
    assert (result.returncode, result.stdout) == (125, "")
    assert "the host can spare only" in result.stderr
    result = run(*python("import vramp; vramp.install(spill='900T')"), env=simulated)
    assert "RuntimeError: can't spill" in result.stderr


def test_a_job_that_fits_takes_no_host_memory(job):
    script = """
        for _ in range(3):
            assert all_hold([filled(50, value) for value in range(8)])
        assert host_pages() == 0
    """
    (line,) = vramp_lines(job(script))
    assert "peak held 400.00 MiB" in line


def test_a_limit_counts_as_a_full_card(job):
    script = """
        assert all_hold([filled(50, value) for value in range(8)])
        assert host_pages() > 0 and torch.cuda.max_memory_reserved() <= 200 * MIB
    """
    job(script, "--limit", "200M", VRAMP_HEADROOM="16M")


def test_host_pages_go_back_when_idle_even_if_their_stream_was_destroyed(job):
    script = """
        stream = ctypes.c_void_p()
        torch.cuda.init()
        # The simulated handles count up, and torch takes an odd one for a stream of its own.
        while not stream.value or stream.value % 2:
            assert driver.cudaStreamCreate(ctypes.byref(stream)) == 0
        kept = filled(400, 1)
        kept.data_ptr()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.value)):
            assert holds(filled(100, 2), 2)
        assert driver.cudaStreamDestroy(stream) == 0
        assert host_pages() >= 50
        wait_until(lambda: holds(filled(2, 3), 3) and host_pages() == 0)
        assert holds(kept, 1)
    """
    job(script)


def test_tensors_that_were_reloaded_on_a_full_card_come_back_to_it(job, tmp_path):
    script = f"""
        old = [filled(50, value) for value in range(9)]
        torch.save(old[:6], {str(tmp_path / "saved.pt")!r})
        for tensor in old:
            tensor.data_ptr()
        new = torch.load({str(tmp_path / "saved.pt")!r})
        del old, tensor
        assert torch.cuda.memory_allocated() == 0
        assert all_hold(new)
        assert torch.cuda.memory_allocated() == 300 * MIB
    """
    job(script)


def test_a_recording_shows_a_moved_block_as_one_allocation(job, tmp_path):
    script = """
        for _ in range(3):
            assert all_hold([filled(50, value) for value in range(16)])
            vramp.step()
    """
    assert "paged" in job(script, "--record", tmp_path / "recordings").stderr
    report = json.loads(output_of(*VRAMP, "explain", tmp_path / "recordings", "--json"))
    (device,) = report["devices"]
    assert (device["peak_live_bytes"], device["leaks"]) == (800 * MIB, [])
    # In each step, 16 allocations, as many frees, and its end.
    assert device["events"] == 3 * (2 * 16 + 1)


def test_load_into_and_report_work_under_pressure_and_pin_nothing(job, tmp_path):
    script = f"""
        def blocks(fill):
            model = torch.nn.Module()
            for index in range(14):
                model.register_buffer(f"block{{index}}", fill(index))
            return model
        saved = blocks(lambda value: torch.full((50 * MIB,), value, dtype=torch.uint8))
        torch.save(saved.state_dict(), {str(tmp_path / "saved.pt")!r})
        model = blocks(lambda _: filled(50, 255))
        assert all(holds(block, 255) for block in model.buffers())
        vramp.load_into({str(tmp_path / "saved.pt")!r}, model)
        assert vramp.report().to_dict()["largest"][0]["bytes"] == 50 * MIB
        whole_card = empty(460)
        assert torch.cuda.memory_allocated() == 460 * MIB
        del whole_card
        assert all_hold(model.buffers())
    """
    job(script)
    (tmp_path / "saved.pt").unlink()


def test_tensors_make_way_for_a_private_pool_which_never_moves(job):
    script = """
        tensors = [filled(50, value) for value in range(9)]
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            private = filled(300, 99)
            assert "MemPool" in refusal(300)
        address = _native.peek(private)
        assert all_hold(tensors)
        assert holds(private, 99) and _native.peek(private) == address
    """
    job(script)


def test_tensors_move_within_the_card_for_a_large_block(job):
    job("""
        from tests import crowded_job
        crowded_job.run()
    """)


def test_a_pointer_that_was_handed_out_stays_valid(job):
    script = """
        tensor = filled(50, 1)
        address = tensor.data_ptr()
        assert all_hold([filled(50, value) for value in range(16)])
        torch.cuda.synchronize()
        assert ctypes.string_at(address, 50 * MIB) == bytes([1]) * (50 * MIB)
    """
    assert "paged" in job(script).stderr


def test_a_storage_at_a_freed_ones_address_keeps_its_writes(job):
    script = """
        old = [filled(20, 255) for _ in range(10)]
        empty(400)
        assert all(holds(tensor, 255) for tensor in old)
        # Each now has a clean copy on the host, which its successor must not inherit.
        new, reused = [], 0
        for tensor in old:
            address = _native.peek(tensor)
            tensor.data = tensor.data.cpu()
            new.append(empty(20))
            reused += _native.peek(new[-1]) == address
        assert reused
        for shift in (100, 0):
            for value, tensor in enumerate(new):
                tensor.copy_(torch.full_like(tensor, value + shift, device="cpu"))
            empty(460)
        assert all_hold(new)
    """
    job(script)


def test_the_driver_is_left_a_margin_beside_a_neighbour_and_gets_it_back(job):
    script = """
        import subprocess, sys
        NEIGHBOUR = '''if True:
            import ctypes
            address, size = ctypes.c_void_p(), ctypes.c_size_t(200 << 20)
            print(ctypes.CDLL(None).cudaMalloc(ctypes.byref(address), size), flush=True)
            open(0).read()
        '''
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as neighbour:
            assert neighbour.stdout.readline() == b"0\\n"
            tensors = [filled(2, value) for value in range(200)]
            def free():
                return torch.cuda.mem_get_info()[0]
            for _ in range(2):
                assert free() >= 32 * MIB
                size = ctypes.c_size_t(free())
                assert driver.cudaMalloc(ctypes.byref(ctypes.c_void_p()), size) == 0
                assert free() == 0
                assert all_hold(tensors)
    """
    job(script)
