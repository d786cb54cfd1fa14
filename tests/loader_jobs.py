"""Jobs with real DataLoaders, in good health and bad. The first argument names one."""

import itertools
import mmap
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

MIB = 1 << 20


class Stream(IterableDataset):
    """Every worker yields `item(0)`, `item(1)` and so on."""

    def __init__(self, item):
        self.item = item

    def __iter__(self):
        return map(self.item, itertools.count())


def load(item, workers=2, seconds=60, **options):
    batches = iter(DataLoader(Stream(item), None, num_workers=workers, **options))
    yield next(batches)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield next(batches)


def consume(*arguments, **options):
    for _ in load(*arguments, **options):
        pass


def slowly(index):
    time.sleep(0.05)
    return index


def copy_on_read():
    """Each of 3 workers reads, and so copies, 20 MiB a second of a list of 300 MiB."""
    texts = [f"{index:0400}" for index in range(700_000)]
    part = lambda index: texts[index * 2300 : (index + 1) * 2300]  # noqa: E731
    consume(lambda index: sum(map(len, part(slowly(index)))), workers=3)


def copy_on_read_at_once():
    texts = [f"{index:0400}" for index in range(400_000)]
    until_told(load(lambda index: sum(map(len, texts)) + slowly(index)))


def big_dataset():
    """Loads until it holds 80% of the limit, and then fills the rest with page cache."""
    limit, chunks = int(sys.argv[2]), []
    anonymous = Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]
    for _ in range((limit * 8 // 10 - int(anonymous) * 1024) // (10 * MIB)):
        chunks.append(numpy.ones(10 * MIB, numpy.uint8))
        time.sleep(0.03)
    # Not in a temporary folder, which may be in RAM.
    with tempfile.TemporaryFile(dir=Path(__file__).parent) as file:
        for _ in load(lambda index: int(chunks[slowly(index) % len(chunks)].sum()), seconds=3):
            file.write(chunks[0][: 2 * MIB])
            os.fdatasync(file.fileno())


def spike():
    """Holds 600 MiB more for a while, `before` or `after` its workers run."""
    if sys.argv[2] == "after":
        consume(slowly, seconds=3)
    held = numpy.ones(600 * MIB, numpy.uint8)
    time.sleep(3)
    del held
    if sys.argv[2] == "before":
        consume(slowly, seconds=3)


def rewriting_parent():
    """The parent rewrites 600 MiB, and so leaves the old pages to its workers."""
    weights = numpy.ones(600 * MIB, numpy.uint8)
    until_told(numpy.add(weights, 1, out=weights) for _ in load(slowly))


def two_loaders():
    """The 2 workers of one loader copy 180 MiB each. Then 4 of another start, and copy nothing."""
    texts = [f"{index:0400}" for index in range(400_000)]
    training = load(lambda index: sum(map(len, texts)) + slowly(index))
    list(itertools.islice(training, 150))
    consume(slowly, workers=4, seconds=4)


def late_worker():
    """A second worker joins the first, and adds under 1% to the job."""
    held = numpy.ones(2048 * MIB, numpy.uint8)
    first = load(slowly, workers=1)
    list(itertools.islice(first, 50))
    consume(slowly, workers=1, seconds=3)
    assert held[-1]


def deep_prefetch():
    """The workers fetch 200 batches of 1 MiB ahead of a step that takes long."""
    make = lambda index: torch.full([MIB], slowly(index) % 2, dtype=torch.uint8)  # noqa: E731
    for _ in load(make, prefetch_factor=100):
        sys.stdin.read()
        return


def bus_error_in_shared_memory():
    """Fills shared memory that was never reserved, as PyTorch's older versions do for a batch."""
    kept = []

    def item(index):
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            file.truncate(MIB // 4)
            kept.append(mmap.mmap(file.fileno(), 0))
        kept[-1].write(bytes(MIB // 4))
        # The monitor may be late, and can warn only of what it sees.
        if shutil.disk_usage("/dev/shm").free < MIB:
            time.sleep(1)
        return slowly(index)

    consume(item)


def bus_error_in_a_cut_off_file():
    def item(index):
        if slowly(index) == 15:
            with tempfile.TemporaryFile() as file:
                file.truncate(MIB)
                mapping = mmap.mmap(file.fileno(), MIB)
                file.truncate(0)
                return mapping[-1]
        return torch.ones(1000)

    consume(item)


def killed_worker():
    def item(index):
        if slowly(index) == 15 and get_worker_info().id == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    consume(item)


def on_the_gpu(index):
    return torch.empty(1024, device="cuda").numel() + slowly(index)


def until_told(batches):
    """Goes on until standard input is closed."""
    os.set_blocking(0, False)
    for _ in batches:
        if sys.stdin.buffer.read() == b"":
            return


def workers_on_the_gpu():
    until_told(load(on_the_gpu, multiprocessing_context=sys.argv[2]))


def child_on_the_gpu():
    """One child uses the GPU on purpose, as does the parent, whose workers are then forked."""
    child = torch.multiprocessing.get_context("fork").Process(
        target=lambda: time.sleep(on_the_gpu(0) and 4)
    )
    child.start()
    on_the_gpu(0)
    consume(slowly, seconds=4)
    child.join()
    assert child.exitcode == 0


def pinned():
    kept = torch.empty(512 * MIB, dtype=torch.uint8, pin_memory=True)
    on_the_gpu(0)
    # At least long enough for a false warning.
    batches = load(slowly, pin_memory=True)
    list(itertools.islice(batches, 150))
    until_told(batches)
    assert kept.is_pinned()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
