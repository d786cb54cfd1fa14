"""Importing this, in a process on the simulated driver, lets its GPUs compute."""

import ctypes

import torch

from tests.fake_cuda import compiled

# In that folder it passes for part of torch, which it stands in for.
_library = compiled("torch/kernels.so", ["kernels.cpp"], "-lc10", "-lc10_cuda", "-ltorch_cpu")
ctypes.CDLL(str(_library)).fake_cuda_install_kernels()

# These kernels have no twin on the CPU.
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_flash_sdp(False)
torch.backends.cuda.enable_mem_efficient_sdp(False)
torch.backends.cuda.enable_cudnn_sdp(False)
torch._C._jit_set_texpr_fuser_enabled(False)
# The order of a sum, and so its bits, can depend on the number of threads.
torch.set_num_threads(1)
