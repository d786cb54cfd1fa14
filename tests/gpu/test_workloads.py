"""With deterministic kernels, the allocator must not change a single bit of any workload."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gpu.support import only_vramp
from tests.helpers import ROOT, output_of, python

pytestmark = [pytest.mark.gpu, only_vramp]
WORKLOADS = sorted(path.name.split(".")[0] for path in (ROOT / "bench/traces").iterdir())


@pytest.mark.parametrize("name", WORKLOADS)
def test_results_match_stock_pytorchs_bit_for_bit(name):
    pytest.importorskip("peft")
    pytest.importorskip("torch_geometric")
    script = f"""
        import json, torch, workloads
        torch.use_deterministic_algorithms(True)
        # Filling new tensors would hide a kernel that depends on what a block held before.
        torch.utils.deterministic.fill_uninitialized_memory = False
        report = workloads.run({name!r}, steps=2)
        print(json.dumps([torch.cuda.get_allocator_backend(), report["last_result"]]))
    """

    def result(enable):
        env = {"VRAMP_ENABLE": enable, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        # torchvision would spend minutes compiling its deterministic `roi_align`.
        env["TORCHDYNAMO_DISABLE"] = 1
        return json.loads(output_of(*python(script), env=env, cwd=ROOT / "bench"))

    with ThreadPoolExecutor(2) as together:
        (stock, expected), (ours, found) = together.map(result, [None, 1])
    assert (stock, ours) == ("native", "vramp")
    assert found == expected
