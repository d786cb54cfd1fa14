"""`vramp doctor`, and the manners of the command line."""

import os
import pty
import subprocess
import sys

import pytest

from tests.helpers import VRAMP, environment, output_of, python, run

DOCTOR = [*VRAMP, "doctor", "--python", sys.executable]


def verdicts(result):
    return {line.split()[1]: line.split()[0] for line in result.stdout.splitlines()}


def on_a_terminal(*command, env=None):
    ours, theirs = pty.openpty()
    settings = {"TERM": "xterm", "NO_COLOR": None, "CLICOLOR_FORCE": None} | (env or {})
    shown = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment(settings)):
        os.close(theirs)
        # Reading a terminal whose other side has closed is an error.
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while True:
                shown += os.read(ours, 1 << 16)
    os.close(ours)
    return shown.decode()


def test_the_doctor_imports_nothing_from_the_working_folder(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('a stranger ran')")
    result = run(sys.executable, "-I", *DOCTOR[1:], "--no-gpu", cwd=tmp_path)
    assert (result.returncode, verdicts(result).get("torch")) == (0, "ok")


def test_a_healthy_machine_passes(simulated):
    result = run(*DOCTOR, env=simulated)
    names = ["torch", "compiler", "shim", "driver", "GPUs", "allocation"]
    assert (result.returncode, verdicts(result)) == (0, dict.fromkeys(names, "ok")), result
    assert "0: Simulated GPU, 512.00 MiB" in result.stdout


@pytest.mark.parametrize(
    ("setting", "check", "cure"),
    [
        ({"FAKE_CUDA_NO_VMM": 1}, "GPUs", "enabled by its administrator"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "driver", "CUDA_VISIBLE_DEVICES"),
        ({"FAKE_CUDA_FAIL": "cuMemMap"}, "allocation", "try the same without vramp"),
        ({"TORCH_DEVICE_BACKEND_AUTOLOAD": 0}, "torch", "unset that"),
        ({"CXX": "no-such-compiler", "VRAMP_CACHE_DIR": "/proc/none"}, "compiler", "install g++"),
    ],
)
def test_each_failure_has_its_cure(simulated, setting, check, cure):
    result = run(*DOCTOR, env=simulated | setting)
    failed = [name for name, verdict in verdicts(result).items() if verdict == "FAILED"]
    assert (result.returncode, failed) == (1, [check]), result
    assert cure in result.stdout


def test_a_shim_built_ahead_serves_an_image_without_a_compiler(simulated, tmp_path):
    cache = {"VRAMP_CACHE_DIR": tmp_path / "cache"}
    assert list(verdicts(run(*DOCTOR, "--no-gpu", env=cache))) == ["torch", "compiler", "shim"]
    script = "import torch; print(torch.cuda.get_allocator_backend())"
    env = simulated | cache | {"CXX": "no-such-compiler"}
    assert output_of(*VRAMP, "run", *python(script), env=env) == "vramp"


def test_a_python_without_vramp_or_torch_is_told_so(tmp_path):
    output_of(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    result = run(*VRAMP, "doctor", "--no-gpu", "--python", tmp_path / "bin/python")
    assert (result.returncode, verdicts(result)) == (1, {"torch": "FAILED"})
    assert "--python" in result.stdout


def test_quiet_leaves_only_warnings(simulated):
    script = "import torch; torch.empty(1, device='cuda')"
    options = ["--reserve", "100M", "--headroom", "10M"]
    result = run(*VRAMP, "run", "--quiet", *options, *python(script), env=simulated)
    assert (result.returncode, result.stderr) == (0, "")
    assert "not used" in run(*VRAMP, "-q", "run", "true", env=simulated).stderr


def test_colour_and_progress_are_for_terminals(tmp_path):
    failing = [*VRAMP, "explain", tmp_path / "missing"]
    assert "\x1b[31m" in on_a_terminal(*failing)
    assert "\x1b" not in on_a_terminal(*failing, env={"NO_COLOR": 1}) + run(*failing).stderr
    (tmp_path / "long").write_text("all is well\n" * 3_000_000)
    reading = [*VRAMP, "explain", tmp_path / "long"]
    assert "Reading" in on_a_terminal(*reading)
    assert "Reading" not in on_a_terminal(*reading, "--quiet") + run(*reading).stderr


def test_completions_complete():
    script = output_of(*VRAMP, "completions", "bash")
    ask = "COMP_WORDS=(vramp run --sp); COMP_CWORD=2; _vramp vramp --sp run; echo ${COMPREPLY[@]}"
    assert output_of("bash", "-c", f"{script}\n{ask}") == "--spill"
