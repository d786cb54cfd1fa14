"""The `vramp` command."""

import os
import signal
import sys

from vramp import _native


def main() -> None:
    # Undo Python's own dispositions: it could not act on Ctrl-C inside native code, and a command
    # would inherit the signal that it ignores.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform == "linux":
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # For a job in another environment than vramp's, as with pipx.
    hook = os.path.join(os.path.dirname(__file__), "_hook")
    paths = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    if hook not in paths:
        os.environ["PYTHONPATH"] = os.pathsep.join([*paths, hook])
    sys.exit(_native.main(sys.argv))


if __name__ == "__main__":
    main()
