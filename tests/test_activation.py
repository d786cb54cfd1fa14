"""When vramp can't serve, one line says why, and the program runs on PyTorch's allocator."""

import sys
from pathlib import Path

import pytest
import torch
from vramp import _native

from tests.helpers import VRAMP, output_of, python, run, vramp_lines

ALLOCATE = """
    import torch
    x = torch.arange(1000).cuda()
    print(x.cpu().sum().item(), torch.cuda.get_allocator_backend(), torch.cuda.memory_allocated())
"""


def test_nothing_happens_unless_it_is_asked_for():
    script = "import sys, torch, vramp; print('vramp._native' in sys.modules)"
    result = run(*python(script))
    assert (result.stdout, result.stderr) == ("False\n", "")


def test_the_shim_loads_into_the_real_torch():
    script = """
        import torch
        from vramp import _activation, _shim
        _activation.load(_shim.build(_activation.installed_torch()))
        print(torch.cuda.get_allocator_backend(), torch.cuda.is_initialized())
    """
    assert output_of(*python(script)) == "vramp False"


@pytest.mark.skipif(not _native.missing_driver(), reason="this machine has a driver")
def test_a_missing_driver_is_named_once_for_the_whole_tree():
    twice = ["sh", "-c", '"$@" && "$@"', "sh", *python("import torch; print('ran')")]
    result = run(*VRAMP, "run", *twice)
    assert result.stdout == "ran\nran\n"
    (line,) = vramp_lines(result)
    assert "no NVIDIA driver was found" in line


@pytest.mark.parametrize(
    ("disguise", "cause"),
    [
        ("torch.version.cuda = None", "built without CUDA"),
        ("torch.version.hip = '6.4'", "built for ROCm"),
        ("torch.__version__ = '2.7.1'", "too old"),
        ("torch.__version__ = 'nonsense'", "setting vramp up failed"),
    ],
)
def test_a_torch_that_it_cannot_serve(disguise, cause):
    result = run(*python(f"import torch, vramp; {disguise}; print(vramp.install())"))
    assert result.stdout == "False\n"
    (line,) = vramp_lines(result)
    assert cause in line


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"CXX": "no-such-compiler"}, "'no-such-compiler' in CXX was not found"),
        ({"CXX": None, "PATH": "/nowhere"}, "no C++ compiler was found (install g++"),
        ({"CXX": "g++ -DVrampGpu=+"}, "does not compile against torch 2."),
        ({"VRAMP_CACHE_DIR": "/dev/null/cache"}, "set VRAMP_CACHE_DIR"),
        ({"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": 1}, "needs plain cudaMalloc memory"),
    ],
)
def test_the_program_runs_without_the_shim(simulated, tmp_path, variables, cause):
    env = simulated | {"VRAMP_CACHE_DIR": tmp_path / "cache"} | variables
    result = run(*VRAMP, "run", *python(ALLOCATE), env=env)
    assert (result.stdout, result.returncode) == ("499500 native 8192\n", 0), result.stderr
    (line,) = vramp_lines(result)
    assert cause in line


def test_a_gpu_without_virtual_memory_is_left_to_pytorch(simulated):
    result = run(*VRAMP, "run", *python(ALLOCATE), env=simulated | {"FAKE_CUDA_NO_VMM": 1})
    assert result.stdout == "499500 vramp 8192\n"
    (line,) = vramp_lines(result)
    assert "GPU 0 lacks CUDA's virtual memory management" in line


@pytest.mark.parametrize(
    ("gpus", "cause"), [(0, "no GPU is visible"), (1, "allocated no GPU memory")]
)
@pytest.mark.parametrize("launcher", [[], [*VRAMP, "run"]], ids=["install", "run"])
def test_an_allocator_that_was_never_used_says_why(simulated, launcher, gpus, cause):
    script = python("import vramp; vramp.install()")
    (line,) = vramp_lines(run(*launcher, *script, env=simulated | {"FAKE_CUDA_GPUS": gpus}))
    assert cause in line


def test_install_after_cuda_has_started_raises(simulated):
    result = run(*python(ALLOCATE + "    import vramp; vramp.install()"), env=simulated)
    assert "RuntimeError: vramp.install() came too late" in result.stderr


def test_install_reaches_children_and_may_be_repeated(simulated):
    script = f"""
        import subprocess, vramp
        assert vramp.install() and vramp.install()
        subprocess.run({python(ALLOCATE)!r})
    """
    result = run(*python(script), env=simulated)
    assert result.stdout == "499500 vramp 8192\n"
    assert "vramp: GPU 0: peak live 7.81 KiB, peak held 2.00 MiB" in vramp_lines(result)


def test_install_can_succeed_once_its_obstacle_is_gone(simulated):
    script = """
        import os, torch, vramp
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        assert not vramp.install()
        del os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"]
        assert vramp.install()
        torch.empty(1, device="cuda")
    """
    assert "peak live 4 bytes" in vramp_lines(run(*python(script), env=simulated))[-1]


def test_run_reaches_an_environment_that_does_not_have_vramp(simulated, tmp_path):
    for package in Path(torch.__file__).parent.parent.iterdir():
        if not package.name.startswith("vramp"):
            (tmp_path / "packages").mkdir(exist_ok=True)
            (tmp_path / "packages" / package.name).symlink_to(package)
    bare = [sys.executable, "-S", *python(ALLOCATE)[1:]]
    env = simulated | {"PYTHONPATH": tmp_path / "packages"}
    assert output_of(*bare, env=env | {"VRAMP_ENABLE": 1}) == "499500 native 8192"
    assert output_of(*VRAMP, "run", *bare, env=env) == "499500 vramp 8192"


def test_the_switch_takes_a_word_as_well_as_a_digit(simulated):
    result = run(*python(ALLOCATE), env=simulated | {"VRAMP_ENABLE": "true"})
    assert result.stdout == "499500 vramp 8192\n"
    script = python("import torch; torch.empty(50 << 20, device='cuda')")
    limited = {"VRAMP_ENABLE": "true", "VRAMP_LIMIT": "100M", "VRAMP_HEADROOM": "16M"}
    result = run(*script, env=simulated | limited)
    assert "OutOfMemoryError" in result.stderr


def test_a_switch_that_makes_no_sense_is_refused(simulated):
    result = run(*python(ALLOCATE), env=simulated | {"VRAMP_ENABLE": "perhaps"})
    assert (result.stdout, result.returncode) == ("", 1)
    assert "VRAMP_ENABLE" in result.stderr
    assert "perhaps" in result.stderr


def test_switching_it_off_beside_a_limit_says_that_the_limit_is_not_kept(simulated):
    result = run(*python(ALLOCATE), env=simulated | {"VRAMP_ENABLE": 0, "VRAMP_LIMIT": "100M"})
    assert result.stdout == "499500 native 8192\n"
    (line,) = vramp_lines(result)
    assert "its other variables have no effect" in line
