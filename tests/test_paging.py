"""`--spill` against stock PyTorch, on the simulated GPU."""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import recompute_cases
from tests.autograd_cases import check, outcomes
from tests.hazard_cases import CASES
from tests.helpers import MIB, ROOT, run

# The simulated GPU has no kernels for it.
NAMES = [name for name in CASES if name != "sparse_and_nested"]
# Every tensor of theirs must stay where it is.
UNPAGED = {
    "a_graph_that_is_dropped",
    "a_launch_that_needs_room_between_its_arguments",
    "a_slice_of_a_storage",
    "an_address_in_a_dlpack_capsule",
    "an_address_of_a_lazy_clone",
    "an_address_that_python_keeps",
    "an_extension_that_allocates_after_taking_a_const_pointer",
    "an_extension_that_finds_its_tensor_in_an_attribute",
    "an_extension_that_keeps_a_const_pointer",
    "an_operator_for_any_key_that_keeps_a_const_pointer",
}
RECOMPUTING = {"VRAMP_SPILL": "2G", "FAKE_CUDA_SLOW_LINK": 1}


@pytest.fixture(scope="module")
def gpu(fake_driver):
    with tempfile.TemporaryDirectory() as folder:
        own = {"FAKE_CUDA_DIR": folder, "FAKE_CUDA_PAGES": 1024, "CUDA_VISIBLE_DEVICES": None}
        yield fake_driver | own


@pytest.fixture(scope="module")
def stock(gpu):
    return outcomes("tests.hazard_cases", gpu, *NAMES)


@pytest.fixture(scope="module")
def spilling(gpu):
    """A case that ends the process fails alone, and a new one runs the rest."""
    reports = {}
    while rest := [name for name in NAMES if name not in reports]:
        command = [sys.executable, "-m", "tests.hazard_cases", *rest]
        result = run(*command, env=gpu | {"VRAMP_SPILL": "2G"}, cwd=ROOT, timeout=900)
        printed = [json.loads(line) for line in result.stdout.splitlines()]
        reports |= {report["name"]: report for report in printed}
        if result.returncode != 0:
            reports[rest[min(len(printed), len(rest) - 1)]] = {"result": result.stderr[-2000:]}
    return reports


@pytest.fixture(scope="module")
def recomputed(gpu):
    with ThreadPoolExecutor(2) as both:
        return [
            *both.map(lambda env: outcomes("tests.recompute_cases", gpu | env), ({}, RECOMPUTING))
        ]


@pytest.mark.parametrize("name", NAMES)
def test_a_hazard_ends_as_on_stock_pytorch(name, stock, spilling):
    check(name, stock, spilling)
    assert name in UNPAGED or spilling[name]["paged"] >= 4 * MIB


@pytest.mark.parametrize(("size", "seeds"), [("1G", range(6)), ("80M", range(6, 12))])
def test_random_programs_give_the_same_bits(gpu, size, seeds):
    stock = outcomes("tests.random_programs", gpu, *seeds)
    spilling = outcomes("tests.random_programs", gpu | {"VRAMP_SPILL": size}, *seeds)
    for seed in map(str, seeds):
        assert spilling[seed]["result"] == stock[seed]["result"], seed
        assert (stock[seed]["moves"], spilling[seed]["left"]) == (0, 0), seed
        assert spilling[seed]["moves"] >= 50, seed


@pytest.mark.parametrize("name", recompute_cases.CASES)
def test_recomputation_ends_as_on_stock_pytorch(name, recomputed):
    recompute_cases.check(name, *recomputed)


def test_one_variable_turns_recomputation_off(gpu, recomputed):
    env = gpu | RECOMPUTING | {"VRAMP_RECOMPUTE": 0}
    report = outcomes("tests.recompute_cases", env, "plain")["plain"]
    assert report == recomputed[0]["plain"]
    assert report["recomputed"] == 0
