"""Deciding whether vramp can serve this process, and putting it in PyTorch's place if so."""

import atexit
import ctypes
import os
import re
import sys
from pathlib import Path

from vramp import _checkpoint_advice, _native, _shim

# These settings make PyTorch, or NCCL, depend on each block having a `cudaMalloc` of its own.
_CONFLICTING_SETTINGS = (
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
    "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
)
# Their all-reduce between GPUs calls `cudaIpcGetMemHandle` on ordinary tensors.
_LEGACY_IPC_USERS = ("vllm", "sglang")
_TENSOR_PARALLEL = re.compile(
    r"(?:^| )(?:-tp|--tp(?:-size)?|--tensor[-_]parallel[-_]size)[ =](\d+)"
)

_installed = False
# The process that called `vramp.install()`. Its helpers may never use a GPU, and that is no news.
_asking_process: int | None = None


def activate(*, required: bool) -> bool:
    """Install vramp, or say why not. Raises if it is too late, or fails when `required`."""
    global _asking_process
    import torch

    if not _installed and torch.cuda.is_initialized():
        raise RuntimeError(
            "vramp.install() came too late: CUDA has already started on PyTorch's own allocator. "
            "Call it before the first use of the GPU; in a notebook, restart the kernel first."
        )
    if activate_or_decline(required=required):
        _asking_process = os.getpid()
    return _installed


def activate_or_decline(*, required: bool) -> bool:
    """Install vramp, or say why not. An error aborts `import torch`, so only `required` raises."""
    global _installed
    if not _installed:
        try:
            check_torch()
            if missing := _native.missing_driver():
                raise _shim.UnavailableError(missing)
            load(_shim.build(installed_torch()))
            _hook_into_torch()
            _installed = True
        except Exception as error:
            is_expected = isinstance(error, _shim.UnavailableError)
            cause = (
                error
                if is_expected
                else f"setting vramp up failed with {error!r} (please report this)"
            )
            if required:
                raise RuntimeError(
                    f"vramp can't reserve or limit memory, because {cause}"
                ) from None
            _native.decline(str(cause))
    return _installed


def installed_torch() -> _shim.Torch:
    import torch

    return _shim.Torch(Path(torch.__file__).parent, str(torch.__version__))


def load(shim: Path) -> None:
    """Load a compiled shim, and make it PyTorch's allocator. This does not start CUDA."""
    # The shim links to the runtime's C interface, which Python loaded privately.
    ctypes.CDLL(_native.__file__, os.RTLD_GLOBAL | os.RTLD_NOLOAD)
    try:
        install = ctypes.CDLL(str(shim)).vramp_install
    except OSError as error:
        raise _shim.UnavailableError(
            f"its shim does not load: {error} (delete that file, and set CXX to a compiler whose "
            "C++ library this Python uses)"
        ) from error
    install.restype = ctypes.c_char_p
    if failure := install():
        raise _shim.UnavailableError(failure.decode(errors="replace").partition("\n")[0])


def _hook_into_torch() -> None:
    import torch

    _native.note_installed()
    _checkpoint_advice.install()
    torch.cuda._lazy_call(_step_aside_for_legacy_ipc)
    atexit.register(_at_exit)


def _at_exit() -> None:
    try:
        if _is_out_of_memory(getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
            from vramp import _report

            # The traceback still holds the failed step's frames, and so its tensors.
            _report.print_post_mortem()
    finally:
        _native.report_at_exit(_asking_process == os.getpid())


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that frameworks have wrapped in it, is the allocator's."""
    seen = set()
    while error is not None and id(error) not in seen:
        if type(error).__name__ == "OutOfMemoryError":
            return True
        seen.add(id(error))
        error = error.__cause__ or getattr(error, "inner_exception", None)
    return False


def check_torch() -> None:
    """Raise if this torch, or its settings, rule vramp out."""
    import torch

    if torch.version.hip:
        raise _shim.UnavailableError("this torch is built for ROCm (vramp needs a CUDA build)")
    if not torch.version.cuda:
        raise _shim.UnavailableError("this torch is built without CUDA (install a CUDA build)")
    if installed_torch().release < 208:
        raise _shim.UnavailableError(f"torch {torch.__version__} is too old (install 2.8 or later)")
    for name in _CONFLICTING_SETTINGS:
        if os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true"):
            raise _shim.UnavailableError(f"{name} needs plain cudaMalloc memory (unset it)")


def _step_aside_for_legacy_ipc() -> None:
    """Run when CUDA starts: by then the program has imported its libraries, and not allocated."""
    import torch

    sizes = [int(size) for size in _TENSOR_PARALLEL.findall(" ".join(sys.argv))]
    for library in _LEGACY_IPC_USERS:
        if library in sys.modules and (sizes[-1] if sizes else torch.cuda.device_count()) > 1:
            _native.step_aside(
                f"{library} on several GPUs needs plain cudaMalloc memory (vramp serves it on one)"
            )
