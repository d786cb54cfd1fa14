"""What bounding cuDNN's trial workspace saves in the first step, and what it costs in later ones.

Each model is tuned in a fresh process, with the default bound and with none. The two then take
turns at timed steps.
"""

import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import summary
import torch
import turns
from torch import nn

BATCHES = {
    "ResNet-18, fp32": (32, 128),
    "ResNet-34, fp32": (96,),
    "ResNet-50, bf16": (32, 128),
    "3D U-Net, fp32": (2, 4),
}
SETTINGS = [{"VRAMP_ENABLE": "1"}, {"VRAMP_TRIAL_WORKSPACE": "all"}]
ROUNDS, STEPS = 9, 4


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()

        def stage(inputs: int, width: int) -> nn.Module:
            layers = [nn.Conv3d(count, width, 3, padding=1) for count in (inputs, width)]
            return nn.Sequential(
                *(each for conv in layers for each in (conv, nn.BatchNorm3d(width), nn.ReLU(True)))
            )

        self.down = nn.ModuleList(map(stage, (1, *widths), widths))
        self.widen = nn.ModuleList(nn.ConvTranspose3d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(stage(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv3d(widths[0], 2, 1)

    def forward(self, x: torch.Tensor) -> Any:
        skips: list[torch.Tensor] = []
        for stage in self.down:
            x = stage(nn.functional.max_pool3d(x, 2) if skips else x)
            skips.append(x)
        skips.pop()
        for widen, stage in zip(self.widen, self.up, strict=True):
            x = stage(torch.cat([skips.pop(), widen(x)], 1))
        return self.head(x)


def trainer(name: str, batch: int) -> Callable[[], None]:
    import torchvision

    torch.backends.cudnn.benchmark = True
    if "U-Net" in name:
        model, shape = UNet(), [1, 64, 64, 64]
    else:
        model, shape = getattr(torchvision.models, f"resnet{name[7:9]}")(), [3, 224, 224]
    optimizer = torch.optim.SGD(model.cuda().parameters(), lr=1e-3, momentum=0.9)
    x = torch.randn(batch, *shape, device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled="bf16" in name):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def work(name: str, batch: str) -> None:
    import torchvision  # noqa: F401

    built: list[Callable[[], None]] = []

    def answer(steps: int) -> dict[str, Any]:
        if not built:
            built.append(trainer(name, int(batch)))
        torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        for _ in range(steps):
            built[0]()
        torch.cuda.synchronize()
        milliseconds = 1e3 * (time.perf_counter() - began) / steps
        return {"ms": milliseconds, "peak": torch.cuda.max_memory_allocated() / 2**20}

    turns.serve(answer)


def compare(pair: list[turns.Worker]) -> list[str]:
    first = [worker.ask(steps=1)["peak"] for worker in pair]
    rounds = [[worker.ask(steps=STEPS) for worker in pair] for _ in range(ROUNDS)]
    for worker in pair:
        worker.close()
    later, times = (
        [median(answers[at][key] for answers in rounds) for at in (0, 1)] for key in ("peak", "ms")
    )
    peaks = [f"{a:,.0f} / {b:,.0f} = {a / b:.2f}" for a, b in zip(first, later, strict=True)]
    return [*peaks, f"{times[0]:.1f} / {times[1]:.1f} = {times[0] / times[1]:.3f}"]


def main() -> None:
    jobs = [(name, str(batch)) for name, batches in BATCHES.items() for batch in batches]
    pairs = [[turns.Worker([__file__, *job], settings) for settings in SETTINGS] for job in jobs]
    for worker in (worker for pair in pairs for worker in pair):
        worker.wait_until_ready()
    header = ["Model", "Batch", "Bounded: first / later peak, MiB", "Unbounded: the same"]
    rows = [[*job, *compare(pair)] for job, pair in zip(jobs, pairs, strict=True)]
    title = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(summary.table(title, [*header, "Later step, ms: bounded / unbounded"], rows))


if __name__ == "__main__":
    work(*sys.argv[1:]) if sys.argv[1:] else main()
