"""What `train` requires of a run."""

import math

import jax
import numpy as np

from ..backend._processes import is_single_process
from ..backend._shared import shared_in
from ..core._population import check_population, refuse_list
from ..envs._gymnax import GymnaxEnv
from ..runs._environments import fitted
from ..runs._run import AbstractRun
from ..runs._source import AbstractHostEnv
from ..support._tracing import is_traced
from ..support._tree import check_coefficients, describe, first_difference, replace, to_jax_dtype
from ..support._types import Leaf, Tree
from ._rate_check import check_rate_lasts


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
    if any(
        x.is_deleted()
        for shared in shared_in(run)
        for x in jax.tree.leaves(shared.value)
        if isinstance(x, jax.Array)
    ):
        raise ValueError(
            "This run's recorded data has been donated with another run that held it. Build this "
            "one on a copy, `jax.tree.map(jnp.copy, buffer)`, or train that without `donate`."
        )
    check_population(run, run.population_shape, "run")
    check_coefficients(run, "run")
    run = _with_jax_dtypes(replace(run, agent=fitted(run.agent, run.env)))
    for env in jax.tree.leaves(run.env, is_leaf=lambda x: isinstance(x, GymnaxEnv)):
        if isinstance(env, GymnaxEnv):  # `eqx.tree_at` skips the check in its constructor.
            env._check_effects(env.params)
    return run


def check_can_train(run: AbstractRun, steps: int, members: int) -> None:
    """Raises what `train` would at its start, for a population of so many such runs."""
    check_rate_lasts(check_run(run), -(-steps // run.steps_per_iteration))
    if isinstance(run.env, AbstractHostEnv):
        run.env._check_members(members)


def check_devices(run: AbstractRun, data: int) -> None:
    members = math.prod(run.population_shape)
    devices = jax.device_count()
    if devices % data:
        raise ValueError(
            f"`data_devices={data}` must divide the number of devices, which is {devices}. On a "
            "CPU, `rl.use_cpu_cores()` makes one device of each core."
        )
    is_local = members == 1 and data <= jax.local_device_count()  # Each process trains its own.
    if not is_single_process() and not is_local and members * data % devices:
        raise ValueError(
            f"{members} members cannot be shared among the {devices} devices of "
            f"{jax.process_count()} processes: train a multiple of {devices // data}."
        )
    for name, size in run._split_sizes().items():
        if size % data:
            raise ValueError(
                f"{name}, {size}, cannot be split over `data_devices={data}`: choose a multiple."
            )


def _with_jax_dtypes(run: AbstractRun) -> AbstractRun:
    """NumPy arrays that `eqx.tree_at` put in, as training will hold them and files store them."""

    def cast(path: tuple[object, ...], leaf: Leaf) -> Leaf:
        if not isinstance(leaf, np.ndarray | np.generic):
            return leaf
        return to_jax_dtype(leaf, f"`run{jax.tree_util.keystr(path)}`")

    return jax.tree.map_with_path(cast, run)


def check_changed(new: AbstractRun, old: Tree, *, must_match: bool) -> AbstractRun:
    """Checks a run that a callback returned. With checkpoints, its structure `must_match`."""
    new = check_run(new)
    has_same_steps = np.array_equal(new.steps, old.steps)
    if new.steps_per_iteration != old.steps_per_iteration or not has_same_steps:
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
