"""What the checkpoint tests share, with and without a GPU."""

import torch
from torch import nn


def network(seed, width=8):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 3))


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def train(model, optimizer, steps=2):
    torch.manual_seed(steps)
    first = next(model.parameters())
    for _ in range(steps):
        inputs = torch.randn(5, first.shape[1]).to(first)

        def loss(inputs=inputs):
            optimizer.zero_grad()
            value = model(inputs).square().mean()
            value.backward()
            return value

        optimizer.step(loss)


def bits(value):
    """A value's tensors as plain data, to compare exactly and to keep."""
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        return bits(value.state_dict())
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [bits(item) for item in value]
    if not torch.is_tensor(value):
        return value
    flat = torch.empty(value.numel(), dtype=value.dtype)
    flat.view(value.shape).copy_(value.detach())
    return value.dtype, tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()


def addresses(model, optimizer):
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    return [tensor.data_ptr() for tensor in (*model.state_dict().values(), *state)]
