import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import eqx_rl as rl
from eqx_rl.networks._densities import squash

from ..helpers import KEY, assert_close, assert_same, batch_of, differ, keys, window

NOISE, GAMMA, RATE, TAU, ALPHA = 0.3, 0.9, 0.1, 0.25, 0.5
OBS, ACTION, REWARD, NEXT_OBS = np.array(
    [[0.5, -1, 2], [0.2, -0.4, 0.9], [1, 0, -2], [1.5, 0.3, -1]]
)
GOES_ON, WEIGHTS = np.array([1, 0, 1]), np.array([1, 0.5, 0.25])
ACTOR, CRITICS, TARGETS = [0.4, -0.5], [[1, 2], [-1, 0.5]], [[0.5, 1], [2, -1]]


class Actor(eqx.Module):
    """Mean `p[0] * obs` and log-spread `p[1]`, with a known draw of the noise."""

    p: jax.Array

    def __call__(self, obs):
        return jnp.tanh(self.p[0] * obs)

    def sample(self, obs, *, key):
        action, log_prob = squash(self.p[:1] * obs, jnp.exp(self.p[1:]), jnp.array([NOISE]))
        return action[0], log_prob

    def perturb(self, action, noise):
        return jnp.clip(action + noise, -1, 1)


class Critics(eqx.Module):
    w: jax.Array
    num_critics = property(lambda self: len(self.w))

    def __call__(self, obs, action, *, key=None, only=...):
        return (self.w[:, 0] * obs + self.w[:, 1] * action)[only]


def tiny(kind=rl.SAC, targets=TARGETS, **settings):
    if kind is rl.SAC:
        settings = {"temperature": ALPHA, "target_entropy": -1} | settings
    settings = {
        "learning_rate": RATE,
        "gamma": GAMMA,
        "tau": TAU,
        "optimizer": optax.sgd,
    } | settings
    agent = kind(Actor(jnp.array(ACTOR)), Critics(jnp.array(CRITICS)), **settings)
    return eqx.tree_at(
        lambda agent: agent.target_critics, agent, Critics(jnp.array(targets, float))
    )


def the_batch():
    ends = [{}, {"terminated": [0]}, {"truncated": [0]}]
    windows = [
        window([r], obs=o, action=a, next_obs=jnp.array([n]), **end)
        for o, a, r, n, end in zip(OBS, ACTION, REWARD, NEXT_OBS, ends)
    ]
    return batch_of(*windows, weights=WEIGHTS)


def q(w, obs, action):
    return np.asarray(w) @ np.stack([obs, action])


def policy(p, obs):
    action = np.tanh(p[0] * obs + np.exp(p[1]) * NOISE)
    return action, -(NOISE**2) / 2 - np.log(2 * np.pi) / 2 - p[1] - np.log(1 - action**2)


def descend(loss, x):
    """One step of SGD, by central differences in float64."""
    x = np.array(x, float)
    nudges = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return x - RATE * np.reshape([(loss(x + h) - loss(x - h)) / 2e-6 for h in nudges], x.shape)


def expected_critics(next_value):
    def errors(w):
        return q(w, OBS, ACTION) - (REWARD + GAMMA * GOES_ON * next_value)

    return descend(lambda w: np.mean(WEIGHTS * errors(w) ** 2 / 2), CRITICS), errors(CRITICS)


@pytest.mark.parametrize("combine", [np.min, np.mean])
def test_one_sac_update_is_the_papers(combine):
    action, log_prob = policy(ACTOR, NEXT_OBS)
    critics, errors = expected_critics(q(TARGETS, NEXT_OBS, action).min(0) - ALPHA * log_prob)

    def actor_loss(p):
        action, log_prob = policy(p, OBS)
        return np.mean(ALPHA * log_prob - combine(q(critics, OBS, action), 0))

    excess_entropy = -policy(ACTOR, OBS)[1].mean() + 1
    agent = tiny(pessimistic_actor=combine is np.min)
    agent, info = eqx.filter_jit(agent.update)(the_batch(), key=KEY)
    for got, expected in [
        (info.priorities, np.abs(errors).mean(0)),
        (agent.critics.w, critics),
        (agent.target_critics.w, (1 - TAU) * np.array(TARGETS) + TAU * critics),
        (agent.actor.p, descend(actor_loss, ACTOR)),
        (agent.temperature, ALPHA * np.exp(-RATE * np.sign(excess_entropy))),  # Adam's first step.
    ]:
        np.testing.assert_allclose(got, expected, rtol=1e-4)


