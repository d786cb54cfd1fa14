"""Snapshots, the profiler and DLPack."""

import pickle

import pytest
import torch
from torch.cuda import _memory_viz

from tests.gpu.support import UNDER_VRAMP, allow, block, churn, holds
from tests.helpers import GIB, MIB

pytestmark = pytest.mark.gpu


def blocks_of(snapshot):
    return [block for segment in snapshot["segments"] for block in segment["blocks"]]


def test_a_snapshot_names_the_line_and_adds_up():
    torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
    kept = block(22 * MIB)
    address = block(1000).data_ptr()
    snapshot = torch.cuda.memory._snapshot()
    (found,) = [b for b in blocks_of(snapshot) if b["address"] == kept.data_ptr()]
    assert (found["state"], found["requested_size"]) == ("active_allocated", 22 * MIB)
    assert "test_a_snapshot_names_the_line_and_adds_up" in [f["name"] for f in found["frames"]]
    events = [e for e in snapshot["device_traces"][0] if e.get("addr") == address]
    actions = [event["action"] for event in events if event["size"] == 1000]
    assert actions == ["alloc", "free_requested", "free_completed"]
    assert sum(s["total_size"] for s in snapshot["segments"]) == torch.cuda.memory_reserved()
    assert sum(s["allocated_size"] for s in snapshot["segments"]) == torch.cuda.memory_allocated()
    assert sum(b["size"] for b in blocks_of(snapshot)) == torch.cuda.memory_reserved()


def test_pytorchs_viewers_read_a_dump(tmp_path):
    torch.cuda.memory._record_memory_history(clear_history=True)
    reserved = torch.cuda.memory_reserved()
    churn()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(MIB, 1)
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    assert "total_reserved" in _memory_viz.segsum(snapshot)
    assert "add_local_files" in _memory_viz.trace_plot(snapshot)
    # The viewer rebuilds each moment from the segments and these events, so they must balance.
    signs = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
    change = sum(signs.get(e["action"], 0) * e["size"] for e in snapshot["device_traces"][0])
    assert reserved + change == torch.cuda.memory_reserved()


def test_history_is_bounded_and_records_failures():
    torch.cuda.memory._record_memory_history(context=None, max_entries=20, clear_history=True)
    for _ in range(50):
        block(512)
    allow(64 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(GIB)
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    assert len(trace) == 20
    assert [event["size"] for event in trace if event["action"] == "oom"] == [GIB]


def test_the_profiler_sees_memory():
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        block(24 * MIB, 1)
    usage = {event.key: event.self_device_memory_usage for event in profile.key_averages()}
    assert usage["aten::empty"] == 24 * MIB
    assert usage["[memory]"] == -24 * MIB


def test_dlpack_to_cupy_and_back():
    cupy = pytest.importorskip("cupy")
    tensor = block(9 * MIB, 1)
    array = cupy.from_dlpack(tensor)
    array += 1
    assert holds(tensor, 2)
    del tensor
    churn()
    returned = torch.from_dlpack(array[1000:])
    returned.record_stream(torch.cuda.Stream())
    assert holds(returned, 2)


def test_caching_can_be_turned_off_and_on():
    cached = block(4 * MIB, 1)
    before = torch.cuda.memory_allocated()
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        plain = block(4 * MIB, 2)
        assert torch.cuda.memory_allocated() == before
        del cached
    finally:
        torch.cuda.memory.caching_allocator_enable(True)
    assert holds(plain, 2)
    assert torch.cuda.get_allocator_backend() == ("vramp" if UNDER_VRAMP else "native")
