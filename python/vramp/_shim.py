"""Compiling the C++ shim against one torch, once, into a cache."""

import contextlib
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from vramp import _native

_LIBRARIES = ("c10", "c10_cuda")

# The second is needed only by a job that spills.
Part = Literal["allocator", "paging"]


class UnavailableError(Exception):
    """Why vramp can't serve, and in brackets the cure. It completes a sentence after "because"."""


class Torch(NamedTuple):
    """An installed torch, which need not be importable."""

    folder: Path
    version: str

    @property
    def release(self) -> int:
        """211 for any 2.11."""
        major, minor = self.version.split(".")[:2]
        return 100 * int(major) + int(minor)


def cache_folder() -> Path:
    if chosen := os.environ.get("VRAMP_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "vramp")


def path(torch: Torch, part: Part = "allocator") -> Path:
    # The runtime tells the shim from an extension by this prefix.
    return cache_folder() / f"vramp-{part}-{torch.version}-{_fingerprint(torch)}.so"


def build(torch: Torch, part: Part = "allocator") -> Path:
    """Return a part of the shim for exactly this build of torch, compiled if no process has yet."""
    shim = path(torch, part)
    if shim.exists():
        return shim
    log = shim.with_suffix(".log")
    began = time.time()
    try:
        shim.parent.mkdir(parents=True, exist_ok=True)
        with _exclusively(shim):
            # Ranks that waited for a build which then failed don't each repeat it.
            if not shim.exists() and not (
                log.exists() and began < log.stat().st_mtime <= time.time()
            ):
                _compile(torch, part, shim, log)
    except OSError as error:
        raise UnavailableError(
            f"it can't build its shim in {shim.parent}: {error.strerror} (set VRAMP_CACHE_DIR to a "
            "writable folder)"
        ) from error
    if not shim.exists():
        raise UnavailableError(
            f"its shim does not compile against torch {torch.version} (see {log}; a newer vramp or "
            "a newer g++ may help)"
        )
    return shim


def _fingerprint(torch: Torch) -> str:
    """A shim built for any other torch would load, and then call the wrong virtual functions."""
    digest = hashlib.sha256()
    # A home folder may be shared by machines with different system libraries.
    system = os.confstr("CS_GNU_LIBC_VERSION")
    digest.update(repr((_native.shim_sources(), _flags(torch), system)).encode())
    for library in _LIBRARIES:
        digest.update((torch.folder / "lib" / f"lib{library}.so").read_bytes())
    return digest.hexdigest()[:20]


@contextlib.contextmanager
def _exclusively(shim: Path) -> Iterator[None]:
    """The kernel drops the lock if its holder is killed."""
    with shim.with_suffix(".lock").open("a") as lock:
        # Some cluster file systems have no locks. Every rank then compiles, which is only slower.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in shim.parent.glob(f"{shim.stem}.building-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        yield


def _flags(torch: Torch) -> list[str]:
    return [
        "-std=c++20" if torch.release >= 212 else "-std=c++17",
        f"-DVRAMP_TORCH={torch.release}",
        *("-O2", "-DNDEBUG", "-shared", "-fPIC", "-fno-plt", "-fvisibility=hidden"),
    ]


def compile_command(torch: Torch, source: Path, library: Path, *more: str) -> list[str]:
    """The command that builds a shared library against c10, and `more` of torch's libraries."""
    names = *_LIBRARIES, *more
    command = [*compiler(), *_flags(torch), str(source), "-o", str(library)]
    for folder in (torch.folder / "include", *_cuda_headers(torch)):
        command += ["-isystem", str(folder)]
    return [*command, f"-L{torch.folder / 'lib'}", *(f"-l{name}" for name in names)]


def _compile(torch: Torch, part: Part, shim: Path, log: Path) -> None:
    """Leave either the whole shim, or the compiler's complaints in the log."""
    more = ["torch_cpu"] if part == "paging" else []
    command = compile_command(torch, Path(part, f"{part}.cpp"), Path("shim.so"), *more)
    _native.note(f"compiling its {part} shim for torch {torch.version}, which happens once")
    with tempfile.TemporaryDirectory(prefix=f"{shim.stem}.building-", dir=shim.parent) as work:
        for name, text in _native.shim_sources():
            Path(work, name).parent.mkdir(exist_ok=True)
            Path(work, name).write_text(text, encoding="utf-8")
        result = subprocess.run(
            command, cwd=work, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        if result.returncode != 0:
            log.write_bytes(os.fsencode(shlex.join(command)) + b"\n" + result.stderr)
            return
        built = Path(work, "shim.so")
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(shim)


def compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *arguments in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if program := shutil.which(name):
            return [os.path.abspath(program), *arguments]
    missing = f"the compiler {chosen[0]!r} in CXX was not" if chosen else "no C++ compiler was"
    raise UnavailableError(f"{missing} found (install g++, or set CXX)")


def _cuda_headers(torch: Torch) -> list[Path]:
    """The folders of CUDA's headers. Those that pip installed beside torch come first.

    NVIDIA's runtime package lacks `crt/`, which Triton's copy has.
    """
    packages = [torch.folder.parent, *(Path(entry).absolute() for entry in sys.path)]
    nvidia = ("nvidia/cu[0-9]*/include", "nvidia/cuda_runtime/include", "nvidia/cuda_nvcc/include")
    patterns = (*nvidia, "triton/backends/nvidia/include")
    folders = [found for root in packages for pattern in patterns for found in root.glob(pattern)]
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders += [Path(toolkit, "include").absolute() for toolkit in toolkits if toolkit]
    folders += Path(sys.prefix).glob("targets/*/include")
    needed = []
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        found = next((folder for folder in folders if (folder / header).exists()), None)
        if found:
            needed.append(found)
        elif not Path("/usr/include", header).exists():
            raise UnavailableError(
                f"CUDA's header {header} was not found (install triton, or set CUDA_HOME)"
            )
    return needed