def test_one_td3_update_is_the_papers():
    agent = tiny(rl.TD3, target_noise=0, actor_period=1)
    agent = eqx.tree_at(lambda agent: agent.target_actor.p, agent, jnp.array([-1.0, 0]))
    critics, errors = expected_critics(q(TARGETS, NEXT_OBS, np.tanh(-NEXT_OBS)).min(0))
    actor = descend(lambda p: -q(critics, OBS, np.tanh(p[0] * OBS))[0].mean(), ACTOR)
    agent, info = eqx.filter_jit(agent.update)(the_batch(), key=KEY)
    np.testing.assert_allclose(info.priorities, np.abs(errors).mean(0), rtol=1e-4)
    np.testing.assert_allclose(agent.actor.p, actor, rtol=1e-4)
    np.testing.assert_allclose(agent.target_actor.p, TAU * actor + [TAU - 1, 0], rtol=1e-4)


def test_td3s_noise_has_its_spread_and_its_clip():
    agent = tiny(rl.TD3, [[0, 1], [0, 1]], exploration_noise=0.2, target_noise=5, noise_clip=0.4)
    actions = jax.vmap(lambda key: agent.act(0.0, key=key))(keys(4000))
    assert (
        actions.std() == pytest.approx(0.2, abs=0.01)
        and agent.act(0.0, key=KEY, explore=False) == 0
    )
    values = jax.vmap(lambda key: agent._next_values(0.0, key)[0].min())(keys(100))
    assert (values.min(), values.max()) == pytest.approx((-0.4, 0.4))


def test_n_step_targets_bootstrap_from_the_last_step():
    agent = tiny(n_steps=2, temperature=0, learn_temperature=False, targets=[[1, 0], [2, 0]])
    steps = window([1, 2], obs=0.0, action=0.0, next_obs=jnp.array([50.0, 10]))
    agent, info = agent.update(batch_of(steps), key=KEY)
    assert info.priorities[0] == pytest.approx(1 + 0.9 * 2 + 0.81 * 10) and agent.temperature == 0


def test_the_target_is_the_minimum_of_a_subset_drawn_for_each_batch():
    critics = Critics(jnp.array([[1.0, 0], [2, 0], [3, 0]]))
    settings = {"temperature": 0, "learn_temperature": False, "gamma": 1, "num_target_critics": 2}
    agent = rl.SAC(Actor(jnp.array(ACTOR)), critics, **settings)
    batch = batch_of(*[window([0], obs=0.0, action=0.0, next_obs=jnp.ones(1))] * 2)
    targets = jax.vmap(lambda key: agent.update_critics(batch, key=key)[1].priorities)(keys(3000))
    assert (targets[:, 0] == targets[:, 1]).all()
    shares = np.bincount(np.round(targets[:, 0]).astype(int), minlength=4) / 3000
    np.testing.assert_allclose(shares, [0, 2 / 3, 1 / 3, 0], atol=0.03)


def test_the_separate_updates_make_up_the_whole():
    agent, batch = tiny(), the_batch()
    by_parts, _ = agent.update_critics(batch, key=KEY)
    assert_same(by_parts.actor, agent.actor)
    by_parts, info = by_parts.update_actor(batch, key=KEY)
    assert_close(by_parts.update_temperature(info.entropy), agent.update(batch, key=KEY)[0])


def test_td3_reports_on_its_actor_as_sac_does():
    _, info = tiny(rl.TD3).update_actor(the_batch(), key=KEY)
    expected = -q(CRITICS, OBS, np.tanh(ACTOR[0] * OBS))[0].mean()
    np.testing.assert_allclose(info.loss, expected, rtol=1e-4)


