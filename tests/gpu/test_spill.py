import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from tests.autograd_cases import check, outcomes
from tests.gpu.spill_cases import CASES
from tests.gpu.support import only_vramp
from tests.helpers import MIB, ROOT, output_of, python

pytestmark = [pytest.mark.gpu, only_vramp]

# These have nothing that only autograd holds while memory is short.
UNPAGED = ("a_graph_that_is_dropped", "on_host_pages", "second_copy", "squeeze_meanwhile")


def test_every_case_ends_as_on_stock_pytorch():
    pytest.importorskip("cupy")

    def run(env):
        return outcomes("tests.gpu.spill_cases", "cuda", env)

    # With peers, the host waits for copies. Without, the streams do.
    spill = {"VRAMP_SPILL": "2G"}
    settings = [{"VRAMP_ENABLE": None}, spill, spill | {"AS_IF_WITH_PEERS": 1}]
    with ThreadPoolExecutor(3) as together:
        stock, *both_ways = together.map(run, settings)
    for name, spilling in product(CASES, both_ways):
        check(name, stock, spilling)
        assert name.endswith(UNPAGED) or spilling[name]["paged"] >= 4 * MIB, name


def test_autotuning_is_never_given_host_pages(tmp_path):
    script = """
        import json, torch
        torch.backends.cudnn.benchmark = True
        torch.cuda.memory._record_memory_history(context=None)
        x, layer = torch.randn(64, 64, 56, 56).cuda(), torch.nn.Conv2d(64, 64, 3).cuda()
        torch.cuda.set_per_process_memory_fraction((120 << 20) / torch.cuda.mem_get_info()[1])
        with torch.no_grad():
            layer(x)
        events = torch.cuda.memory._snapshot()["device_traces"][0]
        print(json.dumps([event["size"] for event in events if event["action"] == "alloc"]))
    """
    env = {"VRAMP_SPILL": "4G", "VRAMP_TRIAL_WORKSPACE": "all"}
    sizes = json.loads(output_of(*python(script), env=env, cwd=ROOT))
    # The input and the output leave under 26 MiB, and good algorithms would take about 95.
    assert sorted(sizes)[-3] < 26 * MIB


@pytest.mark.parametrize("has_peers", [False, True])
def test_a_move_within_the_card_follows_a_side_streams_writes(has_peers):
    script = f"""
        import contextlib, sys, torch
        from tests import crowded_job
        from tests.gpu.support import delay
        if {has_peers}:
            sys.modules["mpi4py"] = None
        side = torch.cuda.Stream()
        @contextlib.contextmanager
        def late():
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                delay(1000)
                yield
        delay(1)
        crowded_job.run(late, side.synchronize)
        print("right")
    """
    assert output_of(*python(script), env={"VRAMP_SPILL": "1G"}, cwd=ROOT).strip() == "right"
