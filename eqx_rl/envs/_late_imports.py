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
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def postponing(*names: str) -> Iterator[None]:
    """Inside, an `import` of one of these modules gives a placeholder. Later ones are as usual."""
    placeholders = {name: _Placeholder(name) for name in names if name not in sys.modules}
    sys.modules.update(placeholders)
    try:
        yield
    finally:
        for name, placeholder in placeholders.items():
            if sys.modules.get(name) is placeholder:
                del sys.modules[name]
