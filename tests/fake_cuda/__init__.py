from pathlib import Path

from vramp import _activation, _shim

from tests.helpers import output_of


def build(folder):
    """Compile the simulated driver, and return the variables that make a process use it."""
    headers = [f"-I{path}" for path in _shim._cuda_headers(_activation.installed_torch())]
    library = Path(folder, "libcuda.so.1")
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    output_of("g++", *flags, *headers, Path(__file__).with_name("fake_cuda.cpp"), "-o", library)
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        Path(folder, name).symlink_to(library.name)
    return {"LD_PRELOAD": library, "LD_LIBRARY_PATH": folder}
