"""`vramp run` as a launcher: what passes through it, and its exit statuses."""

import os
import subprocess

import pytest

from tests.helpers import VRAMP, python, run, vramp_lines


def test_streams_and_arguments_pass_through_untouched():
    words = ["--help", "two words", "$HOME", "", "é", "--"]
    result = run(*VRAMP, "run", "sh", "-c", 'cat; printf "[%s]" "$@"', "sh", *words, input="in")
    assert result.stdout == "in" + "".join(f"[{word}]" for word in words)


def test_arguments_need_not_be_text():
    result = subprocess.run([*VRAMP, "run", "printf", b"\xff"], capture_output=True, check=True)
    assert result.stdout == b"\xff"


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["--", "sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -9 $$"], 128 + 9),
        (["no-such-program"], 127),
        (["/"], 126),
        ([], 125),
        (["--no-such-option", "true"], 125),
    ],
)
def test_exit_statuses(command, status):
    assert run(*VRAMP, "run", *command).returncode == status


def test_a_command_that_never_loads_vramp_is_told_so_once(tmp_path):
    result = run(*VRAMP, "run", *VRAMP, "run", "true", env={"TMPDIR": tmp_path})
    (line,) = vramp_lines(result)
    assert "not used: the command did not load it" in line
    assert list(tmp_path.iterdir()) == []


def test_autoloading_that_is_turned_off_is_named():
    result = run(*VRAMP, "run", *python("import torch"), env={"TORCH_DEVICE_BACKEND_AUTOLOAD": 0})
    (line,) = vramp_lines(result)
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD" in line


def test_the_command_outlives_a_killed_launcher(tmp_path):
    script = f"echo; sleep 0.5; touch {tmp_path / 'finished'}"
    command, env = [*VRAMP, "run", "sh", "-c", script], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as launcher:
        launcher.stdout.readline()
        launcher.kill()
        launcher.stdout.read()
    assert (tmp_path / "finished").exists()
