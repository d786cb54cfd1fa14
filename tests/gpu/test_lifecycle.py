"""Whole processes: how they start, what settings they inherit, and how they end."""

import re
import signal
import subprocess

import pytest

from tests.gpu.support import UNDER_VRAMP, only_vramp, outside_the_tree
from tests.helpers import VRAMP, output_of, python, run, vramp_lines

pytestmark = pytest.mark.gpu


def test_a_forked_child_frees_tensors_while_another_thread_allocates():
    script = """
        import os, threading, torch
        kept = torch.ones(1 << 20, device="cuda")
        def busy():
            while not done:
                torch.empty(1 << 26, device="cuda")
                torch.cuda.empty_cache()
        done = False
        thread = threading.Thread(target=busy)
        if os.environ.get("VRAMP_ENABLE"):  # PyTorch's own lock may be inherited locked.
            thread.start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                del kept
                os._exit(3)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        done = True
        print(int(kept.sum()))
    """
    assert output_of(*python(script)) == str(1 << 20)


@pytest.mark.parametrize(
    ("ending", "status"), [("os._exit(5)", 5), ("sys.exit(6)", 6), ("1 / 0", 1)]
)
def test_exit_with_live_tensors_and_queued_work(ending, status):
    script = f"""
        import os, sys, torch
        torch.cuda.memory._record_memory_history()
        cycle = [torch.ones(1 << 24, device="cuda")]
        cycle.append(cycle)
        cycle[0].record_stream(torch.cuda.Stream())
        torch.cuda._sleep(300_000_000)
        {ending}
    """
    result = run(*python(script))
    assert result.returncode == status, result.stderr
    assert "terminate" not in result.stderr


def test_ctrl_c():
    script = """
        import itertools, torch
        for step in itertools.count():
            torch.ones(1 + step % 50 << 20, device="cuda")
            torch.cuda.empty_cache()
            if step == 10:
                print("running", flush=True)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell ignores Ctrl-C on behalf of its background jobs.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(python(script), **pipes) as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGINT


def test_a_sticky_error_reaches_the_user():
    script = """
        import torch
        x = torch.ones(1 << 20, device="cuda")
        x[torch.tensor([1 << 30], device="cuda")]
        for attempt in (torch.cuda.synchronize, lambda: torch.empty(1 << 30, device="cuda")):
            try:
                attempt()
            except RuntimeError as error:
                print(str(error).splitlines()[0])
        del x
        raise ValueError("the user's own error")
    """
    result = run(*python(script))
    assert result.stdout.count("CUDA error: device-side assert triggered") == 2
    assert "ValueError: the user's own error" in result.stderr
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"),
        ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync"),
        (
            "PYTORCH_ALLOC_CONF",
            "backend:native,max_split_size_mb:64,garbage_collection_threshold:0.6",
        ),
    ],
)
def test_existing_settings_do_no_harm(variable, value):
    script = """
        import torch
        x = torch.ones(1 << 22, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = (x + 1) * 2
        graph.replay()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.01)
        try:
            torch.empty(1 << 32, device="cuda")
        except torch.OutOfMemoryError:
            print(int(y.mean()), torch.cuda.memory_allocated() >= 1 << 24, end=" ")
        print(torch.cuda.get_allocator_backend())
    """
    stock = "cudaMallocAsync" if "Async" in value else "native"
    assert (
        output_of(*python(script), env={variable: value})
        == f"4 True {'vramp' if UNDER_VRAMP else stock}"
    )


@only_vramp
def test_a_fraction_from_the_settings_caps_the_pool():
    script = "import torch; torch.empty(1 << 32, device='cuda')"
    result = run(*python(script), env={"PYTORCH_ALLOC_CONF": "per_process_memory_fraction:0.01"})
    assert re.search(r"OutOfMemoryError.* allowed; .*\s+vramp's ledger", result.stderr)


@only_vramp
def test_one_line_at_exit_gives_the_peaks_whatever_was_reset():
    script = """
        import torch
        torch.empty(1 << 28, device="cuda")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    """
    result = run(*VRAMP, "run", *python(script), env=outside_the_tree)
    assert vramp_lines(result) == ["vramp: GPU 0: peak live 1.00 GiB, peak held 1.00 GiB"]


@only_vramp
def test_install_works_before_cuda_starts_and_may_be_repeated():
    script = """
        import torch, vramp
        assert torch.cuda.is_available() and vramp.install()
        torch.ones(1, device="cuda")
        print(vramp.install(), torch.cuda.get_allocator_backend())
    """
    assert output_of(*python(script), env=outside_the_tree) == "True vramp"


@only_vramp
def test_install_after_cuda_has_started_raises():
    script = "import torch, vramp; torch.ones(1, device='cuda'); vramp.install()"
    assert (
        "RuntimeError: vramp.install() came too late"
        in run(*python(script), env=outside_the_tree).stderr
    )


@only_vramp
def test_hidden_gpus_are_named_as_the_cause():
    hidden = outside_the_tree | {"CUDA_VISIBLE_DEVICES": ""}
    (line,) = vramp_lines(run(*VRAMP, "run", *python("import torch"), env=hidden))
    assert "no GPU is visible" in line


@only_vramp
def test_tensor_parallel_vllm_gets_plain_memory(tmp_path):
    pytest.importorskip("cupy")
    (tmp_path / "vllm.py").write_text("import torch")
    script = """
        import vllm, cupy, torch
        x = torch.ones(1 << 24, device="cuda")
        cupy.cuda.runtime.ipcGetMemHandle(x.data_ptr())
        print(torch.cuda.memory_allocated() >> 20)
    """
    command = [*VRAMP, "run", *python(script), "--tensor-parallel-size", "2"]
    result = run(*command, env=outside_the_tree, cwd=tmp_path)
    assert result.stdout == "64\n", result.stderr
    (line,) = vramp_lines(result)
    assert "vllm on several GPUs" in line
