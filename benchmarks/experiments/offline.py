"""Learning from the steps of other policies. The steps of these rows are updates."""

import os
import tempfile
import warnings
from unittest import mock

import equinox as eqx
import jax.random as jr
import numpy as np

import eqx_rl as rl

from .protocols import EPISODES, TRAIN_SEED, play, population, row, train

PRESETS = {"BC": rl.presets.bc, "IQL": rl.presets.iql, "TD3+BC": rl.presets.td3_bc}


def far_sighted_iql(env, data, *, key):
    """With a discount of 0.99, a fast run that ends in a fall is worth more than a steady one."""
    rate = rl.LinearSchedule(1e-3, 0.0, 60_000)
    return rl.presets.iql(env, data, gamma=0.999, beta=1.0, learning_rate=rate, key=key)


def learn_from(data, env, updates, seeds, episodes, note, presets=PRESETS):
    rows = []
    for name, preset in presets.items():
        runs = population(lambda key, preset=preset: preset(env, data, key=key), seeds)
        returns = play(train(runs, updates)[0].agent, env, episodes)
        rows.append(row(updates, returns.mean(1), f"{name}{note}"))
    return rows


def mixed_data(env, key, episodes=100):
    """As many episodes of a trained SAC as of random play, and that SAC."""
    keys = jr.split(key, 3)
    expert = train(rl.presets.sac(env, key=keys[0]), 20_000)[0].agent
    policies, length = (expert, lambda obs, key: env.action_space.sample(key=key)), 200 * episodes
    buffer = rl.ReplayBuffer(rl.example_transition(env), 2 * length)
    for policy, key in zip(policies, keys[1:]):
        buffer = buffer.fill(rl.rollout(policy, env, steps=length, key=key)[0])
    return buffer, expert


def half_random(task, updates=30_000):
    env = rl.GymnaxEnv(task)
    data, expert = mixed_data(env, jr.key(TRAIN_SEED + 9))
    rows = learn_from(data, env, updates, 4, EPISODES, ", on 40,000 steps, half of them random")
    return [row(None, play(expert, env, EPISODES).mean(), "the expert, which made the rest"), *rows]


def half_trained_sac(env, key, goal=1_100):
    """SAC when it first has a third of an expert's return. It is evaluated every 2,000 steps."""
    run = rl.presets.sac(
        env, hidden=(128, 128), n_steps=3, normalize=True, learning_rate=1e-3, key=key
    )
    while rl.evaluate(run.agent, env, episodes=5, key=key).mean() < goal:
        run, _ = train(run, 2_000, records=1)
    return run.agent


def collect(agent, env, steps, key):
    """The steps of `agent`, with its exploration, in a Gymnasium environment."""
    act = eqx.filter_jit(lambda agent, obs, i: agent.act(obs, key=jr.fold_in(key, i)))
    obs, rows = env.encode(env.env.reset(seed=TRAIN_SEED)[0]), []
    for i in range(steps):
        action = np.asarray(act(agent, obs, np.int32(i)))
        seen, reward, terminated, truncated, _ = env.env.step(action)
        rows.append((obs, action, reward, next_obs := env.encode(seen), terminated, truncated))
        obs = env.encode(env.env.reset()[0]) if terminated or truncated else next_obs
    return rl.Transition(*map(np.stack, zip(*rows)))


def through_minari(steps, env):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MINARI_DATASETS_PATH=folder),
    ):
        with warnings.catch_warnings(action="ignore"):  # Minari asks for an author.
            rl.to_minari("medium-v0", steps, env)
        return rl.from_minari("medium-v0")


def half_trained(task, steps=200_000, updates=60_000, episodes=20, presets=PRESETS):
    env, keys = rl.GymnasiumEnv(task), jr.split(jr.key(TRAIN_SEED + 9))
    agent = half_trained_sac(env, keys[0])
    made = collect(agent, env, steps, keys[1])
    ends = np.flatnonzero(made.terminated | made.truncated)
    mean = made.reward[: ends[-1] + 1].sum() / len(ends)
    note = f"the policy that collected {steps:,} steps, whose episodes there have {mean:,.0f}"
    data = through_minari(made, env)
    rows = learn_from(data, env, updates, 3, episodes, f"; {episodes} episodes", presets)
    return [row(None, play(agent, env, episodes).mean(), note), *rows]
