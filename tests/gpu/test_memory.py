"""Statistics, the cache, the cap, and running out."""

import pytest
import torch

from tests.gpu.support import UNDER_VRAMP, allow, block, holds, only_vramp
from tests.helpers import GIB, MIB

pytestmark = pytest.mark.gpu


def test_statistics_follow_allocations():
    before = torch.cuda.memory_stats()
    large, small = block(20 * MIB), block(1000)
    during = torch.cuda.memory_stats()
    for key, rise in {
        "allocated_bytes.all.current": 20 * MIB + 1024,
        "allocated_bytes.small_pool.current": 1024,
        "allocated_bytes.large_pool.allocated": 20 * MIB,
        "requested_bytes.all.current": 20 * MIB + 1000,
        "active.all.current": 2,
        "allocation.all.allocated": 2,
    }.items():
        assert during[key] - before[key] == rise, key
    del large, small
    assert torch.cuda.memory_allocated() == before["allocated_bytes.all.current"]
    assert torch.cuda.max_memory_allocated() == during["allocated_bytes.all.current"]
    assert torch.cuda.memory_reserved() >= during["allocated_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == 0


def test_summary_and_accelerator_agree_with_the_statistics():
    kept = block(300 * MIB)
    allocated = torch.cuda.memory_allocated()
    assert allocated >= kept.numel()
    assert torch.accelerator.memory_allocated() == allocated
    assert torch.accelerator.max_memory_reserved() == torch.cuda.max_memory_reserved()
    row = next(line for line in torch.cuda.memory_summary().splitlines() if "Allocated mem" in line)
    assert f"{allocated // 1024} KiB" in row or f"{allocated // MIB} MiB" in row


@pytest.mark.parametrize("empty_cache", [torch.cuda.empty_cache, torch.accelerator.empty_cache])
def test_empty_cache_gives_memory_back(empty_cache):
    before = torch.cuda.memory_reserved()
    block(GIB, 1)
    assert torch.cuda.memory_reserved() >= GIB
    empty_cache()
    assert torch.cuda.memory_reserved() == before


def test_the_program_carries_on_after_running_out():
    kept = block(64 * MIB, 7)
    allow(256 * MIB)
    failures = torch.cuda.memory_stats()["num_ooms"]
    with pytest.raises(torch.OutOfMemoryError) as caught:
        block(GIB)
    assert len(caught.value.args) == 1
    assert str(caught.value).startswith("CUDA out of memory. Tried to allocate 1")
    assert " allowed; " in str(caught.value)
    assert torch.cuda.memory_stats()["num_ooms"] == failures + 1
    assert holds(block(200 * MIB, 9), 9)
    assert holds(kept, 7)


def test_the_fraction_reads_back():
    block(1)
    torch.cuda.set_per_process_memory_fraction(0.25)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.25)


@pytest.mark.parametrize("size", [10**13, 2**62, 2**63 - 1])
def test_an_absurd_request_fails_and_takes_nothing(size):
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        block(size)
    assert torch.cuda.max_memory_reserved() < GIB


def test_a_request_for_no_bytes_takes_nothing():
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    empty = block(0)
    empty.record_stream(torch.cuda.Stream())
    assert empty.data_ptr() == 0
    assert torch.cuda.caching_allocator_alloc(0) == 0
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_raw_allocations():
    before = torch.cuda.memory_allocated()
    address = torch.cuda.caching_allocator_alloc(4096, stream=torch.cuda.Stream())
    assert torch.cuda.memory_allocated() == before + 4096
    torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.memory_allocated() == before


def test_an_observer_hears_of_each_failure_and_may_take_a_snapshot():
    heard = []
    torch._C._cuda_attach_out_of_memory_observer(
        lambda device, size, *_: heard.append(
            (device, size, "segments" in torch.cuda.memory._snapshot())
        )
    )
    allow(64 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(GIB)
    assert heard == [(0, GIB, True)]


@only_vramp
def test_scattered_free_memory_serves_one_large_block():
    allow(420 * MIB)
    blocks = [block(10 * MIB, index) for index in range(40)]
    del blocks[::2]
    assert holds(block(160 * MIB, 200), 200)
    assert all(holds(kept, 2 * index + 1) for index, kept in enumerate(blocks))


def test_cudnn_benchmark():
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(64, 64, 3, padding=1).cuda()
    x = torch.randn(32, 64, 57, 57, device="cuda")
    expected = conv(x)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        y = conv(x[:31])
        y.sum().backward()
    torch.testing.assert_close(y, expected[:31], atol=1e-2, rtol=1e-2)
    # Emptying the cache must not be mistaken for the end of a trial.
    block(512 * MIB)
    torch.cuda.empty_cache()
    spare = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    assert spare < (32 if UNDER_VRAMP else 256) * MIB
