"""Benchmarks' processes that start together, since imports are slow, and take turns on the GPU."""

import atexit
import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

_ALLOCATOR_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "VRAMP_")


def environment(settings: dict[str, str]) -> dict[str, str]:
    """The caller's, with only these settings for the allocator."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name == "VRAMP_CACHE_DIR" or not name.startswith(_ALLOCATOR_SETTINGS)
    }
    return kept | settings


class Worker:
    """A script that calls `serve`."""

    def __init__(self, arguments: list[str], settings: dict[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, *arguments],
            env=environment(settings),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def wait_until_ready(self) -> None:
        if not (self._process.stdout and self._process.stdout.readline()):
            sys.exit("a worker could not start")

    def ask(self, **request: Any) -> dict[str, Any]:
        assert self._process.stdout
        if self._process.poll() is None:
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return dict(json.loads(self._process.stdout.readline() or '{"error": "it crashed"}'))

    def close(self) -> None:
        self._process.communicate()


def serve(answer: Callable[..., dict[str, Any]]) -> None:
    """Call when the imports are done. Answers each request, and ends the process after the last."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the libraries print must stay out of the answers.
    print(file=answers, flush=True)
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), file=answers, flush=True)
    atexit._run_exitfuncs()  # vramp prints its figures there.
    os._exit(0)  # Tearing down the interpreter would only keep the next run waiting.
