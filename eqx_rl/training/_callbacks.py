"""What `train` calls at each record."""

import abc
import math
import time
from collections.abc import Callable
from typing import TypeAlias, final

import equinox as eqx
import jax
import numpy as np

from ..backend._processes import to_host
from ..core._env import HasSpaces
from ..runs._run import AbstractRun
from ..support._tree import describe
from ..support._types import Tree
from ._history import History

Callback: TypeAlias = Callable[[Tree, History], object]

_LOGGING_SECONDS = 1.0


class AbstractLogger(abc.ABC):
    """A callback that reads only the history, and that may be shown the same one twice."""

    @abc.abstractmethod
    def __call__(self, run: AbstractRun | None, history: History) -> None:
        """Writes the records that it has not yet written."""


@final
class LoggingPace:
    """Lets records that come in quick succession be written together, about once a second."""

    def __init__(self):
        self._recorded_at = self._logged_at = -math.inf

    def is_due(self) -> bool:
        """Called at each record: whether to log now, since the next record may be far off."""
        now = time.monotonic()
        next_at = now + (now - self._recorded_at)
        self._recorded_at = now
        if next_at - self._logged_at < _LOGGING_SECONDS:
            return False
        self._logged_at = now
        return True


def call_each(
    callbacks: list[Callback], run: AbstractRun | None, history: History
) -> tuple[Tree, bool]:
    """Returns the run, as any of them has changed it for the next, and whether any asks to stop."""
    answers = []
    for callback in callbacks:
        answers.append(answer := callback(run, history))
        if isinstance(answer, AbstractRun):
            run = answer
        _refuse_parts(answer)
    return run, any(list(map(_asks_to_stop, answers)))


def _refuse_parts(answer: Tree) -> None:
    """Whoever returns an agent, an environment or `(run, True)` means it to have an effect."""
    if isinstance(answer, AbstractRun):
        return
    for node in jax.tree.leaves(answer, is_leaf=lambda x: isinstance(x, eqx.Module)):
        if isinstance(node, eqx.Module | HasSpaces):
            raise TypeError(
                f"A callback returned {describe(answer)}, which cannot be applied. Return `True` "
                "to stop, `None` to go on, or the whole run with your change, as in "
                "`eqx.tree_at(lambda run: run.agent, run, agent)`. To do both, use two callbacks."
            )


def _asks_to_stop(answer: Tree) -> bool:
    """Whether a callback returned one true boolean. Other values, such as a count, are ignored."""
    if isinstance(answer, list | tuple):
        if not answer or not all(isinstance(x, bool | np.bool_) for x in answer):
            return False
    elif not isinstance(answer, bool) and not (eqx.is_array(answer) and answer.dtype == bool):
        return False
    if eqx.is_array(answer):
        flags = to_host(answer)
    else:
        flags = np.asarray(answer)
    if flags.size != 1:
        raise ValueError(
            f"A callback returned booleans of shape {flags.shape}, but all members stop together: "
            "return one, such as their `.all()` or `.any()`."
        )
    return bool(flags.item())
