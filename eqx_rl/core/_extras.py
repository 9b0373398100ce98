"""Importing optional dependencies."""

import importlib
from typing import Any


def import_extra(module: str, extra: str, user: str) -> Any:
    """`module`, or an error that names the `extra` which `user` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{user} needs the extra `{extra}`: `pip install ".[{extra}]"` in a clone of eqx_rl.'
        ) from error
