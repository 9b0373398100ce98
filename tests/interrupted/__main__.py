"""Writes the folders that are missing. It changes none that exists."""

import contextlib
import itertools
import signal
from unittest import mock

import eqx_rl as rl
from eqx_rl.experiments import _compare, _members

from . import FOLDER, comparison, search


def interrupt(script, module, scoring, call):
    """Presses Ctrl-C at that `call` of `scoring`, when the second population is halfway."""
    score, calls = getattr(module, scoring), itertools.count(1)

    def scored(*args, **kwargs):
        if next(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return score(*args, **kwargs)

    with mock.patch.object(module, scoring, scored), contextlib.suppress(KeyboardInterrupt):
        script(FOLDER / script.__name__)
    print("Wrote", script.__name__)


rl.use_cpu_cores(2)
if not (FOLDER / "search").exists():
    interrupt(search, _members, "mean_scores", 3)
if not (FOLDER / "comparison").exists():
    interrupt(comparison, _compare, "usual_scores", 5)
