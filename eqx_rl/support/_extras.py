"""Importing optional dependencies, and calling other libraries."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import jax


def import_extra(module: str, extra: str, user: str) -> Any:
    """The optional `module`, or an error that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{user} needs the extra `{extra}`: `pip install ".[{extra}]"` in a clone of eqx_rl.'
        ) from error


@contextlib.contextmanager
def lenient() -> Iterator[None]:
    """Allows implicit promotion, which other libraries rely on and the caller may have disabled."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
