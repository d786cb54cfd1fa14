import json
import re
import sys

import pytest

from tests.gpu.support import only_vramp
from tests.helpers import ROOT, VRAMP, output_of

pytestmark = [pytest.mark.gpu, only_vramp]


def peaks(env):
    printed = output_of(sys.executable, ROOT / "examples/first_batch.py", env=env)
    print(printed)
    return [int(peak.replace(",", "")) for peak in re.findall(r"([\d,]+) MiB", printed)]


def test_the_first_step_has_no_spike():
    first, _, later = peaks({})
    assert first <= 1.1 * later


def test_without_the_bound_it_has_one_and_a_recording_names_it(tmp_path):
    first, _, later = peaks({"VRAMP_TRIAL_WORKSPACE": "all", "VRAMP_RECORD": tmp_path})
    assert first > 1.5 * later
    report = output_of(*VRAMP, "explain", tmp_path, "--json")
    assert json.loads(report)["devices"][0]["peak_live_bytes"] >> 20 == pytest.approx(first, abs=2)
    assert "trial workspace" in output_of(*VRAMP, "explain", tmp_path)
