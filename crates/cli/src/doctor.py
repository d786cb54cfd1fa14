"""Finds vramp from any Python, for `vramp doctor`. It must parse under the oldest ones too."""

import sys

# `python -c` looks for modules in the working folder first, and anyone may have put files there.
sys.path[:] = filter(None, sys.path)

import importlib.util  # noqa: E402

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit("vramp: " + sys.executable + " is too old (vramp needs Python 3.10 or later)")
if importlib.util.find_spec("vramp") is None:
    if importlib.util.find_spec("vramp_hook") is None:
        sys.exit("vramp: " + sys.executable + " does not have vramp (install it there with pip)")
    importlib.import_module("vramp_hook").load()
sys.exit(importlib.import_module("vramp._doctor").main("--no-gpu" not in sys.argv))
