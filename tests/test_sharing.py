"""`--reserve` and `--limit`, with the real launcher and torch on a simulated GPU of 512 MiB."""

import json
import signal
import sys
import textwrap

import psutil
import pytest

from tests.helpers import MIB, VRAMP, hear, output_of, python, run, tell, vramp_lines, wait_until
from tests.test_simulated import PRELUDE

# Takes every free page without pause, as a process that does not use vramp.
NEIGHBOUR = """
    import ctypes, sys
    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    while driver.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(2 << 20)) == 0:
        pass
    print(flush=True)
    while True:
        driver.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(2 << 20))
"""


@pytest.fixture
def env(simulated):
    return simulated | {"VRAMP_HEADROOM": "16M"}


def job(script):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]


def status(env):
    return json.loads(output_of(*VRAMP, "status", "--json", env=env))


TRAINING = """
    print(flush=True); input()
    for step in range(10):
        assert holds(block(184 * MIB, step), step)
        torch.cuda.empty_cache()
    print("finished")
"""


@pytest.mark.parametrize("reserve", [["--reserve", "200M"], []], ids=["reserved", "not reserved"])
def test_a_neighbour_that_takes_everything(start, reserve):
    training = start(*VRAMP, "run", *reserve, *job(TRAINING))
    hear(training)
    hear(start(*python(NEIGHBOUR)))
    output, errors = training.communicate("\n")
    if reserve:
        assert output == "finished\n", errors
        assert "used 200.00 MiB of the 200.00 MiB reserved" in errors
    else:
        assert "OutOfMemoryError" in errors


def test_a_reservation_lasts_across_successive_processes_even_killed_ones(start):
    killed = job("x = block(184 * MIB); print(flush=True); input(); os.kill(os.getpid(), 9)")
    sweep = f"import subprocess; subprocess.run({killed!r}); subprocess.run({job(TRAINING)!r})"
    # The neighbour may get the first context's allowance, so there is one for each.
    launcher = start(*VRAMP, "run", "--reserve", "216M", *python(sweep))
    hear(launcher)
    hear(start(*python(NEIGHBOUR)))
    tell(launcher)
    hear(launcher)
    assert launcher.communicate("\n")[0] == "finished\n"


def test_processes_share_one_reservation_and_never_a_page(start, env):
    rank = job("""
        mine = block(80 * MIB, os.getpid() % 251)
        print(flush=True); input()
        print(holds(mine, os.getpid() % 251), flush=True)
    """)
    nested = [*VRAMP, "run", "--reserve", "100M", *rank]
    tree = f"""
        import subprocess as s
        ranks = [s.Popen({nested!r}, stdin=s.PIPE, stdout=s.PIPE) for _ in range(2)]
        [rank.stdout.readline() for rank in ranks]
        print(flush=True); input()
        print([rank.communicate(b"\\n")[0] for rank in ranks])
    """
    launcher = start(*VRAMP, "run", "--reserve", "256M", *python(tree))
    hear(launcher)
    (gpu,) = status(env)["devices"]
    (holder,) = gpu["holders"]
    assert (holder["pid"], holder["reserved_bytes"]) == (launcher.pid, 256 * MIB)
    assert holder["bytes"] == 224 * MIB == gpu["total_bytes"] - gpu["free_bytes"]
    assert launcher.communicate("\n")[0] == "[b'True\\n', b'True\\n']\n"


def test_idle_reserved_memory_counts_as_free_and_the_job_may_grow_past_it(env):
    script = """
        assert torch.cuda.mem_get_info() == (512 * MIB, 512 * MIB)
        assert holds(block(400 * MIB, 1), 1)
        import vramp
        assert "unattributed" not in str(vramp.report())
        print(os.environ["CUDA_VISIBLE_DEVICES"])
    """
    variables = env | {"FAKE_CUDA_GPUS": 4, "CUDA_VISIBLE_DEVICES": "3,2"}
    result = run(*VRAMP, "run", "--reserve", "25%", *job(script), env=variables)
    assert (result.stdout, vramp_lines(result)[0]) == ("2\n", "vramp: reserved 128.00 MiB on GPU 2")


def test_a_graphs_private_pool_is_served_from_the_reservation(start):
    script = """
        block(1); print(flush=True); input()
        for value in range(3):
            pool = torch.cuda.graph_pool_handle()
            torch._C._cuda_beginAllocateCurrentThreadToPool(0, pool)
            private = block(150 * MIB, value)
            torch._C._cuda_endAllocateToPool(0, pool)
            assert holds(private, value) and torch.cuda.memory_reserved() <= 184 * MIB
            del private
            torch._C._cuda_releasePool(0, pool)
            block(184 * MIB)
        print("finished")
    """
    training = start(*VRAMP, "run", "--reserve", "200M", *job(script))
    hear(training)
    hear(start(*python(NEIGHBOUR)))
    output, errors = training.communicate("\n")
    assert output == "finished\n", errors


def test_a_limit_covers_the_whole_tree_and_private_pools(env):
    child = job("""
        with pytest.raises(torch.OutOfMemoryError, match="reached its --limit of 200.00 MiB"):
            block(70 * MIB)
        with torch.cuda.use_mem_pool(torch.cuda.MemPool()), pytest.raises(torch.OutOfMemoryError):
            block(70 * MIB)
        block(30 * MIB)
    """)
    script = f"""
        import subprocess
        assert "CUDA_VISIBLE_DEVICES" not in os.environ
        assert torch.cuda.mem_get_info()[0] == 184 * MIB
        block(184 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            block(186 * MIB)
        torch.cuda.empty_cache()
        kept = block(100 * MIB)
        subprocess.run({child!r}, check=True)
    """
    output_of(*VRAMP, "run", "--limit", "200M", *job(script), env=env)


