"""Programs that recomputation could get wrong, on either kind of GPU.

    python -m tests.recompute_cases [NAME...]

prints a line of JSON for each: its result, and how much was recomputed in its course. Each case
trains until vramp has learnt the step and drops tensors, and only then does something unusual.
"""

import contextlib
import importlib
import json
import os
import sys
import threading
import traceback

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from vramp import _native

from tests.autograd_cases import IN_PLACE, SPILLING, digest
from tests.helpers import MIB
from tests.unseen import IS_SIMULATED, extension, peek, raw_copy, read_raw

CASES = {}
FAILING = {"an_activation_changed_in_place": IN_PLACE}
# An activation is a 16th of the card, and a step keeps about 30 of them.
CAP = (64 if IS_SIMULATED else 1024) * MIB
ROWS, WIDTH, DEPTH = CAP // 16 // 4 // 32, 32, 7
LEARNING, UNUSUAL = 5, 2


def case(function):
    CASES[function.__name__] = function
    return function


def block():
    linear = nn.Linear(WIDTH, WIDTH)
    return [
        linear,
        nn.BatchNorm1d(WIDTH),
        nn.SiLU(),
        nn.Dropout(0.1),
        nn.LayerNorm(WIDTH),
        nn.Tanh(),
    ]


class Job:
    def __init__(self, block=block, shape=(ROWS, WIDTH), depth=DEPTH):
        self.model = nn.Sequential(*(layer for _ in range(depth) for layer in block()))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.shape, self.seen = shape, []

    def forward(self):
        self.input = torch.randn(self.shape)
        return self.model(self.input).float().square().mean()

    def step(self, between=lambda loss: None):
        loss = self.forward()
        self.seen.append(between(loss))
        loss.backward()
        self.seen += [loss, next(self.model.parameters()).grad]
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, between=lambda loss: None, steps=UNUSUAL):
        for _ in range(steps):
            self.step(between)
        return [*self.seen, *self.model.state_dict().values(), torch.cuda.get_rng_state()]

    def learn(self):
        self.train(steps=LEARNING)
        return self

    def watch(self):
        """Keep the outputs of the first layers, which are the first to be dropped."""
        outputs = {}
        for index in range(18):
            self.model[index].register_forward_hook(
                lambda _, __, output, index=index: outputs.update({index: output.detach()})
            )
        return outputs


@case
def plain():
    return Job().learn().train()


