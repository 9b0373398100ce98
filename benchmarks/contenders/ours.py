"""The DQN, SAC and PPO workloads through `rl.train`."""

import equinox as eqx
import jax.random as jr
from serving import serve
from sizes import DQN, PPO, SAC

import eqx_rl as rl


def dqn(env, key, capacity=DQN.capacity):
    return rl.presets.dqn(
        env,
        hidden=DQN.hidden,
        learning_rate=DQN.rate,
        n_steps=1,
        target_period=DQN.target_period,
        epsilon=DQN.epsilon,
        prioritized=False,
        capacity=capacity,
        num_envs=DQN.envs,
        batch_size=DQN.batch,
        warmup_steps=DQN.envs,
        key=key,
    )


def sac(env, key, actor_period=1):
    return rl.presets.sac(
        env,
        hidden=SAC.hidden,
        learning_rate=3e-4,
        actor_period=actor_period,
        num_critics=SAC.critics,
        capacity=SAC.capacity,
        batch_size=SAC.batch,
        warmup_steps=1,
        key=key,
    )


def ppo(env, key):
    return rl.presets.ppo(
        env,
        hidden=PPO.hidden,
        num_epochs=PPO.epochs,
        num_minibatches=PPO.minibatches,
        normalize=False,
        num_envs=PPO.envs,
        horizon=PPO.horizon,
        key=key,
    )


# How to make a run, on which task, and the environment steps that go with one update.
ALGORITHMS = {
    "dqn": (dqn, DQN.env, DQN.envs),
    "sac": (sac, SAC.env, 1),
    "ppo": (ppo, PPO.env, PPO.envs * PPO.horizon),
}


def population(algorithm, members, **settings):
    make, task, _ = ALGORITHMS[algorithm]
    env, keys = rl.GymnaxEnv(task), jr.split(jr.key(0), members)
    return eqx.filter_jit(eqx.filter_vmap(lambda key: make(env, key, **settings)))(keys)


def setup(algorithm, members=1, gymnasium=None, task=None, fill=False, **settings):
    """`gymnasium` is the `vectorization` of a Gymnasium task, which `task` may name."""
    make, usual_task, steps = ALGORITHMS[algorithm]
    rl.use_cpu_cores()
    if gymnasium:
        num_envs = PPO.envs if algorithm == "ppo" else steps
        env = rl.GymnasiumEnv(task or usual_task, num_envs=num_envs, vectorization=gymnasium)
        keys, build = jr.split(jr.key(0), members), lambda key: make(env, key, **settings)
        runs = build(keys[0]) if members == 1 else eqx.filter_jit(eqx.filter_vmap(build))(keys)
    else:
        runs = population(algorithm, members, **settings)
    if fill:  # Draws from a full buffer miss the cache; those from a nearly empty one do not.
        full = runs.buffer.size + runs.buffer.capacity
        runs = eqx.tree_at(lambda run: run.buffer._ring.size, runs, full)

    def work(updates):
        nonlocal runs
        runs, _ = rl.train(runs, steps * updates, progress=False, donate=True, records=1)
        return members * updates

    return work


if __name__ == "__main__":
    serve(setup)
