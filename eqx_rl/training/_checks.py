"""What `train` requires of a run."""

import math

import jax
import numpy as np

from ..core._arguments import canonical
from ..core._population import check_population, refuse_list
from ..core._processes import is_single_process
from ..core._structure import check_coefficients, describe, first_difference
from ..core._tracing import is_traced
from ..core._types import Leaf, Tree
from ..envs._gymnax import GymnaxEnv
from ..runs._run import AbstractRun
from ._zero_rate import warn_if_not_learning


def check_run(run: object) -> AbstractRun:
    refuse_list(run, "train")
    if not isinstance(run, AbstractRun):
        raise TypeError(
            f"`train` takes a run, got {describe(run)}. Make one with `rl.OffPolicyRun` or a "
            "function of `rl.presets`."
        )
    for leaf in jax.tree.leaves(run):
        if is_traced(leaf):
            raise TypeError(
                "`train` loops on the host, so it cannot go under `jit` or `vmap`. Pass it the "
                "whole population, or transform `run.step` instead."
            )
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise ValueError("This run has been donated: go on with the one that `train` returned.")
    check_population(run, run.population_shape, "run")
    check_coefficients(run, "run")
    members = math.prod(run.population_shape)
    if not is_single_process() and members > 1 and members % jax.device_count():
        raise ValueError(
            f"{members} members cannot be shared among the {jax.device_count()} devices of "
            f"{jax.process_count()} processes: train a multiple of {jax.device_count()}."
        )
    run = _with_jax_dtypes(run)
    for env in jax.tree.leaves(run.env, is_leaf=lambda x: isinstance(x, GymnaxEnv)):
        if isinstance(env, GymnaxEnv):  # `eqx.tree_at` skips the check in its constructor.
            env._check_effects(env.params)
    warn_if_not_learning(run.agent)
    return run


def _with_jax_dtypes(run: AbstractRun) -> AbstractRun:
    """NumPy arrays that `eqx.tree_at` put in, as training will hold them and files store them."""

    def cast(path: tuple[object, ...], leaf: Leaf) -> Leaf:
        if not isinstance(leaf, np.ndarray | np.generic):
            return leaf
        return canonical(leaf, f"`run{jax.tree_util.keystr(path)}`")

    return jax.tree.map_with_path(cast, run)


def check_changed(new: AbstractRun, old: Tree, *, must_match: bool) -> AbstractRun:
    """Checks a run that a callback returned. With checkpoints, its structure `must_match`."""
    new = check_run(new)
    if new.steps_per_iteration != old.steps_per_iteration or not np.array_equal(
        new.steps, old.steps
    ):
        raise ValueError(
            "A callback returned a run with other members, steps or `steps_per_iteration`. Change "
            "parts of the run that it was given, with `eqx.tree_at`."
        )
    if must_match and (difference := first_difference(old, new)):
        raise ValueError(
            "A callback changed `run{}` from {} to {}, so its checkpoints could not be resumed. "
            "Change only the values of arrays, or stop there and call `train` again with another "
            "folder.".format(*difference)
        )
    return new
