"""`--spill`, from inside the job: when saved tensors are watched, and where the safe points are."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from vramp import _native, _saved

# A thread whose innermost frame is one of these is in no call that could use the GPU.
_WAITS = {
    "threading": {"wait", "join", "_wait_for_tstate_lock"},
    "queue": {"get"},
    "selectors": {"select"},
    "socket": {"accept", "readinto"},
    "ssl": {"read"},
    "subprocess": {"_try_wait"},
    "multiprocessing.connection": {"_recv", "_send"},
    "multiprocessing.popen_fork": {"poll"},
    "concurrent.futures.thread": {"_worker"},
    "torch._inductor.compile_worker.subproc_pool": {"_recv_msg"},
    "torch._inductor.compile_worker.timer": {"check"},
    "ipykernel.heartbeat": {"run"},
    "ipykernel.parentpoller": {"run"},
    "ipykernel.iostream": {"_watch_pipe_fd"},
}
_WAITING = {(module, function) for module, functions in _WAITS.items() for function in functions}
# The user hears of it once this many safe points in a row were not safe.
_PATIENCE = 20
_missed = 0


@functools.cache
def start() -> None:
    _saved.install()
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    @functools.wraps(run_backward)
    @_saved.untraced
    def backward(*arguments: Any, **options: Any) -> Any:
        result = run_backward(*arguments, **options)
        # A checkpoint's backward pass runs inside the real one.
        if torch._C._current_graph_task_id() == -1:
            _end_pass()
        return result

    torch.autograd._engine_run_backward = backward  # type: ignore[attr-defined]
    register_optimizer_step_post_hook(_after_optimizer)
    _saved.watch(True)


@_saved.untraced
def _end_pass() -> None:
    _saved.watch(_native.end_pass())


@_saved.untraced
def _after_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and _native.has_stranded():
        weights = (tensor for group in optimizer.param_groups for tensor in group["params"])
        states = (state for state in optimizer.state.values() if isinstance(state, dict))
        safe_point(weights, *(state.values() for state in states))


@_saved.untraced
def safe_point(*hot: Iterable[object]) -> None:
    """Move long-lived blocks from the host to the card, starting with the tensors in `hot`."""
    global _missed
    if not _native.has_stranded():
        return
    tensors = [item for items in hot for item in items if isinstance(item, torch.Tensor)]
    # A DTensor's memory is its shard's.
    tensors = [vars(tensor).get("_local_tensor", tensor) for tensor in tensors]
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if distributed and "nccl" not in torch.distributed.get_backend():
        obstacle: str | None = "the process group's own threads"
    else:
        busy = _native.rescue([tensor._cdata for tensor in tensors], _WAITING)
        obstacle = busy and f"a thread in {busy}"
    _missed = _missed + 1 if obstacle else 0
    if _missed == _PATIENCE:
        _native.print_once(f"some tensors stay on the host, since {obstacle} may be using them")
