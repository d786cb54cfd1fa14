"""Deciding whether vramp can serve this process, and putting it in PyTorch's place if so."""

import atexit
import ctypes
import os
import sys
from pathlib import Path
from typing import Any

from vramp import _compatibility, _native, _patches, _recording, _shim

_installed = False
# The process that called `vramp.install()`. Its helpers may never use a GPU, and that is no news.
_asking_process: int | None = None


def install(quota: dict[str, Any], others: dict[str, Any]) -> bool:
    """`vramp.install`. Both arguments map its options to their values, which may be None."""
    global _asking_process
    import torch

    if not _installed and torch.cuda.is_initialized():
        raise RuntimeError(
            "vramp.install() came too late: CUDA has already started on PyTorch's own allocator. "
            "Call it before the first use of the GPU; in a notebook, restart the kernel first."
        )
    given: dict[str, Any] = quota | others | {"enable": 1}
    options = {
        name: os.fsdecode(value) if name == "record" else str(value)
        for name, value in given.items()
        if value is not None
    }
    settings = _native.configure(options)
    if _activate(required=settings.has_quota):
        _asking_process = os.getpid()
        if settings.has_quota:
            from vramp import _quota

            _quota.request({name: options[name] for name in quota if name in options})
        _start_features(settings)
    os.environ.update(_native.settings().variables)
    return _installed


def autoload() -> None:
    """Install vramp if the variables ask for it."""
    settings = _native.configure({})
    if settings.is_contradictory:
        _native.print_once("VRAMP_ENABLE turns vramp off, so its other variables have no effect")
    if not settings.autoloads:
        return
    if _activate(required=settings.has_quota):
        if settings.has_quota:
            from vramp import _quota

            _quota.attach()
        try:
            _start_features(settings)
        except OSError as error:
            folder = str(settings.record)
            _native.print_once(f"can't record in {folder!r}: {error}. The job goes on.")
    os.environ.update(_native.settings().variables)


def _start_features(settings: "_native.Settings") -> None:
    if settings.spills:
        _start_paging()
    if settings.record:
        _recording.start(settings.record)


def _start_paging() -> None:
    try:
        shim = load(_shim.build(installed_torch(), "paging"))
    except _shim.UnavailableError as cause:
        _native.print_once(f"can't spill, because {cause}")
    else:
        _patches.show_addresses_to_the_pager(shim.vramp_hook_new_operators)


def _activate(*, required: bool) -> bool:
    """Install vramp, or say why not. An error aborts `import torch`, so only `required` raises."""
    global _installed
    if not _installed:
        try:
            _compatibility.check_torch(installed_torch())
            _compatibility.check_environment()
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
    _native.note_declined(not _installed)
    return _installed


def installed_torch() -> _shim.Torch:
    import torch

    return _shim.Torch(Path(torch.__file__).parent, str(torch.__version__))


def load(shim: Path) -> ctypes.CDLL:
    """Load a part of the shim, and put it in place. This does not start CUDA."""
    # The shim links to the runtime's C interface, which Python loaded privately.
    ctypes.CDLL(_native.__file__, os.RTLD_GLOBAL | os.RTLD_NOLOAD)
    try:
        library = ctypes.CDLL(str(shim))
    except OSError as error:
        raise _shim.UnavailableError(
            f"its shim does not load: {error} (delete that file, and set CXX to a compiler whose "
            "C++ library this Python uses)"
        ) from error
    library.vramp_install.restype = ctypes.c_char_p
    if failure := library.vramp_install():
        raise _shim.UnavailableError(failure.decode(errors="replace").partition("\n")[0])
    return library


def _hook_into_torch() -> None:
    _native.note_installed()
    _patches.advise_on_load()
    _compatibility.adapt_libraries()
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