def test_the_one_learning_rate_governs_all_parts():
    agent = eqx.tree_at(lambda agent: agent.learning_rate, tiny(), jnp.float32(0))
    updated, _ = agent.update(the_batch(), key=KEY)
    for name in ("actor", "critics", "temperature"):
        assert_same(getattr(updated, name), getattr(agent, name))


def test_each_member_updates_its_actor_on_its_own_period_and_all_skip_for_real():
    calls = []

    def watched_sgd(rate):
        jax.debug.callback(lambda: calls.append(1))
        return optax.sgd(rate)

    agents = eqx.filter_vmap(lambda n: tiny(actor_period=n, optimizer=watched_sgd))(
        jnp.array([2, 3])
    )
    update = eqx.filter_jit(eqx.filter_vmap(lambda agent: agent.update(the_batch(), key=KEY)[0]))
    moved, steps = [], []
    for _ in range(6):
        calls.clear()
        old, agents = agents, jax.block_until_ready(update(agents))
        jax.effects_barrier()
        moved.append((agents.actor.p != old.actor.p).any(1).tolist())
        assert (agents.temperature != old.temperature).tolist() == moved[-1]
        assert differ(agents.critics, old.critics)
        steps.append(len(calls))
    assert np.array(moved).T.tolist() == [[0, 1, 0, 1, 0, 1], [0, 0, 1, 0, 0, 1]]
    assert steps == [1, 2, 2, 2, 1, 2]


@pytest.mark.slow
def test_twenty_updates_with_fresh_priorities_on_mixed_observations():
    space = {
        "image": rl.Box(0, 255, (6, 6, 1), np.uint8),
        "state": (rl.Box(-1, 1, (2,)), rl.Discrete(3)),
    }
    actions, rng = rl.Box(-1, 2, (2, 2)), np.random.default_rng(0)
    actor = rl.GaussianActor(space, actions, hidden=(8,), key=KEY)
    critics = rl.CriticEnsemble(space, actions, hidden=(8,), dropout=0.1, layer_norm=True, key=KEY)
    agent = rl.Normalized(rl.SAC(actor, critics, actor_period=20), space)
    obs = {
        "image": rng.integers(0, 256, (50, 6, 6, 1), np.uint8),
        "state": (rng.normal(size=(50, 2)), rng.integers(0, 3, 50)),
    }
    no = np.zeros(50, bool)
    data = rl.Transition(obs, rng.uniform(-1, 2, (50, 2, 2)), rng.normal(size=50), obs, no, no)
    buffer = rl.PrioritizedReplayBuffer(jax.tree.map(lambda x: x[0], data), 64).fill(data)

    @eqx.filter_jit(donate="all")
    def learn(agent, buffer, key):
        def once(carry, key):
            (agent, buffer), (sample_key, update_key) = carry, jr.split(key)
            batch = buffer.sample(32, key=sample_key, window=agent.window)
            agent, info = agent.update(batch, key=update_key)
            return (agent, buffer.update_priorities(batch.ids, info.priorities)), info

        return rl.scan(once, (agent, buffer), 20, key=key)

    (agent, buffer), info = learn(agent.observe(data), buffer, jr.key(1))
    assert info.priorities.shape == (20, 32) and np.isfinite(info.loss).all()
    assert len(np.unique(buffer._tree.priorities(jnp.arange(50)))) == 50
    assert (
        agent.agent.actor_learner.updates == 1 and buffer._ring.items.obs["image"].dtype == np.uint8
    )
    assert actions.contains(agent.act(jax.tree.map(lambda x: x[0], obs), key=KEY))


def test_bad_agents_are_named(without_type_checks):
    with pytest.raises(ValueError, match="minimum over 3 of 2 critics"):
        tiny(num_target_critics=3)
    with pytest.raises(ValueError, match="give `target_entropy`"):
        tiny(target_entropy=None)
    with pytest.raises(ValueError, match="`temperature` must be at least"):
        tiny(temperature=0)
    with pytest.raises(TypeError, match=r"rl\.GaussianActor"):
        rl.SAC(eqx.nn.Linear(1, 1, key=KEY), Critics(jnp.ones((2, 2))))
    with pytest.raises(TypeError, match="SAC needs a continuous action space"):
        tiny().check_spaces(rl.Box(0, 1), rl.Discrete(2))
