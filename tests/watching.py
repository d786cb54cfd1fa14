"""Running a job under the host monitor, and reading what that found."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.helpers import ROOT, VRAMP, environment, run

JOBS = [sys.executable, ROOT / "tests/loader_jobs.py"]
# Not only at the start of a line: PyTorch ends its note of a bus error with a null byte.
FINDING = re.compile(r"vramp: (warning: .*|(?:Host|Shared) memory .*)")


def said(result):
    """The first line of each warning and diagnosis."""
    return FINDING.findall(result.stderr)


def recorded(folder):
    """Each entry of `host` so far, by its kind, which for the peak is None."""
    result = run(*VRAMP, "explain", folder, "--json")
    entries = json.loads(result.stdout)["host"] if result.returncode == 0 else []
    by_kind = {entry["kind"]: entry for entry in entries}
    assert len(by_kind) == len(entries)
    return by_kind


def held(entry):
    return sum(process["pss_bytes"] for process in entry.get("processes", []))


def warned(errors):
    return "vramp: warning" in errors


def until(condition, *command, env=None, timeout=50):
    """Runs a command, and ends its input once `condition` holds of its standard error."""
    command, deadline = [str(word) for word in command], time.monotonic() + timeout
    with tempfile.NamedTemporaryFile("a") as log:
        options = {"stdin": subprocess.PIPE, "stderr": log, "env": environment(env)}
        with subprocess.Popen(command, **options) as job:
            while job.poll() is None and time.monotonic() < deadline:
                if condition(Path(log.name).read_text()):
                    break
                time.sleep(0.3)
        return subprocess.CompletedProcess(command, job.returncode, "", Path(log.name).read_text())
