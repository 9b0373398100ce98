"""The presets of the model-free replay agents, on tasks that they could fail."""

import equinox as eqx
import pytest

import eqx_rl as rl

from ..helpers import KEY, Aim, Lock, keys, train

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
    # Batch norm needs a larger batch, and a second layer: the first has all its kinks at the mean.
    "crossq": {"hidden": (32, 32), "batch_size": 128, "actor_period": 1},
    "td3": {"exploration_noise": 0.3},
}


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_agents_learn_to_aim(name):
    def make(key):
        settings = SMALL | CONTINUOUS[name] | {"learning_rate": 5e-3, "normalize": True}
        return getattr(rl.presets, name)(Aim(), **settings, key=key)

    runs, _ = train(eqx.filter_jit(eqx.filter_vmap(make))(keys(4)), 2400, donate=True)
    # The best constant action gets -0.5.
    assert rl.evaluate(runs.agent, Aim(), episodes=64, key=KEY).mean(1).min() > -0.2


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
