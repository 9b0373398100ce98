"""The large arrays of a buffer, which `train` assembles for a callback only if it reads them."""

import functools
from collections.abc import Callable
from typing import Any, final

import equinox as eqx

from ..support._types import Tree


@final
class Deferred:
    """A lazy field of an `AbstractStorage`, whose value is `make(source)`."""

    def __init__(self, make: Callable[[Tree], Tree], source: Tree):
        self.get = functools.partial(make, source)

    def __reduce__(self) -> tuple[object, ...]:
        return _same, (self.get(),)


def _same(value: Tree) -> Tree:
    return value


class AbstractStorage(eqx.Module):
    """A module whose `Deferred` fields are computed when one is read, or when it is flattened."""

    def __getattribute__(self, name: str, /) -> Any:
        fields = object.__getattribute__(self, "__dict__")
        if name == "__dict__" or isinstance(fields.get(name), Deferred):
            fields.update({k: x.get() for k, x in fields.items() if isinstance(x, Deferred)})
        return eqx.Module.__getattribute__(self, name)


def is_storage(node: object) -> bool:
    return isinstance(node, AbstractStorage)
