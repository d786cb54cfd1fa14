"""Running code when a library has been imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


class _Watcher(MetaPathFinder):
    def __init__(self, name: str, action: Action) -> None:
        self._name, self._action = name, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Watcher))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                load(module)
                # Some loaders serve many modules.
                if module.__name__ == name:
                    self._action(module)

            spec.loader.exec_module = load_and_act  # type: ignore[method-assign]
        return spec


def after_import(name: str, action: Action) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


def after_each_extension(action: Action) -> None:
    """Act on every extension module, present and future."""
    load = ExtensionFileLoader.exec_module

    def load_and_act(loader: Any, module: ModuleType) -> None:
        load(loader, module)
        action(module)

    ExtensionFileLoader.exec_module = load_and_act  # type: ignore[method-assign, assignment]
    for module in list(sys.modules.values()):
        # Some modules import others when they are asked for an attribute.
        if type(module) is ModuleType and isinstance(module.__loader__, ExtensionFileLoader):
            action(module)
