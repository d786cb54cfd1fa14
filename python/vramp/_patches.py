"""Every attribute of torch that vramp replaces, each with its reason."""

import functools
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vramp import _imports, _native

_LOAD_ADVICE = (
    "This happened inside torch.load, which puts the whole checkpoint on the GPU: a second copy, "
    'if the model is there already. Pass map_location="cpu" to torch.load, or restore in place '
    "with vramp.load_into(path, model=..., optimizer=...)."
)
_BYPASSES_THE_DISPATCHER = re.compile(r"_(nccl_(all_|broadcast|reduce)|broadcast|cuda_jiterator)")
_STORAGE_METHODS = {
    "_byteswap",
    "_set_from_file",
    "_share_cuda_",
    "_swap_data_ptr_",
    "_write_file",
    "resize_",
}
_CHOOSES_KERNELS = re.compile(
    r"_set_(blas|cublas|cudnn|deterministic|float32|fp32|sdp_use_fa3|sm_carveout)|_cuda_tunableop_enable"
    r"|_set_default_(dtype|tensor_type)"
)
_is_paging = False


@functools.cache
def advise_on_load() -> None:
    """Say how to avoid the second copy, when `torch.load` runs out of memory."""
    import torch

    # `torch.load` looks this up for each storage, however the program imported `load` itself.
    restore: Callable[..., Any] = torch.serialization.default_restore_location

    @functools.wraps(restore)
    def restore_or_advise(*arguments: Any, **options: Any) -> Any:
        try:
            return restore(*arguments, **options)
        except torch.OutOfMemoryError as error:
            # Batch-size finders match the type, a single argument and the opening sentences.
            error.args = (f"{error}\n{_LOAD_ADVICE}",)
            raise

    torch.serialization.default_restore_location = restore_or_advise


def end_steps_at_batches() -> None:
    """In a recording, asking for a batch ends a step. DataLoader has no hook for that."""
    from torch.utils.data.dataloader import _BaseDataLoaderIter as Batches

    next_batch = Batches.__next__

    @functools.wraps(next_batch)
    def after_step(batches: Any) -> Any:
        if batches._num_yielded:
            _native.end_step("loader")
        return next_batch(batches)

    Batches.__next__ = after_step  # type: ignore[method-assign, assignment]


def count_the_quota() -> None:
    """Count a reservation as free memory, and let go of room before a context is opened."""
    import torch

    ask_driver, open_context = torch.cuda.memory.mem_get_info, torch._C._cuda_setDevice

    def set_device(device: int) -> None:
        torch.cuda.init()
        _native.quota_status(device)
        open_context(device)

    @functools.wraps(ask_driver)
    def mem_get_info(device: Any = None) -> tuple[int, int]:
        torch.cuda.init()
        gpu = torch.cuda._utils._get_device_index(device, optional=True)
        idle, room = _native.quota_status(gpu) or (0, sys.maxsize)
        free, total = ask_driver(device)
        return idle + min(free, room), total

    torch.cuda.mem_get_info = torch.cuda.memory.mem_get_info = mem_get_info
    torch._C._cuda_setDevice = set_device


def show_addresses_to_the_pager(hook_new_operators: Callable[[], None]) -> None:
    """Cover each way in which a program reaches a tensor's memory without the dispatcher."""
    global _is_paging
    if _is_paging:
        return
    _is_paging = True
    import torch

    from vramp import _paging

    # An address that Python has read may be kept.
    for owner in (torch.Tensor, torch.UntypedStorage):
        for name in {"data_ptr", "const_data_ptr"} & set(dir(owner)):
            setattr(owner, name, _paging.exposing(getattr(owner, name)))

    # A slice of a storage points into it.
    storage: Any = torch.UntypedStorage
    storage.__getitem__ = _paging.as_operator(storage.__getitem__)

    # A DLPack capsule keeps an address. Consumers of the table of C functions fall back to those.
    for name in {"_to_dlpack", "_to_dlpack_versioned"} & set(dir(torch._C)):
        setattr(torch._C, name, _paging.as_operator(getattr(torch._C, name)))
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = torch._C._to_dlpack  # type: ignore[attr-defined]
    for name in {"__dlpack_c_exchange_api__", "__c_dlpack_exchange_api__"} & set(
        vars(torch.Tensor)
    ):
        delattr(torch.Tensor, name)

    # These of torch's own functions reach memory directly.
    for name in filter(_BYPASSES_THE_DISPATCHER.match, dir(torch._C)):
        setattr(torch._C, name, _paging.as_operator(getattr(torch._C, name)))
    for name in _STORAGE_METHODS & set(dir(torch.UntypedStorage)):
        method = getattr(torch.UntypedStorage, name)
        setattr(torch.UntypedStorage, name, _paging.as_operator(method, keeps=False))

    # So do the kernels that TorchScript fuses, and nothing tells which tensors they take.
    for script in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        script.__call__ = _paging.after_restoring(script.__call__, for_good=True)  # type: ignore[method-assign]

    # A tensor must be recomputed under the settings that it was made under.
    for name in filter(_CHOOSES_KERNELS.match, dir(torch._C)):
        setattr(torch._C, name, _paging.after_restoring(getattr(torch._C, name), for_good=False))
    flag = torch.backends.ContextProp
    flag.__set__ = _paging.after_restoring(flag.__set__, for_good=False)  # type: ignore[method-assign]

    # An extension can take a const pointer, which nothing else would notice.
    def after_extension(module: ModuleType) -> None:
        hook_new_operators()
        _paging.distrust(module)

    _imports.after_each_extension(after_extension)
    load_library: Callable[..., None] = type(torch.ops).load_library

    @functools.wraps(load_library)
    def load_and_hook(*arguments: Any, **options: Any) -> None:
        load_library(*arguments, **options)
        hook_new_operators()

    type(torch.ops).load_library = load_and_hook  # type: ignore[method-assign]

    # A kernel for autograd's key, or for any key, runs before the hook would.
    for name in ("_jit_get_operation", "_get_operation_overload"):
        setattr(torch._C, name, _paging.distrusting(getattr(torch._C, name)))

    # Triton's kernels are operators too. Inductor names the arguments that its own only read.
    def launch_users_kernels(jit: ModuleType) -> None:
        jit.JITFunction.run = _paging.launching(jit.JITFunction.run, lambda _: [])

    def launch_inductors_kernels(heuristics: ModuleType) -> None:
        @_paging.untraced
        def reads(kernel: Any) -> list[int]:
            if "_vramp_reads" not in vars(kernel):
                is_users = getattr(kernel, "custom_kernel", True)
                names = [] if is_users else kernel.triton_meta.get("signature", ())
                kernel._vramp_reads = [
                    i for i, n in enumerate(names) if str(n).startswith("in_ptr")
                ]
            return list(kernel._vramp_reads)

        tuner = heuristics.CachingAutotuner
        tuner.run = _paging.launching(tuner.run, reads)

    _imports.after_import("triton.runtime.jit", launch_users_kernels)
    _imports.after_import("torch._inductor.runtime.triton_heuristics", launch_inductors_kernels)

    # An optimizer makes several passes over its state. In parts, that crosses the link only once.
    optimizers = sys.modules["torch.optim.optimizer"]
    group = optimizers._group_tensors_by_device_and_dtype

    @functools.wraps(group)
    def group_in_parts(*arguments: Any, **options: Any) -> Any:
        return _paging.Parts(group(*arguments, **options))

    optimizers._group_tensors_by_device_and_dtype = group_in_parts  # type: ignore[attr-defined]
