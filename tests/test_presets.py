"""The contract that every agent keeps, tried on its preset."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl

from .helpers import KEY, Aim, Lock, assert_same, keys, train

SMALL = {"hidden": (32,), "capacity": 2000, "batch_size": 32, "warmup_steps": 100, "num_envs": 2}
DISCRETE = {
    "dqn": {"epsilon": 0.3},
    "rainbow": {"v_min": -2, "v_max": 4, "num_atoms": 13},
    "quantile_dqn": {"num_atoms": 4, "epsilon": 0.3},
    "bootstrapped_dqn": {"num_heads": 3, "prior_scale": 1},
}
CONTINUOUS = {
    "sac": {"prioritized": True, "n_steps": 2},
    "redq": {"num_critics": 3, "updates_per_step": 2, "actor_period": 2},
    "droq": {"updates_per_step": 2, "actor_period": 2},
    "td3": {"exploration_noise": 0.3},
}


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_agents_learn_within_their_masks(name):
    def make(key):
        settings = SMALL | DISCRETE[name] | {"learning_rate": 1e-2, "target_period": 10}
        return getattr(rl.presets, name)(Lock(), **settings, key=key)

    runs, history = train(eqx.filter_jit(eqx.filter_vmap(make))(keys(4)), 2000, donate=True)
    assert rl.evaluate(runs.agent, Lock(), episodes=2, key=KEY).tolist() == [[1, 1]] * 4
    assert runs.buffer._ring.items.reward.max() == 1 and not history.diverged.any()
    value = rl.member(runs.agent, 0).q_values(Lock().observe(2))[0]
    assert value == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_agents_learn_to_aim(name):
    def make(key):
        settings = SMALL | CONTINUOUS[name] | {"learning_rate": 5e-3, "normalize": True}
        return getattr(rl.presets, name)(Aim(), **settings, key=key)

    runs, _ = train(eqx.filter_jit(eqx.filter_vmap(make))(keys(4)), 4000, donate=True)
    # The best constant action gets -0.5.
    assert rl.evaluate(runs.agent, Aim(), episodes=64, key=KEY).mean(1).min() > -0.2


REPLAY = DISCRETE | CONTINUOUS | {"muzero": {"num_simulations": 2, "latent_size": 4}}


@pytest.mark.parametrize("name", REPLAY)
def test_agents_stack_scan_donate_and_trace_once(name):
    def make(key):
        env, settings = Lock() if name in DISCRETE else Aim(), REPLAY[name]
        return getattr(rl.presets, name)(env, **SMALL | settings, key=key)

    traces = []

    @eqx.filter_jit(donate="all")
    def learn(run, key):
        traces.append(1)
        steps, _ = rl.rollout(run.agent, run.env, steps=4, key=key)
        buffer = run.buffer.extend(jax.tree.map(lambda x: jnp.stack([x, x], 1), steps))

        def update(agent, key):
            return agent.update(buffer.sample(5, key=key, window=agent.window), key=key)

        agent, info = rl.scan(update, run.agent, 3, key=key)
        return eqx.tree_at(lambda run: run.agent, run, agent), info

    runs = [make(key) for key in keys(2)]
    assert_same(rl.member(rl.stack(runs), 1), runs[1])
    for run in runs:
        run, info = learn(learn(run, jr.key(1))[0], jr.key(2))
        assert info.priorities.shape == (3, 5) and np.isfinite(info.priorities).all()
        assert run.agent.updates == 6
    assert len(traces) == 1


@pytest.mark.parametrize("name", DISCRETE)
def test_a_continuous_task_is_refused(name):
    with pytest.raises(TypeError, match="`Discrete` action space"):
        getattr(rl.presets, name)(rl.GymnaxEnv("Pendulum-v1"), key=KEY)


@pytest.mark.slow
def test_dqn_learns_cartpole(optimized):
    env = rl.GymnaxEnv("CartPole-v1")
    make = eqx.filter_jit(eqx.filter_vmap(lambda key: rl.presets.dqn(env, key=key)))
    runs, _ = train(make(keys(4)), 40_000)
    assert rl.evaluate(runs.agent, env, episodes=8, key=KEY).mean(1).min() > 100  # Random gets 22.
