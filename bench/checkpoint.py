"""Times restoring a model and its AdamW state from the page cache, beside the usual ways."""

import argparse
import gc
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
import vramp
from safetensors.torch import load_file, save_file
from vramp._checkpoint import copies

MIB = 1 << 20
# A layer is 64 MiB.
WIDTH = 4096
OURS = "vramp.load_into"


class Job:
    def __init__(self, gib: float, folder: Path) -> None:
        layers = [torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(round(gib * 16))]
        self.model = torch.nn.Sequential(*layers)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        for parameter in self.model.parameters():
            parameter.grad = torch.randn_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.expected = {name: tensor.clone() for name, tensor in self.tensors().items()}
        self.torch_file, self.safetensors_file = folder / "all.pt", folder / "all.safetensors"

        on_host = {name: tensor.cpu() for name, tensor in self.expected.items()}
        # No loader reads the checksums, and they double the time that saving takes.
        torch.serialization.set_crc32_options(False)
        with ThreadPoolExecutor() as pool:
            other = pool.submit(save_file, on_host, self.safetensors_file)
            torch.save(self.nest(on_host), self.torch_file)
            other.result()

    def tensors(self) -> dict[str, torch.Tensor]:
        """Everything in one flat dict, as safetensors needs it."""
        state = self.optimizer.state_dict()["state"]
        flat = {f"{index}/{name}": state[index][name] for index in state for name in state[index]}
        return self.model.state_dict() | flat

    def nest(self, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        model, state = {}, dict[int, dict[str, torch.Tensor]]()
        for key, tensor in tensors.items():
            index, is_state, name = key.partition("/")
            if is_state:
                state.setdefault(int(index), {})[name] = tensor.cpu() if name == "step" else tensor
            else:
                model[key] = tensor
        return {"model": model, "optimizer": self.optimizer.state_dict() | {"state": state}}

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.model.load_state_dict(checkpoint["model"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])

    def with_mmap(self) -> None:
        self.restore(torch.load(self.torch_file, map_location="cpu", mmap=True))

    def with_safetensors(self, device: str) -> None:
        self.restore(self.nest(load_file(self.safetensors_file, device=device)))

    def with_vramp(self) -> None:
        vramp.load_into(self.torch_file, model=self.model, optimizer=self.optimizer)

    def with_tuning(self, threads: int, piece_bytes: int) -> None:
        with mock.patch.multiple(copies, THREADS=threads, PIECE_BYTES=piece_bytes):
            self.with_vramp()

    def spoil(self) -> None:
        # A peer's steps keep its file mapped. Nobody is timed for the unmapping.
        for state in self.optimizer.state.values():
            state["step"] = torch.tensor(0.0)
        for tensor in self.tensors().values():
            tensor.fill_(-1)
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def is_restored(self) -> bool:
        tensors = self.tensors()
        return all(
            torch.equal(tensors[name].view(torch.int32), expected.view(torch.int32))
            for name, expected in self.expected.items()
        )


def measure(job: Job, load: Callable[[], None]) -> tuple[float, int, bool]:
    """Seconds, the rise in what the allocator holds, and whether the bits are identical."""
    job.spoil()
    torch.cuda.reset_peak_memory_stats()
    before, began = torch.cuda.memory_reserved(), time.perf_counter()
    load()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    return seconds, torch.cuda.max_memory_reserved() - before, job.is_restored()


def rise_on_the_card(job: Job) -> int:
    """By the driver's count, which includes its own memory. Polling would disturb a timed run."""
    job.spoil()
    free, done = [torch.cuda.mem_get_info()[0]], threading.Event()

    def poll() -> None:
        while not done.wait(0.005):
            free.append(torch.cuda.mem_get_info()[0])

    with ThreadPoolExecutor() as pool:
        polling = pool.submit(poll)
        try:
            job.with_vramp()
        finally:
            done.set()
        polling.result()
    return free[0] - min(free)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=4, help="the model's size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where to put the files, which take 6 times the model")
    parser.add_argument("--sweep", action="store_true", help="also try other rings")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        began = time.perf_counter()
        job = Job(options.gib, Path(folder))
        size = sum(tensor.nbytes for tensor in job.expected.values())
        print(
            f"{torch.cuda.get_device_name()}, torch {torch.__version__}, "
            f"{torch.cuda.get_allocator_backend()} allocator. {size / 2**30:.2f} GiB, "
            f"saved in {time.perf_counter() - began:.0f} s. Medians of {options.rounds}.",
            flush=True,
        )
        print(f"{OURS} took {rise_on_the_card(job) / MIB:.0f} MiB more of the card.", flush=True)

        peers: dict[str, Callable[[], None]] = {
            "torch.load(mmap=True)": job.with_mmap,
            "safetensors to the GPU": partial(job.with_safetensors, "cuda:0"),
            "safetensors to the CPU": partial(job.with_safetensors, "cpu"),
        }
        loaders = peers | {OURS: job.with_vramp}
        for threads, kib in product((8, 16), (512, 1024, 4096, 8192)) if options.sweep else ():
            loaders[f"{threads} threads, {kib} KiB"] = partial(job.with_tuning, threads, kib << 10)
        results: dict[str, list[tuple[float, int, bool]]] = {name: [] for name in loaders}
        for _ in range(options.rounds):
            for name, load in loaders.items():
                results[name].append(measure(job, load))

        print(f"{'':24}{'seconds':>9}{'GB/s':>8}{'extra MiB':>11}  identical")
        times = {}
        for name, runs in results.items():
            seconds, extra, identical = zip(*runs, strict=True)
            times[name] = median(seconds)
            print(
                f"{name:24}{times[name]:9.3f}{size / times[name] / 1e9:8.1f}"
                f"{max(extra) / MIB:11.0f}  {'yes' if all(identical) else 'NO'}"
            )
        best = min(times[name] for name in peers)
        print(f"{OURS} is {best / times[OURS]:.2f} times as fast as the best peer.", flush=True)


if __name__ == "__main__":
    main()
