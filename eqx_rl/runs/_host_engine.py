"""Advancing a run whose environment lives on the host."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..core._data import Transition
from ..core._divergence import count_infinities
from ..core._processes import to_host
from ..core._tree import copy, replace
from ..core._types import Tree
from ._donation import Loan
from ._engine import AbstractEngine, check_copy_fits
from ._gymnasium_run import GymnasiumRun
from ._host_collector import Episodes, Spaces, act_in_all
from ._packed import Packed
from ._run import Report
from ._totals import Totals, add_report


@jax.jit
def _act(packed: Packed, *args: Any) -> Tree:
    run = packed.unpack()
    policy, key = run._behaviour(run.env)
    return act_in_all(policy, run.env, key, True, *args)


@jax.jit(donate_argnums=0)
def _absorb(packed: Packed, totals: Array, transitions: Transition) -> tuple[Packed, Array]:
    run, report = packed.unpack()._absorb(transitions, True)
    return Packed.of(run), add_report(totals, report)


@jax.jit
def _report_on(packed: Packed, transitions: Transition) -> Report:
    return packed.unpack()._absorb(transitions, True)[1]


@jax.jit(donate_argnums=0)
def _restart(packed: Packed) -> Packed:
    run = packed.unpack()
    zeros = {name: jnp.zeros_like(run._returns) for name in ("_returns", "_returns_error")}
    return Packed.of(replace(run, buffer=run.buffer._end_episodes(), **zeros))


@final
class HostEngine(AbstractEngine):
    """The engine of a `GymnasiumRun`: a compiled call to act, and one to store and learn."""

    def __init__(self, run: GymnasiumRun, *, donate: bool, consume: bool):
        if run.population_shape:
            raise ValueError(
                "There are no populations of a `GymnasiumRun`, since its environment cannot be "
                "vmapped. Train one run for each member."
            )
        self._env, self._donate, self._must_copy = run.env, donate, not consume
        self._loan = Loan()
        if not consume:
            check_copy_fits(run)
        spaces = copy(Spaces(run.env.observation_space, run.env.action_space))
        self._run = Packed.of(replace(run, env=spaces))
        rows = run.update_period, run.env.num_envs
        example = run.buffer._ring.example
        self._rows = jax.tree.map(lambda x: np.zeros(rows + x.shape, x.dtype), example)
        self.totals = Totals.zeros((), _report_on.eval_shape(self._run, self._rows).metrics)

    def advance(self, iterations: int) -> None:
        if iterations == 0:
            _absorb.lower(self._run, self.totals.array, self._rows).compile()
            return
        # Every iteration makes a new array of returns, so that object stands for this very state.
        episodes = self._env._resume(self._run.unpack()._returns)
        if self._must_copy:
            self._run, self._must_copy, self._loan = copy(self._run), False, Loan()
        self._run = Packed.of(self._loan.take_back(self._run.unpack()))
        if episodes is None:
            self._run = _restart(self._run)
            episodes = Episodes(self._env, self._run.unpack()._key)
        totals = self.totals.array
        try:
            for _ in range(iterations):
                rows = episodes.collect(functools.partial(_act, self._run), len(self._rows.reward))
                self.whole = False
                self._run, totals = _absorb(self._run, totals, rows)
                self.iterations, self.whole = self.iterations + 1, True
        finally:
            self.totals = dataclasses.replace(self.totals, array=np.asarray(totals))
        self._env._pause(self._run.unpack()._returns, episodes)

    def infinities(self) -> np.ndarray:
        return np.asarray(eqx.filter_jit(count_infinities)(self._run.unpack().agent))

    def read(self, where: Callable[[Any], Tree]) -> Tree:
        return jax.tree.map(to_host, where(self._run.unpack()))

    def run(self, *, last: bool = False, lasting: bool = False) -> GymnasiumRun:
        run = self._run.unpack()
        return replace(self._loan.lend(run) if lasting and not self._donate else run, env=self._env)
