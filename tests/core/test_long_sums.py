"""Running statistics in float32. XLA's optimiser is on, since it could undo a compensated sum."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.core._sums import Moments

from ..helpers import KEY, Count, train

pytestmark = pytest.mark.usefixtures("optimized")


class Idle(rl.AbstractOnPolicyAgent):
    """Learns nothing, and reports its one number."""

    number: jax.Array

    population_shape = property(lambda self: self.number.shape)

    def step(self, obs, memory, *, key, explore=True):
        return 0, None, None

    def update(self, transitions, *, key):
        return self, {"number": self.number}


class Steady(Count):
    """Counts in integers, so that an episode can outlast 2**24 steps."""

    def reset(self, *, key):
        return 0, jnp.zeros(1)

    def step(self, state, action, *, key):
        return state + 1, rl.Step(jnp.zeros(1), self.reward, state + 1 >= self.length, False)


def idle_run(length, num_envs=1):
    env = Steady(length, reward=0.7)
    return rl.OnPolicyRun(Idle(jnp.float32(0.7)), env, num_envs=num_envs, horizon=1, key=KEY)


def test_a_record_of_ten_million_steps_and_its_one_episode():
    _, history = train(idle_run(10**7), 10**7, records=1)
    assert history.metrics["number"] == pytest.approx(0.7, rel=1e-6)
    assert history.episode_return == pytest.approx(7e6, rel=1e-6)


def test_a_record_of_more_episodes_than_an_int32_counts():
    from eqx_rl.runs._totals import Report, Totals, add_report

    one, zero = jnp.int32(1), jnp.float32(0)
    report = Report(jnp.int32(1001), jnp.float32(700.7), zero, one, zero, one, {}, {})
    empty = Totals.zeros((), report)
    array = jax.lax.fori_loop(0, 10**7, lambda _, x: add_report(x, report), empty.array)
    sums = Totals(empty.names, np.asarray(array)).sums()
    assert sums["episodes"] == 1001 * 10**7 and sums["updates"] == 10**7
    assert sums["total_return"] / sums["episodes"] == pytest.approx(0.7, rel=1e-6)


def test_evaluate_sums_a_long_episode_and_takes_a_limit_beyond_32_bits():
    env = Steady(3 * 10**6, reward=0.7)
    returns = rl.evaluate(lambda obs, key: 0, env, episodes=1, key=KEY, max_steps=1e10)
    assert returns == pytest.approx(2.1e6, rel=1e-6)


@eqx.filter_jit
def fed(moments, values, rounds):
    """`moments` after the batches `values`, one after another, `rounds` times over."""

    def once(_, moments):
        return jax.lax.scan(lambda moments, batch: (moments.add(batch), None), moments, values)[0]

    return jax.lax.fori_loop(0, rounds, once, moments)


def test_a_million_single_observations_far_from_zero():
    values = 300 + jr.normal(KEY, (10**6, 1)) + 2 * (jnp.arange(10**6) >= 500_000)[:, None]
    moments, exact = fed(Moments(()), values, 1), np.asarray(values, np.float64)
    assert (exact.mean(), exact.std()) == pytest.approx((301, 1.414), abs=0.005)
    assert moments.mean == pytest.approx(exact.mean(), abs=1e-4)
    assert moments.variance == pytest.approx(exact.var(), rel=1e-4)


def test_a_billion_observations_of_which_the_second_half_differs(optimized):
    first = jr.normal(KEY, (100, 500))
    halves = first, 2 * first + 1
    moments = Moments(())
    for values in halves:
        moments = fed(moments, values, 10**4)
    exact = np.asarray(halves, np.float64)
    assert moments.count == 10**9
    assert (moments.mean, moments.variance) == pytest.approx((exact.mean(), exact.var()), rel=1e-5)


def test_single_observations_still_count_after_a_billion():
    old = eqx.tree_at(lambda x: (x.mean, x.count), Moments(()), tuple(jnp.float32([300, 1e9])))
    moments = fed(old, jnp.full((10**4, 1), 310.0), 10**3)
    share = 1 / 101
    assert moments.count == 1.01e9 and moments.mean == pytest.approx(300 + 10 * share, abs=1e-4)
    assert moments.variance == pytest.approx((1 - share) * (1 + 100 * share), rel=1e-4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_target_follows(dtype):
    online = {"weights": jnp.ones(3, dtype), "count": jnp.int32(1)}
    target = rl.Target(jax.tree.map(jnp.zeros_like, online), tau=0.005)
    target = jax.lax.fori_loop(0, 600, lambda _, target: target.track(online), target)
    weights = target.model["weights"]
    assert weights.dtype == dtype and weights[0].item() == pytest.approx(1 - 0.995**600, abs=0.003)


def test_so_do_td3s_target_actor_and_the_weights_that_learn():
    learner = rl.Learner(jnp.ones(2, jnp.bfloat16), learning_rate=1e-4)
    learner = jax.lax.fori_loop(0, 5000, lambda _, x: x.apply(jnp.ones_like(x.model)), learner)
    assert learner.model.dtype == jnp.bfloat16 and learner.model.tolist() == [0.5, 0.5]

    space = rl.Box(-1, 1, (1,))
    actor = rl.DeterministicActor(space, space, hidden=(), key=KEY)
    bias = lambda actor: actor.mlp.layers[0].bias  # noqa: E731
    actor = eqx.tree_at(bias, actor, jnp.zeros(1, jnp.bfloat16))
    agent = rl.TD3(
        actor, rl.CriticEnsemble(space, space, hidden=(), key=KEY), learning_rate=0, tau=0.005
    )
    agent = eqx.tree_at(lambda agent: bias(agent.actor), agent, jnp.ones(1, jnp.bfloat16))
    steps = rl.Transition(
        *jnp.zeros((2, 1, 1)), jnp.zeros(1), jnp.zeros((1, 1)), *jnp.eye(2, 1) > 1
    )
    batch = rl.Batch(steps, jnp.ones(1, bool), jnp.ones(1), None)
    agent, _ = rl.scan(lambda agent, key: agent.update_actor(batch, key=key), agent, 600, key=KEY)
    assert bias(agent.target_actor).item() == pytest.approx(0.95, abs=0.005)


def test_casting_a_finished_agent_is_refused():
    target = eqx.tree_at(lambda x: x.model, rl.Target(jnp.ones(2)), jnp.ones(2, jnp.bfloat16))
    with pytest.raises(TypeError, match="Cast the network first"):
        target.track(target.model)
