"""What `train` calls at each record."""

import abc
from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import numpy as np

from ..core._processes import to_host
from ._history import History

Callback: TypeAlias = Callable[[Any, History], Any]


class AbstractLogger(abc.ABC):
    """A callback that reads only the history, and that may be shown the same one twice."""

    @abc.abstractmethod
    def __call__(self, run: Any, history: History) -> None:
        """Writes the records that it has not yet written."""


def asks_to_stop(answer: Any) -> bool:
    """Whether a callback returned one true boolean. Other values, such as a count, say nothing."""
    if isinstance(answer, list | tuple):
        if not answer or not all(isinstance(x, bool | np.bool_) for x in answer):
            return False
    elif not isinstance(answer, bool) and not (eqx.is_array(answer) and answer.dtype == bool):
        return False
    flags = to_host(answer) if eqx.is_array(answer) else np.asarray(answer)
    if flags.size != 1:
        raise ValueError(
            f"A callback returned booleans of shape {flags.shape}, but all members stop together: "
            "return one, such as their `.all()` or `.any()`."
        )
    return bool(flags.item())
