import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
VRAMP = [sys.executable, "-m", "vramp"]
MIB = 1 << 20
GIB = 1 << 30


def environment(changes):
    """A variable that is None is removed."""
    return {k: str(v) for k, v in (os.environ | (changes or {})).items() if v is not None}


def run(*command, env=None, **options):
    merged = environment(env)
    options = {"capture_output": True, "text": True, "timeout": 240} | options
    return subprocess.run([str(word) for word in command], env=merged, check=False, **options)


def python(script):
    return [sys.executable, "-c", textwrap.dedent(script)]


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def vramp_lines(result):
    """What vramp said, apart from the note that it is compiling."""
    lines = result.stderr.splitlines()
    return [line for line in lines if line.startswith("vramp: ") and "happens once" not in line]


def hear(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return line.strip()


def tell(process):
    print(file=process.stdin, flush=True)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    """Returns its first true value."""
    deadline = time.monotonic() + 20
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value
