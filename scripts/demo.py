"""Trains a small transformer with and without vramp. With no GPU, replays a recorded job."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

VRAMP = [sys.executable, "-m", "vramp"]
TRACE = Path(__file__).parent.parent / "bench/traces/lora_checkpointed.csv.gz"


def train() -> None:
    """An ordinary script, which knows nothing of vramp. Each step has a new sequence length."""
    torch.manual_seed(0)
    random.seed(0)
    words = 16_000
    layers = [nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(words, 512), *layers, nn.Linear(512, words)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    began = time.perf_counter()
    for step in range(60):
        ids = torch.randint(100, (8, random.randint(64, 200 + 14 * step)), device="cuda")
        loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    live = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    figures = [loss.item(), live, torch.cuda.max_memory_reserved(), time.perf_counter() - began]
    print(json.dumps([torch.cuda.get_allocator_backend(), *figures]))


def compare() -> None:
    print(f"Training a small transformer twice, on {torch.cuda.get_device_name()}.\n")
    print("allocator    peak live   peak held  held/live     time     loss")
    job = [sys.executable, __file__, "train"]
    for command in (job, [*VRAMP, "run", "--", *job]):
        name, loss, live, held, seconds = json.loads(subprocess.check_output(command))
        sizes = f"{live / 2**30:>8.2f} GiB{held / 2**30:>8.2f} GiB{held / live:>11.3f}"
        print(f"{name:<10}{sizes}{seconds:>7.1f} s{loss:>9.4f}", flush=True)


def replay() -> None:
    print(
        "This machine has no NVIDIA GPU, so instead of training, the demo replays the recorded\n"
        "allocations of a LoRA fine-tuning job through vramp's pool, on a simulated device.\n\n"
        f"$ vramp replay {os.path.relpath(TRACE)} --capacity 7.2G",
        flush=True,
    )
    subprocess.run([*VRAMP, "replay", str(TRACE), "--capacity", "7.2G"], check=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["train"]:
        train()
    elif torch.cuda.is_available():
        compare()
    else:
        replay()
