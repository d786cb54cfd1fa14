"""Checks vramp against other versions of torch, each installed in a temporary folder.

Both parts of the shim must compile, and the allocator must override every method. Then, on the
simulated driver, each patch must take effect and a job must page. With no arguments it checks
every minor version on PyPI from the oldest that vramp supports. Each takes about 7 GB of disk.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import typing
from pathlib import Path

from vramp import _native, _shim

OLDEST = (2, 8)
ROOT = Path(__file__).parent.parent
TESTS = ["tests/test_patches.py", "tests/test_spill.py::test_tensors_keep_their_bytes_as_they_move"]

# The shim's allocator derives from these, by way of one another.
BASES = {
    "CUDAAllocator": "c10/cuda/CUDACachingAllocator.h",
    "DeviceAllocator": "c10/core/CachingDeviceAllocator.h",
    "Allocator": "c10/core/Allocator.h",
}
KNOWINGLY_INHERITED = {
    # `CUDAAllocator` asks the driver, and so leaves out a reservation and a limit.
    "getMemoryInfo",
    # It compares a pointer with its context, and vramp's blocks use both as PyTorch's do.
    "is_simple_data_ptr",
    # Its default says that the allocator is unknown, and so torch defers no copy.
    "allocation_stream_info",
}


def releases() -> dict[str, str]:
    """The newest patch of each minor version, oldest first."""
    command = [sys.executable, "-m", "pip", "index", "versions", "torch"]
    listing = subprocess.check_output(command, text=True)
    found = {tuple(map(int, parts)) for parts in re.findall(r"(\d+)\.(\d+)\.(\d+)", listing)}
    return {f"{a}.{b}": f"{a}.{b}.{c}" for a, b, c in sorted(found) if (a, b) >= OLDEST}


def missed_methods(torch: _shim.Torch) -> set[str]:
    """A new method with a default would compile, and silently not reach PyTorch's allocator."""
    declared = set()
    for name, header in BASES.items():
        text = (torch.folder / "include" / header).read_text()
        body = re.search(rf"^(?:class|struct) (?:\w+ )?{name}\b[^;]*?{{.*?^}};", text, re.M | re.S)
        if body:
            declared |= set(re.findall(r"^ *virtual [^(~]*?(\w+)\(", body[0], re.M))
        elif name != "DeviceAllocator" or torch.release > 208:
            raise LookupError(f"{header} no longer defines {name}")
    shim = "".join(text for path, text in _native.shim_sources() if path.startswith("allocator"))
    return declared - set(re.findall(r"(\w+)\([^;{]*\boverride\b", shim)) - KNOWINGLY_INHERITED


def check(version: str, work: Path) -> str | None:
    """What is wrong with this version, if anything."""
    packages = work / "packages"
    install = ["pip", "install", "-q", "--system-certs", "--python", sys.executable]
    install += ["--no-cache", "--target", str(packages), f"torch=={version}"]
    subprocess.run([sys.executable, "-m", "uv", *install], check=True)

    env = os.environ | {"PYTHONPATH": str(packages)}
    ask = [sys.executable, "-c", "import torch; print(torch.__version__)"]
    torch = _shim.Torch(packages / "torch", subprocess.check_output(ask, env=env).decode().strip())
    try:
        for part in typing.get_args(_shim.Part):
            _shim.build(torch, part)
    except _shim.UnavailableError as error:
        return str(error)
    if subprocess.run([sys.executable, "-m", "pytest", "-q", *TESTS], env=env, cwd=ROOT).returncode:
        return "its tests fail"
    missed = missed_methods(torch)
    return f"does not override {', '.join(sorted(missed))}" if missed else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minor", nargs="*", help="such as 2.8, or `newest`")
    chosen, known = parser.parse_args().minor, releases()
    versions = known | {"newest": [*known.values()][-1]}
    failed = False
    for version in [versions[minor] for minor in chosen or known]:
        with tempfile.TemporaryDirectory() as work:
            problem = check(version, Path(work))
        print(f"torch {version}: {problem or 'ok'}", flush=True)
        failed |= problem is not None
    sys.exit(failed)


if __name__ == "__main__":
    main()
