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

from .suites import CURVES, PLANNERS, SUITES, TEST_SEED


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
    make = eqx.filter_vmap(lambda key: preset(env, **agent.settings, key=key))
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
    results = [dict(zip(CURVES, own.round(2).tolist())) for own in np.transpose(points)]
    if task in agent.planned_on:
        for i, result in enumerate(results):
            result["planners"] = with_planners(rl.member(runs.agent, i), suite, test_env, key)
    return results


def with_planners(agent, suite, env, key):
    """By planner, and for none: the mean return, and the milliseconds that one action takes."""
    planners = {name: getattr(rl, name)(env.action_space, **x) for name, x in PLANNERS.items()}
    obs = env.observation_space.sample(key=key)
    results = {}
    for name, planner in ({"none": None} | planners).items():
        planning = eqx.tree_at(lambda x: x.unwrapped.planner, agent, planner, is_leaf=is_none)
        returns = rl.evaluate(planning, env, episodes=suite.episodes, key=key)
        results[name] = {
            "return": round(float(returns.mean()), 2),
            "milliseconds": round(1e3 * seconds_to_act(planning, obs, key), 3),
        }
    return results


def is_none(node):
    return node is None


def seconds_to_act(agent, obs, key):
    """In a compiled loop, as in training."""

    @eqx.filter_jit
    def act(agent, keys):
        def one(obs, key):
            action = agent.act(obs, key=key, explore=False)
            return obs + 1e-6 * action.mean(), None  # Or XLA would act once, outside the loop.

        return jax.lax.scan(one, obs, keys)

    keys = jr.split(key, 200)
    jax.block_until_ready(act(agent, keys))
    began = time.perf_counter()
    jax.block_until_ready(act(agent, keys))
    return (time.perf_counter() - began) / len(keys)


def main(suite, agent, task, seeds):
    found = curves(SUITES[suite], SUITES[suite].agents[agent], task, seeds)
    answer(curves=found, machine=describe())


if __name__ == "__main__":
    main(**settings())
