"""Signals act on a command, and on its shell, as they would with no launcher in between."""

import contextlib
import itertools
import os
import pty
import re
import signal
import subprocess
import time
import uuid

import psutil
import pytest

from tests.helpers import VRAMP, has_ended, hear, output_of, python, run, vramp_lines, wait_until

CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
# Real-time signals never merge, so a second copy of one always shows.
COUNTED, LAST = signal.SIGRTMIN + 1, signal.SIGRTMAX
USUAL = [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2]
USUAL += [signal.SIGALRM, signal.SIGTERM, signal.SIGCONT, signal.SIGTSTP, COUNTED]
LISTENER = """
    import os, signal, sys
    exec(sys.argv[1])
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    print(os.getpid(), flush=True)
    while heard := signal.sigtimedwait(signal.valid_signals(), 20):
        print(heard.si_signo, flush=True)
"""


@contextlib.contextmanager
def listening(*prefix, setup=""):
    """A launcher that leads its group, and whose command prints each signal that it gets."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    word = uuid.uuid4().hex
    command = [*prefix, *VRAMP, "run", *python(LISTENER), setup, word]
    with psutil.Popen(command, start_new_session=True, **pipes) as launcher:
        try:
            launcher.word, launcher.command = word, psutil.Process(int(hear(launcher)))
            yield launcher
        finally:
            if launcher.poll() is None:
                launcher.kill()


def heard(launcher):
    """The signals that the command has had. Those that are passed on keep their order."""
    launcher.send_signal(LAST)
    return [int(line) for line in iter(lambda: hear(launcher), str(int(LAST)))]


def sentinels(launcher):
    return [child for child in launcher.children() if child != launcher.command]


def is_stopped(process):
    return process.status() == psutil.STATUS_STOPPED


def to_launcher(launcher, number):
    launcher.send_signal(number)


def to_command(launcher, number):
    launcher.command.send_signal(number)


def to_group(launcher, number):
    os.killpg(launcher.pid, number)


def to_each(launcher, number):
    """As Slurm and systemd do."""
    for process in [launcher, *launcher.children(recursive=True)]:
        process.send_signal(number)


def to_matching(launcher, number, pattern=None):
    """As `pkill -f` does, among this job's processes."""
    for process in [launcher, *launcher.children(recursive=True)]:
        if (pattern or launcher.word) in " ".join(process.cmdline()):
            process.send_signal(number)


def to_vramp(launcher, number):
    to_matching(launcher, number, "vramp run")


def test_every_signal_to_the_launcher_alone_is_passed_on():
    with listening() as launcher:
        for number in CATCHABLE:
            launcher.send_signal(number)
            assert int(hear(launcher)) == number
        assert heard(launcher) == []


@pytest.mark.parametrize(
    ("send", "prefix", "setup"),
    [
        *((send, prefix, "") for send in (to_group, to_each) for prefix in ([], ["nohup"])),
        *(
            (send, [], f"os.{how}()")
            for send in (to_group, to_each)
            for how in ("setpgrp", "setsid")
        ),
        (to_matching, [], ""),
        (to_vramp, [], ""),
    ],
)
def test_a_signal_arrives_once_however_it_is_sent(send, prefix, setup):
    with listening(*prefix, setup=setup) as launcher:
        for number in USUAL:
            send(launcher, number)
            assert (int(hear(launcher)), heard(launcher)) == (number, [])
            launcher.send_signal(number)
            assert int(hear(launcher)) == number


def test_a_stream_of_signals_loses_none_and_holds_none_up():
    with listening() as launcher:
        for _ in range(100):
            launcher.send_signal(COUNTED)
            to_group(launcher, COUNTED)
        assert heard(launcher) == [COUNTED] * 200


