"""Waits, records and queries. The simulated driver copies as late as it may, so none is idle."""

import signal

import pytest

from tests.helpers import ROOT, VRAMP, output_of, python, run

PRELUDE = """
        import ctypes, pytest, torch
        MIB = 1 << 20
        driver = ctypes.CDLL("libcuda.so.1")
        side = torch.cuda.Stream()
        def filled(value, mib=8):
            return torch.full((mib * MIB,), value, dtype=torch.uint8).cuda()
        def first_byte(tensor):
            return ctypes.string_at(tensor.data_ptr(), 1)[0]
        def copy_aside(to, source):
            with torch.cuda.stream(side):
                to.copy_(source)
"""


@pytest.fixture
def check(simulated):
    def run(script, **variables):
        command = python(f"{PRELUDE}{script}\n        print('checked')")
        assert output_of(*VRAMP, "run", *command, env=simulated | variables) == "checked"

    return run


def test_a_copy_happens_only_when_something_waits_for_it(check):
    check("""
        def through_another_stream():
            torch.cuda.current_stream().wait_stream(side)
            assert first_byte(target) == 0
            unrelated.cpu()
        def by_polling():
            event = side.record_event()
            assert [event.query() for _ in range(3)] == [False, False, True]
        waits = [through_another_stream, by_polling, lambda: side.record_event().synchronize()]
        for wait in [*waits, side.synchronize, torch.cuda.synchronize]:
            source, target, unrelated = filled(1), filled(0), filled(2)
            copy_aside(target, source)
            torch.cuda.current_stream().synchronize()
            assert first_byte(target) == 0
            wait()
            assert first_byte(target) == 1

        pinned = torch.ones(MIB, dtype=torch.uint8).pin_memory()
        uploaded = pinned.cuda(non_blocking=True)
        pinned.fill_(5)
        assert pinned.is_pinned() and uploaded.cpu()[0] == 5
    """)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ("driver.cuMemUnmap(address, ctypes.c_size_t(2 * MIB))", "unmapped under queued work"),
        ("source.copy_(filled(3))", "two streams race"),
        ("driver.cudaStreamDestroy(handle); side.query()", "stream that was destroyed"),
    ],
)
def test_the_driver_aborts_on_misuse(simulated, misuse, message):
    script = f"""
        source, target = filled(1), filled(0)
        copy_aside(target, source)
        address, handle = ctypes.c_void_p(source.data_ptr()), ctypes.c_void_p(side.cuda_stream)
        {misuse}
    """
    result = run(*python(PRELUDE + script), env=simulated)
    assert result.returncode == -signal.SIGABRT
    assert message in result.stderr


@pytest.mark.parametrize("polls", [2, 10**9])
def test_freed_memory_is_not_reused_or_unmapped_under_queued_work(check, polls):
    script = """
        # A block that was used on another stream, which says so with record_stream.
        source, target = filled(1), filled(0)
        copy_aside(target, source)
        source.record_stream(side)
        del source
        successors = [filled(2) for _ in range(4)]
        side.synchronize()
        assert (target.cpu() == 1).all()
        del successors, target
        torch.cuda.empty_cache()

        # A block of one stream, whose pages another needs because the card is full.
        target = filled(0, 24)
        with torch.cuda.stream(side):
            target.copy_(filled(1, 24))
        successor = filled(2, 24)
        side.synchronize()
        assert (target.cpu() == 1).all()

        successor.copy_(target)
        del target
        torch.cuda.empty_cache()
        assert (successor.cpu() == 1).all()
    """
    check(script, FAKE_CUDA_POLLS=polls, FAKE_CUDA_PAGES=32)


def test_a_received_tensor_is_not_unmapped_under_queued_work(simulated, tmp_path):
    script = """
        def receive(connection):
            target = filled(0)
            copy_aside(target, connection.recv())
            side.synchronize()
            assert (target.cpu() == 1).all()

        if __name__ == "__main__":
            ours, theirs = torch.multiprocessing.Pipe()
            spawn = torch.multiprocessing.get_context("spawn")
            child = spawn.Process(target=receive, args=(theirs,))
            child.start()
            sent = filled(1)
            ours.send(sent)
            child.join()
            print(child.exitcode)
    """
    interpreter, _, text = python(PRELUDE + script)
    (tmp_path / "job.py").write_text(text)
    assert output_of(*VRAMP, "run", interpreter, tmp_path / "job.py", env=simulated) == "0"


@pytest.mark.parametrize("waits", [False, True])
def test_a_copy_must_wait_for_the_kernel_that_wrote_its_source(simulated, waits):
    script = f"""
        import tests.fake_cuda.kernels
        source, target = filled(1), filled(0)
        source += 1
        later = torch.ones(3, device="cuda") * 2
        if {waits}:
            side.wait_stream(torch.cuda.current_stream())
        copy_aside(target, source)
        side.synchronize()
        print(target.max().item())
    """
    result = run(*python(PRELUDE + script), env=simulated, cwd=ROOT)
    assert (result.stdout, "race" in result.stderr) == (("2\n", False) if waits else ("", True))


def test_a_tensor_is_paged_out_only_after_the_kernel_that_wrote_it(simulated):
    script = """
        import torch, tests.fake_cuda.kernels
        torch.manual_seed(0)
        x = y = torch.randn(1 << 20, device="cuda", requires_grad=True)
        for _ in range(24):
            y = y.sigmoid()
        y.sum().backward()
        print(x.grad.min().item(), x.grad.max().item())
    """
    expected = output_of(*python(script), env=simulated, cwd=ROOT)
    small = simulated | {"FAKE_CUDA_PAGES": 32}
    assert (
        output_of(*VRAMP, "run", "--spill", "200M", *python(script), env=small, cwd=ROOT)
        == expected
    )
