"""Ways to reach a tensor's memory that PyTorch's dispatcher does not see, on either kind of GPU."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import sysconfig

import torch

from tests.fake_cuda import compiled

IS_SIMULATED = "FAKE_CUDA_DIR" in os.environ


def build_extension():
    flags = [f"-isystem{sysconfig.get_path('include')}", "-lc10", "-lc10_cuda"]
    return compiled("extension.so", ["../extension.cpp"], *flags, "-ltorch_cpu", "-ltorch_python")


@functools.cache
def extension():
    spec = importlib.util.spec_from_file_location("extension", build_extension())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def raw_copy(to, source, size):
    """Between two bare addresses, on the current stream."""
    stream = torch.cuda.current_stream().cuda_stream
    words = [ctypes.c_void_p(word) for word in (to, source, size, 3, stream)]
    assert ctypes.CDLL(None).cudaMemcpyAsync(*words) == 0


def raw_fill(tensor, byte):
    stream = torch.cuda.current_stream().cuda_stream
    words = [ctypes.c_void_p(word) for word in (peek(tensor), byte, tensor.nbytes, stream)]
    assert ctypes.CDLL(None).cudaMemsetAsync(*words) == 0


def read_raw(address, like):
    output = torch.empty_like(like)
    raw_copy(output.data_ptr(), address, like.nbytes)
    return output


def peek(tensor):
    """Where its storage points for now. Like a const pointer in C++, this tells vramp nothing."""
    return torch._C._data_address(tensor)


def mutable_pointer(tensor):
    """Taken as native code would, so that only the storage's guard hears of it."""
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.data_ptr(tensor)


@contextlib.contextmanager
def simulated_state(name, stream):
    """Makes a stream of the simulated GPU "captured" or "stuck" meanwhile."""
    change = getattr(ctypes.CDLL(None), f"fake_cuda_set_{name}")
    change(ctypes.c_void_p(stream.cuda_stream), True)
    try:
        yield
    finally:
        change(ctypes.c_void_p(stream.cuda_stream), False)
