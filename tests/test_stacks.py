"""Recordings read CPython's private frames only where those agree with its public interface."""

import pytest

from tests.helpers import VRAMP, output_of, python, run, vramp_lines

JOB = """
    import sys, torch, vramp
    real_version, real_getframe, calls = sys.hexversion, sys._getframe, []
    sys.hexversion = {version}
    vramp.install(record={folder!r})
    sys.hexversion = real_version
    torch.empty(1, device="cuda")

    def getframe(depth=0):
        calls.append(depth)
        return real_getframe(depth + 1)
    def make_a_block():
        return torch.empty(1 << 20, device="cuda")

    sys._getframe = getframe
    kept = [make_a_block() for _ in range(20)]
    print(len(calls))
"""


# Following the layout of another version leads to wild addresses.
@pytest.mark.parametrize(
    ("version", "is_direct"),
    [
        ("real_version", True),
        ("0x030A0000 if real_version >= 0x030B0000 else 0x030C0000", False),
        ("0x030D0000 if real_version < 0x030D0000 else 0x030B0000", False),
        ("0x04000000", False),
    ],
    ids=["right", "older", "newer", "unknown"],
)
def test_stacks_are_right_even_if_the_layout_is_wrong(simulated, tmp_path, version, is_direct):
    result = run(*python(JOB.format(version=version, folder=str(tmp_path))), env=simulated)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 5 if is_direct else int(result.stdout) == 20
    assert any("will be slower" in line for line in vramp_lines(result)) != is_direct
    assert "make_a_block" in output_of(*VRAMP, "explain", tmp_path)
