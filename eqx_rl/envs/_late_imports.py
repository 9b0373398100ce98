"""Importing a library without the plotting libraries that it imports at once."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any, final


@final
class _Placeholder(types.ModuleType):
    """Stands in for a module, which it imports when one of its attributes is first read."""

    def __getattr__(self, name: str) -> Any:
        _remove_placeholders()
        return getattr(importlib.import_module(self.__name__), name)


def _remove_placeholders() -> None:
    for name, module in list(sys.modules.items()):
        if type(module) is _Placeholder:
            del sys.modules[name]


@contextlib.contextmanager
def postponing(*names: str) -> Iterator[None]:
    """Inside, an `import` of one of these modules gives a placeholder. Later ones are as usual."""
    placeholders = {name: _Placeholder(name) for name in names if name not in sys.modules}
    for name, placeholder in placeholders.items():
        package, _, own_name = name.rpartition(".")
        if package in placeholders:  # Importing a submodule reads these attributes of its package.
            vars(placeholders[package]).update({"__path__": [], own_name: placeholder})
    sys.modules.update(placeholders)
    try:
        yield
    finally:
        _remove_placeholders()
