"""`--spill` over the simulated driver. It runs no kernels, so autograd's cases run on the CPU."""

import json

import pytest

from tests.autograd_cases import CASES, check, outcomes
from tests.helpers import MIB, ROOT, VRAMP, output_of, python, run, vramp_lines

PRELUDE = """
        import torch, vramp
        MIB = 1 << 20
        def filled(mib, value):
            return torch.full((mib * MIB,), value, dtype=torch.uint8).cuda()
        def holds(tensor, value):
            return bool((tensor.cpu() == value).all())
        class Keep(torch.autograd.Function):
            @staticmethod
            def forward(context, x, value):
                context.save_for_backward(filled(50, value))
                context.value = value
                return x + 1
            @staticmethod
            def backward(context, gradient):
                assert holds(*context.saved_tensors, context.value)
                return gradient, None
        def forward(layers):
            x = torch.zeros(1, requires_grad=True)
            for layer in range(layers):
                x = Keep.apply(x, layer)
            return x
"""


def spill(simulated, script, *options, size="1G"):
    result = run(*VRAMP, "run", "--spill", size, *options, *python(PRELUDE + script), env=simulated)
    assert result.returncode == 0, result.stderr
    return result


def test_autograd_behaves_as_it_does_without_hooks(simulated):
    stock = outcomes("tests.autograd_cases", "cpu", simulated)
    spilling = outcomes("tests.autograd_cases", "cpu", simulated | {"VRAMP_SPILL": "1G"})
    for name in CASES:
        check(name, stock, spilling)


def test_saved_tensors_are_paged_out_and_recorded_as_one_allocation(simulated, tmp_path):
    script = """
        for _ in range(3):
            forward(16).backward()
            vramp.step()
        assert torch.cuda.memory_allocated() == 0
    """
    result = spill(simulated, script, "--record", tmp_path / "recordings")
    started, _, _, summary = vramp_lines(result)
    assert "is spilling to host memory" in started
    assert "in 3 of 3 backward passes: paged out" in summary
    assert "new tensors" not in summary
    report = json.loads(output_of(*VRAMP, "explain", tmp_path / "recordings", "--json"))
    (device,) = report["devices"]
    assert (device["peak_live_bytes"], device["leaks"]) == (800 * MIB, [])


def test_a_job_that_fits_takes_no_host_memory_and_soon_has_no_hooks(simulated):
    script = """
        for _ in range(2):
            forward(8).backward()
        assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    """
    (line,) = vramp_lines(spill(simulated, script))
    assert "peak held 400.00 MiB" in line


def test_a_pointer_that_was_handed_out_stays_valid(simulated):
    script = """
        import ctypes
        first = forward(1)
        output = forward(2)
        address = output.grad_fn.saved_tensors[0].data_ptr()
        rest = forward(16)
        assert ctypes.string_at(address, 50 * MIB) == bytes([1]) * (50 * MIB)
    """
    assert "paged out" in spill(simulated, script).stderr


@pytest.mark.parametrize("is_busy", [False, True])
def test_stranded_tensors_move_unless_another_thread_might_use_them(simulated, is_busy):
    script = f"""
        import threading, time
        done = threading.Event()
        def work():
            while {is_busy} and not done.is_set():
                time.sleep(0.1)
            done.wait()
        threading.Thread(target=work).start()
        old = filled(500, 1)
        new = filled(300, 2)
        address = new.data_ptr()
        del old
        for _ in range(25):
            vramp.step()
        done.set()
        assert holds(new, 2) and new.data_ptr() == address
        print(torch.cuda.memory_allocated() // (100 * MIB))
    """
    result = spill(simulated, script)
    assert int(result.stdout) == (0 if is_busy else 3)
    assert ("a thread in __main__.work may be using them" in result.stderr) == is_busy
    assert ("later moved 300.00 MiB" in result.stderr) != is_busy


def test_the_compilers_threads_keep_no_tensor_on_the_host(simulated):
    script = """
        from torch._inductor.async_compile import AsyncCompile
        assert AsyncCompile.process_pool().submit(abs, -1).result() == 1
        old = filled(500, 1)
        new = filled(300, 2)
        del old
        for _ in range(25):
            vramp.step()
        assert holds(new, 2)
    """
    env = simulated | {"TORCHINDUCTOR_COMPILE_THREADS": 2}
    assert "later moved 300.00 MiB" in spill(env, script).stderr


def test_beyond_its_size_the_usual_error_is_raised(simulated):
    script = """
        kept = [filled(100, value) for value in range(7)]
        try:
            filled(100, 7)
        except torch.OutOfMemoryError as error:
            print(error)
        assert all(holds(tensor, value) for value, tensor in enumerate(kept))
    """
    message = spill(simulated, script, size="250M").stdout
    assert message.startswith("CUDA out of memory. Tried to allocate 100.00 MiB.")
    assert "It holds 200.00 MiB of its 250.00 MiB" in message


def test_the_error_suggests_it_only_where_it_would_help(simulated):
    script = """
        kept = filled(400, 1)
        for mib in (200, 1 << 20):
            try:
                torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
            except torch.OutOfMemoryError as error:
                print("`vramp run --spill 1G`" in str(error))
    """
    assert output_of(*VRAMP, "run", *python(PRELUDE + script), env=simulated) == "True\nFalse"


def test_a_size_that_the_host_lacks_is_refused_at_the_start(simulated):
    result = run(*VRAMP, "run", "--spill", "900T", "echo", "started", env=simulated)
    assert (result.returncode, result.stdout) == (125, "")
    assert "the host can spare only" in result.stderr
    result = run(*python("import vramp; vramp.install(spill='900T')"), env=simulated)
    assert "RuntimeError: can't spill" in result.stderr


def test_saved_tensors_move_within_the_card_for_a_large_block(simulated):
    script = python("from tests import crowded_job; crowded_job.run()")
    result = run(*VRAMP, "run", "--spill", "1G", *script, env=simulated, cwd=ROOT)
    assert result.returncode == 0, result.stderr
