"""Compiles the shim against other versions of torch, and checks that it overrides every method.

With no arguments it checks every minor version on PyPI from the oldest that vramp supports. Only
each wheel's c10 is kept, in the cache. CUDA's headers come from the torch that is installed.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from vramp import _native, _shim

OLDEST = (2, 8)
PIP = [sys.executable, "-m", "pip"]
KEPT = re.compile(r"torch/(include/(c10|torch/headeronly)/|lib/libc10)")


def releases() -> dict[str, str]:
    """The newest patch of each minor version, oldest first."""
    listing = subprocess.check_output([*PIP, "index", "versions", "torch"], text=True)
    found = {tuple(map(int, parts)) for parts in re.findall(r"(\d+)\.(\d+)\.(\d+)", listing)}
    return {f"{a}.{b}": f"{a}.{b}.{c}" for a, b, c in sorted(found) if (a, b) >= OLDEST}


def fetch(version: str) -> _shim.Torch:
    folder = _shim.cache_folder() / "torch-headers" / version
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            download = ["download", "-q", "--no-deps", "--no-cache-dir", "-d", work]
            subprocess.run([*PIP, *download, f"torch=={version}"], check=True)
            with zipfile.ZipFile(next(Path(work).glob("*.whl"))) as wheel:
                wheel.extractall(work, [name for name in wheel.namelist() if KEPT.match(name)])
            Path(work, "torch").rename(folder)
    return _shim.Torch(folder, version)


def missed_methods(torch: _shim.Torch) -> set[str]:
    """A new method with a default would compile, and silently not reach PyTorch's allocator."""
    header = (torch.folder / "include/c10/cuda/CUDACachingAllocator.h").read_text()
    declared = re.findall(r"virtual [^(~]*?(\w+)\(", header[header.index("class CUDAAllocator") :])
    shim = "".join(text for _, text in _native.shim_sources())
    return set(declared) - set(re.findall(r"(\w+)\([^;{]*\boverride\b", shim))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minor", nargs="*", help="such as 2.8, or `newest`")
    chosen, known = parser.parse_args().minor, releases()
    versions = known | {"newest": [*known.values()][-1]}
    failed = False
    for version in [versions[minor] for minor in chosen or known]:
        torch = fetch(version)
        try:
            _shim.build(torch)
            missed = missed_methods(torch)
            problem = f"does not override {', '.join(sorted(missed))}" if missed else None
        except _shim.UnavailableError as error:
            problem = str(error)
        print(f"torch {version}: {problem or 'ok'}", flush=True)
        failed |= problem is not None
    sys.exit(failed)


if __name__ == "__main__":
    main()
