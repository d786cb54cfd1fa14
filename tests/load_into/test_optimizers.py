"""Restoring optimizers."""

import pytest
import torch
import vramp

from tests.checkpoints import addresses, bits, network, train
from tests.load_into.support import refuses, save, trained

OPTIMIZERS = [
    (torch.optim.AdamW, {}),
    (torch.optim.AdamW, {"fused": True, "amsgrad": True}),
    (torch.optim.SGD, {"momentum": 0.9}),
    (torch.optim.SGD, {}),
    (torch.optim.NAdam, {}),
    (torch.optim.ASGD, {}),
    (torch.optim.Adagrad, {}),
    (torch.optim.Adafactor, {}),
    (torch.optim.RMSprop, {"centered": True, "momentum": 0.5}),
    (torch.optim.LBFGS, {"max_iter": 3}),
]


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_training_resumes_exactly(path, kind, options, steps):
    saved, restored = trained(0, kind, **options), trained(1, kind, steps, **options)
    save(path, *saved)
    vramp.load_into(path, *restored)
    path.write_bytes(b"")
    assert bits(restored) == bits(saved)
    train(*saved)
    train(*restored)
    assert bits(restored) == bits(saved)


def test_every_tensor_stays_where_it_is(path):
    saved = trained(0, lr=torch.tensor(0.5))
    model, optimizer = trained(1, lr=torch.tensor(0.25))
    before, rate = addresses(model, optimizer), optimizer.param_groups[0]["lr"]
    save(path, *saved)
    vramp.load_into(path, model, optimizer)
    assert bits([model, optimizer]) == bits(saved)
    assert addresses(model, optimizer) == before
    assert optimizer.param_groups[0]["lr"] is rate


def test_optimizer_state_is_cast_as_torch_casts_it(path):
    save(path, *trained(0))
    models = [network(1).bfloat16() for _ in range(2)]
    ours, theirs = (torch.optim.AdamW(model.parameters()) for model in models)
    assert list(vramp.load_into(path, optimizer=ours)) == ["model"]
    theirs.load_state_dict(torch.load(path)["optimizer"])
    assert bits(ours) == bits(theirs)


def test_state_that_shares_memory_is_replaced(path):
    saved, (model, optimizer) = trained(0), trained(1)
    for parameter, state in optimizer.state.items():
        state["exp_avg"] = parameter.detach()
        state["step"] = optimizer.state[model[0].weight]["step"]
    saved[1].state[saved[0][0].weight]["step"] += 5
    save(path, *saved)
    vramp.load_into(path, model, optimizer)
    assert bits([model, optimizer]) == bits(saved)


def test_a_checkpoint_from_before_the_first_step_clears_the_state(path):
    saved, restored = trained(0, steps=0), trained(1)
    save(path, *saved)
    vramp.load_into(path, *restored)
    assert bits(restored) == bits(saved)


def test_a_wrong_optimizer_is_refused(path):
    for steps in (0, 1):
        save(path, *trained(0, torch.optim.SGD, steps, momentum=0.9))
        refuses(path, "AdamW", *trained(1))
        save(path, network(0), trained(0, width=9)[1])
        refuses(path, r"'exp_avg' of parameter 0 .* \[9, 4\]", *trained(1, steps=steps))
    save(path, *trained(0))
    refuses(path, "is not SGD: it lacks .*'momentum'", *trained(1, torch.optim.SGD))
    model = network(1)
    refuses(path, r"groups of \[6\].* \[2\]", model, torch.optim.AdamW(model[0].parameters()))
    torch.save(model.state_dict(), path)
    refuses(path, "no optimizer state", *trained(1))


def test_an_optimizer_with_hooks_loads_itself_after_the_model(path):
    saved, (model, optimizer), seen = trained(0), trained(1), []
    optimizer.register_load_state_dict_pre_hook(lambda *_: seen.append(bits(model)))
    save(path, network(2), trained(2, torch.optim.SGD, momentum=0.9)[1])
    refuses(path, "AdamW refuses it", model, optimizer)
    save(path, *saved)
    vramp.load_into(path, model, optimizer)
    path.write_bytes(bytes(path.stat().st_size))
    assert bits([model, optimizer]) == bits(saved)
    assert seen[-1] == bits(saved[0])
