"""The programs and machines that vramp leaves to PyTorch's own allocator."""

import os
import platform
import re
import sys
from collections.abc import Callable
from typing import NamedTuple

from vramp import _native, _shim


class _Rule(NamedTuple):
    applies: Callable[[], bool]
    # It completes a sentence after "because".
    cause: str
    # Whether it can be judged only once the program has imported its libraries and chosen its GPUs.
    waits_for_cuda: bool = False


def _variable(name: str) -> _Rule:
    return _Rule(
        lambda: os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true"),
        f"{name} needs plain cudaMalloc memory (unset it)",
    )


def _library(module: str, applies: Callable[[], bool], use: str) -> _Rule:
    return _Rule(
        lambda: module in sys.modules and applies(),
        f"{use} needs plain cudaMalloc memory",
        waits_for_cuda=True,
    )


def _option(pattern: str) -> str | None:
    """The last value of a command-line option, in whose name `_` may stand for `-`."""
    last = None
    for word, following in zip(sys.argv, [*sys.argv[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if re.fullmatch(pattern, name.replace("_", "-")):
            last = value if equals else following
    return last


def _uses_several_gpus() -> bool:
    import torch

    size = _option("-tp|--tp|--tp-size|--tensor-parallel-size") or ""
    return (int(size) if size.isdecimal() else torch.cuda.device_count()) > 1


_RULES = (
    # These make PyTorch, or NCCL, depend on each block having a `cudaMalloc` of its own.
    _variable("PYTORCH_NO_CUDA_MEMORY_CACHING"),
    _variable("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"),
    _variable("NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"),
    # torch_memory_saver and comfy_aimdo hook `cudaMalloc`, and would not see vramp's pages.
    _variable("TMS_INIT_ENABLE"),
    _library(
        "comfy_aimdo.control",
        # ComfyUI imports it even when it is turned off, and then leaves `lib` as None.
        lambda: getattr(sys.modules["comfy_aimdo.control"], "lib", True) is not None,
        "ComfyUI's dynamic VRAM",
    ),
    # Their all-reduce between GPUs calls `cudaIpcGetMemHandle` on ordinary tensors.
    _library("vllm", _uses_several_gpus, "vllm on several GPUs"),
    _library("sglang", _uses_several_gpus, "sglang on several GPUs"),
    # They register the KV cache for RDMA.
    _library(
        "vllm",
        lambda: _option(r"--kv-transfer-config(\..+)?") is not None,
        "vllm with --kv-transfer-config",
    ),
    _library(
        "sglang",
        lambda: _option("--disaggregation-mode") not in (None, "null"),
        "sglang with --disaggregation-mode",
    ),
    # Mapping memory is reported to fail there in cases where `cudaMalloc` works.
    _Rule(
        lambda: "microsoft" in platform.release().lower(),
        "vramp has not been tested under WSL (set VRAMP_FORCE=1 to try it)",
    ),
)


def _obstacle(*, cuda_is_starting: bool) -> str | None:
    if _native.settings().force:
        return None
    rules = (rule for rule in _RULES if cuda_is_starting or not rule.waits_for_cuda)
    return next((rule.cause for rule in rules if rule.applies()), None)


def check_torch(installed: _shim.Torch) -> None:
    """Raise if vramp can't work with this build of torch."""
    import torch

    if torch.version.hip:
        raise _shim.UnavailableError("this torch is built for ROCm (vramp needs a CUDA build)")
    if not torch.version.cuda:
        raise _shim.UnavailableError("this torch is built without CUDA (install a CUDA build)")
    if installed.release < 208:
        raise _shim.UnavailableError(f"torch {installed.version} is too old (install 2.8 or later)")


def check_environment() -> None:
    """Raise if the machine, or a variable, rules vramp out."""
    if cause := _obstacle(cuda_is_starting=False):
        raise _shim.UnavailableError(cause)


def adapt_libraries() -> None:
    """Call this once vramp is installed, and before CUDA starts."""
    import torch

    # In a CUDA graph, NCCL would register a tensor as one mapping, and vramp's span many.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    torch.cuda._lazy_call(_step_aside_if_needed)


def _step_aside_if_needed() -> None:
    if cause := _obstacle(cuda_is_starting=True):
        _native.step_aside(cause)
