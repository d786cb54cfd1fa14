"""The real torch, shim and runtime, on the simulated driver."""

import sys
import textwrap

import pytest

from tests.helpers import VRAMP, output_of

PRELUDE = """
import ctypes, os, pytest, torch
MIB = 1 << 20

def block(size, fill=0, device="cuda"):
    tensor = torch.empty(size, dtype=torch.uint8, device=device)
    ctypes.memset(tensor.data_ptr(), fill, size)
    return tensor

def holds(tensor, value):
    torch.cuda.synchronize(tensor.device)
    return ctypes.string_at(tensor.data_ptr(), len(tensor)) == bytes([value]) * len(tensor)

def scatter():
    blocks = [block(6 * MIB, index) for index in range(20)]
    return blocks[1::2]

assert torch.cuda.get_allocator_backend() == "vramp"
"""


@pytest.fixture
def check(simulated, tmp_path):
    """Runs a script of assertions under `vramp run`."""

    def run(script, **variables):
        path = tmp_path / "script.py"
        path.write_text(PRELUDE + textwrap.dedent(script) + "\nprint('checked')")
        printed = output_of(*VRAMP, "run", sys.executable, path, env=simulated | variables)
        assert printed.endswith("checked")

    return run


def test_scattered_pages_move_and_live_bytes_stay(check):
    check("""
        kept = scatter()
        large = block(60 * MIB, 200)
        assert torch.cuda.max_memory_reserved() == 120 * MIB == torch.cuda.memory_allocated()
        assert holds(large, 200) and all(holds(x, 2 * i + 1) for i, x in enumerate(kept))
        del kept, large
        torch.cuda.empty_cache()
        assert torch.cuda.mem_get_info() == (512 * MIB, 512 * MIB)
    """)


def test_a_full_card_raises_and_the_program_carries_on(check):
    check("""
        kept = block(400 * MIB, 1)
        with pytest.raises(torch.OutOfMemoryError) as caught:
            block(200 * MIB)
        assert str(caught.value).startswith(
            "CUDA out of memory. Tried to allocate 200.00 MiB. "
            "GPU 0 has a total capacity of 512.00 MiB of which 112.00 MiB is free."
        )
        assert holds(block(112 * MIB, 2), 2) and holds(kept, 1)
    """)


def test_a_driver_failure_in_a_remap_is_a_python_exception(check):
    check("""
        for call in ("cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemGetInfo"):
            kept = scatter()
            os.environ["FAKE_CUDA_FAIL"] = call
            with pytest.raises(RuntimeError, match=f"CUDA error: simulated failure .from {call}"):
                block(100 * MIB)
            del os.environ["FAKE_CUDA_FAIL"]
            assert holds(block(100 * MIB, 9), 9)
            assert all(holds(x, 2 * i + 1) for i, x in enumerate(kept))
            del kept
            os.environ["FAKE_CUDA_FAIL"] = "cuMemUnmap"
            with pytest.raises(RuntimeError, match="cuMemUnmap"):
                torch.cuda.empty_cache()
            del os.environ["FAKE_CUDA_FAIL"]
            torch.cuda.empty_cache()
            assert torch.cuda.mem_get_info()[0] == 512 * MIB
    """)


def test_private_pools_and_the_pool_give_way_to_each_other(check):
    check("""
        block(400 * MIB)
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            private = block(300 * MIB, 1)
        assert torch.cuda.memory_reserved() == 300 * MIB
        assert torch.cuda.max_memory_reserved() == 400 * MIB
        with pytest.raises(torch.OutOfMemoryError):
            block(400 * MIB)
        del private, pool
        assert holds(block(400 * MIB, 2), 2)
    """)


