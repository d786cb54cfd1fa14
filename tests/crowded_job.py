"""Under `--spill`: a large block that fits only where saved tensors lie, between free gaps."""

import contextlib

import torch

from tests.helpers import MIB

CAP, SIZE, LARGE = 400 * MIB, 4 * MIB, 140 * MIB


def bytes_on_the_gpu(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


class Keep(torch.autograd.Function):
    @staticmethod
    def forward(context, x, saved, seen):
        context.save_for_backward(saved)
        context.seen = seen
        return x + 1

    @staticmethod
    def backward(context, gradient):
        context.seen.insert(0, context.saved_tensors[0].cpu().unique().tolist())
        return gradient, None, None


def run(writing=contextlib.nullcontext, join=lambda: None):
    """The tensors are filled under `writing`, and `join` waits for that."""
    torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.mem_get_info()[1])
    x, seen = torch.zeros(1, requires_grad=True), []
    sources = [torch.full((SIZE,), value, dtype=torch.uint8).cuda() for value in (1, 2, 3)]
    garbage = torch.full((LARGE,), 255, dtype=torch.uint8)
    garbage = garbage.pin_memory() if writing is not contextlib.nullcontext else garbage

    # Whatever exists at the first save stays where it is. The rest moves once the job has paged.
    for size in (1, 2 * SIZE):
        x = Keep.apply(x, bytes_on_the_gpu(size).copy_(garbage[:size]), seen)
    bytes_on_the_gpu(CAP - 4 * SIZE)
    tensors, gaps = zip(*([bytes_on_the_gpu(SIZE) for _ in "ab"] for _ in range(45)), strict=True)
    with writing():
        for index in range(len(tensors)):
            tensors[index].copy_(sources[index % 3], non_blocking=True)
    for index in range(len(tensors)):
        x = Keep.apply(x, tensors[index], seen)
    del tensors, gaps

    before = torch.cuda.memory_stats()
    large = bytes_on_the_gpu(LARGE).copy_(garbage, non_blocking=True)
    rise = {name: figure - before[name] for name, figure in torch.cuda.memory_stats().items()}
    join()
    x.backward()
    assert seen == [[255], [255], *([1 + index % 3] for index in range(45))], seen
    assert large.cpu().equal(garbage)
    # Hardly anything left the card, and hardly a page was mapped.
    assert rise["allocated_bytes.all.current"] > LARGE - 8 * SIZE
    assert rise["num_device_alloc"] < 8
