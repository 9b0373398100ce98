"""Trains some seeds of one agent on one task, and prints their curves.

Its argument is the settings as JSON.
"""

import functools
import time

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
from common.machine import describe
from common.serving import answer, settings

import eqx_rl as rl

from .suites import CURVES, SUITES, TEST_SEED


def environments(suite, task):
    """One to train in and one to evaluate in, so that an evaluation cuts no episode short."""
    if suite.num_envs is None:
        return [rl.GymnaxEnv(task)] * 2
    if suite.is_dm_control:
        from .control import ControlTask  # Only here, since it needs EnvPool.

        task = functools.partial(ControlTask, task)
    return [rl.GymnasiumEnv(task, num_envs=n) for n in (suite.num_envs, suite.episodes)]


def curves(suite, agent, task, seeds):
    """The clock runs from building the run, and stops for the evaluations."""
    env, test_env = environments(suite, task)
    preset, began = getattr(rl.presets, agent.preset), time.perf_counter()
    settings = dict(agent.settings)
    if agent.planner is not None:
        kind, sizes = agent.planner
        settings["planner"] = getattr(rl, kind)(env.action_space, **sizes)
    make = eqx.filter_vmap(lambda key: preset(env, **settings, key=key))
    runs = eqx.filter_jit(make)(
        jax.vmap(jr.fold_in, (None, 0))(jr.key(suite.train_seed), np.array(seeds))
    )
    points, seconds = [], 0.0
    for point in range(suite.points):
        steps = suite.steps // suite.points
        runs, history = rl.train(runs, steps, progress=False, donate=True, records=2)
        seconds += time.perf_counter() - began
        key = jr.fold_in(jr.key(TEST_SEED), point)
        returns = rl.evaluate(runs.agent, test_env, episodes=suite.episodes, key=key)
        columns = runs.steps, seconds, history.episode_return[:, -1], returns.mean(1)
        points.append(np.broadcast_arrays(*(np.asarray(x, float) for x in columns)))
        began = time.perf_counter()
    return [dict(zip(CURVES, own.round(2).tolist())) for own in np.transpose(points)]


def main(suite, agent, task, seeds):
    found = curves(SUITES[suite], SUITES[suite].agents[agent], task, seeds)
    answer(curves=found, machine=describe())


if __name__ == "__main__":
    main(**settings())
