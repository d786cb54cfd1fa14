"""The ledger beside a real neighbour, and a real model's roles against sizes worked out by hand."""

import getpass
import json
import os
import subprocess

import pytest
import torch
import vramp

from tests.gpu.support import allow, block, only_vramp
from tests.helpers import GIB, MIB, ROOT, VRAMP, output_of, python, run

pytestmark = [pytest.mark.gpu, only_vramp]


def test_the_ledger_names_a_neighbour_and_sums_to_the_card():
    script = "import torch; x = torch.empty(1 << 30, device='cuda'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        python(script), env=os.environ | {"VRAMP_ENABLE": "0"}, **pipes
    ) as neighbour:
        neighbour.stdout.readline()
        kept = block(GIB, 1)
        ledger = vramp.report().to_dict()["ledger"]
        allow(64 * MIB)
        with pytest.raises(torch.OutOfMemoryError) as caught:
            block(2 * GIB)
        neighbour.communicate(b"\n")
    print(caught.value)

    def part(name):
        return [entry for entry in ledger["entries"] if entry["part"] == name]

    assert sum(entry["bytes"] for entry in ledger["entries"]) == ledger["capacity_bytes"]
    assert sum(entry["bytes"] for entry in part("unattributed")) < 0.005 * ledger["capacity_bytes"]
    assert part("tensors")[0]["bytes"] >= len(kept)
    (named,) = [entry for entry in part("process") if f" {neighbour.pid} " in entry["label"]]
    assert 4 * GIB < named["bytes"] < 5 * GIB
    assert f"({getpass.getuser()}, python" in named["label"]
    assert f"{named['label']}\n" in str(caught.value)
    assert "a worker of this process" in named["label"]


def test_the_roles_of_llama_varlen():
    pytest.importorskip("transformers")
    script = """
        import json, torch, vramp, workloads
        torch.backends.cuda.enable_cudnn_sdp(False)
        model = workloads.llama()
        loss_of_batch = workloads.language_loss(model, 4, 700, 700)
        step = workloads.trainer(model, loss_of_batch)
        step()
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of_batch()
        forward, grown = vramp.report(), torch.cuda.memory_allocated() - before
        loss.backward()
        print(forward, vramp.report(), sep="\\n")
        print(json.dumps([forward.roles, vramp.report().roles, grown]))
    """
    printed = output_of(*python(script), cwd=ROOT / "bench")
    print(printed)
    forward, backward, grown = json.loads(printed.splitlines()[-1])
    hidden, inner, words = 2048, 5632, 32000
    # Keys and values have half as many heads as queries and the output.
    layer = 3 * hidden * hidden + 3 * hidden * inner + 2 * hidden
    weights = 4 * (16 * layer + 2 * words * hidden + hidden)
    for roles, gradients, activations in [(forward, 0, grown), (backward, weights, 0)]:
        by_hand = {"parameters": weights, "gradients": gradients, "optimizer state": 2 * weights}
        for role, size in (by_hand | {"activations": activations, "other": 0}).items():
            assert roles[role] == pytest.approx(size, rel=0.01, abs=4 * MIB), role
        assert roles["workspaces"] > 0


@pytest.mark.parametrize("leaks", [False, True])
def test_real_training_is_recorded_and_its_failure_explained(tmp_path, leaks):
    script = f"""
        import torch
        from tests.gpu.support import batches, small_model
        torch.cuda.memory._record_memory_history()
        model, kept = small_model(), []
        optimizer = torch.optim.AdamW(model.parameters())
        for x in batches(12):
            output = model(x)
            output.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if {leaks}:
                kept.append(output.detach() * 2)
        torch.cuda.memory._dump_snapshot({str(tmp_path / "snapshot.pickle")!r})
        torch.empty(1 << 40, device="cuda")
    """
    result = run(*python(script), env={"VRAMP_RECORD": tmp_path}, cwd=ROOT)
    assert "exp_avg of 0.weight" in result.stderr
    report = json.loads(output_of(*VRAMP, "explain", tmp_path, "--json"))
    assert [failure["cause"] for failure in report["failures"]] == ["too_big_for_device"]
    assert len(report["devices"]) == 2
    for device in report["devices"]:
        found = [(leak["line"], leak["bytes_per_step"]) for leak in device["leaks"]]
        assert found == [(13, 256 * 512 * 4)] * leaks, device
        assert device["steps"] == 12
