"""Programs that paging could get wrong, on either kind of GPU. See `autograd_cases`."""

import copy
import ctypes
import gc
import io
import sys

import torch
from torch import nn

from tests import autograd_cases
from tests.autograd_cases import CAP, squeeze
from tests.helpers import MIB
from tests.unseen import extension, raw_copy, read_raw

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
    tensor, other, typed = values(), values(), values()
    addresses = [tensor.data_ptr(), other.untyped_storage().data_ptr()]
    addresses.append(typed.__cuda_array_interface__["data"][0])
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
    torch.cuda.synchronize()
    here = tensor + 1
    with torch.cuda.stream(side):
        there = tensor + 2
    torch.cuda.synchronize()
    return [here, there]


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
