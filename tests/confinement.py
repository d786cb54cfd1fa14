"""Real limits for a command, of the test's own making. Each is a prefix for the command."""

import contextlib
import time
import uuid
from pathlib import Path

import pytest

from tests.helpers import run


def own_cgroup():
    """The folder of this process's memory cgroup, and the names of its limits on RAM and swap."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    if "memory" in groups:
        limits = "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"
        return Path("/sys/fs/cgroup/memory" + groups["memory"]), limits
    return Path("/sys/fs/cgroup" + groups.get("", "/none")), ("memory.max", "memory.swap.max")


@contextlib.contextmanager
def memory_limit(size):
    """Makes a cgroup below this process's own, and removes it afterwards."""
    parent, (ram, swap) = own_cgroup()
    if not (parent / "cgroup.procs").exists():
        pytest.skip("this process's memory cgroup is not mounted")
    folder = parent / f"vramp-test-{uuid.uuid4().hex[:8]}"
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"this machine allows no new cgroup: {error}")
    try:
        if not (folder / ram).exists():
            pytest.skip("this process's cgroup gives its children no memory controller")
        (folder / ram).write_text(str(size))
        if (folder / swap).exists():
            # Version 1 limits RAM and swap together.
            (folder / swap).write_text(str(size if "memsw" in swap else 0))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', folder / "cgroup.procs"]
    finally:
        # The workers of a killed job take a few seconds to notice.
        deadline = time.monotonic() + 30
        while (folder / "cgroup.procs").read_text() and time.monotonic() < deadline:
            time.sleep(0.05)
        folder.rmdir()


def privately(mount):
    """Runs a mount command first, in a namespace that ends with the command."""
    for user in ([], ["--map-root-user"]):
        prefix = ["unshare", "--mount", *user, "sh", "-c", f'{mount} && exec "$@"', "sh"]
        with contextlib.suppress(FileNotFoundError):
            if run(*prefix, "true").returncode == 0:
                return prefix
    pytest.skip("this machine allows no private mount namespace")


def as_process_1():
    """As in a container."""
    for user in ([], ["--map-root-user"]):
        prefix = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", *user]
        with contextlib.suppress(FileNotFoundError):
            if run(*prefix, "true").returncode == 0:
                return prefix
    pytest.skip("this machine allows no private namespace of process ids")


def shared_memory(size):
    return privately(f"mount -t tmpfs -o size={size} tmpfs /dev/shm")
