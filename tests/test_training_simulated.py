"""Real training steps on the simulated GPU."""

import json
import sys

from tests.helpers import ROOT, VRAMP, output_of, python


def test_training_gives_the_same_bits_as_under_pytorchs_allocator(simulated):
    job = [sys.executable, "-m", "tests.training_job"]
    stock = json.loads(output_of(*job, env=simulated, cwd=ROOT))
    ours = json.loads(output_of(*VRAMP, "run", *job, env=simulated, cwd=ROOT))
    assert (stock["backend"], ours["backend"]) == ("native", "vramp")
    assert ours["runs"] == stock["runs"]
    assert all(run["losses"][-1] < run["losses"][0] for run in ours["runs"])


def test_the_simulated_kernels_agree_with_the_cpu_and_follow_cudas_generator(simulated):
    script = """
        import torch, tests.fake_cuda.kernels

        def work(x):
            strided = torch.zeros(8, 12, device=x.device)
            strided[:, ::2].copy_(x.t())
            grown = torch.add(x, 1, out=torch.empty(0, device=x.device))
            norm = torch.nn.BatchNorm1d(8, device=x.device)
            return [strided, grown, norm(x), norm.running_var, *x.max(0), x[x > 0], x.half()]
        x = torch.randn(6, 8)
        for ours, theirs in zip(work(x.cuda()), work(x), strict=True):
            assert ours.is_cuda and torch.equal(ours.cpu(), theirs)

        def draw():
            ones = torch.ones(99, device="cuda")
            return torch.cat([torch.native_dropout(ones, 0.5, True)[0], torch.rand_like(ones)])
        on_cpu, state = torch.get_rng_state(), torch.cuda.get_rng_state()
        first, second = draw(), draw()
        torch.cuda.set_rng_state(state)
        assert torch.equal(draw(), first) and not torch.equal(first[:99], second[:99])
        assert torch.equal(torch.get_rng_state(), on_cpu)
        print("checked")
    """
    assert output_of(*VRAMP, "run", *python(script), env=simulated, cwd=ROOT) == "checked"
