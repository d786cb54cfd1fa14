"""Programs that paging could get wrong, on either kind of GPU. See `autograd_cases`."""

import contextlib
import copy
import ctypes
import gc
import io
import sys
import tempfile
import types
from multiprocessing.reduction import ForkingPickler

import torch
import vramp
from torch import distributed, nn
from torch.testing._internal.two_tensor import TwoTensor
from vramp import _paging

from tests import autograd_cases
from tests.autograd_cases import CAP, SPILLING, squeeze
from tests.helpers import MIB
from tests.unseen import (
    IS_SIMULATED,
    extension,
    mutable_pointer,
    peek,
    raw_copy,
    read_raw,
    simulated_state,
)

CASES = dict(autograd_cases.CASES)


def case(function):
    CASES[function.__name__] = function
    return function


def values(mib=4):
    return torch.randn(mib * MIB // 4)


def clean():
    """A tensor that has a current copy on both sides."""
    tensor = values()
    squeeze()
    tensor.sum()
    return tensor


@case
def an_address_that_python_keeps():
    # No operator has seen these yet, so they have no guard to lose.
    tensor, other, typed = (torch.empty(MIB) for _ in range(3))
    addresses = [tensor.data_ptr(), other.untyped_storage().data_ptr()]
    addresses.append(typed.__cuda_array_interface__["data"][0])
    tensor.normal_(), other.normal_(), typed.normal_()
    squeeze()
    seen = [read_raw(address, tensor) for address in addresses]
    raw_copy(addresses[0], addresses[1], tensor.nbytes)
    squeeze()
    return [*seen, tensor]


@case
def an_address_of_a_tensor_that_was_paged_out():
    tensor, source = values(), values()
    squeeze()
    raw_copy(tensor.data_ptr(), source.data_ptr(), tensor.nbytes)
    squeeze()
    return [tensor]


@case
def an_address_in_a_dlpack_capsule():
    # One has been through an operator, and the other has not.
    tensors = [values(), torch.empty(MIB)]
    capsules = [torch.utils.dlpack.to_dlpack(tensors[0]), tensors[1].__dlpack__()]
    tensors[1].normal_()
    squeeze()
    aliases = [torch.from_dlpack(capsule) for capsule in capsules]
    for alias in aliases:
        alias.mul_(2)
    return tensors


@case
def an_unseen_write_to_a_clean_tensor():
    extension()
    tensor, source = clean(), values()
    torch.ops.extension.overwrite(tensor, source)
    squeeze()
    return [tensor]


@case
def a_write_that_only_the_guard_notices():
    tensors, source = [values(), clean()], values()
    for tensor in tensors:
        raw_copy(mutable_pointer(tensor), peek(source), tensor.nbytes)
    squeeze()
    return [tensor + 0 for tensor in tensors]


@case
def an_unseen_write_to_a_tensor_on_the_host():
    extension()
    tensor, source = values(), values()
    squeeze()
    torch.ops.extension.overwrite(tensor, source)
    return [tensor + 0, tensor]


@case
def a_write_through_data_to_a_clean_tensor():
    tensor = clean()
    tensor.data[::2].mul_(3)
    squeeze()
    return [tensor]


@case
def a_write_that_the_schema_does_not_declare():
    statistics = clean().abs_()
    squeeze()
    statistics.sum()
    nn.functional.batch_norm(torch.randn(8, 4), statistics[:4], statistics[4:8], training=True)
    squeeze()
    return [statistics]


@case
def an_extension_that_keeps_a_const_pointer():
    outputs = []
    for keep in (extension().keep, extension().Keeper().keep, torch.ops.extension.keep):
        tensor, output = values(), torch.empty(MIB)
        keep(tensor)
        squeeze()
        extension().read_kept(output)
        outputs.append(output)
    return outputs


@case
def an_extension_that_allocates_after_taking_a_const_pointer():
    functions = extension().clone_late, torch.ops.extension.clone_late
    results = [clone_late(values(), CAP) for clone_late in functions]
    squeeze()
    return results


@case
def an_extension_that_finds_its_tensor_in_an_attribute():
    result = extension().clone_attribute_late(types.SimpleNamespace(weight=values()), CAP)
    squeeze()
    return [result]


@case
def an_operator_for_any_key_that_keeps_a_const_pointer():
    extension()
    tensor, output = values(), torch.empty(MIB)
    torch.ops.extension.keep_on_any_key(tensor)
    squeeze()
    extension().read_kept(output)
    return [output]


@case
def an_operator_for_autograds_key_on_a_side_stream():
    extension()
    output, side = torch.empty(MIB), torch.cuda.Stream()
    squeeze()
    tensor = clean()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        autograd_cases.delay()
        torch.ops.extension.overwrite(output, tensor)
    squeeze()
    torch.cuda.synchronize()
    return [output]


@case
def a_slice_of_a_storage():
    # One has been through an operator, and the other has not.
    tensors = [values(), torch.empty(MIB)]
    slices = [tensor.untyped_storage()[2 * MIB :] for tensor in tensors]
    tensors[1].normal_()
    squeeze()
    return [torch.empty(0).set_(piece).clone() for piece in slices]


@case
def an_address_of_a_lazy_clone():
    original = values()
    lazy = original._lazy_clone()
    address = lazy.data_ptr()
    lazy.sum()
    squeeze()
    return [read_raw(address, lazy)]


class Kernel:
    """Launched as Triton's are: it asks for one address after another, and then queues its work."""

    def launch(self, source, target, ballast):
        address = source.data_ptr()
        if ballast:
            squeeze()
        raw_copy(target.data_ptr(), address, target.nbytes)

    run = _paging.launching(launch, lambda _: [0]) if SPILLING else launch


@case
def a_launch_that_needs_room_between_its_arguments():
    source, target = values(), values()
    Kernel().run(source, target, ballast=True)
    return [target]


@case
def a_launch_that_writes_to_a_clean_tensor():
    target, source = clean(), values()
    Kernel().run(source, target=target, ballast=False)
    addresses = peek(source), peek(target)
    squeeze()
    have_moved = peek(source) != addresses[0] and peek(target) != addresses[1]
    assert have_moved or not SPILLING, "the launch pinned an argument"
    return [target]


@case
def a_held_tensor_that_is_read_and_then_written_through_its_address():
    tensor, source = clean(), values()
    with _paging.holding() if SPILLING else contextlib.nullcontext():
        tensor.sum()
        raw_copy(tensor.data_ptr(), source.data_ptr(), tensor.nbytes)
    squeeze()
    return [tensor]


@case
def a_checkpoint_that_is_loaded_into_clean_weights():
    saved, model = nn.Linear(1024, 1024), nn.Linear(1024, 1024)
    optimizer = torch.optim.SGD(model.parameters())
    # With a hook that may refuse the checkpoint, the weights are first read, in case it does.
    optimizer.register_load_state_dict_pre_hook(lambda *_: None)
    squeeze()
    with tempfile.NamedTemporaryFile(suffix=".pt") as file:
        torch.save({"model": saved.state_dict(), "optimizer": optimizer.state_dict()}, file.name)
        with torch.device("cpu"):
            vramp.load_into(file.name, model=model, optimizer=optimizer)
    squeeze()
    return [model.weight]


@case
def a_captured_stream():
    tensors, untouched, side = [values()], values(), torch.cuda.Stream()
    squeeze()
    tensors.append(values())
    untouched.sum()
    outputs, graph = [torch.empty(MIB) for _ in tensors], None
    torch.cuda.synchronize()
    if IS_SIMULATED:
        capture = simulated_state("captured", side)
    else:
        capture = torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side)
    with torch.cuda.stream(side), capture:
        copies = [(peek(o.copy_(t)), peek(t)) for o, t in zip(outputs, tensors, strict=True)]
    torch.cuda.synchronize()
    address = peek(untouched)
    squeeze()
    assert not SPILLING or peek(untouched) != address, "the capture pinned a bystander"
    for tensor in tensors:
        tensor.mul_(2)
    if graph:
        graph.replay()
    else:
        for to, source in copies:
            raw_copy(to, source, 4 * MIB)
    return outputs


