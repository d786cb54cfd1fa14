"""Libraries and machines that vramp must step aside for, or adapt to."""

import json
import sys

import pytest
from vramp import _compatibility, _native

from tests.helpers import MIB, VRAMP, output_of, python, run, vramp_lines

WSL = "import platform; platform.release = lambda: '6.6.87.2-microsoft-standard-WSL2'"
ALLOCATE = """
import torch, vramp
torch.empty(1, device="cuda")
print(bool(vramp._native.ledgers()))
"""
SPILL = """
    import torch
    tensors = [torch.full((100 << 20,), n, dtype=torch.uint8).cuda() for n in range(7)]
    print(all((tensor.cpu() == n).all() for n, tensor in enumerate(tensors)))
"""


def module(name, **attributes):
    return f"import sys, types; sys.modules[{name!r}] = types.SimpleNamespace(**{attributes})"


@pytest.mark.parametrize(
    ("setup", "arguments", "cause"),
    [
        (WSL, [], "WSL (set VRAMP_FORCE=1"),
        ("import os; os.environ['TMS_INIT_ENABLE'] = '1'", [], "TMS_INIT_ENABLE"),
        (module("comfy_aimdo.control", lib="loaded"), [], "ComfyUI"),
        (module("vllm"), ["--kv-transfer-config", "{}"], "--kv-transfer-config"),
        (module("sglang"), ["--disaggregation-mode=decode"], "--disaggregation-mode"),
    ],
    ids=["wsl", "torch_memory_saver", "comfy", "vllm", "sglang"],
)
def test_it_steps_aside_with_one_line_unless_forced(simulated, setup, arguments, cause):
    command = [*VRAMP, "run", *python(setup + ALLOCATE), *arguments]
    result = run(*command, env=simulated)
    assert result.stdout == "False\n", result.stderr
    (line,) = vramp_lines(result)
    assert cause in line
    assert output_of(*command, env=simulated | {"VRAMP_FORCE": 1}) == "True"


@pytest.mark.parametrize(
    ("library", "arguments", "gpus", "steps_aside"),
    [
        ("vllm", "", 1, False),
        ("vllm", "", 2, True),
        ("vllm", "-tp 2 --tensor_parallel_size=1", 2, False),
        ("sglang", "--tp-size 2", 1, True),
        ("vllm", "--kv_transfer_config.kv_role kv_both", 1, True),
        ("sglang", "--disaggregation-mode null", 1, False),
        ("stranger", "--tp 2 --kv-transfer-config {} --disaggregation-mode decode", 2, False),
        ("comfy_aimdo.control", "", 1, False),
    ],
)
def test_a_library_counts_only_in_the_modes_that_conflict(
    monkeypatch, library, arguments, gpus, steps_aside
):
    causes = []
    monkeypatch.setitem(sys.modules, library, type("Module", (), {"lib": None}))
    monkeypatch.setattr("sys.argv", ["serve", *arguments.split()])
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("platform.release", lambda: "6.8.0-generic")
    monkeypatch.setattr(_native, "step_aside", causes.append)
    _compatibility._step_aside_if_needed()
    assert len(causes) == steps_aside


def test_under_wsl_the_doctor_builds_the_shim_and_names_the_opt_in(simulated):
    def doctor(with_gpu, **variables):
        script = f"{WSL}; from vramp import _doctor; exit(_doctor.main({with_gpu}))"
        return run(*python(script), env=simulated | variables)

    assert doctor(with_gpu=False).returncode == 0
    assert "set VRAMP_FORCE=1" in doctor(with_gpu=True).stdout
    assert doctor(with_gpu=True, VRAMP_FORCE=1).returncode == 0


@pytest.mark.parametrize(("given", "seen"), [(None, "0"), ("1", "1")])
def test_nccl_registers_nothing_in_graphs_unless_the_user_says_so(simulated, given, seen):
    script = python("import os, torch; os.system('echo $NCCL_GRAPH_REGISTER')")
    assert output_of(*VRAMP, "run", *script, env=simulated | {"NCCL_GRAPH_REGISTER": given}) == seen


def test_the_toolkits_stub_is_never_loaded(simulated, tmp_path):
    stub, real = tmp_path / "stubs/libcuda.so", tmp_path / "driver/libcuda.so.1"
    stub.parent.mkdir()
    real.parent.mkdir()
    real.symlink_to(simulated["LD_PRELOAD"])
    flags = ["-shared", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", stub]
    output_of("g++", *flags, input="int cuInit() { return 34; }")
    script = """
        from vramp import _native
        print(_native.describe_gpus(), "stubs" in open("/proc/self/maps").read())
    """
    paths = {"LD_PRELOAD": None, "LD_LIBRARY_PATH": f"{stub.parent}:{real.parent}"}
    assert output_of(*python(script), env=simulated | paths).endswith("512.00 MiB'] False")


def host_bytes():
    with open("/proc/meminfo") as figures:
        return int(figures.readline().split()[1]) * 1024


def test_an_integrated_gpu_has_only_what_the_host_has_available(simulated):
    script = f"""
        import pytest, torch
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty({host_bytes() - 8 * MIB}, dtype=torch.uint8, device="cuda")
        print(torch.cuda.max_memory_reserved(), len(torch.empty(5, device="cuda")))
    """
    env = simulated | {"FAKE_CUDA_INTEGRATED": 1, "FAKE_CUDA_PAGES": host_bytes() // (2 * MIB)}
    assert output_of(*VRAMP, "run", *python(script), env=env) == "0 5"


def test_status_lists_a_gpu_for_which_nvml_has_no_memory_figures(simulated):
    status = output_of(*VRAMP, "status", "--json", env=simulated | {"FAKE_CUDA_INTEGRATED": 1})
    (device,) = json.loads(status)["devices"]
    assert 0 < device["free_bytes"] < device["total_bytes"] == host_bytes()


@pytest.mark.parametrize("error", [2, 1], ids=["full", "forbidden"])
def test_host_pages_come_from_elsewhere_when_the_nearest_node_refuses(simulated, error):
    env = simulated | {"FAKE_CUDA_NODE_ERROR": error}
    assert output_of(*VRAMP, "run", "--spill", "400M", *python(SPILL), env=env) == "True"


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"FAKE_CUDA_INTEGRATED": 1}, "shares the host's memory"),
        ({"FAKE_CUDA_NODE_ERROR": 1, "FAKE_CUDA_NO_ANY_NODE": 1}, "--cap-add SYS_NICE"),
    ],
)
def test_a_job_that_cannot_spill_is_told_why_and_runs(simulated, variables, cause):
    result = run(*VRAMP, "run", "--spill", "400M", *python(ALLOCATE), env=simulated | variables)
    assert result.stdout == "True\n", result.stderr
    assert cause in vramp_lines(result)[0]
