"""A stand-in for the NVIDIA driver. `fake_cuda.cpp` describes it, and `kernels` lets it compute."""

import fcntl
import hashlib
import os
import shutil
from pathlib import Path

from vramp import _activation, _shim

from tests.helpers import output_of

HERE = Path(__file__).parent


def compiled(name, sources, *flags):
    """The library built from the first of `sources`. It is kept across runs, as this is slow."""
    torch = _activation.installed_torch()
    texts = [(HERE / source).read_text() for source in sources]
    key = hashlib.sha256(repr((torch.version, texts, flags)).encode()).hexdigest()[:20]
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    library = Path(cache, "vramp-tests", key, name)
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_name("lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_name("partial")
            folders = [torch.folder / "include", *_shim._cuda_headers(torch)]
            command = ["g++", "-std=c++20", "-shared", "-fPIC", HERE / sources[0], "-o", partial]
            command += [*(f"-isystem{folder}" for folder in folders), f"-L{torch.folder / 'lib'}"]
            output_of(*command, *flags, env={"LD_PRELOAD": None})
            partial.replace(library)
    return library


def build(folder):
    """Put the simulated driver in `folder`, and return the variables that make a process use it."""
    sources = ["fake_cuda.cpp", "gpus.h", "streams.h"]
    library = compiled("libcuda.so.1", sources, "-O1", "-Wl,-soname,libcuda.so.1")
    # A copy, since another user may not be able to read the cache.
    shutil.copy(library, folder)
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        Path(folder, name).symlink_to(library.name)
    return {"LD_PRELOAD": Path(folder, library.name), "LD_LIBRARY_PATH": folder}