@torch.library.custom_op("mock_c10d::receive", mutates_args=["target"])
def receive(target: torch.Tensor, source: torch.Tensor, stream: int) -> None:
    """Like a collective, it leaves its work on a stream that the pager never hears of."""
    side = torch.cuda.ExternalStream(stream)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        autograd_cases.delay()
        raw_copy(peek(target), peek(source), target.nbytes)


@case
def a_collective_that_outlives_its_operator():
    target, source, side = clean(), values(), torch.cuda.Stream()
    receive(target, source, side.cuda_stream)
    addresses = peek(target), peek(source)
    squeeze()
    assert (peek(target), peek(source)) == addresses, "the collective's tensors moved"
    torch.cuda.synchronize()
    return [target]


@case
def a_collective_whose_peer_comes_late():
    """The peer comes only after this process has gone on, so waiting for it would never end."""
    tensor, target, source, side = clean(), torch.zeros(4), torch.ones(4), torch.cuda.Stream()
    with simulated_state("stuck", side) if IS_SIMULATED else contextlib.nullcontext():
        receive(target, source, side.cuda_stream)
        torch.cuda.current_stream().wait_stream(side)
        squeeze()
        # This waits for any copy of the tensor that has been queued.
        tensor.data_ptr()
        result = tensor + 1
    squeeze()
    return [result, target]


