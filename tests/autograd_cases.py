"""Autograd's features under paging. Each case must end as it does on stock PyTorch.

    python -m tests.hazard_cases [NAME...]

prints a line of JSON for each: its result, and how much was paged out in its course.
"""

import gc
import hashlib
import importlib
import json
import os
import sys
import threading
import weakref

import torch
from torch.utils.checkpoint import checkpoint

from tests.helpers import MIB, ROOT, output_of
from tests.unseen import IS_SIMULATED, raw_fill

CAP = (128 if IS_SIMULATED else 512) * MIB
SPILLING = "VRAMP_SPILL" in os.environ
CASES = {}
# How the cases that are meant to fail begin their errors.
IN_PLACE = "one of the variables needed for gradient computation has been modified"
FAILING = {
    "an_input_changed_in_place": IN_PLACE,
    "an_output_changed_in_place": IN_PLACE,
    "a_parameter_changed_in_place": IN_PLACE,
    "a_second_backward_pass_without_one": "Trying to backward through the graph a second time",
}
paged = 0


def case(function):
    CASES[function.__name__] = function
    return function


def squeeze():
    """Page out all that may be, and overwrite the memory that it was in."""
    global paged
    if SPILLING:
        before = torch.cuda.memory_allocated()
        # No operator has seen these yet, so they can't make way for each other. Larger ones would
        # leave gaps, and would not be worth a small tensor's eviction.
        blocks = [torch.empty(2 * MIB, dtype=torch.uint8) for _ in range(CAP // (2 * MIB))]
        # Operators would teach the pager to fetch everything back meanwhile.
        while blocks:
            raw_fill(blocks.pop(), 255)
        paged += before - torch.cuda.memory_allocated()


def delay():
    """Keep the current stream busy. The simulated driver puts work off by itself."""
    if not IS_SIMULATED:
        torch.cuda._sleep(300_000_000)


def leaf():
    return torch.randn(1024, 1024, requires_grad=True)


def layers(x, weight, count=4):
    for _ in range(count):
        x = torch.tanh(x @ weight / 32).sin()
    return x


def finish(output, *leaves):
    loss = output.square().sum()
    del output
    squeeze()
    loss.backward()
    return [each.grad for each in leaves]


@case
def plain():
    x, weight = leaf(), leaf()
    return finish(layers(x, weight), x, weight)


@case
def views_of_one_storage():
    x = leaf()
    low, high = (x * 2).chunk(2)
    output = layers(low.sin() * high.cos(), x)
    del low, high
    return finish(output, x)


@case
def an_input_changed_in_place():
    x = leaf()
    hidden = x * 2
    output = layers(hidden, x)
    hidden.add_(1)
    del hidden
    return finish(output, x)


@case
def an_output_changed_in_place():
    x = leaf()
    return finish(layers(x.exp().add_(1), x), x)


@case
def a_parameter_changed_in_place():
    x, weight = leaf(), leaf()
    output = layers(x, weight)
    with torch.no_grad():
        weight.mul_(2)
    return finish(output, x)


@case
def data_swapped():
    x, weight, frozen = leaf(), leaf(), torch.randn(1024, 1024)
    saved_as_input = x * 2
    saved_as_output = layers(layers(saved_as_input, weight), frozen).exp()
    output = saved_as_output + 1
    for tensor in (weight, frozen, saved_as_input, saved_as_output):
        tensor.data = torch.randn(1024, 1024)
    return finish(output, x, weight)


@case
def a_storage_emptied_and_refilled():
    x, frozen = leaf(), torch.randn(1024, 1024)
    output, values = layers(x, frozen), frozen.clone()
    frozen.untyped_storage().resize_(0)
    squeeze()
    frozen.untyped_storage().resize_(values.nbytes)
    frozen.data.copy_(values)
    del frozen
    return finish(output, x)


@case
def a_held_storage():
    x = leaf()
    hidden = x * 2
    output, storage = layers(hidden, x), hidden.untyped_storage()
    del hidden
    squeeze()
    torch.empty(0).set_(storage).fill_(0.5)
    return finish(output, x)


@case
def a_custom_function_gets_its_own_objects_back():
    seen = []

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, None, weight, x.cos())
            return x * weight

        @staticmethod
        def backward(context, gradient):
            x, nothing, saved_weight, cosine = context.saved_tensors
            seen.extend([x.label, nothing, saved_weight is weight])
            return gradient * saved_weight * cosine, gradient * x

    x, weight = leaf(), leaf()
    hidden = x * 2
    hidden.label = "hidden"
    output = Scale.apply(hidden, weight)
    del hidden
    return [*finish(output, x, weight), seen]


@case
def a_graph_that_is_dropped():
    gc.disable()
    hidden = leaf().exp()
    output, references = hidden.sin().exp(), [weakref.ref(hidden)]
    references.append(weakref.ref(output))
    del hidden, output
    gc.enable()
    return [reference() is None for reference in references]


@case
def checkpoints():
    x, weight = leaf(), leaf()
    hidden = x
    for reentrant in (True, False, True, False):
        hidden = checkpoint(layers, hidden * 2, weight, use_reentrant=reentrant)
    return finish(hidden, x, weight)


@case
def the_programs_own_hooks():
    x, weight, calls = leaf(), leaf(), []
    hidden = layers(x, weight)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: calls.append("pack") or tensor.detach().half(),
        lambda packed: calls.append("unpack") or packed.float(),
    ):
        hidden = layers(hidden, weight)
        return [*finish(hidden, x, weight), calls]


