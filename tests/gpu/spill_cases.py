"""The cases of `hazard_cases` that need a real GPU, and programs that run on host pages."""

import contextlib
import os
import sys
import tempfile

import torch
import torch.distributed as dist

from tests import autograd_cases, hazard_cases
from tests.autograd_cases import CAP, finish, layers, leaf, squeeze
from tests.gpu.support import delay
from tests.helpers import MIB

CASES = dict(hazard_cases.CASES)
SPILLING = "VRAMP_SPILL" in os.environ


def case(function):
    CASES[function.__name__] = function
    return function


@contextlib.contextmanager
def full_card():
    """Whatever is allocated inside lies on host pages."""
    sizes = [8 * MIB] * (CAP // (8 * MIB)) + [MIB] * 32
    squeeze()
    blocks = [torch.empty(size, dtype=torch.uint8) for size in sizes if SPILLING]
    yield
    assert not SPILLING or torch.cuda.memory_allocated() > CAP - 16 * MIB
    del blocks


@contextlib.contextmanager
def nccl():
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("nccl", f"file://{folder}/store", world_size=1, rank=0)
        yield
        dist.destroy_process_group()


@case
def a_raw_pointer():
    import cupy

    x = leaf()
    hidden = x * 2
    output = layers(hidden, x)
    memory = cupy.cuda.UnownedMemory(hidden[512:].data_ptr(), 2 * MIB, None)
    del hidden
    squeeze()
    raw = cupy.ndarray(MIB // 2, cupy.float32, cupy.cuda.MemoryPointer(memory, 0))
    read = torch.from_numpy(raw.get())
    raw[:] = 0.5
    return [read, *finish(output, x)]


@case
def exported_through_dlpack():
    import cupy

    x = leaf()
    hidden = x * 2
    output, array = layers(hidden, x), cupy.from_dlpack(hidden.detach())
    del hidden
    squeeze()
    array[:] = 0.5
    return finish(output, x)


@case
def a_side_stream_that_relies_on_the_graph():
    x, side = leaf(), torch.cuda.Stream()
    hidden, read = x * 2, torch.empty(1024, 1024)
    output = layers(hidden, x)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        delay(300)
        read.copy_(hidden.detach())
    del hidden
    squeeze()
    torch.cuda.current_stream().wait_stream(side)
    return [read, *finish(output, x)]


@case
def a_side_stream_that_reads_a_saved_tensor_at_once():
    side, read = torch.cuda.Stream(), torch.empty(1024, 1024)

    class Peek(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x.cos())
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            # The tensor was finished long ago, so nothing orders the side stream after this one.
            delay(300)
            (cosine,) = context.saved_tensors
            with torch.cuda.stream(side):
                read.copy_(cosine)
            torch.cuda.current_stream().wait_stream(side)
            return gradient

    x = leaf()
    output = Peek.apply(x)
    torch.cuda.synchronize()
    return [*finish(output, x), read]


@case
def layers_on_several_streams():
    x, main = leaf(), torch.cuda.current_stream()
    hidden = x * 2
    for stream in [torch.cuda.Stream() for _ in range(3)]:
        stream.wait_stream(main)
        hidden.record_stream(stream)
        with torch.cuda.stream(stream):
            delay(20)
            hidden = layers(hidden, x.detach())
        main.wait_stream(stream)
        hidden.record_stream(main)
    return finish(hidden, x)


@case
def cuda_graphs():
    x, weight = leaf(), leaf()
    step = torch.compile(lambda x: layers(x, weight, 2), mode="reduce-overhead")
    results = []
    for _ in range(4):
        x.grad = weight.grad = None
        results += [each.clone() for each in finish(step(layers(x, weight)), x, weight)]
    torch._dynamo.reset()
    return results


@case
def ddp():
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
    with nccl():
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(3):
            gradients = finish(wrapped(leaf()), *model.parameters())
    return gradients


@case
def kernels_and_copies_on_host_pages():
    on_card, source = leaf().detach(), torch.arange(4 * MIB, dtype=torch.float32, device="cpu")
    with full_card():
        x, zeros, uploaded = leaf(), torch.empty(4 * MIB), source.cuda()
        delay(50)
        zeros.fill_(1).zero_()
        index = torch.arange(1024).remainder(7)
        counts = torch.zeros(1024, 1024).index_add_(0, index, torch.ones(1024, 1024))
        results = [*finish(layers(x, on_card), x), zeros.cpu(), uploaded.clone(), counts]
        on_card.copy_(x.detach())
        delay(50)
        uploaded.add_(1)
        pinned = torch.empty_like(source, device="cpu", pin_memory=True)
        pinned.copy_(uploaded, non_blocking=True)
        return [*results, on_card, uploaded[-1].item(), pinned]


@case
def a_tensor_larger_than_the_card():
    x = leaf()
    output, large = layers(x, x), torch.arange(CAP // 4 + 64 * MIB, dtype=torch.int32)
    delay(20)
    large[::3].add_(1)
    return [large[:: 4 * MIB].cpu(), large[-MIB:].clone(), *finish(output, x)]


@case
def a_triton_kernel():
    from tests.gpu.kernels import add_to

    total, source = torch.ones(4 * MIB), torch.rand(4 * MIB)
    for _ in range(3):
        squeeze()
        # Now the host has a current copy, which the kernel makes stale.
        total.sum()
        add_to[(total.numel() // 1024,)](total, source, 1024)
    squeeze()
    return [total]


@case
def a_captured_graph():
    x, weight, graph = leaf().detach(), leaf().detach(), torch.cuda.CUDAGraph()
    layers(x, weight)
    squeeze()
    with torch.cuda.graph(graph):
        output = layers(x, weight)
    results = []
    for _ in range(2):
        x.normal_()
        squeeze()
        graph.replay()
        results.append(output.clone())
    return results


@case
def fsdp():
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
    with nccl():
        for module in (*model, model):
            fully_shard(module, reshard_after_forward=True)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            finish(model(leaf()))
            squeeze()
            optimizer.step()
        return [weight.full_tensor() for weight in model.parameters()]


@case
def triton_on_host_pages():
    kernel = torch.compile(lambda x: (x.sin() * 3).softmax(1))
    kernel(leaf().detach())
    with full_card():
        return [kernel(leaf().detach())]


@case
def nccl_on_host_pages():
    with nccl():
        dist.all_reduce(torch.ones(1))
        with full_card():
            x, gathered = leaf().detach(), torch.empty(1024, 1024)
            dist.all_reduce(x, dist.ReduceOp.AVG)
            dist.all_gather_into_tensor(gathered, x)
            return [gathered.cpu()]


@case
def dlpack_on_host_pages():
    import cupy

    with full_card():
        x = leaf().detach()
        array = cupy.from_dlpack(x)
        array *= 2
        return [x, torch.from_dlpack(array) + 1, torch.as_tensor(array) + 2]


def double_it(connection):
    connection.recv().mul_(2)
    torch.cuda.synchronize()
    connection.send(None)


@case
def sharing_on_host_pages():
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    receiver = context.Process(target=double_it, args=(theirs,))
    receiver.start()
    theirs.close()
    with full_card():
        x = leaf().detach()
        ours.send(x)
        ours.recv()
    receiver.join()
    return [x]


if __name__ == "__main__":
    autograd_cases.main(CASES, *sys.argv[1:])