def test_peers_reach_every_page_and_other_gpus_copy_through_the_driver(check, tmp_path):
    script = """
        def reached_by(gpu, tensor):
            log = open(os.environ["FAKE_CUDA_LOG"]).read().splitlines()
            start = tensor.data_ptr() // (2 * MIB) * (2 * MIB)
            pages = range(start, tensor.data_ptr() + len(tensor), 2 * MIB)
            return all(f"{page} {gpu}" in log for page in pages)

        before, source = block(5 * MIB, device="cuda:1"), block(5 * MIB, 7)
        assert not reached_by(0, before)
        assert holds(before.copy_(source), 7)
        assert reached_by(0, before) and reached_by(0, block(9 * MIB, device="cuda:1"))
        assert not reached_by(1, source)
        source.copy_(before)
        assert reached_by(1, source)

        os.environ["FAKE_CUDA_FAIL"] = "cudaMemcpyAsync"
        stranger = block(5 * MIB, device="cuda:2").copy_(source)
        assert holds(stranger, 7) and not reached_by(0, stranger)
        assert [torch.cuda.memory_allocated(gpu) // MIB for gpu in range(3)] == [5, 5, 5]
    """
    check(script, FAKE_CUDA_GPUS=3, FAKE_CUDA_LOG=tmp_path / "grants")


def test_a_sent_tensor_is_shared_and_its_handle_dies_with_it(check):
    check("""
        from multiprocessing.reduction import ForkingPickler

        def receive(connection):
            tensor = connection.recv()
            assert holds(tensor, 1)
            ctypes.memset(tensor.data_ptr(), 2, len(tensor))
            del tensor
            connection.send("written")
            with pytest.raises(RuntimeError, match="its sender has freed it"):
                connection.recv()

        if __name__ == "__main__":
            ours, theirs = torch.multiprocessing.Pipe()
            spawn = torch.multiprocessing.get_context("spawn")
            child = spawn.Process(target=receive, args=(theirs,), daemon=True)
            child.start()
            theirs.close()
            before, tensor, after = block(3 * MIB, 5), block(150 * MIB, 1), block(3 * MIB, 6)
            message, address = ForkingPickler.dumps(tensor), tensor.data_ptr()
            ours.send_bytes(message)
            assert ours.recv() == "written"
            assert holds(before, 5) and holds(tensor, 2) and holds(after, 6)
            del tensor
            successor = block(150 * MIB)
            assert successor.data_ptr() == address
            ours.send_bytes(message)
            child.join()
            assert child.exitcode == 0
    """)


def test_a_forked_child_frees_tensors_and_leaves_the_parent_alone(check):
    check("""
        torch.cuda.memory._record_memory_history(stacks="python")
        kept = block(8 * MIB, 1)
        if (child := os.fork()) == 0:
            del kept
            os._exit(3)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        assert holds(kept, 1)
    """)


def test_a_history_shows_no_more_held_than_there_was(check):
    check("""
        from itertools import accumulate
        torch.cuda.memory._record_memory_history(context=None)
        kept = [*scatter(), block(60 * MIB)]
        signs = {"segment_map": 1, "segment_unmap": -1}
        events = torch.cuda.memory._snapshot()["device_traces"][0]
        held = accumulate(signs.get(e["action"], 0) * e["size"] for e in events)
        assert max(held) == torch.cuda.max_memory_reserved() == 120 * MIB
    """)


def test_a_snapshot_balances_after_pages_have_moved(check):
    check("""
        torch.cuda.memory._record_memory_history(stacks="python")
        kept = [*scatter(), block(80 * MIB), block(100)]
        snapshot = torch.cuda.memory._snapshot()
        signs = {"segment_map": 1, "segment_unmap": -1}
        mapped = sum(signs.get(e["action"], 0) * e["size"] for e in snapshot["device_traces"][0])
        assert mapped == sum(s["total_size"] for s in snapshot["segments"]) == 142 * MIB
        live = [b for s in snapshot["segments"] for b in s["blocks"] if b["state"] != "inactive"]
        assert [b["frames"][0]["name"] for b in live] == ["block"] * 12
    """)
