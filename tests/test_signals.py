"""However a signal is sent to a job, its command gets it exactly once."""

import contextlib
import os
import pty
import signal
import subprocess
import time

import psutil
import pytest

from tests.helpers import VRAMP, environment, hear, output_of, python, wait_until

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
    child, terminal = pty.fork()
    if child == 0:
        os.execv(VRAMP[0], [*VRAMP, "run", *python(script)])
    os.read(terminal, 100)
    os.write(terminal, b"\x03")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 11


@pytest.mark.parametrize("prefix", [[], ["nohup"]])
def test_the_command_inherits_signal_dispositions(prefix):
    show = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    assert output_of(*prefix, *VRAMP, "run", *show) == output_of(*prefix, *show)
