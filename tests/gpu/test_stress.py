import json
import os
import sys
from pathlib import Path

import pytest
from vramp import _activation, _shim

from tests.gpu.support import UNDER_VRAMP, only_vramp
from tests.helpers import GIB, ROOT, output_of

pytestmark = pytest.mark.gpu
HERE = Path(__file__).parent
UNORDERED = ROOT / "build/unordered"


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    pytest.importorskip("cupy")
    library = tmp_path_factory.mktemp("stress") / "stress.so"
    output_of(*_shim.compile_command(_activation.installed_torch(), HERE / "stress.cpp", library))

    def run(operations, **options):
        report = output_of(sys.executable, HERE / "stress.py", library, operations, **options)
        print(report)
        return json.loads(report)

    return run


def test_no_byte_is_wrong(stress):
    # PyTorch's allocator runs only to show that the test itself obeys the stream rules.
    operations = 1_000_000 if UNDER_VRAMP else 100_000
    report = stress(operations)
    assert report["operations"] >= operations
    assert (report["wrong_words"], report["left_allocated"]) == (0, 0)
    assert report["peak_held"] <= 2 * GIB
    assert report["remaps"] > 20_000 or not UNDER_VRAMP


@only_vramp
def test_bytes_are_wrong_without_stream_order(stress):
    assert UNORDERED.exists(), "`make test` builds this copy of vramp"
    path = os.pathsep.join([str(UNORDERED), *sys.path])
    assert stress(50_000, env={"PYTHONPATH": path})["wrong_words"] > 0
