"""Triton reads a kernel's source from its file, and few machines have it, so it stands apart."""

import triton
import triton.language as tl


@triton.jit
def add_to(total, source, size: tl.constexpr):
    places = tl.program_id(0) * size + tl.arange(0, size)
    tl.store(total + places, tl.load(total + places) + tl.load(source + places))
