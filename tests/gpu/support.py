"""The GPU tests run twice: under `vramp run`, and on PyTorch's own allocator to show that they ask
for nothing that it doesn't give."""

import os

import pytest
import torch

from tests.helpers import MIB

UNDER_VRAMP = os.environ.get("VRAMP_ENABLE") is not None
only_vramp = pytest.mark.skipif(not UNDER_VRAMP, reason="this runs only under `vramp run`")

# For a process that is to be a job of its own.
outside_the_tree = {"VRAMP_ENABLE": None, "VRAMP_JOB": None}


def block(size, fill=None):
    tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
    return tensor if fill is None else tensor.fill_(fill)


def holds(tensor, value):
    return tensor.min().item() == value == tensor.max().item()


def delay(milliseconds=100):
    """Keep the current stream busy."""
    torch.cuda._sleep(milliseconds * 1_500_000)


def allow(extra):
    """Cap the allocator at `extra` bytes more than it holds now."""
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + extra) / total)


def churn():
    """Scatter idle pages, gather them into large blocks, and overwrite them all."""
    for size in (3, 5, 7):
        blocks = [block(size * MIB + 512, 255) for _ in range(40)]
        del blocks[::2]
        block(20 * size * MIB, 255)
    del blocks
    torch.cuda.empty_cache()
    block(64 * MIB, 255)


def small_model(seed=0):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)
    return torch.nn.Sequential(*layers).cuda()


def batches(count, rows=256):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(rows, 512, generator=generator).cuda() for _ in range(count)]


def train(model, inputs, between=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for x in inputs:
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        between()
    return losses