def test_a_job_outlives_its_launcher_with_the_memory_that_it_has(start, env):
    script = """
        kept = block(100 * MIB, 1); print(flush=True); input()
        assert holds(kept, 1)
        del kept
        torch.cuda.empty_cache()
        print(holds(block(100 * MIB, 2), 2))
    """
    launcher = start(*VRAMP, "run", "--reserve", "400M", *job(script))
    hear(launcher)
    launcher.kill()
    wait_until(lambda: status(env)["devices"][0]["free_bytes"] >= 380 * MIB)
    hear(start(*python(NEIGHBOUR)))
    assert launcher.communicate("\n")[0] == "True\n"


@pytest.mark.parametrize("how", ["install", "variable"])
def test_a_reservation_without_a_launcher(start, env, how):
    env |= {"VRAMP_RESERVE": "200M"} if how == "variable" else {}
    script = f"""
        import torch, vramp
        {"vramp.install(reserve='200M')" if how == "install" else ""}
        torch.empty(1, device="cuda")
        for size in ("300M", None, "100M", None):
            print(flush=True); input()
            vramp.install(reserve=size) if size else vramp.release()
    """
    notebook = start(*python(script))
    for free in (512 - 184, 512 - 284, 512, 512 - 84):
        hear(notebook)
        assert status(env)["devices"][0]["free_bytes"] == free * MIB
        tell(notebook) if free != 512 - 84 else notebook.kill()
    wait_until(lambda: status(env)["devices"][0]["free_bytes"] == 512 * MIB)


def test_a_reservation_imports_nothing_from_the_working_folder(env, tmp_path):
    script = tmp_path / "project" / "train.py"
    script.parent.mkdir()
    script.write_text("import vramp; vramp.install(reserve='200M')")
    for name in ("signal.py", "vramp.py"):
        (tmp_path / name).write_text("raise SystemExit('a stranger ran')")
    result = run(sys.executable, script, env=env, cwd=tmp_path)
    assert (result.returncode, vramp_lines(result)[0]) == (0, "vramp: reserved 200.00 MiB on GPU 0")


def test_a_reservation_without_a_launcher_outlasts_a_schedulers_warning(env, start):
    script = """
        import vramp
        vramp.install(reserve="200M")
        print(flush=True); input()
        vramp.install(reserve="300M")
        print(flush=True); input()
    """
    training = start(*python(script))
    hear(training)
    (holder,) = psutil.Process(training.pid).children()
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT):
        holder.send_signal(number)
    tell(training)
    hear(training)
    assert [each["pid"] for each in status(env)["devices"][0]["holders"]] == [holder.pid]
    # A program that ends its children, and waits for them, must not hang.
    holder.terminate()
    wait_until(lambda: holder.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "--reserve 600M true",
            "600.00 MiB on 1 of these GPUs can never fit: they have 512.00 MiB",
        ),
        ("--reserve 100M --gpus 2 true", "can never fit"),
        ("--reserve 100 true", "a size needs a unit"),
        ("--reserve 101% true", "at most 100"),
        ("--reserve 16M true", "set aside for the context"),
        ("--reserve 200M --limit 100M true", "larger than --limit"),
        ("--gpus 2 true", "needs --reserve"),
        ("--reserve 100M torchrun --nproc-per-node=2 train.py", "--gpus N"),
        ("--reserve 100M docker run image", "docker run --gpus all IMAGE vramp run"),
        ("--reserve 100M sbatch job.sh", "in the batch script"),
    ],
)
def test_refusals(env, arguments, message):
    result = run(*VRAMP, "run", *arguments.split(), env=env)
    assert (result.returncode, message in result.stderr) == (125, True), result.stderr


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        ({"FAKE_CUDA_GPUS": 0}, "no GPU is visible"),
        ({"FAKE_CUDA_NO_VMM": 1}, "lacks CUDA's virtual memory"),
        ({"PYTORCH_NO_CUDA_MEMORY_CACHING": 1}, "needs plain cudaMalloc memory"),
    ],
)
def test_a_guarantee_that_cannot_be_given_fails_the_job(env, obstacle, cause):
    script = python("import torch; torch.empty(1, device='cuda'); print('ran')")
    result = run(*VRAMP, "run", "--limit", "100M", *script, env=env | obstacle)
    assert (result.stdout, cause in result.stderr) == ("", True), result.stderr


def test_all_leaves_the_headroom_and_an_unclaimed_reservation_is_named(env):
    lines = vramp_lines(run(*VRAMP, "run", "--reserve", "all", "true", env=env))
    assert lines[0] == "vramp: reserved 496.00 MiB on GPU 0"
    assert "went unclaimed" in lines[-1]


def test_pages_that_a_dead_process_sent_are_never_lent_again(env, tmp_path):
    script = """
        def send(connection):
            tensor = block(40 * MIB, 7)
            connection.send(tensor)
            connection.recv()
            os._exit(0)

        if __name__ == "__main__":
            import time
            ours, theirs = torch.multiprocessing.Pipe()
            sender = torch.multiprocessing.get_context("spawn").Process(target=send, args=(theirs,))
            sender.start()
            received = ours.recv()
            ours.send("got it")
            sender.join()
            time.sleep(0.5)
            block(300 * MIB, 9)
            print(holds(received, 7))
    """
    (tmp_path / "script.py").write_text(job(script)[-1])
    command = [*VRAMP, "run", "--reserve", "200M", sys.executable, tmp_path / "script.py"]
    assert output_of(*command, env=env) == "True"
