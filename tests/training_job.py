"""Trains small models on the simulated GPU, and prints a digest of every bit that they end with."""

import hashlib
import json

import torch
from torch import nn

import tests.fake_cuda.kernels  # noqa: F401


def mlp():
    layers = [nn.Linear(64, 2048), nn.GELU(), nn.Dropout(0.1), nn.Linear(2048, 10)]
    return nn.Sequential(*layers), torch.randn(256, 64, device="cuda")


def convolutional():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(8, 8, 3, groups=8), nn.Flatten(), nn.Linear(200, 10)]
    return nn.Sequential(*layers), torch.rand(8, 3, 16, 16).pin_memory().cuda(non_blocking=True)


def transformer():
    block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    layers = [nn.Embedding(50, 32), block, nn.Flatten(), nn.Linear(6 * 32, 10)]
    return nn.Sequential(*layers), torch.randint(50, (8, 6), device="cuda")


def train(make, cast, **options):
    torch.manual_seed(0)
    model, inputs = make()
    model.cuda()
    labels = torch.arange(len(inputs), device="cuda") % 10
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, **options)
    losses = []
    for _ in range(5):
        with torch.autocast("cuda", dtype=cast, enabled=cast is not None):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    state = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    return {"losses": losses, "digest": hashlib.sha256(state).hexdigest()}


if __name__ == "__main__":
    runs = [
        train(make, cast, **options)
        for make in (mlp, convolutional, transformer)
        for cast, options in [(None, {"foreach": True}), (torch.bfloat16, {"fused": True})]
    ]
    runs.append(train(transformer, torch.float16))
    print(json.dumps({"backend": torch.cuda.get_allocator_backend(), "runs": runs}))