@case
def a_retained_graph():
    x, weight = leaf(), leaf()
    loss = layers(x, weight).sum()
    for _ in range(3):
        squeeze()
        loss.backward(retain_graph=True)
    return [x.grad, weight.grad]


@case
def a_second_backward_pass_without_one():
    x = leaf()
    output = layers(x, x)
    finish(output, x)
    return finish(output, x)


@case
def double_backward():
    x, weight = leaf(), leaf()
    loss = layers(x, weight).sum()
    squeeze()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    return finish(gradient, x, weight)


@case
def forward_mode():
    x = leaf()
    with torch.autograd.forward_ad.dual_level():
        dual = layers(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)), x)
        return finish(torch.autograd.forward_ad.unpack_dual(dual).tangent, x)


@case
def function_transforms():
    x, weight = leaf(), leaf()
    hidden = layers(x, weight)
    inner = torch.func.grad(lambda w: layers(x.detach(), w).sum())(weight)
    rows = torch.func.vmap(torch.func.jacrev(torch.sin))(x[:4, :4].detach())
    return [*finish(hidden * inner, x, weight), rows]


@case
def sparse_and_nested():
    x = leaf()
    sparse = torch.eye(1024).to_sparse()
    nested = torch.nested.as_nested_tensor([x[:300], x[300:]], layout=torch.jagged).sin()
    return finish(layers(torch.sparse.mm(sparse, x) * nested.values(), x), x)


@case
def compiled():
    x, weight = leaf(), leaf()

    def with_a_break(x):
        hidden = layers(x, weight)
        torch._dynamo.graph_break()
        return torch.func.grad(lambda h: h.sin().sum())(hidden) * layers(hidden, weight)

    backend = "aot_eager" if IS_SIMULATED else "inductor"
    first = finish(torch.compile(layers, backend=backend)(x, weight), x, weight)
    return [*first, *finish(torch.compile(with_a_break, backend="aot_eager")(x), x, weight)]


@case
def threads_that_squeeze_meanwhile():
    x, weight, done, device = leaf(), leaf(), threading.Event(), torch.get_default_device()

    def keep_squeezing():
        with device:
            while not done.wait(0.001):
                squeeze()

    other = threading.Thread(target=keep_squeezing)
    other.start()
    for _ in range(2 if IS_SIMULATED else 10):
        layers(x, weight, 16).sum().backward()
    done.set()
    other.join()
    return [x.grad, weight.grad]


def digest(value):
    if isinstance(value, torch.Tensor):
        return hashlib.sha256(value.detach().cpu().numpy().tobytes()).hexdigest()[:16]
    return [digest(item) for item in value] if isinstance(value, list) else value


def outcomes(module, env, *names):
    """Runs a module of cases, and returns its reports by name."""
    printed = output_of(sys.executable, "-m", module, *names, env=env, cwd=ROOT, timeout=900)
    return {report["name"]: report for report in map(json.loads, printed.splitlines())}


def check(name, stock, spilling):
    assert spilling[name]["result"] == stock[name]["result"]
    if name in FAILING:
        assert stock[name]["result"].startswith(FAILING[name])
    else:
        assert isinstance(stock[name]["result"], list), stock[name]["result"]


def main(cases, *names):
    global paged
    if IS_SIMULATED:
        importlib.import_module("tests.fake_cuda.kernels")
    if SPILLING:
        torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.mem_get_info()[1])
    torch.set_default_device("cuda")
    for name in names or cases:
        # An earlier case's garbage must not change this one's count of memory.
        gc.collect()
        torch.manual_seed(0)
        paged = 0
        try:
            result = digest(cases[name]())
        except (RuntimeError, AssertionError) as error:
            result = str(error)[:70]
        print(json.dumps({"name": name, "result": result, "paged": paged}), flush=True)
