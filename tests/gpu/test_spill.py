import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import recompute_cases
from tests.autograd_cases import check, outcomes
from tests.gpu.spill_cases import CASES
from tests.gpu.support import only_vramp
from tests.helpers import MIB, ROOT, output_of, python

pytestmark = [pytest.mark.gpu, only_vramp]


def stock_and_spilling(module, *names):
    settings = [{"VRAMP_ENABLE": None}, {"VRAMP_SPILL": "8G"}]
    with ThreadPoolExecutor(2) as together:
        return together.map(lambda env: outcomes(module, env, *names), settings)


def test_every_hazard_ends_as_on_stock_pytorch():
    pytest.importorskip("cupy")
    stock, spilling = stock_and_spilling("tests.gpu.spill_cases")
    for name in CASES:
        check(name, stock, spilling)
    assert sum(spilling[name]["paged"] >= 4 * MIB for name in CASES) > 0.8 * len(CASES)


def test_random_programs_give_the_same_bits():
    stock, spilling = stock_and_spilling("tests.random_programs", *range(12))
    for seed in map(str, range(12)):
        assert spilling[seed]["result"] == stock[seed]["result"], seed
        assert spilling[seed]["moves"] >= 50, seed


@pytest.mark.parametrize("part", range(3))
def test_recomputation_gives_the_same_bits(part):
    names = [*recompute_cases.CASES][part::3]
    stock, spilling = stock_and_spilling("tests.recompute_cases", *names)
    for name in names:
        recompute_cases.check(name, stock, spilling)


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
