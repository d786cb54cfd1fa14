"""Each test delays a reader, frees its block, and lets other work try to overwrite it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.gpu.support import batches, block, delay, holds, only_vramp, small_model, train
from tests.helpers import GIB, MIB

pytestmark = pytest.mark.gpu
SIZE = 96 * MIB


def read_late(tensor, stream):
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        copy = torch.empty_like(tensor)
        delay(300)
        return copy.copy_(tensor)


def overwrite(stream):
    with torch.cuda.stream(stream):
        return [block(SIZE, 0) for _ in range(3)]


@pytest.fixture(autouse=True)
def _kernels_loaded():
    # Loading a kernel waits for the GPU, which would hide the races.
    block(SIZE, 1).clone()
    delay(0)
    torch.cuda.empty_cache()


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[MIB:]], ids=["whole", "view"])
def test_record_stream(view):
    side, x = torch.cuda.Stream(), view(block(SIZE, 7))
    copy = read_late(x, side)
    x.record_stream(side)
    del x
    stats = torch.cuda.memory_stats()
    assert stats["active_bytes.all.current"] - stats["allocated_bytes.all.current"] >= SIZE
    overwrite(torch.cuda.current_stream())
    torch.cuda.synchronize()
    assert holds(copy, 7)


def test_an_external_stream():
    owner = pytest.importorskip("cupy").cuda.Stream(non_blocking=True)
    external = torch.cuda.ExternalStream(owner.ptr)
    x = block(SIZE, 7)
    copy = read_late(x, external)
    x.record_stream(external)
    del x
    overwrite(torch.cuda.current_stream())
    torch.cuda.synchronize()
    assert holds(copy, 7)
    del copy
    torch.cuda.empty_cache()


def test_a_side_stream_that_is_ordered_only_after_the_free():
    side, third, x = torch.cuda.Stream(), torch.cuda.Stream(), block(SIZE, 7)
    copy = read_late(x, side)
    del x
    overwrite(third)
    torch.cuda.current_stream().wait_stream(side)
    overwrite(torch.cuda.current_stream())
    torch.cuda.synchronize()
    assert holds(copy, 7)


def test_a_block_freed_on_another_thread():
    own = torch.cuda.Stream()
    with torch.cuda.stream(own):
        holder = [block(SIZE, 7)]
        copy = read_late(holder[0], own)
    thread = threading.Thread(target=lambda: (holder.clear(), overwrite(torch.cuda.Stream())))
    thread.start()
    thread.join()
    torch.cuda.synchronize()
    assert holds(copy, 7)


def test_empty_cache_under_unfinished_work():
    x = block(SIZE, 7)
    copy = read_late(x, torch.cuda.Stream())
    del x
    torch.cuda.empty_cache()
    overwrite(torch.cuda.current_stream())
    torch.cuda.synchronize()
    assert holds(copy, 7)


def test_threads_train_on_their_own_streams():
    inputs = batches(30)
    expected = train(small_model(), inputs)
    models = [small_model() for _ in range(4)]
    torch.cuda.synchronize()

    def on_own_stream(model):
        with torch.cuda.stream(torch.cuda.Stream()):
            return train(model, inputs)

    with ThreadPoolExecutor(4) as threads:
        for losses in threads.map(on_own_stream, models):
            assert losses == pytest.approx(expected, rel=1e-5)


@only_vramp
def test_streams_share_one_stock_of_memory():
    before = torch.cuda.memory_reserved()
    for _ in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            block(GIB, 1)
        torch.cuda.synchronize()
    assert torch.cuda.max_memory_reserved() - before <= GIB + 2 * MIB
