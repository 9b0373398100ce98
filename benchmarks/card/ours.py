"""One cell of the report card: a preset at its defaults, with a member for each seed."""

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr

import eqx_rl as rl

from . import everyday
from .catalogue import SEEDS, TASKS, TEST_SEED, TRAIN_SEED, UNITS
from .units import in_units

OFFLINE = "iql", "td3_bc"


def make_env(name, agent):
    suite = TASKS[name].suite
    if suite == "gymnasium":  # As many environments as the preset has in JAX, but at most 8.
        return rl.GymnasiumEnv(name, num_envs=1 if agent in ("sac", "td3", "xqc", "mrq") else 8)
    if suite == "everyday":
        return getattr(everyday, name)()
    return rl.JumanjiEnv(name) if suite == "jumanji" else rl.GymnaxEnv(name)


def returns(cell):
    """Each seed's mean return over greedy episodes at the end, and what `rl.diagnose` says."""
    env, preset = make_env(cell.task, cell.agent), getattr(rl.presets, cell.agent)
    curiosity = cell.kind == "curious"
    make = eqx.filter_jit(eqx.filter_vmap(lambda key: preset(env, curiosity=curiosity, key=key)))
    runs = make(jr.split(jr.key(TRAIN_SEED), SEEDS))
    runs, history = rl.train(runs, cell.steps, progress=False, donate=True)
    episodes = 16 if TASKS[cell.task].suite == "gymnasium" else 128
    scores = rl.evaluate(runs.agent, env, episodes=episodes, key=jr.key(TEST_SEED))
    return {"returns": scores.mean(1).tolist(), "diagnosis": rl.diagnose(history)}


def returns_in_units(cell):
    """The same for each column of `UNITS` that applies, in the task's usual units."""
    task, preset = make_env(cell.task, cell.agent), getattr(rl.presets, cell.agent)
    columns = jnp.arange(len(UNITS) - TASKS[cell.task].is_discrete)

    def make(column, key):
        env, reward_factor = in_units(task, column)
        data = [random_play(env)] if cell.agent in OFFLINE else []
        return preset(env, *data, key=key), reward_factor

    keys = jr.split(jr.key(TRAIN_SEED), SEEDS)
    make_all = eqx.filter_jit(eqx.filter_vmap(make))
    runs, factors = make_all(jnp.repeat(columns, SEEDS), jnp.tile(keys, len(columns)))
    runs, _ = rl.train(runs, cell.steps, progress=False, donate=True)
    key = jr.key(TEST_SEED)
    scores = rl.evaluate(runs.agent, runs.env, episodes=16, env_per_member=True, key=key)
    return {"returns": (scores.mean(1) / factors).reshape(len(columns), SEEDS).tolist()}


def random_play(env, num_steps=20_000):
    def policy(obs, key):
        return env.action_space.sample(key=key)

    steps, _ = rl.rollout(rl.HeldNoise(policy, 16), env, steps=num_steps, key=jr.key(0))
    return rl.ReplayBuffer(rl.example_transition(env), num_steps).extend(steps)
