"""The presets with published settings. Their scores are in `benchmarks/published.py`."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqx_rl as rl

from ..helpers import KEY, Aim, Lock, keys, train


def test_the_convolution_has_a_norm_unless_it_is_declined():
    env, build = rl.GymnaxEnv("Breakout-MinAtar"), rl.presets.ppo_minatar
    runs = [eqx.filter_eval_shape(build, env, **x, key=KEY) for x in ({}, {"conv_norm": False})]
    assert [bool(run.agent.actor.encoder._parts[0].conv.norms) for run in runs] == [True, False]


def test_the_schedules_span_the_steps():
    agent = rl.presets.pqn_minatar(rl.GymnaxEnv("Breakout-MinAtar"), steps=409_600, key=KEY).agent
    np.testing.assert_allclose(agent.learning_rate(np.array([0, 50, 100])), [1.5e-3, 7.5e-4, 0])
    np.testing.assert_allclose(agent.epsilon(np.array([0, 5, 10])), [1, 0.525, 0.05], 1e-6)
    assert agent.q_network.encoder._parts[0].conv.norms and agent.q_network.mlp._norms


def test_a_rate_for_each_member_falls_and_a_schedule_is_kept():
    make = eqx.filter_vmap(lambda x: rl.presets.ppo_mujoco(Aim(), learning_rate=x, key=KEY))
    rates = make(jnp.array([0.25, 0.5])).agent.learning_rate
    assert rates.start.tolist() == [0.25, 0.5] and rates.updates.tolist() == [489] * 2
    own = optax.cosine_decay_schedule(0.5, 10)
    run = rl.presets.ppo_mujoco(Aim(), learning_rate=own, key=KEY)
    assert run.agent.agent.agent.learning_rate(5) == pytest.approx(0.25)
    with pytest.raises(ValueError, match="`steps` would have no effect"):
        rl.presets.ppo_mujoco(Aim(), learning_rate=own, steps=100, key=KEY)


@pytest.mark.parametrize(("num_envs", "horizon"), [(1, 2048), (3, 768), (16, 128), (20, 128)])
def test_fewer_environments_take_more_steps_each(num_envs, horizon):
    on_host = rl.presets.ppo_mujoco(rl.GymnasiumEnv("Pendulum-v1", num_envs=num_envs), key=KEY)
    compiled = eqx.filter_eval_shape(rl.presets.ppo_mujoco, Aim(), num_envs=num_envs, key=KEY)
    assert on_host.horizon == compiled.horizon == horizon
    assert on_host.num_envs == on_host.agent.num_envs == compiled.num_envs == num_envs


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("ppo_mujoco", {}, "`ppo_mujoco`.*Box"),
        ("pqn_minatar", {"steps": 0}, "`steps`"),
        ("ppo_minatar", {"learning_rate": -1}, "`learning_rate`"),
        ("ppo_minatar", {"epochs": 3}, "epochs"),
    ],
)
def test_bad_settings_are_named(name, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(rl.presets, name)(Lock(), **settings, key=KEY)


@pytest.mark.slow
def test_ppo_mujoco_learns_to_aim(optimized):
    make = eqx.filter_vmap(lambda key: rl.presets.ppo_mujoco(Aim(), steps=40_000, key=key))
    runs, _ = train(eqx.filter_jit(make)(keys(2)), 40_000)
    # The best constant action gets -0.5.
    assert rl.evaluate(runs.agent, Aim(), episodes=64, key=KEY).mean(1).min() > -0.1


def test_none_asks_for_the_recipes_own_sizes():
    run = eqx.filter_eval_shape(rl.presets.ppo_mujoco, Aim(), num_envs=None, horizon=None, key=KEY)
    assert run.steps_per_iteration == 16 * 128
