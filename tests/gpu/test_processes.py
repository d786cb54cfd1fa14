"""Tensors sent between processes, DataLoader workers, and torchrun."""

import ctypes
import sys

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.gpu.support import allow, block, churn, holds
from tests.helpers import MIB, ROOT, output_of

pytestmark = pytest.mark.gpu


def give_up_ptrace():
    """Without CAP_SYS_PTRACE, a process can't take descriptors from one that is not dumpable."""
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    for kind in range(3):
        sets[kind] &= ~(1 << 19)
    assert libc.capset(header, sets) == 0


def add_one_to_each(connection):
    give_up_ptrace()
    while (tensor := connection.recv()) is not None:
        seen = tensor.min().item(), tensor.max().item()
        tensor.add_(1)
        torch.cuda.synchronize()
        connection.send(seen)
        connection.recv()
        seen = tensor.min().item(), tensor.max().item()
        del tensor
        connection.send(seen)


@pytest.fixture(scope="module")
def receiver():
    set_dumpable = 4
    spawn = torch.multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=add_one_to_each, args=(theirs,))
    process.start()
    theirs.close()
    block(1)
    ctypes.CDLL(None).prctl(set_dumpable, 0, 0, 0, 0)
    yield ours
    ctypes.CDLL(None).prctl(set_dumpable, 1, 0, 0, 0)
    ours.send(None)
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("size", [100, 5 * MIB + 512, 700 * MIB])
def test_writes_are_seen_on_both_sides(receiver, size):
    neighbours = block(size, 50), block(size, 1), block(size, 60)
    tensor = neighbours[1][10:]
    receiver.send(tensor)
    assert receiver.recv() == (1, 1)
    churn()
    assert holds(tensor, 2)
    tensor.add_(5)
    torch.cuda.synchronize()
    receiver.send("look again")
    assert receiver.recv() == (7, 7)
    assert holds(neighbours[0], 50)
    assert holds(neighbours[2], 60)


def test_a_sent_tensor_outlives_the_senders_reference_and_is_then_reclaimed(receiver):
    allow(500 * MIB)
    for value in range(1, 4):
        receiver.send(block(300 * MIB, value))
        assert receiver.recv() == (value, value)
        block(150 * MIB, 99)
        torch.cuda.empty_cache()
        receiver.send("look again")
        assert receiver.recv() == (value + 1, value + 1)


def test_a_tensor_from_a_private_pool_can_be_sent(receiver):
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensor = block(4 * MIB, 1)
    receiver.send(tensor)
    assert receiver.recv() == (1, 1)
    receiver.send("look again")
    assert receiver.recv() == (2, 2)
    assert holds(tensor, 2)
    del tensor


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start):
    kept = block(8 * MIB, 3)
    data = TensorDataset(torch.arange(1000))
    loader = DataLoader(data, 50, num_workers=2, pin_memory=True, multiprocessing_context=start)
    assert sum(x.cuda(non_blocking=True).sum() for (x,) in loader).item() == 499_500
    assert holds(kept, 3)


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_ddp_and_fsdp2_under_torchrun(backend, ranks):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    arguments = [f"--nproc-per-node={ranks}", "-m", "tests.gpu.distributed", backend]
    printed = output_of(*torchrun, *arguments, cwd=ROOT)
    assert printed.count(f"matched on {torch.cuda.get_allocator_backend()}") == ranks
