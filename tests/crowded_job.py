"""Under `--spill`: a large block that fits only where other tensors lie, between free gaps."""

import contextlib

import torch

from tests.helpers import MIB

CAP, SIZE, LARGE = 400 * MIB, 4 * MIB, 140 * MIB


def bytes_on_the_gpu(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def run(writing=contextlib.nullcontext, join=lambda: None):
    """The tensors are filled under `writing`, and `join` waits for that."""
    torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.mem_get_info()[1])
    sources = [torch.full((SIZE,), value, dtype=torch.uint8).cuda() for value in (1, 2, 3)]
    garbage = torch.full((LARGE,), 255, dtype=torch.uint8)
    garbage = garbage.pin_memory() if writing is not contextlib.nullcontext else garbage

    # Tensors move within the card only once the job has run short.
    bytes_on_the_gpu(CAP - 2 * SIZE)
    tensors, gaps = zip(*([bytes_on_the_gpu(SIZE) for _ in "ab"] for _ in range(45)), strict=True)
    with writing():
        for index, tensor in enumerate(tensors):
            tensor.copy_(sources[index % 3], non_blocking=True)
    del gaps

    before = torch.cuda.memory_stats()
    large = bytes_on_the_gpu(LARGE).copy_(garbage, non_blocking=True)
    rise = {name: figure - before[name] for name, figure in torch.cuda.memory_stats().items()}
    join()
    seen = [tensor.cpu().unique().tolist() for tensor in tensors]
    assert seen == [[1 + index % 3] for index in range(45)], seen
    assert large.cpu().equal(garbage)
    # Hardly anything left the card, and hardly a page was mapped.
    assert rise["allocated_bytes.all.current"] > LARGE - 8 * SIZE, rise
    assert rise["num_device_alloc"] < 8, rise
