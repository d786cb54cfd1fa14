"""Building the shim. A script stands in for the compiler, and counts how often it runs."""

import os
import signal
import subprocess
import time

import pytest
from vramp import _shim

from tests.helpers import output_of, python


@pytest.fixture
def torch(tmp_path, monkeypatch):
    folder = tmp_path / "site packagés" / "torch"
    (folder / "lib").mkdir(parents=True)
    for name in ("libc10.so", "libc10_cuda.so"):
        (folder / "lib" / name).write_text("one build")
    monkeypatch.setenv("VRAMP_CACHE_DIR", str(tmp_path / "the cache"))
    return _shim.Torch(folder, "2.11.0")


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Sets what the compiler does after it has written half of its output."""
    script = tmp_path / "compiler"
    monkeypatch.setenv("CXX", str(script))

    def behave(then):
        script.write_text(f"#!/bin/sh\necho half > shim.so\necho >> {tmp_path}/runs\n{then}\n")
        script.chmod(0o755)

    behave.runs = lambda: (
        (tmp_path / "runs").read_text().count("\n") if (tmp_path / "runs").exists() else 0
    )
    return behave


def builder(torch):
    return python(f"""
        from pathlib import Path
        from vramp import _shim
        print(_shim.build(_shim.Torch(Path({str(torch.folder)!r}), "2.11.0")).read_text().split())
    """)


def start_ranks(torch):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen(builder(torch), **pipes) for _ in range(8)]
    return [rank.communicate() for rank in ranks]


def test_eight_ranks_compile_once(torch, compiler):
    compiler("sleep 2; echo whole >> shim.so")
    assert [out for out, _ in start_ranks(torch)] == ["['half', 'whole']\n"] * 8
    assert compiler.runs() == 1


def test_eight_ranks_fail_once_and_a_later_run_tries_again(torch, compiler):
    compiler("sleep 4; echo 'no such member' >&2; exit 1")
    assert all("does not compile" in error for _, error in start_ranks(torch))
    assert compiler.runs() == 1
    (log,) = _shim.cache_folder().glob("*.log")
    assert "no such member" in log.read_text()
    compiler("echo whole >> shim.so")
    assert _shim.build(torch).read_text() == "half\nwhole\n"


def test_a_killed_build_leaves_nothing_that_could_be_loaded(torch, compiler):
    compiler("sleep 60")
    with subprocess.Popen(builder(torch), start_new_session=True) as killed:
        while compiler.runs() == 0 and killed.poll() is None:
            time.sleep(0.01)
        os.killpg(killed.pid, signal.SIGKILL)
    compiler("echo whole >> shim.so")
    assert output_of(*builder(torch)) == "['half', 'whole']"
    assert sorted(path.suffix for path in _shim.cache_folder().iterdir()) == [".lock", ".so"]


def test_another_build_of_the_same_version_gets_its_own_shim(torch, compiler):
    compiler("")
    first = _shim.build(torch)
    assert (_shim.build(torch), compiler.runs()) == (first, 1)
    (torch.folder / "lib/libc10_cuda.so").write_text("another build")
    assert _shim.build(torch) != first
