"""Runs `stress.cpp` under a cap, and prints what happened. Arguments: its library, operations."""

import ctypes
import json
import sys

import cupy
import torch

KERNELS = """
typedef unsigned long long u64;

// Visits the words of a block, and then the bytes that are left.
template <class Visit> __device__ void each(char* block, u64 bytes, u64 seed, Visit visit) {
    u64 first = blockIdx.x * 256ull + threadIdx.x;
    for (u64 word = first; word < bytes / 8; word += gridDim.x * 256ull)
        visit(((u64*)block)[word], (seed + word) * 0x9e3779b97f4a7c15ull);
    if (first < bytes % 8) visit(block[bytes - 1 - first], (char)(seed >> 8 * first));
}

extern "C" __global__ void fill(char* block, u64 bytes, u64 seed, u64*) {
    each(block, bytes, seed, [](auto& place, auto value) { place = value; });
}

extern "C" __global__ void check(char* block, u64 bytes, u64 seed, u64* errors) {
    u64 wrong = 0;
    each(block, bytes, seed, [&](auto& place, auto value) { wrong += place != value; });
    if (wrong) atomicAdd(errors, wrong);
}

extern "C" __global__ void delay(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""

errors = torch.zeros(1, dtype=torch.int64, device="cuda")
torch.cuda.set_per_process_memory_fraction((2 << 30) / torch.cuda.mem_get_info()[1])
module = cupy.RawModule(code=KERNELS, options=("-std=c++17",))
functions = [module.get_function(name) for name in ("fill", "check", "delay")]
kernels = (ctypes.c_void_p * 4)(*(f.kernel.ptr for f in functions), errors.data_ptr())
torch.cuda.synchronize()
refusals = ctypes.CDLL(sys.argv[1]).stress(kernels, ctypes.c_int64(int(sys.argv[2])))
torch.cuda.synchronize()
stats = torch.cuda.memory_stats()
report = {
    "wrong_words": errors.item(),
    "operations": stats["allocation.all.allocated"] + stats["allocation.all.freed"],
    "left_allocated": stats["allocation.all.current"] - 1,
    "refusals": refusals,
    "remaps": stats["num_device_alloc"] - stats["segment.all.allocated"],
    "peak_held": stats["reserved_bytes.all.peak"],
}
print(json.dumps(report))
