import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, Count, assert_same


def idle(obs, key):
    return 0


class Remembering(rl.AbstractPolicy):
    """Stores how many steps of this episode it has seen."""

    def start(self, *, key):
        return 0

    def step(self, obs, memory, *, key, explore=True):
        return int(explore), memory + 1, {"seen": memory}


@pytest.mark.parametrize("truncates", [False, True])
def test_episodes_end_on_their_true_successor_and_start_afresh(truncates):
    steps, _ = rl.rollout(idle, Count(3, truncates=truncates), steps=15, key=KEY)
    np.testing.assert_allclose(steps.next_obs, steps.obs + 1, rtol=1e-6)
    assert np.floor(steps.obs[:, 0]).tolist() == [0, 1, 2] * 5
    assert len(np.unique(steps.obs[::3])) == 5
    ends, never = (steps.truncated, steps.terminated)[:: 1 if truncates else -1]
    assert ends.tolist() == [False, False, True] * 5 and not never.any()


def test_memory_lasts_one_episode_across_calls_and_extras_are_stored():
    first, carry = rl.rollout(Remembering(), Count(3), steps=2, key=KEY)
    second, _ = rl.rollout(Remembering(), Count(3), carry, steps=4, key=KEY, explore=False)
    assert first.extras["seen"].tolist() + second.extras["seen"].tolist() == [0, 1, 2, 0, 1, 2]
    assert second.obs[0] == first.next_obs[-1]
    assert first.action.all() and not second.action.any()
    assert rl.example_transition(Count(), Remembering()).extras["seen"].dtype == jnp.int32


def test_both_kinds_of_key_give_the_same_rollout():
    new, old = (rl.rollout(idle, Count(), steps=4, key=key) for key in (jr.key(3), jr.PRNGKey(3)))
    assert_same(new, old)


def test_gradients_flow_within_an_episode_and_not_across_a_reset():
    env = rl.GymnaxEnv("Pendulum-v1", params={"max_steps_in_episode": 3})

    def speeds(torque):
        _, carry = rl.rollout(lambda obs, key: torque[None], env, steps=1, key=KEY)
        return rl.rollout(lambda obs, key: jnp.zeros(1), env, carry, steps=4, key=KEY)[0].obs[:, 2]

    slopes = jax.jacrev(speeds)(0.5)
    np.testing.assert_allclose(
        slopes, (speeds(jnp.array(0.6)) - speeds(jnp.array(0.4))) / 0.2, atol=1e-3
    )
    assert slopes[0] == pytest.approx(0.15) and slopes[2:].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("policy", "env", "steps", "message"),
    [
        (lambda obs, key: 0.5, Count(), 1, "`action` has dtype float"),
        (lambda obs, key: jnp.zeros(2, int), Count(), 1, r"`action` has shape \(2,\)"),
        ([Remembering(), Remembering()], Count(), 1, r"rl\.stack"),
        (idle, "CartPole-v1", 1, r"rl\.GymnaxEnv\('CartPole-v1'\)"),
        (idle, Count(), 0, "`steps` must be at least 1"),
    ],
)
def test_bad_rollouts_are_refused(policy, env, steps, message, without_type_checks):
    with pytest.raises((TypeError, ValueError), match=message):
        rl.rollout(policy, env, steps=steps, key=KEY)