def test_sigterm_ends_a_command_while_another_signal_keeps_coming():
    script = "trap '' USR1; echo; exec sleep 600"
    command = [*VRAMP, "run", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        hear(launcher)
        for count in range(400):
            launcher.send_signal(signal.SIGTERM if count == 20 else signal.SIGUSR1)
            if launcher.poll() is not None:
                break
            time.sleep(0.05)
        launcher.kill()
    assert launcher.returncode == 128 + signal.SIGTERM


def test_an_earlier_signal_to_the_sentinels_hides_nothing():
    with listening() as launcher:
        for sentinel in sentinels(launcher):
            sentinel.terminate()
        time.sleep(1)
        launcher.terminate()
        assert heard(launcher) == [signal.SIGTERM]


def test_signals_are_passed_on_once_the_sentinels_are_killed():
    with listening() as launcher:
        for sentinel in sentinels(launcher):
            sentinel.kill()
        launcher.terminate()
        assert heard(launcher) == [signal.SIGTERM]


@pytest.mark.parametrize(
    ("stop", "resume"),
    [
        *itertools.product(
            [to_launcher, to_command, to_group], [to_launcher, to_command, to_group]
        ),
        (to_each, to_each),
        (to_each, to_launcher),
    ],
)
def test_the_launcher_and_the_command_stop_and_resume_together(stop, resume):
    with listening() as launcher:
        both = launcher, launcher.command
        for _ in range(2):
            stop(launcher, signal.SIGSTOP)
            wait_until(lambda: all(map(is_stopped, both)))
            time.sleep(0.7)
            resume(launcher, signal.SIGCONT)
            wait_until(lambda: not any(map(is_stopped, both)))
            assert (int(hear(launcher)), heard(launcher)) == (signal.SIGCONT, [])


def test_a_signal_to_a_stopped_job_arrives_once():
    with listening() as launcher:
        to_command(launcher, signal.SIGSTOP)
        wait_until(lambda: is_stopped(launcher))
        to_group(launcher, COUNTED)
        time.sleep(1)
        to_group(launcher, signal.SIGCONT)
        assert heard(launcher) == [signal.SIGCONT, COUNTED]


def test_the_launcher_ends_when_its_stopped_command_is_killed():
    with listening() as launcher:
        to_command(launcher, signal.SIGSTOP)
        wait_until(lambda: is_stopped(launcher))
        to_command(launcher, signal.SIGKILL)
        assert launcher.wait(20) == 128 + signal.SIGKILL


def test_a_stopped_launcher_that_is_killed_leaves_nothing():
    with listening() as launcher:
        children = launcher.children()
        to_each(launcher, signal.SIGSTOP)
        launcher.kill()
        wait_until(lambda: all(map(has_ended, children)))


@pytest.mark.parametrize("stop", ["kill -TSTP $$", "kill -STOP $$", "echo Ctrl-Z; read line"])
def test_a_shell_gets_its_terminal_back_from_a_stopped_command(stop):
    def transcript(*launcher):
        script = 'set -m; "$@"; echo "[stopped $?]"; fg > /dev/null; echo "[ended $?]"'
        shell, terminal = pty.fork()
        if shell == 0:
            signal.alarm(20)
            os.execvp("bash", ["bash", "-c", script, "-", *launcher, "sh", "-c", f"{stop}; exit 7"])
        text = ""
        with contextlib.suppress(OSError):
            while new := os.read(terminal, 1000).decode():
                text += new
                os.write(terminal, b"\x1a" * ("Ctrl-Z\r" in new) + b"\n" * ("[stopped" in new))
        os.close(terminal)
        os.waitpid(shell, 0)
        return re.findall(r"\[(stopped|ended) (\d+)\]", text)

    alone = transcript()
    assert alone[1] == ("ended", "7")
    assert transcript(*VRAMP, "run") == alone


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


@pytest.mark.parametrize("prefix", [[], ["nohup"], ["env", "--ignore-signal=CHLD"]])
def test_the_command_inherits_signal_dispositions(prefix):
    show = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    assert output_of(*prefix, *VRAMP, "run", *show) == output_of(*prefix, *show)