@case
def collectives_of_gloo():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    source, gathered, bystander = values(), clean(), values()
    work = distributed.all_gather([gathered], source, async_op=True)
    address = peek(gathered)
    squeeze()
    work.wait()
    assert peek(gathered) == address, "the collective's tensor moved"
    distributed.destroy_process_group()
    return [gathered, bystander]


@case
def a_subclass_that_wraps_tensors():
    pair = TwoTensor(values(), values())
    squeeze()
    pair.sum()
    pair.mul_(3)
    squeeze()
    result = pair.sin()
    return [result.a, result.b]


@case
def a_storage_that_is_resized_as_by_fsdp():
    full, side, results = clean(), torch.cuda.Stream(), []
    view = full[MIB // 2 :]
    for _ in range(2):
        full.untyped_storage().resize_(0)
        shards = [values(2), values(2)]
        squeeze()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            full.untyped_storage().resize_(4 * MIB)
            torch.cat(shards, out=full)
        torch.cuda.current_stream().wait_stream(side)
        squeeze()
        results.append(view * 2)
        side.wait_stream(torch.cuda.current_stream())
    full.untyped_storage().resize_(6 * MIB)
    squeeze()
    return [*results, full]


def double_what_comes(connection):
    if IS_SIMULATED:
        import tests.fake_cuda.kernels  # noqa: F401
    tensors = connection.recv()
    connection.send("opened")
    connection.recv()
    for tensor in tensors:
        tensor.mul_(2)
    torch.cuda.synchronize()
    del tensors, tensor
    connection.send("doubled")


@case
def tensors_that_are_sent_to_another_process():
    tensors = [clean(), torch.empty(MIB), values()]
    if IS_SIMULATED and not SPILLING:
        # The simulated driver lacks the calls with which stock PyTorch sends them.
        tensors[1].normal_()
        return [tensor * 2 for tensor in tensors]
    ours, theirs = torch.multiprocessing.Pipe()
    spawn = torch.multiprocessing.get_context("spawn")
    child = spawn.Process(target=double_what_comes, args=(theirs,), daemon=True)
    child.start()
    theirs.close()
    ours.send_bytes(ForkingPickler.dumps(tensors))
    ours.recv()
    tensors[1].normal_()
    bystander = torch.ones(MIB)
    squeeze()
    torch.cuda.synchronize()
    ours.send("go on")
    ours.recv()
    child.join()
    return [tensor * bystander for tensor in tensors]


@case
def a_new_storage_where_a_freed_one_was():
    tensors = [values() for _ in range(8)]
    for tensor in tensors:
        tensor.data = tensor.data.cpu()
    fresh = [torch.ones(MIB) for _ in tensors]
    squeeze()
    for tensor in fresh:
        tensor.fill_(2)
    squeeze()
    return fresh


@case
def storages_that_change_hands():
    first, second, grown = clean(), values(), clean()
    lazy = first._lazy_clone()
    torch.utils.swap_tensors(first, second)
    grown.resize_(2 * MIB)[MIB:].fill_(1)
    squeeze()
    lazy.add_(1)
    squeeze()
    return [first, second, grown, lazy, copy.deepcopy(grown)]


@case
def a_stream_that_reads_what_another_has_fetched():
    tensor, side = values(), torch.cuda.Stream()
    squeeze()
    # An allocation on the side stream could wait for the fetch by chance.
    here, there = torch.empty(MIB), torch.empty(MIB)
    torch.cuda.synchronize()
    autograd_cases.delay()
    torch.add(tensor, 1, out=here)
    with torch.cuda.stream(side):
        torch.add(tensor, 2, out=there)
    torch.cuda.synchronize()
    return [here, there]


@case
def an_address_that_goes_to_a_stream_that_the_pager_never_hears_of():
    tensor, output, side = values(), torch.empty(MIB), torch.cuda.Stream()
    to = output.data_ptr()
    squeeze()
    torch.cuda.synchronize()
    source = tensor.data_ptr()
    with torch.cuda.stream(side):
        raw_copy(to, source, tensor.nbytes)
    torch.cuda.synchronize()
    return [output]


@case
def an_unseen_write_to_a_tensor_that_another_stream_has_moved():
    extension()
    tensor, source, side = values(), values(), torch.cuda.Stream()
    address = source.data_ptr()
    squeeze()
    output = torch.empty(MIB)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        autograd_cases.delay()
        torch.neg(tensor[:4], out=output[:4])
    # No kernel of the program's uses this half.
    raw_copy(mutable_pointer(tensor) + 2 * MIB, address, 2 * MIB)
    torch.cuda.synchronize()
    return [tensor]


@case
def a_stream_that_is_still_reading_when_room_is_needed():
    tensor, output, side = clean(), torch.empty(MIB), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        autograd_cases.delay()
        output.copy_(tensor)
    squeeze()
    torch.cuda.synchronize()
    return [output]


@case
def a_stream_that_was_recorded_before_a_move():
    tensor, output, side = values(), torch.empty(MIB), torch.cuda.Stream()
    tensor.record_stream(side)
    squeeze()
    tensor.sum(), output.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        autograd_cases.delay()
        output.copy_(tensor)
    del tensor
    blocks = [torch.full((MIB,), -1.0) for _ in range(16)]
    torch.cuda.synchronize()
    return [output, blocks[0]]


@case
def a_stream_that_is_destroyed():
    runtime, stream = ctypes.CDLL(None), ctypes.c_void_p()
    assert runtime.cudaStreamCreateWithPriority(ctypes.byref(stream), 1, 0) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.value)):
        tensor = values()
        squeeze()
        result = tensor.cpu()
        del tensor
    torch.cuda.synchronize()
    assert runtime.cudaStreamDestroy(stream) == 0
    squeeze()
    return [result]


@case
def lists_that_do_not_fit_at_once():
    results = []
    for options in ({"foreach": True}, {"fused": True}):
        weights = [nn.Parameter(values(6)) for _ in range(24)]
        optimizer = torch.optim.AdamW(weights, **options)
        for _ in range(2):
            for weight in weights:
                weight.grad = weight.detach() * 3
            results.append(nn.utils.clip_grad_norm_(weights, 1.0))
            optimizer.step()
        results += weights[::8]
    squeeze()
    return results


@case
def a_model_that_is_saved_and_restored():
    model, file = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))), io.BytesIO()
    model[7].weight = model[0].weight
    squeeze()
    torch.save(model.state_dict(), file)
    file.seek(0)
    twin = copy.deepcopy(model).half().float()
    twin.load_state_dict(torch.load(file))
    del model
    gc.collect()
    squeeze()
    return [*twin.parameters()]


if __name__ == "__main__":
    autograd_cases.main(CASES, *sys.argv[1:])
