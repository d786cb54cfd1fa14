"""Random programs that must give the same bits under paging as on stock PyTorch.

    VRAMP_SPILL=1G python -m tests.random_programs SEED...

prints a line of JSON for each seed: its result, and how many times a tensor was seen to have moved.
The results must equal those without the variable. A program repeats one step with small changes, so
that the pager plans ahead, and is sometimes wrong.
"""

import gc
import hashlib
import importlib
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.checkpoint import checkpoint

from tests.autograd_cases import SPILLING, digest
from tests.helpers import MIB
from tests.unseen import IS_SIMULATED, extension, mutable_pointer, peek, raw_copy

# Together they average 56 MiB.
SLOTS = 20
LENGTHS = range(270_000, 1_200_000)
CAPS = (24 * MIB, 32 * MIB, 44 * MIB)
STEPS = 7
ACTIONS = []

if not IS_SIMULATED:
    import triton
    import triton.language as tl

    @triton.jit
    def blend_kernel(target, source, length, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        total = tl.load(target + at, at < length) + tl.load(source + at, at < length)
        tl.store(target + at, total * 0.5, at < length)


def action(function):
    ACTIONS.append(function)
    return function


def delay(rng):
    """Let the host run ahead. The simulated driver puts work off by itself."""
    cycles = rng.choice([0, 1_000_000, 20_000_000])
    if not IS_SIMULATED:
        torch.cuda._sleep(cycles)


def spread(tensor, length):
    return torch.cat([tensor] * (length // len(tensor)) + [tensor[: length % len(tensor)]])


def alike(*tensors):
    return [tensor[: min(map(len, tensors))] for tensor in tensors]


class Program:
    """Its slots share no memory. Between actions, only the default stream uses them."""

    def __init__(self, rng):
        self.slots = [torch.randn(rng.choice(LENGTHS), device="cuda") for _ in range(SLOTS)]
        self.streams = [torch.cuda.Stream() for _ in range(2)]
        self.scale = 1.0
        self.sums = []
        # What side streams are making, and what the extension has a pointer to.
        self.pending, self.kept = [], None
        # By slot: the addresses that were handed out, and those that were last seen.
        self.addresses, self.seen = {}, {}
        self.moves = 0

    def pick(self, rng, count):
        return rng.sample(self.slots, count)

    def length(self, rng):
        return int(rng.choice(LENGTHS) * self.scale)

    def note(self, tensor):
        self.sums.append(tensor.view(torch.int32).sum(dtype=torch.int32))

    def vacate(self, rng):
        """Returns a slot whose storage is about to change."""
        slot = rng.randrange(SLOTS)
        # Not always, so that a tensor may also be freed on its way to the card.
        if rng.random() < 0.6:
            self.note(self.slots[slot])
        self.addresses.pop(slot, None)
        self.seen.pop(slot, None)
        return slot

    def put(self, rng, tensor):
        self.slots[self.vacate(rng)] = tensor

    def join(self):
        stream, tensor = self.pending.pop(0)
        torch.cuda.current_stream().wait_stream(stream)
        tensor.record_stream(torch.cuda.current_stream())
        return tensor

    def count_moves(self):
        now = dict(enumerate(map(peek, self.slots)))
        self.moves += sum(now[slot] != address for slot, address in self.seen.items())
        self.seen = now


@action
def read(program, rng):
    delay(rng)
    for tensor in program.pick(rng, 3):
        program.note(tensor[rng.randrange(64) :])


@action
def derive(program, rng):
    first, second = alike(*program.pick(rng, 2))
    program.put(rng, spread((first - second).tanh(), program.length(rng)))


@action
def write_in_place(program, rng):
    target, source = alike(*program.pick(rng, 2))
    target.lerp_(source, 0.25)


@action
def write_through_a_view(program, rng):
    (tensor,) = program.pick(rng, 1)
    square = tensor[:250_000].view(500, 500)
    rng.choice([tensor.data, tensor.detach()[::3], square.t()[7:99], tensor[-5:]]).neg_()


@action
def write_to_out(program, rng):
    target, first, second = alike(*program.pick(rng, 3))
    if rng.random() < 0.5:
        torch.sub(first, second.sin(), out=target)
    else:
        program.put(rng, torch.maximum(first, second, out=first.new_empty(0)))


@action
def swap_data(program, rng):
    data = spread(*program.pick(rng, 1), program.length(rng))
    program.slots[program.vacate(rng)].data = data


@action
def resize(program, rng):
    tensor, length, program.kept = program.slots[program.vacate(rng)], program.length(rng), None
    before = len(tensor)
    if rng.random() < 0.5:
        tensor.resize_(length)[before:].fill_(0.5)
    else:
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        storage.resize_(0)
        program.note(rng.choice([other for other in program.slots if other is not tensor]))
        storage.resize_(size)
        tensor.normal_()


@action
def update_lists(program, rng):
    tensors = alike(*program.pick(rng, 10))
    torch._foreach_lerp_(tensors[:5], tensors[5:], 0.125)
    torch._foreach_mul_(tensors[3:], [1.0 + index / 64 for index in range(7)])
    program.sums += [norm.view(torch.int32) for norm in torch._foreach_norm(tensors[::2])]


@action
def go_through_the_host(program, rng):
    source, target = alike(*program.pick(rng, 2))
    target.copy_(source.to("cpu", non_blocking=True), non_blocking=True)


@action
def fork(program, rng):
    """A side stream reads a tensor that is freed meanwhile."""
    stream, slot = rng.choice(program.streams), program.vacate(rng)
    tensor = program.slots[slot]
    stream.wait_stream(torch.cuda.current_stream())
    tensor.record_stream(stream)
    program.slots[slot] = tensor.flip(0)
    read(program, rng)
    with torch.cuda.stream(stream):
        delay(rng)
        program.pending.append((stream, tensor.cos()))
    del tensor
    if len(program.pending) > rng.randrange(3):
        program.put(rng, program.join())


@action
def use_threads(program, rng):
    shared, *tensors = alike(*program.pick(rng, 7))
    main = torch.cuda.current_stream()
    streams = rng.choice([[main, main], program.streams])

    def work(stream, own, seed):
        with torch.cuda.stream(stream):
            delay(random.Random(seed))
            for tensor in own:
                tensor.copy_((tensor + shared).sin())

    for stream in streams:
        stream.wait_stream(main)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, streams, [tensors[:3], tensors[3:]], rng.sample(range(99), 2)))
    for stream in streams:
        main.wait_stream(stream)


@action
def use_an_address(program, rng):
    # Only a few slots, since their tensors can't be paged afterwards.
    slots = rng.sample(range(3), 2)
    for slot in slots:
        if slot not in program.addresses:
            program.addresses[slot] = program.slots[slot].data_ptr()
    raw_copy(*(program.addresses[slot] for slot in slots), MIB // 2)


@action
def call_the_extension(program, rng):
    if program.kept is not None:
        output = torch.empty_like(program.kept)
        extension().read_kept(output)
        program.note(output)
    program.kept = program.slots[rng.randrange(3)].detach()
    rng.choice([extension().keep, torch.ops.extension.keep])(program.kept)


@action
def write_unseen(program, rng):
    target, source = program.slots[rng.randrange(5)], program.slots[rng.randrange(5, SLOTS)]
    if rng.random() < 0.5:
        torch.ops.extension.overwrite(target[: MIB // 8], source)
    else:
        # Native code that allocates first tells the pager which stream it is on.
        target.new_empty(1)
        raw_copy(mutable_pointer(target), peek(source), MIB // 2)


@action
def differentiate(program, rng):
    x, weight = (tensor.detach().requires_grad_() for tensor in alike(*program.pick(rng, 2)))

    def layer(x):
        return (x * weight).tanh() + x

    hidden = checkpoint(layer, x, use_reentrant=False) if rng.random() < 0.3 else layer(x)
    layer(hidden).sum().backward()
    program.note(x.grad)
    program.put(rng, weight.grad.tanh())


@action
def launch_a_kernel(program, rng):
    target, source = alike(*program.pick(rng, 2))
    if IS_SIMULATED:
        target.add_(source).mul_(0.5)
    else:
        blend_kernel[(triton.cdiv(len(target), 1024),)](target, source, len(target), 1024)


@action
def empty_the_cache(_, rng):
    if rng.random() < 0.3:
        torch.cuda.empty_cache()


def run(seed):
    rng = random.Random(seed)
    cap = rng.choice(CAPS)
    if SPILLING:
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    torch.manual_seed(seed)
    program = Program(rng)
    # Leaving most kinds out lets those that remain meet more often.
    kinds = [read, derive, write_in_place, *rng.sample(ACTIONS, 5)]

    def choose():
        return rng.choice(kinds), rng.random()

    step, surprise = [choose() for _ in range(16)], rng.choice([0, 0.03, 0.1])
    for _ in range(STEPS):
        for usual in step:
            changes = [[], [choose()], [choose(), usual]]
            for act, choices in rng.choice(changes) if rng.random() < surprise else [usual]:
                act(program, random.Random(choices))
                program.count_moves()
        program.scale = 1 + rng.random() * 3 * surprise
    while program.pending:
        program.note(program.join())
    result = str(digest([torch.stack(program.sums), *program.slots]))
    return {"result": hashlib.sha256(result.encode()).hexdigest()[:16], "moves": program.moves}


def main(*seeds):
    if IS_SIMULATED:
        importlib.import_module("tests.fake_cuda.kernels")
    extension()
    for seed in seeds:
        report = run(int(seed))
        gc.collect()
        print(
            json.dumps({"name": seed, **report, "left": torch.cuda.memory_allocated()}), flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