@case
def convolutions_and_operators_in_place():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolve, self.norm = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)

        def forward(self, x):
            hidden = self.norm(self.convolve(x))
            hidden += x
            low, high = hidden.relu_().chunk(2, 1)
            return functional.max_pool2d(torch.cat([high, low.sigmoid()], 1), 3, 1, 1)

    return Job(lambda: [Residual()], (ROWS // 256, 8, 32, 32)).learn().train()


@case
def attention_under_autocast():
    def encoder():
        return [nn.TransformerEncoderLayer(64, 2, 128, 0.1, "gelu", batch_first=True)]

    job = Job(encoder, (ROWS // 64, 32, 64), depth=3)
    job.forward = torch.autocast("cuda", torch.bfloat16)(job.forward)
    return job.learn().train()


@case
def shapes_that_vary():
    job = Job()
    for tenths in (10, 9, 10, 8, 11, 9, 12, 7):
        job.shape = (ROWS * tenths // 10, WIDTH)
        job.step()
    return job.train(steps=0)


@case
def weights_that_change_between_the_passes():
    def change(_):
        for tensor in job.model.state_dict().values():
            tensor.data.add_(1)

    job = Job().learn()
    return job.train(change)


@case
def a_large_weight_and_the_input_change_between_the_passes():
    class Scale(nn.Module):
        def forward(self, x):
            return (x + shift).sin()

    shift = torch.randn(ROWS, WIDTH)
    job = Job(lambda: [*block(), Scale()]).learn()
    return job.train(lambda _: [shift.mul_(2).sum(), job.input.data.neg_().sum()])


@case
def activations_written_behind_autograds_back():
    job = Job()
    outputs = job.watch()
    job.learn()
    return job.train(lambda _: [outputs[index].data.mul_(0.5).sum() for index in (0, 3, 7, 12)])


@case
def an_activation_changed_in_place():
    job = Job()
    outputs = job.watch()
    return job.learn().train(lambda _: outputs[5].add_(1))


@case
def an_optimizer_inside_the_backward_pass():
    def update(weight):
        weight.data.add_(weight.grad, alpha=-0.1)

    job = Job()
    for weight in job.model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    return job.learn().train()


@case
def two_models_in_turn():
    jobs = [Job(), Job()]
    for job in jobs * 4:
        job.step()
    return [jobs[0].train(lambda _: jobs[1].step(), steps=1), jobs[1].train(steps=1)]


@case
def a_retained_graph():
    return Job().learn().train(lambda loss: loss.backward(retain_graph=True))


@case
def double_backward():
    def penalise(loss):
        (gradient,) = torch.autograd.grad(loss, job.model[0].weight, create_graph=True)
        gradient.square().sum().backward(retain_graph=True)

    job = Job().learn()
    return job.train(penalise, steps=1)


@case
def a_custom_function_hands_its_tensors_to_an_extension():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(context, gradient):
            (x,) = context.saved_tensors
            return gradient * (torch.ops.extension.clone_late(x, 0) if is_loaded else x).cos()

    def load(_):
        nonlocal is_loaded
        is_loaded = bool(extension())

    is_loaded, job = False, Job()
    for layer in job.model[2::6]:
        layer.forward = Sine.apply
    return job.learn().train(load)


@case
def a_trusted_operator_writes_what_pytorch_made_for_it():
    def overwrite(x):
        output = torch.ones_like(x)
        raw_copy(peek(output), peek(x), written)
        return output

    class Gate(nn.Module):
        def forward(self, x):
            return x * torch.ops.torchao.overwrite(x.detach())

    library = torch.library.Library("torchao", "FRAGMENT")
    library.define("overwrite(Tensor x) -> Tensor")
    library.impl("overwrite", overwrite, "CUDA")
    job, written = Job(lambda: [*block(), Gate(), Gate()]), 0
    job.learn()
    written = 1024
    return job.train()


@case
def only_a_storage_object_keeps_an_input():
    class Shift(nn.Module):
        def forward(self, x):
            return (shifts[0] + 1) * x

    def let_go(_):
        storages.append(shifts[0].untyped_storage())
        shifts[0] = shifts[0].neg()

    shifts, storages = [torch.randn(ROWS, WIDTH)], []
    return Job(lambda: [*block(), Shift(), Shift()]).learn().train(let_go)


@case
def lazy_clones_of_activations():
    job = Job()
    outputs = job.watch()
    return job.learn().train(lambda _: digest([x._lazy_clone() for x in outputs.values()]))


@case
def the_default_type_changes_between_the_passes():
    class Scale(nn.Module):
        def forward(self, x):
            return x * (counts / 3)

    def change(loss):
        torch.set_default_dtype(torch.float64)
        loss.backward(retain_graph=True)
        torch.set_default_dtype(torch.float32)

    counts = torch.randint(1, 5, (ROWS, WIDTH), dtype=torch.int32)
    return Job(lambda: [*block(), Scale(), Scale(), Scale()]).learn().train(change)


@case
def tensors_kept_from_forward_hooks():
    job = Job()
    outputs = job.watch()
    job.learn()
    # After the weights have changed, and the graph is gone.
    kept = [*outputs.values()]
    return [*job.train(lambda _: digest([*outputs.values()])), kept]


@case
def only_storage_objects_keep_activations():
    job = Job()
    outputs = job.watch()
    job.learn()
    loss = job.forward()
    like = torch.empty_like(outputs[0])
    storages = [outputs[index].untyped_storage() for index in (1, 3, 5, 7, 9, 11)]
    del loss
    outputs.clear()
    for storage in storages[::2]:
        storage.resize_(2 * storage.nbytes())
    return [read_raw(storage.data_ptr(), like) for storage in storages]


@case
def addresses_and_storages_of_activations():
    def look(_):
        outputs[1].untyped_storage().resize_(2 * outputs[1].nbytes)
        capsule = torch.from_dlpack(outputs[8].__dlpack__())
        return digest([outputs[1], capsule, read_raw(outputs[14].data_ptr(), outputs[14])])

    job = Job()
    outputs = job.watch()
    return job.learn().train(look)


@case
def tf32_changes_between_the_passes():
    def change(_):
        torch.backends.cuda.matmul.allow_tf32 = not torch.backends.cuda.matmul.allow_tf32

    return Job().learn().train(change)


@case
def a_backward_pass_under_autocast():
    job = Job().learn()
    with contextlib.ExitStack() as stack:
        return job.train(lambda _: stack.enter_context(torch.autocast("cuda")) and None)


@case
def a_new_seed_between_the_passes():
    return Job().learn().train(lambda _: torch.manual_seed(7) and torch.rand(9))


@case
def an_exception_in_each_pass():
    def fail(*_):
        raise KeyError

    job = Job().learn()
    for register in (job.model[-7].register_forward_hook, job.model[30].weight.register_hook):
        with register(fail), contextlib.suppress(KeyError):
            job.step()
    return job.train()


@case
def a_forward_pass_with_no_backward():
    job = Job().learn()
    job.seen.append(job.forward().detach())
    with torch.inference_mode():
        job.seen.append(job.forward())
    return job.train()


@case
def the_programs_own_checkpoints():
    job = Job(depth=DEPTH + 1)
    for index, reentrant in ((8, True), (14, False), (15, False), (21, True)):
        forward = job.model[index].forward
        job.model[index].forward = lambda x, f=forward, r=reentrant: checkpoint(
            f, x, use_reentrant=r
        )
    return job.learn().train()


@case
def another_stream_and_another_thread_read_activations():
    def read():
        side.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(side):
            sums.extend(output.sum() for output in outputs.values())
        torch.cuda.default_stream().wait_stream(side)

    def in_a_thread(_):
        thread = threading.Thread(target=read)
        thread.start()
        thread.join()

    job, side, sums = Job(), torch.cuda.Stream(), []
    outputs = job.watch()
    return [*job.learn().train(in_a_thread), sums]


@case
def a_scripted_function_reads_activations():
    unit = torch.jit.CompilationUnit("def fused(x):\n  return (x * 2 + 1).sin() * x\n")
    job = Job()
    outputs = job.watch()
    return job.learn().train(lambda _: digest([unit.fused(x) for x in outputs.values()]))


@case
def a_private_pool_reads_activations():
    def read(_):
        with torch.cuda.use_mem_pool(pool):
            return outputs[2].sum() + outputs[9].sum()

    job, pool = Job(), torch.cuda.MemPool()
    outputs = job.watch()
    return job.learn().train(read)


def check(name, stock, spilling):
    assert spilling[name]["result"] == stock[name]["result"], name
    assert str(stock[name]["result"]).startswith(FAILING.get(name, "[")), name
    assert spilling[name]["recomputed"] >= 16 * MIB, name


def run(name):
    if SPILLING:
        torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.mem_get_info()[1])
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    try:
        result = digest(CASES[name]())
    except RuntimeError as error:
        result = str(error)[:200]
    report = {"name": name, "result": result, "recomputed": _native.spill_totals()[1]}
    print(json.dumps(report), flush=True)


def main(*names):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:8"
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    if IS_SIMULATED:
        importlib.import_module("tests.fake_cuda.kernels")
    # Several cases end recomputation for good, so each has a process of its own.
    for name in names or CASES:
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        try:
            run(name)
        except BaseException:
            traceback.print_exc()
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
