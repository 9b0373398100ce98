"""The ways in which an agent is trained and scored. Each takes a task and gives a list of rows.

The seeds and the evaluation keys here were not used in tuning the presets.
"""

import importlib
import itertools
import sys
from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np

import eqx_rl as rl

from .spelling import every_seed
from .tasks import CountingIllegal, make_env

sys.path.append(str(Path(__file__).parents[2] / "examples"))
TRAIN_SEED, TEST_SEED, EPISODES = 2026, 2027, 128


def row(steps, scores, note=""):
    """`scores` has each seed's mean return. `steps` is `None` if nothing was trained."""
    return {"steps": steps, "scores": np.ravel(scores).tolist(), "note": note}


def population(make, seeds, shift=0):
    return eqx.filter_jit(eqx.filter_vmap(make))(jr.split(jr.key(TRAIN_SEED + shift), seeds))


def train(runs, steps, **options):
    return rl.train(runs, steps, progress=False, donate=True, **options)


def score(runs, episodes=EPISODES, shift=0):
    key = jr.key(TEST_SEED + shift)
    returns = rl.evaluate(runs.agent, runs.env, episodes=episodes, key=key, env_per_member=True)
    return np.asarray(returns).reshape(len(returns), -1).mean(1)


def play(policy, env, episodes):
    return rl.evaluate(policy, env, episodes=episodes, key=jr.key(TEST_SEED))


def final(task, preset, steps, seeds, episodes=EPISODES, also=None, shift=0, **settings):
    """`steps` may be several totals, at each of which the runs are scored.

    A `shift` gives other keys, for settings that were changed after a result on the usual ones.
    """
    env, note = make_env(task), "" if episodes == EPISODES else f"{episodes} episodes"
    runs, rows = population(lambda key: preset(env, **settings, key=key), seeds, shift), []
    for before, total in itertools.pairwise([0, *np.atleast_1d(steps).tolist()]):
        runs, _ = train(runs, total - before)
        rows.append(row(total, score(runs, episodes, shift), note))
        rows += [also(runs.agent, env, total, episodes)] if also else []
    return rows


def with_and_without_memory(task, preset, steps, seeds):
    """The same preset and keys, with `recurrent` and, at the last of `steps`, without."""
    rows = final(task, preset, steps, seeds, recurrent=True)
    without = final(task, preset, np.max(steps).item(), seeds)
    return [*(x | {"note": "without memory"} for x in without), *rows]


def longest_chain(task, preset, steps, lengths):
    """Tries ever longer chains, until the interquartile mean of 8 seeds is below 0.9."""
    rows = []
    for length in lengths:
        (found,) = final(f"{task} of length {length}", preset, steps, 8, recurrent=True)
        rows.append(found | {"note": f"length {length}"})
        if rl.interquartile_mean(found["scores"]) < 0.9:
            break
    return rows


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(0, None, None))
def prior_returns(normalized, env, episodes):
    def policy(obs, key):
        return normalized.agent.prior_action(normalized.normalize(obs))

    return play(policy, env, episodes).mean()


def without_search(agents, env, steps, episodes):
    return row(steps, prior_returns(agents, env, episodes), "the prior alone, without search")


def steps_to_solve(task, preset, steps, goal=-200):
    """When 8 seeds first reach an interquartile mean of `goal`, to within 100 steps."""
    env = make_env(task)
    runs = population(lambda key: preset(env, key=key), 8)
    for done in range(100, steps + 1, 100):
        runs, _ = train(runs, 100, records=1)
        if rl.interquartile_mean(scores := score(runs)) >= goal:
            return [row(done, scores, f"the first multiple of 100 steps to reach {goal}")]
    return [row(steps, scores, f"{goal} not reached")]


