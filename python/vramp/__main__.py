"""The `vramp` command."""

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
    sys.exit(_native.main(sys.argv))


if __name__ == "__main__":
    main()
