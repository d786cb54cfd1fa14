"""Reloads a checkpoint in the usual way and with `vramp.load_into`, and compares their GPU memory.

Run it with `python examples/reload_checkpoint.py`. With no GPU, it only checks the result.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import vramp

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 2048 if DEVICE == "cuda" else 128


@contextmanager
def extra_memory(name: str) -> Iterator[None]:
    if DEVICE == "cpu":
        yield
        return
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield
    extra = torch.cuda.max_memory_allocated() - before
    print(f"{name} took {extra / 2**20:.0f} MiB of extra GPU memory.")


def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    model(torch.randn(8, WIDTH, device=DEVICE)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def main(path: Path) -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(8))).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 1}, path)

    with extra_memory("torch.load"):
        checkpoint = torch.load(path)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])

    train(model, optimizer)
    with extra_memory("vramp.load_into"):
        extras = vramp.load_into(path, model=model, optimizer=optimizer)

    print(f"Back at epoch {extras['epoch']}.")
    torch.testing.assert_close(model.state_dict(), checkpoint["model"], rtol=0, atol=0)
    print("The weights are identical.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "checkpoint.pt"))
