"""`vramp run` as a launcher: what passes through it, and its exit statuses."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.confinement import as_process_1
from tests.helpers import (
    VRAMP,
    environment,
    has_ended,
    hear,
    output_of,
    python,
    run,
    vramp_lines,
    wait_until,
)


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


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_launcher_leaves_no_command_process_or_folder(tmp_path, kill):
    command = [*VRAMP, "run", "sh", "-c", "echo; exec sleep 600"]
    options = {"env": environment({"TMPDIR": tmp_path}), "start_new_session": True}
    with psutil.Popen(command, stdout=subprocess.PIPE, **options) as launcher:
        launcher.stdout.readline()
        children = launcher.children()
        assert len(list(tmp_path.iterdir())) == 1
        kill(launcher.pid, signal.SIGKILL)
        assert launcher.communicate(timeout=20)[0] == b""
    assert list(tmp_path.iterdir()) == []
    wait_until(lambda: all(map(has_ended, children)))


def test_the_command_has_no_child_and_the_launcher_leaves_none():
    script = """
        import os, psutil
        try:
            os.wait()
        except ChildProcessError:
            print(*(child.pid for child in psutil.Process().parent().children()))
    """
    pids = output_of(*VRAMP, "run", *python(script)).split()
    assert len(pids) == 3
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_process_1_reaps_orphans_and_gives_the_commands_status():
    script = """
        import os, subprocess, time
        orphan = int(subprocess.check_output("sleep 0.1 & echo $!", shell=True))
        while os.path.exists(f"/proc/{orphan}"):
            time.sleep(0.01)
        print(os.getppid(), flush=True)
        os.kill(os.getpid(), 15)
    """
    result = run(*as_process_1(), *VRAMP, "run", *python(script), timeout=20)
    assert (result.stdout, result.returncode) == ("1\n", 128 + 15)
    assert "ended with SIGTERM" in result.stderr


@pytest.fixture
def env(simulated, tmp_path):
    return simulated | {"VRAMP_HEADROOM": "16M", "TMPDIR": tmp_path}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_process_1_leaves_the_queue_on_a_signal(start, tmp_path, number):
    hear(start(*VRAMP, "run", "--reserve", "400M", "sh", "-c", "echo; read line"))
    waiter = [*VRAMP, "run", "--reserve", "400M", "echo", "started"]
    container = start("env", "--default-signal", *as_process_1(), *waiter)
    assert "waiting for" in container.stderr.readline()
    (launcher,) = psutil.Process(container.pid).children()
    launcher.send_signal(signal.SIGWINCH)
    launcher.send_signal(number)
    assert (container.communicate(timeout=20)[0], container.returncode) == ("", 128 + number)
    assert len(list(tmp_path.iterdir())) == 1


def test_process_1_passes_a_signal_on(start):
    container = start(*as_process_1(), *VRAMP, "run", "sh", "-c", "echo; exec sleep 600")
    hear(container)
    psutil.Process(container.pid).children()[0].terminate()
    assert container.wait(timeout=20) == 128 + 15
