"""Gradients through `rollout`, and the agents that follow them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqx_rl as rl

from ..helpers import KEY, Aim, Count, assert_same, assert_slopes, keys, train


def test_pendulum_gradients_agree_with_finite_differences():
    def total(weights, actions, start, gravity):
        env = rl.GymnaxEnv("Pendulum-v1", params={"g": gravity})
        state, obs = env.reset(key=KEY)
        carry = rl.Carry(state.replace(theta=start[0], theta_dot=start[1]), obs, 0)
        planned, carry = rl.rollout(rl.OpenLoop(actions), env, carry, steps=5, key=KEY)
        carry = rl.Carry(carry.state, carry.obs)
        steered, _ = rl.rollout(lambda obs, key: weights @ obs, env, carry, steps=10, key=KEY)
        return planned.reward.sum() + steered.reward.sum()

    point = jnp.array([[0.3, -0.2, 0.1]]), jnp.full((5, 1), 0.5), jnp.array([0.2, -0.3]), 5.0
    assert_slopes(total, *point, step=1e-2)


def test_rematerialisation_keeps_the_gradient_and_saves_memory():
    env = rl.GymnaxEnv("Pendulum-v1")
    actor = rl.DeterministicActor(env.observation_space, env.action_space, hidden=(200,), key=KEY)

    def gradient(remat):
        def total(weights):
            policy = eqx.combine(weights, actor)
            return rl.rollout(policy, env, steps=150, key=KEY, remat=remat)[0].reward.sum()

        weights = eqx.filter(actor, eqx.is_inexact_array)
        compiled = jax.jit(jax.grad(total)).lower(weights).compile()
        return float(
            compiled(weights).mlp.layers[1].bias[0]
        ), compiled.memory_analysis().temp_size_in_bytes

    (kept, large), (recomputed, small) = gradient(False), gradient(True)
    assert recomputed == pytest.approx(kept, rel=1e-3) and small < large / 5


def test_a_task_without_gradients_says_so():
    def final_speed(gravity):
        env = rl.GymnaxEnv("CartPole-v1", params={"gravity": gravity})
        return rl.rollout(lambda obs, key: 0, env, steps=3, key=KEY)[0].next_obs[-1, 1]

    with pytest.raises(TypeError, match="no gradients through CartPole-v1"):
        jax.grad(jax.jit(final_speed))(9.8)


def test_discrete_actions_give_no_gradient_to_a_policy_but_steps_may_be_data():
    env = Count()
    actor = rl.CategoricalActor(env.observation_space, env.action_space, hidden=(), key=KEY)
    agent = rl.PPO(actor, actor)

    def total(policy, env=env):
        return rl.rollout(policy, env, steps=3, key=KEY)[0].reward.sum()

    def reinforce(agent):
        steps, _ = rl.rollout(agent, env, steps=3, key=KEY)
        return (steps.extras["log_prob"] * jax.lax.stop_gradient(steps.reward)).sum()

    with pytest.raises(TypeError, match="actions are discrete"):
        eqx.filter_grad(total)(agent)
    with pytest.raises(TypeError, match="actions are discrete"):
        jax.grad(lambda w: total(lambda obs, key: jnp.argmax(w * obs)))(jnp.ones(2))
    assert eqx.filter_grad(reinforce)(agent).actor.mlp.layers[0].bias.all()
    assert eqx.filter_grad(lambda env: total(agent, env))(env).reward == 3


def test_an_open_loop_starts_again_with_each_episode():
    steps, _ = rl.rollout(rl.OpenLoop([0, 1]), Count(3), steps=6, key=KEY)
    assert steps.action.tolist() == [0, 1, 1, 0, 1, 1]
    with pytest.raises(ValueError, match="leading axis"):
        rl.OpenLoop(1)


class Push(rl.AbstractEnv):
    """Adds the action to a position, which is the reward, for two steps."""

    truncates: bool = eqx.field(static=True)
    kink: float = eqx.field(static=True, default=0.0)
    observation_space = action_space = property(lambda self: rl.Box(-9, 9, ()))

    def reset(self, *, key):
        return (0.0, 0), 0.0

    def step(self, state, action, *, key):
        position, done = state[0] + action, state[1] == 1
        reward = position + (jnp.sqrt(0 * action) if self.kink else 0)
        flags = (False, done) if self.truncates else (done, False)
        return (position, state[1] + 1), rl.Step(position, reward, *flags)


class Constant(eqx.Module):
    action: jax.Array

    def __call__(self, obs):
        return self.action

    def sample(self, obs, *, key):
        return self.action, 0.0


def first_update(agent, env):
    run = rl.OnPolicyRun(agent, env, num_envs=2, horizon=3, key=KEY)
    run, report = eqx.filter_jit(lambda run: run.step())(run)
    return run.agent, report.metrics


PLAIN = {"gamma": 0.5, "optimizer": optax.sgd, "learning_rate": 1.0, "max_grad_norm": None}


@pytest.mark.parametrize(
    ("critic", "truncates", "slope"),
    [
        # A whole episode pays a + 0.5 * 2a, and the step that starts the next pays a.
        (None, True, 3),
        # With V(x) = 4x, the cut step gains 0.5 * 4a, and a truncated episode 0.25 * 8a.
        (lambda obs: 4 * obs, False, 5),
        (lambda obs: 4 * obs, True, 7),
    ],
)
def test_the_actor_climbs_each_stretch_of_the_horizon(critic, truncates, slope):
    actor = Constant(jnp.zeros(()))
    agent = rl.SHAC(actor, critic, num_minibatches=1, **PLAIN) if critic else rl.APG(actor, **PLAIN)
    if critic:
        # A critic that has seen no return counts for nothing. These leave its units as they are.
        assert first_update(agent, Push(truncates))[0].actor.action == pytest.approx(1)
        seen = agent.return_moments.add(jnp.array([-1.0, 1.0]))
        agent = eqx.tree_at(lambda agent: agent.return_moments, agent, seen)
    agent, metrics = first_update(agent, Push(truncates))
    assert agent.actor.action == metrics["grad_norm"] == pytest.approx(slope / 3)


def test_the_first_rollout_counts_for_the_scale_of_its_own_rewards():
    def first_action(unit):
        agent = rl.ScaledRewards(rl.APG(Constant(jnp.ones(())), **PLAIN), by="largest")
        return first_update(agent, rl.MapReward(Push(True), lambda x: unit * x))[0].actor.action

    assert first_action(1000.0) == pytest.approx(first_action(1.0))


def test_a_gradient_that_is_not_finite_is_skipped_and_counted():
    before = rl.APG(Constant(jnp.ones(())))
    after, metrics = first_update(before, Push(True, kink=1.0))
    assert_same(after.learner, before.learner)
    assert after.skipped == after.updates == metrics["skipped"] == 1 and metrics["grad_norm"] == 0


@pytest.mark.parametrize("name", ["apg", "shac"])
@pytest.mark.slow
def test_pathwise_agents_learn_to_aim(name):
    def make(key):
        settings = {"hidden": (16,), "num_envs": 4, "horizon": 4, "learning_rate": 1e-2}
        return getattr(rl.presets, name)(Aim(), **settings, key=key)

    runs, history = train(eqx.filter_jit(eqx.filter_vmap(make))(keys(4)), 4000, donate=True)
    assert rl.evaluate(runs.agent, Aim(), episodes=64, key=KEY).mean(1).min() > -0.2
    assert not np.any(runs.agent.skipped) and not history.diverged.any()
    with pytest.raises(TypeError, match="continuous action space"):
        getattr(rl.presets, name)(Count(), key=KEY)
