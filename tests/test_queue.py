"""Waiting for room, among real launchers on simulated GPUs of 128 MiB."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from pathlib import Path

import pytest

from tests.helpers import MIB, ROOT

BINARY = ROOT / "target/debug/vramp"
NOBODY = 65534
pytestmark = pytest.mark.skipif(not BINARY.exists(), reason="`cargo test` has not built the binary")


class Machine:
    """Everything lies in a folder that a second user can reach."""

    def __init__(self, folder, driver):
        self.folder, self.launchers = folder, []
        folder.chmod(0o777)
        shutil.copy(BINARY, folder)
        shutil.copytree(driver["LD_LIBRARY_PATH"], folder / "lib", symlinks=True)
        (folder / "lib").chmod(0o755)
        for name in ("gpu0", "gpu1", "gpu2", "gpu3", "log"):
            (folder / name).touch()
            (folder / name).chmod(0o666)
        self.env = {
            "PATH": os.defpath,
            "TMPDIR": str(folder),
            "LD_LIBRARY_PATH": str(folder / "lib"),
            "FAKE_CUDA_DIR": str(folder),
            "FAKE_CUDA_GPUS": "4",
            "FAKE_CUDA_PAGES": "64",
            "VRAMP_HEADROOM": "2M",
            "VRAMP_QUEUE": f"-{uuid.uuid4().hex[:8]}",
        }

    def launch(self, options, script="echo; read line", user=None, **variables):
        command = [self.folder / "vramp", "run", *options.split(), "sh", "-c", script]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"env": self.env | variables, "user": user, "cwd": self.folder, "text": True}
        self.launchers.append(subprocess.Popen(command, start_new_session=True, **pipes, **options))
        return self.launchers[-1]

    def running(self, options, **variables):
        launcher = self.launch(options, **variables)
        assert launcher.stdout.readline(), launcher.stderr.read()
        return launcher

    def waiting(self, options, **variables):
        launcher = self.launch(options, **variables)
        launcher.said = launcher.stderr.readline()
        assert "waiting for" in launcher.said
        return launcher

    def status(self, *options):
        command = [self.folder / "vramp", "status", *options]
        text = subprocess.check_output(command, env=self.env, text=True, timeout=30)
        return json.loads(text) if options else text


@pytest.fixture
def machine(fake_driver):
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder), fake_driver)
        yield machine
        for launcher in machine.launchers:
            if launcher.returncode is None:
                launcher.kill()
                launcher.communicate()


def test_waiters_hold_nothing_and_go_in_order(machine):
    first = machine.running("--reserve 100M --gpus 3")
    second = machine.waiting("--reserve 100M --gpus 3")
    # It would fit on the fourth GPU, but the second launcher is waiting for that one.
    third = machine.waiting("--reserve 100M")
    assert "number 2 in the queue" in third.said
    status = machine.status("--json")
    assert [waiter["pid"] for waiter in status["queue"]] == [second.pid, third.pid]
    assert sorted(gpu["free_bytes"] // MIB for gpu in status["devices"]) == [28, 28, 28, 128]
    assert all(len(line) <= 80 for line in machine.status().splitlines())
    machine.running("--reserve 20M")
    first.communicate("\n")
    assert second.stdout.readline()
    assert third.stdout.readline()


@pytest.mark.parametrize(
    ("options", "variables"), [("--wait 0s", {}), ("--wait 300ms", {}), ("", {"SLURM_JOB_ID": "1"})]
)
def test_a_wait_that_runs_out_says_what_is_in_the_way(machine, options, variables):
    machine.running("--reserve 100M --gpus 4")
    late = machine.launch(f"--reserve 50M {options}", **variables)
    assert "sh holds 100.00 MiB" in late.communicate()[1]
    assert late.returncode == 124


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL, signal.SIGTERM])
def test_a_waiter_that_is_suspended_or_dead_blocks_nobody(machine, fate):
    machine.running("--reserve 100M")
    large = machine.waiting("--reserve 128M --gpus 4")
    small = machine.waiting("--reserve 20M")
    large.send_signal(fate)
    assert small.stdout.readline()


def test_strangers_in_the_queue_cause_no_crash_and_no_hang(machine):
    def stranger(name, reply):
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(b"\0vramp-1" + machine.env["VRAMP_QUEUE"].encode() + name)
        listener.listen(0)
        while reply:
            with listener.accept()[0] as reader:
                try:
                    while reader.sendall(reply) is None and len(reply) > 1000:
                        pass
                except OSError:
                    pass
        threading.Event().wait()

    huge = b"\xff" * 9 + b"\x01"
    forged = b"\x01\x04\x1b[2J\x01\x00" + huge * 3 + b"\x00\x00"
    for number, reply in enumerate([None, b"\xff\xfe", b"\x00" * 100_000, b"\x00" + huge, forged]):
        for kind in (b"/waiter/0\xff-", b"/waiter/0-", b"/holder/" + b"9" * 30 + b"-"):
            threading.Thread(
                target=stranger, args=(kind + b"%d" % number, reply), daemon=True
            ).start()
    time.sleep(0.2)
    machine.running("--reserve 100M")
    assert "\x1b" not in machine.status()
    for gpu in machine.status("--json")["devices"]:
        parts = [gpu[f"{part}_bytes"] for part in ("driver", "free", "unattributed")]
        assert sum(parts) + sum(holder["bytes"] for holder in gpu["holders"]) == gpu["total_bytes"]


def test_fifty_launchers_of_two_users_with_random_kills(machine):
    chance = random.Random(1)
    users = [None, NOBODY if os.geteuid() == 0 else None]
    launchers = []
    for number in range(50):
        size, gpus = chance.choice([20, 40, 70, 128]), chance.choice([1, 1, 1, 2, 3])
        note = f"echo {number} $CUDA_VISIBLE_DEVICES"
        script = f"{note} {size} >> log; sleep 0.{chance.randint(1, 3)}; {note} -{size} >> log"
        launchers.append(
            machine.launch(f"--reserve {size}M --gpus {gpus}", script, users[number % 2])
        )
    killed = set(chance.sample(range(50), 10))
    for number in killed:
        time.sleep(0.2)
        os.killpg(launchers[number].pid, signal.SIGKILL)

    for number, launcher in enumerate(launchers):
        errors = launcher.communicate(timeout=120)[1]
        assert launcher.returncode == 0 or number in killed, errors
    booked, finished = [0] * 4, set()
    for number, gpus, change in map(str.split, (machine.folder / "log").read_text().splitlines()):
        if int(number) not in killed:
            for gpu in gpus.split(","):
                booked[int(gpu)] += int(change)
            finished.add(int(number))
            assert max(booked) <= 128
    assert (len(finished), booked) == (40, [0] * 4)
    status = machine.status("--json")
    assert status["queue"] == []
    assert [(gpu["free_bytes"], gpu["holders"]) for gpu in status["devices"]] == [
        (128 * MIB, [])
    ] * 4
