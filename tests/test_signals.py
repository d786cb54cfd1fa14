"""Signals act on a command, and on its shell, as they would with no launcher in between."""

import contextlib
import os
import pty
import signal
import subprocess
import time

import psutil
import pytest

from tests.helpers import VRAMP, environment, hear, output_of, python, run, vramp_lines, wait_until

NAMES = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGTERM"]
LISTENER = f"""
    import signal
    awaited = [signal.Signals[name] for name in {[*NAMES, "SIGCONT"]}]
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    print(flush=True)
    while heard := signal.sigtimedwait(awaited, 20):
        print(signal.Signals(heard.si_signo).name, flush=True)
"""


@contextlib.contextmanager
def listening(*prefix, env=None):
    """A launcher that leads its group, and whose command prints each signal that it gets."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*prefix, *VRAMP, "run", *python(LISTENER)]
    with psutil.Popen(command, env=environment(env), start_new_session=True, **pipes) as launcher:
        try:
            hear(launcher)
            yield launcher
        finally:
            os.killpg(launcher.pid, signal.SIGKILL)


def witness(launcher):
    def find():
        with contextlib.suppress(psutil.NoSuchProcess):
            cats = (child for child in launcher.children() if child.name() == "cat")
            return next((cat for cat in cats if cat.status() == psutil.STATUS_SLEEPING), None)

    return wait_until(find)


def to_group(launcher, number):
    os.killpg(launcher.pid, number)


def to_each(launcher, number):
    """As Slurm and systemd do."""
    for process in [launcher, *launcher.children(recursive=True)]:
        process.send_signal(number)


def test_a_signal_to_the_launcher_alone_is_passed_on():
    with listening() as launcher:
        for name in [*NAMES, "SIGCONT"]:
            launcher.send_signal(signal.Signals[name])
            assert hear(launcher) == name


@pytest.mark.parametrize("prefix", [[], ["nohup"]])
@pytest.mark.parametrize("send", [to_group, to_each])
def test_a_signal_to_the_whole_job_is_not_passed_on_again(send, prefix):
    with listening(*prefix) as launcher:
        for name in NAMES:
            cat = witness(launcher)
            # The launcher sleeps until the command has the first copy, or the two would merge.
            launcher.suspend()
            wait_until(lambda: launcher.status() == psutil.STATUS_STOPPED)
            send(launcher, signal.Signals[name])
            assert hear(launcher) == name
            wait_until(lambda cat=cat: cat.status() == psutil.STATUS_ZOMBIE)
            # This has the highest number, so a second copy would come before it.
            launcher.send_signal(signal.SIGCONT)
            assert hear(launcher) == "SIGCONT"
            launcher.send_signal(signal.Signals[name])
            assert hear(launcher) == name


def test_an_earlier_signal_to_the_witness_hides_nothing():
    with listening() as launcher:
        first = witness(launcher)
        first.terminate()
        wait_until(lambda: witness(launcher) != first)
        time.sleep(0.2)
        launcher.terminate()
        assert hear(launcher) == "SIGTERM"


def test_signals_are_passed_on_where_there_is_no_cat(tmp_path):
    with listening(env={"PATH": tmp_path}) as launcher:
        launcher.terminate()
        assert hear(launcher) == "SIGTERM"


def test_the_witness_ends_with_a_killed_launcher():
    with listening() as launcher:
        cat = witness(launcher)
        launcher.kill()
        wait_until(lambda: has_ended(cat))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def after_ctrl_c(*command):
    """The status of a command that is interrupted at a terminal, once it has printed something."""
    child, terminal = pty.fork()
    if child == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execvp(command[0], command)
    os.read(terminal, 100)
    os.write(terminal, b"\x03")
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.close(terminal)
    return status


@pytest.mark.parametrize("setup", ["", "os.setpgid(0, 0)"], ids=["in the group", "as timeout does"])
def test_ctrl_c_at_a_terminal_arrives_once(setup):
    script = f"""
        import os, signal, sys, time
        signal.alarm(20)
        {setup}
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(1))
        print(flush=True)
        while not heard:
            time.sleep(0.01)
        time.sleep(0.5)
        sys.exit(10 * sys.stdin.isatty() + len(heard))
    """
    assert after_ctrl_c(*VRAMP, "run", *python(script)) == 11


def test_ctrl_c_stops_a_sweep(tmp_path):
    sweep = ["bash", "-c", '"$@"; touch "$0"', tmp_path / "the next run"]
    job = python("import time; time.sleep(0.2); print(flush=True); time.sleep(20)")
    assert after_ctrl_c(*sweep, *VRAMP, "run", *job) == -signal.SIGINT
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("number", "name"),
    [(11, "SIGSEGV"), (9, "SIGKILL"), (40, "signal 40"), (2, None), (13, None)],
)
def test_a_fatal_signal_is_named_where_a_shell_would(number, name):
    script = f"""
        import os, resource, signal
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for usual in (signal.SIGINT, signal.SIGPIPE):
            signal.signal(usual, signal.SIG_DFL)
        os.kill(os.getpid(), {number})
    """
    result = run(*VRAMP, "run", "--quiet", *python(script))
    said = [line.removesuffix(" (core dumped)") for line in vramp_lines(result) if "ended" in line]
    assert said == ([f"vramp: the command ended with {name}"] if name else [])
    assert result.returncode == 128 + number


@pytest.mark.parametrize("prefix", [[], ["nohup"]])
def test_the_command_inherits_signal_dispositions(prefix):
    show = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    assert output_of(*prefix, *VRAMP, "run", *show) == output_of(*prefix, *show)
