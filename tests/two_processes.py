"""What each process of `test_processes.py` does. It writes down what it saw."""

import json
import signal
import warnings
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp

import eqx_rl as rl
from eqx_rl.backend._processes import to_host

from .helpers import KEY, Count, differ, dqn_run, keys, stopped_by, train


def make(key, learning_rate):
    return dqn_run(key, Count(reward=learning_rate), learning_rate=learning_rate, capacity=70_000)


_population = eqx.filter_jit(eqx.filter_vmap(make))


def population():
    return _population(keys(4), jnp.array([1e-3, 2e-3, 3e-3, 4e-3]))


def large_agents():
    """By the devices for each member: one agent over both processes, and one in each."""
    env, sizes = rl.GymnaxEnv("CartPole-v1"), {"num_envs": 4, "horizon": 4, "num_minibatches": 2}
    make = lambda key: rl.presets.ppo(env, hidden=(8,), **sizes, key=key)  # noqa: E731
    return {4: eqx.filter_jit(make)(KEY), 2: eqx.filter_jit(eqx.filter_vmap(make))(keys(2))}


def score(runs, key=KEY):
    return rl.evaluate(runs.agent, runs.env, episodes=8, key=key, env_per_member=True)


def options():
    pbt = rl.PBT({"agent.learning_rate": (0, 1)}, every_steps=40, resample=0, key=KEY)
    return {"records": 1, "evaluate": score, "pbt": pbt}


def same(a, b):
    return not differ(jax.tree.map(to_host, a), jax.tree.map(to_host, b))


def first_three(runs):
    return jax.tree.map(lambda x: x[:3], runs)


def error_of(call):
    try:
        call()
    except Exception as error:
        return str(error)


def main(folder):
    folder, is_second = Path(folder), jax.process_index() == 1
    warnings.simplefilter("ignore", UserWarning)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def fail(run, history):
        if is_second and history.steps.max() == 80:
            raise ValueError("only here")

    def press(run, history):
        if is_second and history.steps.max() == 20:
            signal.raise_signal(signal.SIGINT)

    def call(*callbacks):
        checkpoints = rl.Checkpoints(folder / "checkpoints", every_steps=52)
        callbacks = [rl.CSVLogger(folder / "log.csv"), *callbacks]
        settings = {"checkpoints": checkpoints, "callbacks": callbacks, "donate": True}
        return train(population(), 120, **settings, **options())

    errors = {"callback": error_of(lambda: call(fail))}
    runs, history = call()
    errors["save"] = error_of(lambda: rl.save(folder, runs))
    errors["uneven"] = error_of(lambda: train(jax.jit(first_three)(population()), 8))
    path = folder / "runs.safetensors"
    rl.save(path, runs)
    loaded = [rl.load(path, like) for like in (runs, eqx.filter_eval_shape(population))]
    stopped, _ = train(population(), 100, records=5, callbacks=lambda *_: is_second)
    interrupted, _ = stopped_by(
        KeyboardInterrupt, train, population(), 1000, records=50, callbacks=press
    )
    settings = {"learning_rate": [0.125, 0.25, 0.5]}
    agents, _ = rl.sweep(make, settings, 8, seeds=2, key=KEY, block_size=4, progress=False)
    for devices, run in large_agents().items():
        sharing = {"checkpoints": rl.Checkpoints(folder / f"on {devices}"), "data_devices": devices}
        train(run, 16, **sharing)
        run, _ = train(run, 48, **sharing)
        assert len(run.agent.gamma.sharding.device_set) == 4
        assert rl.evaluate(run.agent, rl.GymnaxEnv("CartPole-v1"), episodes=1, key=KEY).min() > 5
        rl.save(folder / f"on {devices}.safetensors", run)
    seen = {
        "members": [shard.index[0].start for shard in runs.agent.gamma.addressable_shards],
        "errors": errors,
        "last reward": rl.member(runs.env, 3).reward.item(),
        "parent": history.parent.tolist(),
        "evaluation": history.evaluation.tolist(),
        "resumed to the same bits": same(runs, train(population(), 120, **options())[0]),
        "loaded the same bits": all(same(runs, other) for other in loaded),
        "stopped at": int(stopped.steps.max()),
        "interrupted at": int(interrupted.steps.max()),
        "swept": agents.learning_rate.tolist(),
    }
    (folder / f"{jax.process_index()}.json").write_text(json.dumps(seen))
