"""Lets PyTorch find vramp in an environment that does not have it installed.

`vramp run` puts this folder on `PYTHONPATH`. The folder that holds the package would not do: it
has all the other packages of vramp's environment too.
"""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

OLDEST_PYTHON = (3, 10)


def load() -> ModuleType:
    source = Path(__file__).parent.parent / "__init__.py"
    spec = importlib.util.spec_from_file_location("vramp", source)
    if not (spec and spec.loader):
        raise ImportError(f"{source} is not a module")
    package = sys.modules["vramp"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def autoload() -> None:
    if sys.version_info >= OLDEST_PYTHON and not any(
        importlib.metadata.distributions(name="vramp")
    ):
        (sys.modules.get("vramp") or load())._autoload()


# As a script this is the `vramp` command, which then imports nothing from the working folder.
if __name__ == "__main__":
    load()
    importlib.import_module("vramp.__main__").main()
