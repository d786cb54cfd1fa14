"""`vramp doctor`: the steps by which vramp starts in a job, one at a time."""

import os
import shlex
import sys
from collections.abc import Callable

from vramp import _activation, _compatibility, _native, _shim

_TRIAL_BYTES = 8 << 20


def main(with_gpu: bool) -> int:
    has_torch = _check("torch", _torch)
    has_shim = has_torch and _check("compiler", _compiler) and _check("shim", _built_shim)
    if not with_gpu:
        return int(not has_shim)
    has_gpus = _check("driver", _native.describe_driver) and _check("GPUs", _gpus)
    return int(not (has_shim and has_gpus and _check("allocation", _allocation)))


def _check(name: str, step: Callable[[], str]) -> bool:
    try:
        passed, outcome = True, step()
    except (_shim.UnavailableError, RuntimeError, ValueError) as error:
        passed, outcome = False, str(error)
    _native.print_check(passed, name, outcome)
    return passed


def _torch() -> str:
    try:
        import torch
    except (ImportError, OSError) as error:
        raise _shim.UnavailableError(
            f"{sys.executable} can't import torch: {error} (install it, or choose your job's "
            "interpreter with --python)"
        ) from error
    _compatibility.check_torch(_activation.installed_torch())
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        raise _shim.UnavailableError(
            "TORCH_DEVICE_BACKEND_AUTOLOAD keeps it from loading vramp (unset that, or call "
            "vramp.install())"
        )
    return f"{torch.__version__}, in {sys.executable}"


def _compiler() -> str:
    if _shim.path(_activation.installed_torch()).exists():
        return "not needed, since the shim is built"
    return shlex.join(_shim.compiler())


def _built_shim() -> str:
    shim = _shim.build(_activation.installed_torch())
    _activation.load(shim)
    return str(shim)


def _gpus() -> str:
    return "; ".join(_native.describe_gpus())


def _allocation() -> str:
    import torch

    _native.configure({})
    _compatibility.check_environment()
    values = (torch.arange(_TRIAL_BYTES) % 251).to(torch.uint8)
    try:
        returned = values.cuda().cpu()
    except RuntimeError as error:
        raise _shim.UnavailableError(
            f"{str(error).splitlines()[0]} (see `vramp status`, and try the same without vramp)"
        ) from error
    if not _native.ledgers():
        raise _shim.UnavailableError("PyTorch's own allocator served it (see the line above)")
    if not torch.equal(returned, values):
        raise _shim.UnavailableError("it read back wrong (do not use vramp here, and report this)")
    return f"{_native.format_size(_TRIAL_BYTES)} went to the GPU and back"
