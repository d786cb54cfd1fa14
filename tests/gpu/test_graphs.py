"""Private pools: CUDA graphs, `torch.compile` and `MemPool`."""

import gc

import pytest
import torch
from torch._dynamo.utils import counters

from tests.gpu.support import (
    UNDER_VRAMP,
    allow,
    batches,
    block,
    churn,
    delay,
    holds,
    small_model,
    train,
)
from tests.helpers import GIB, MIB

pytestmark = pytest.mark.gpu


def test_graphs_that_share_a_pool_replay_after_churn():
    x = torch.zeros(8 * MIB, device="cuda")
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        y = (x + 1) * 2
    with torch.cuda.graph(second, pool=first.pool()):
        z = (y + 3) * x
    for value in range(1, 4):
        churn()
        x.fill_(value)
        first.replay()
        second.replay()
        assert holds(z, ((value + 1) * 2 + 3) * value)


def test_statistics_and_empty_cache_cover_private_pools():
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    block(400 * MIB)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        inside = block(200 * MIB, 1)
    outside = block(100 * MIB)
    assert torch.cuda.memory_allocated() - allocated == pytest.approx(300 * MIB, abs=MIB)
    # The peak of the sum, which is not the sum of each allocator's peak.
    assert torch.cuda.max_memory_allocated() - allocated == pytest.approx(400 * MIB, abs=MIB)
    del graph, inside, outside
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - reserved <= 2 * MIB


def test_other_streams_allocate_and_free_during_a_capture():
    side, other, graph = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    lent, x = block(32 * MIB), block(MIB, 1)
    lent.record_stream(side)
    # PyTorch's allocator calls `cudaMalloc` here, which the strictest mode forbids.
    with torch.cuda.graph(graph, capture_error_mode="global" if UNDER_VRAMP else "relaxed"):
        y = x + 1
        del lent
        with torch.cuda.stream(other):
            blocks = [block(5 * MIB) for _ in range(40)]
            del blocks[::2]
            blocks.append(block(100 * MIB))
        z = y + 1
    graph.replay()
    assert holds(z, 3)


def test_record_stream_inside_a_capture():
    side, graph, x = torch.cuda.Stream(), torch.cuda.CUDAGraph(), block(16 * MIB, 1)
    with torch.cuda.graph(graph):
        y = x + 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            delay(20)
            z = y + 1
        y.record_stream(side)
        del y
        block(16 * MIB, 0)
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    assert holds(z, 3)


def test_make_graphed_callables():
    inputs = batches(8)
    graphed = torch.cuda.make_graphed_callables(small_model(), (inputs[0].clone(),))
    assert train(graphed, inputs, churn) == pytest.approx(train(small_model(), inputs), rel=1e-4)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_training(mode):
    torch._dynamo.reset()
    counters.clear()
    inputs = batches(6) + batches(6, rows=384) + batches(3)
    compiled = torch.compile(small_model(), mode=mode, dynamic=False)
    with torch._inductor.config.patch({"triton.slow_path_cudagraph_asserts": True}):
        losses = train(compiled, inputs, churn)
    assert losses == pytest.approx(train(small_model(), inputs), rel=1e-3)
    assert not counters["inductor"]["cudagraph_skips"]
    torch._dynamo.reset()


def test_graph_trees_branch_while_outputs_are_live():
    """A new branch restores the pool's checkpoint, and swaps the deleters of live storages."""
    torch._dynamo.reset()

    @torch.compile(mode="reduce-overhead")
    def branching(x, up):
        y = x * 2
        torch._dynamo.graph_break()
        return y + 1 if up else y - 1

    x = torch.ones(MIB, device="cuda")
    for up in [True] * 4 + [False] * 4 + [True, False]:
        torch.compiler.cudagraph_mark_step_begin()
        assert holds(branching(x, up), 3 if up else 1)
        churn()
    assert torch._inductor.cudagraph_trees.get_manager(0).debug_checkpointing_counter > 0
    torch._dynamo.reset()


def test_a_mem_pool_keeps_its_own_blocks():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        inside = block(30 * MIB, 5)
    outside = block(30 * MIB, 6)
    churn()
    assert [segment["address"] for segment in pool.snapshot()] == [inside.data_ptr()]
    assert holds(inside, 5)
    assert holds(outside, 6)


def test_a_mem_pool_gives_plain_cuda_malloc_memory():
    runtime = pytest.importorskip("cupy").cuda.runtime
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        plain = block(30 * MIB)
    assert len(runtime.ipcGetMemHandle(plain.data_ptr())) == 64
    del plain


def test_a_mem_pool_lends_its_blocks_when_memory_runs_out():
    pool = torch.cuda.MemPool(use_on_oom=True)
    allow(300 * MIB)
    with torch.cuda.use_mem_pool(pool):
        address = block(200 * MIB).data_ptr()
    assert block(200 * MIB).data_ptr() == address
    del pool
    gc.collect()


def test_a_dead_graphs_memory_serves_ordinary_tensors():
    allow(GIB)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(800 * MIB, 1)
    with pytest.raises(torch.OutOfMemoryError):
        block(800 * MIB)
    del graph
    assert holds(block(800 * MIB, 2), 2)


def test_the_cap_covers_private_pools():
    allow(GIB)
    kept, pool = block(800 * MIB), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool), pytest.raises(torch.OutOfMemoryError):
        block(800 * MIB)
    del kept
    if not UNDER_VRAMP:
        torch.cuda.empty_cache()  # It can't do so by itself while a pool is in use.
    with torch.cuda.use_mem_pool(pool):
        block(800 * MIB)
    assert sum(segment["total_size"] for segment in pool.snapshot()) == 800 * MIB
