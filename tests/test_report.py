"""The out-of-memory error and `vramp.report()`, on the simulated driver."""

import json
import re

from tests.helpers import MIB, VRAMP, output_of, python, run

# Tensors can't be computed here, so a training step's are laid out by hand.
JOB = """
    import json, torch, vramp
    def empty(mib, **options):
        return torch.empty(mib << 18, device="cuda", **options)
    class Keep(torch.autograd.Function):
        @staticmethod
        def forward(context, weight):
            context.save_for_backward(empty(50))
            return empty(12)
    model = torch.nn.ModuleDict({"<b>layer\\x1b[2J": torch.nn.Module()})
    (layer,) = model.values()
    layer.weight = torch.nn.Parameter(empty(40))
    layer.weight.grad = empty(40)
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.state[layer.weight] = {"exp_avg": empty(40), "exp_avg_sq": empty(40)}
    hidden = Keep.apply(layer.weight)
    cache = empty(70).view(70, -1)
"""


def test_roles_names_and_remedies(simulated):
    script = JOB + "    print(json.dumps(vramp.report().to_dict()))"
    report = json.loads(output_of(*VRAMP, "run", *python(script), env=simulated))
    assert {role: size // MIB for role, size in report["roles"].items()} == {
        "parameters": 40,
        "gradients": 40,
        "optimizer state": 80,
        "activations": 62,
        "workspaces": 0,
        "other": 70,
    }
    names = [block["name"] for block in report["largest"]]
    assert names[:2] == ["cache", "saved for the backward pass"]
    assert "exp_avg of <b>layer\x1b[2J.weight" in names
    assert [remedy["bytes"] // MIB for remedy in report["remedies"]] == [70, 60, 40]
    ledger = report["ledger"]
    assert (
        sum(entry["bytes"] for entry in ledger["entries"]) == ledger["capacity_bytes"] == 512 * MIB
    )


def test_names_stay_text_in_a_terminal_and_a_notebook(simulated):
    script = (
        JOB + "    report = vramp.report(); print(json.dumps([str(report), report._repr_html_()]))"
    )
    text, page = json.loads(output_of(*VRAMP, "run", *python(script), env=simulated))
    assert "<b>layer\ufffd[2J.weight, float32 [10485760] (parameters)" in text
    assert "&lt;b&gt;layer" in page
    assert "<b>layer" not in page


def test_an_error_that_ends_the_program_is_explained(simulated):
    script = (
        JOB + "    def forward():\n        scores = empty(100)\n        empty(200)\n    forward()"
    )
    result = run(*VRAMP, "run", *python(script), env=simulated)
    assert result.returncode == 1
    assert re.search(r"392\.00 MiB +76\.6%  live tensors", result.stderr)
    assert "needs at least 80.00 MiB more" in result.stderr
    assert re.search(r"100\.00 MiB  scores in forward, float32", result.stderr)
    assert "What would free the most" in result.stderr

    (failure,) = json.loads(output_of(*VRAMP, "explain", "-", "--json", input=result.stderr))[
        "failures"
    ]
    assert (failure["cause"], failure["bytes"]["requested"]) == ("live_tensors", 200 * MIB)
    assert "vramp run" not in "".join(failure["advice"])


def test_an_error_that_is_caught_prints_nothing(simulated):
    script = JOB + "    try:\n        empty(400)\n    except torch.OutOfMemoryError:\n        pass"
    lines = run(*VRAMP, "run", *python(script), env=simulated).stderr.splitlines()
    assert [line for line in lines if "peak live" not in line and "happens once" not in line] == []


def test_a_report_without_vramp_says_what_to_do():
    assert "Use `vramp run`" in run(*python("import vramp; vramp.report()")).stderr