def deep_sea(task, preset, size=20, episodes=10_000, **settings):
    """Each seed has another action map."""

    def make(key):
        map_key, key = jr.split(key)
        options = {"size": size, "action_mapping_key": map_key}
        return preset(rl.GymnaxEnv(task, options=options), **settings, key=key)

    runs, history = train(population(make, 5), size * episodes, records=100)
    found = [np.flatnonzero(curve > 0.5) for curve in history.episode_return]
    firsts = [str(episodes // 100 * (i[0] + 1)) for i in found if len(i)]
    finding = "no seed finds the treasure"
    if firsts:
        finding = f"{len(firsts)} of {len(found)} seeds mostly find the treasure, by episode "
        finding += ", ".join(firsts)
    kept = every_seed(history.episode_return[:, -10:].mean(1))
    note = f"size {size}; {finding}; the last tenth of training has {kept}"
    return [row(size * episodes, score(runs), note)]


def swimmers(task, steps=60_000, count=5, shared=False):
    from swimmers import EPISODE, Pond, make_run, make_shared_run

    env, make = rl.TimeLimit(Pond(count), EPISODE), make_shared_run if shared else make_run
    runs, _ = train(population(lambda key: make(env, count, key), 5), steps)
    random = play(lambda obs, key: jr.randint(key, (count,), 0, 3), env, EPISODES)
    return [row(steps, score(runs), f"random play gets {random.mean():.3g}")]


def hybrid(task, steps=2_000_000, shift=1):
    from hybrid_actions import EPISODE, Launcher, best_play, make_run

    env = rl.TimeLimit(Launcher(), EPISODE)
    runs, _ = train(population(lambda key: make_run(env, steps, key), 4, shift), steps)
    best = rl.evaluate(best_play, env, episodes=EPISODES, key=jr.key(TEST_SEED + shift)).mean()
    note = f"the best possible play gets {best:.3g} in these episodes"
    return [row(steps, score(runs, shift=shift), note)]


def masked(task, preset, steps, seeds):
    env = CountingIllegal(make_env(task))
    runs, history = train(population(lambda key: preset(env, key=key), seeds), steps)
    key = jr.key(TEST_SEED)
    returns, info = rl.evaluate(runs.agent, env, episodes=EPISODES, key=key, info=True)
    illegal = np.nansum(history.info["illegal"] * history.episodes) + info["illegal"].sum()
    random = play(lambda obs, key: jr.categorical(key, jnp.log(1.0 * obs.legal)), env, EPISODES)
    note = f"random legal play gets {random.mean():,.0f}; {illegal:.0f} illegal actions in all"
    return [row(steps, returns.mean(1), note)]


def on_gymnasium(task, preset, steps, seeds=3, num_envs=1, episodes=10):
    env = rl.GymnasiumEnv(task, num_envs=num_envs)
    runs, _ = train(population(lambda key: preset(env, key=key), seeds), steps)
    note = f"Gymnasium, {num_envs} environment{'s' * (num_envs > 1)}; {episodes} episodes"
    return [row(steps, play(runs.agent, env, episodes).mean(1), note)]


def on_pettingzoo(task, preset, steps, seeds=4, num_envs=8, episodes=128):
    make = importlib.import_module(f"mpe2.{task.removeprefix('mpe2 ')}").parallel_env
    env = rl.PettingZooEnv(make, num_envs=num_envs)
    runs = population(lambda key: preset(env, key=key), seeds)
    note = f"PettingZoo, {num_envs} environments"
    untrained = rl.evaluate(runs.agent, env, episodes=episodes, explore=True, key=jr.key(TEST_SEED))
    runs, _ = train(runs, steps)
    return [
        row(None, untrained.mean((1, 2)), "before training, with its random actions"),
        row(steps, play(runs.agent, env, episodes).mean((1, 2)), note),
    ]


def side_by_side(task, steps, variants, seeds=4, **settings):
    """`variants` has a preset for each note. All get the same keys."""
    rows = []
    for note, preset in variants.items():
        rows += [x | {"note": note} for x in final(task, preset, steps, seeds, **settings)]
    return rows


def control(task, kind, episodes=256):
    """MPC on the true dynamics."""
    env = make_env(task)
    planner = kind(env.action_space, horizon=30)
    returns = play(rl.MPC(planner, env), rl.ObserveState(env), episodes)
    samples, error = planner.num_samples * planner.num_iterations, returns.std() / episodes**0.5
    note = f"{samples:,} samples a plan; standard error {error:.2g} over {episodes} episodes"
    return [row(None, returns.mean(), note)]


def standing_still(task, episodes=32):
    env = make_env(task)
    policy = rl.OpenLoop(np.zeros((1, *env.action_space.shape), np.float32))
    return [row(None, play(policy, env, episodes).mean(), f"{episodes} episodes")]
