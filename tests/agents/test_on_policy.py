import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from scipy import stats

import eqx_rl as rl

from ..helpers import KEY, Aim, Count, Duet, Lock, Table, assert_close, keys, train, window

SMALL = {"hidden": (32,), "num_envs": 8, "horizon": 8, "num_minibatches": 2, "learning_rate": 5e-3}


def one_env(steps):
    return jax.tree.map(lambda x: x[:, None], steps)


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        # The last step is 4 + 0.5 * 30, and each before it r + 0.25 * (V + G').
        ({}, [6.4375, 11.75, 19]),
        ({"truncated": [1]}, [6.5, 12, 19]),
        ({"terminated": [1]}, [4, 2, 19]),
        ({"terminated": [1], "truncated": [1]}, [4, 2, 19]),
        ({"terminated": [2]}, [5.5, 8, 4]),
    ],
)
def test_lambda_returns_by_hand(ends, expected):
    returns = rl.lambda_returns(window([1, 2, 4], **ends), jnp.array([10, 20, 30]), 0.5, 0.5)
    assert returns.tolist() == expected


def test_lambda_returns_less_values_are_the_generalised_advantages():
    rewards, values = np.random.default_rng(0).normal(size=(2, 7))
    errors = rewards[:6] + 0.9 * values[1:] - values[:6]
    advantages = [errors[t:] @ (0.9 * 0.8) ** np.arange(6 - t) for t in range(6)]
    returns = rl.lambda_returns(window(rewards[:6]), values[1:], 0.9, 0.8)
    np.testing.assert_allclose(returns - values[:6], advantages, atol=1e-5)
    with pytest.raises(ValueError, match=r"shape \(steps,\)"):
        rl.lambda_returns(window([1, 2]), jnp.ones((2, 1)), 0.9, 0.8)


def test_each_epoch_sees_every_sample_once_in_a_new_order():
    def note(seen, loss, minibatch, key):
        numbers = minibatch[0].reward
        model = jnp.concatenate([seen.model[25:], numbers])
        return eqx.tree_at(lambda x: x.model, seen, model), numbers.sum()

    agent, steps = rl.PQN(Table([[0]]), num_epochs=2, num_minibatches=4), window(range(100))
    seen, mean = agent.epochs.train(
        note, rl.Learner(jnp.zeros(200)), abs, (one_env(steps),), key=KEY
    )
    first, second = np.reshape(seen.model, (2, 100)).tolist()
    assert sorted(first) == sorted(second) == list(range(100)) and mean == 4950 / 4
    assert abs(np.corrcoef([first, second, range(100)]) - np.eye(3)).max() < 0.3
    with pytest.raises(ValueError, match="99 steps into 4 equal minibatches"):
        agent.update(one_env(window([0] * 99)), key=KEY)


def test_a_ppo_update_follows_the_equations():
    actor = rl.CategoricalActor(rl.Discrete(4), rl.Discrete(2), hidden=(), key=KEY)
    actor = jax.tree.map(jnp.zeros_like, actor)
    plain = {"normalize_advantages": False, "normalize_values": False, "max_grad_norm": None}
    once = {"num_epochs": 1, "num_minibatches": 1, "optimizer": optax.sgd, "learning_rate": 1.0}
    agent = rl.PPO(actor, Table([1, 0, 0, 10]), gamma=0.5, lambda_=0, **plain, **once)
    # Ratios of 2, 2 and 1, with advantages of 1, -2 and 5: only the first is cut off by the clip.
    extras = {"draw": jnp.zeros(3, int), "log_prob": jnp.log(jnp.array([0.25, 0.25, 0.5]))}
    steps = window([2, -1, 1], truncated=[2], extras=extras)
    agent, info = agent.update(one_env(steps), key=KEY)
    assert info.policy_loss == pytest.approx(-(1.2 * 1 + 2 * -2 + 5) / 3)
    assert info.value_loss == pytest.approx((1 + 4 + 25) / 6)
    assert (info.entropy, info.clipped) == pytest.approx((np.log(2), 2 / 3))
    push = (2 * -2 + 5) / 3 * 0.5
    np.testing.assert_allclose(agent.actor.mlp.layers[0].bias, [push, -push], rtol=1e-5)
    np.testing.assert_allclose(agent.critic.values, [1 + 0.5 * (1 - 2 + 5) / 3, 0, 0, 10])


PLAIN = {"normalize_advantages": False, "normalize_values": False, "max_grad_norm": None}


def table_ppo(**settings):
    actor = rl.CategoricalActor(rl.Discrete(4), rl.Discrete(2), hidden=(), key=KEY)
    settings = PLAIN | {"num_minibatches": 1, "optimizer": optax.sgd, "gamma": 0.0} | settings
    return rl.PPO(jax.tree.map(jnp.zeros_like, actor), Table([1, 0, 0, 0]), **settings)


def paid(reward):
    extras = {"draw": jnp.zeros(1, int), "log_prob": jnp.log(jnp.array([0.5]))}
    return one_env(window([reward], extras=extras))


@pytest.mark.parametrize(("value_clip", "value"), [(None, 8), (5.0, 7), (1.0, 5)])
def test_a_value_stops_once_it_is_further_than_value_clip_from_the_old_one(value_clip, value):
    # Each epoch halves the distance to 9: from 1 to 5, 7 and 8.
    agent = table_ppo(learning_rate=1.0, num_epochs=3, value_clip=value_clip)
    assert agent.update(paid(9), key=KEY)[0].critic.values[0] == value


def test_each_member_stops_before_its_first_minibatch_beyond_max_kl():
    def update(num_epochs, max_kl=None):
        agent = table_ppo(learning_rate=0.05, clip=10.0, num_epochs=num_epochs, max_kl=max_kl)
        agent, info = agent.update(paid(3), key=KEY)
        return (agent.actor, agent.critic), info

    ends = [update(n) for n in range(1, 5)]
    kls = np.diff([n * info.kl for n, (_, info) in enumerate(ends, 1)], prepend=0)
    assert (np.diff(kls) > 0).all()
    limits = jnp.array([kls[1] / 2, (kls[2] + kls[3]) / 2, 1e9])
    networks, infos = eqx.filter_vmap(lambda limit: update(4, limit))(limits)
    for member, (steps, reports) in enumerate([(1, 2), (3, 4), (4, 4)]):
        assert_close(rl.member(networks, member), ends[steps - 1][0], 1e-6)
        assert_close(rl.member(infos, member), ends[reports - 1][1], 1e-6)


def test_pqn_targets_take_the_best_legal_action():
    legal = jnp.array([[False, True, True]] * 2)
    steps = window([1, 2], obs=rl.Masked(0, legal[0]), action=2, truncated=[1])
    steps = eqx.tree_at(lambda x: x.next_obs, steps, rl.Masked(jnp.array([1, 1]), legal))
    once = {"num_epochs": 1, "num_minibatches": 1, "optimizer": optax.sgd, "learning_rate": 1.0}
    agent = rl.PQN(Table([[0, 0, 0], [8, 4, 6]]), gamma=0.5, lambda_=0.5, **once)
    agent, info = agent.update(one_env(steps), key=KEY)
    targets = np.array([1 + 0.25 * (6 + 5), 2 + 0.5 * 6])
    assert agent.q_network.values[0].tolist() == [0, 0, targets.mean()]
    assert info.loss == pytest.approx((targets**2).mean() / 2)


def test_gaussian_draws_keep_their_density_at_saturation():
    actor = rl.GaussianActor(rl.Box(0, 1, (1,)), rl.Box(0, 5, (1,)), hidden=(), key=KEY)
    actor = eqx.tree_at(lambda a: a.mlp.layers[0].bias, actor, jnp.array([20.0, 0.0]))
    action, draw, log_prob = actor.propose(jnp.zeros(1), key=KEY)
    assert action == 5 and log_prob == pytest.approx(stats.norm.logpdf(draw[0], 20), abs=1e-5)
    again, entropy = actor.assess(jnp.zeros(1), draw)
    assert again == log_prob
    assert entropy == pytest.approx(float(stats.norm.entropy() + np.log(4) - 2 * draw[0]), rel=1e-5)


def population(name, env, **settings):
    def make(key):
        return getattr(rl.presets, name)(env, **SMALL | settings, key=key)

    return eqx.filter_jit(eqx.filter_vmap(make))(keys(4))


@pytest.mark.parametrize("name", ["ppo", "pqn"])
@pytest.mark.slow
def test_discrete_agents_learn_within_their_masks(name):
    settings = {"epsilon": 0.5} if name == "pqn" else {"entropy_weight": 0.1}
    runs, history = train(population(name, Lock(), **settings), 10_000, donate=True)
    assert rl.evaluate(runs.agent, Lock(), episodes=2, key=KEY).tolist() == [[1, 1]] * 4
    assert history.episode_return.max() <= 1 and not history.diverged.any()  # Illegal pays 3.


@pytest.mark.slow
def test_ppo_learns_continuous_actions_and_resumes_exactly():
    start = population("ppo", Aim(), learning_rate=1e-3, entropy_weight=0.1)
    runs, history = train(start, 10_000)
    assert rl.evaluate(runs.agent, Aim(), episodes=64, key=KEY).mean(1).min() > -0.2
    assert (runs.steps == 10_048).all() and (runs.agent.updates == 157).all()
    assert history.episodes.sum(1).tolist() == [10_048] * 4
    assert_close(train(train(start, 3_000)[0], 7_000)[0], runs, tolerance=0)
    assert rl.member(runs.agent, 0).normalize(jnp.array([2.0])) == pytest.approx(0, abs=0.05)


def test_the_first_pass_sees_the_steps_as_the_actor_did():
    run = rl.presets.ppo(Aim(), **SMALL | {"num_epochs": 1, "num_minibatches": 1}, key=KEY)
    _, report = eqx.filter_jit(lambda run: run.step())(run)
    assert abs(report.metrics["kl"]) < 1e-6 and report.metrics["clipped"] == 0


def test_each_agent_of_a_team_learns_from_its_own_reward():
    def make(key):
        network = rl.QNetwork(rl.Discrete(2), rl.Discrete(2), hidden=(), key=key)
        return rl.PQN(network, learning_rate=0.05)

    team = rl.Team(eqx.filter_vmap(make)(keys(2)))
    run, _ = train(rl.OnPolicyRun(team, Duet(), num_envs=4, horizon=4, key=KEY), 500)
    assert run.agent.act(jnp.zeros(2, int), key=KEY, explore=False).tolist() == [0, 1]


def test_parts_that_do_not_fit_are_named(without_type_checks):
    env, sizes = Count(), {"num_envs": 2, "horizon": 2, "key": KEY}
    spaces = env.observation_space, env.action_space
    actor, network = rl.CategoricalActor(*spaces, key=KEY), rl.QNetwork(*spaces, key=KEY)
    agent = rl.PPO(actor, rl.ValueNetwork(spaces[0], key=KEY))
    buffer = rl.ReplayBuffer(rl.example_transition(env), 10)
    with pytest.raises(TypeError, match=r"goes in an `rl\.OnPolicyRun`"):
        rl.OffPolicyRun(agent, env, buffer, batch_size=1, warmup_steps=1, key=KEY)
    with pytest.raises(TypeError, match=r"goes in an `rl\.OffPolicyRun`"):
        rl.OnPolicyRun(rl.DQN(network), env, **sizes)
    with pytest.raises(TypeError, match="must have a method `propose`"):
        rl.PPO(network, network)
    with pytest.raises(ValueError, match="must give a scalar"):
        rl.OnPolicyRun(rl.PPO(actor, network), env, **sizes)
    with pytest.raises(TypeError, match="CategoricalActor needs a `Discrete`"):
        rl.OnPolicyRun(agent, Aim(), **sizes)
    with pytest.raises(ValueError, match="chooses among 3 actions"):
        wide = rl.CategoricalActor(spaces[0], rl.Discrete(3), key=KEY)
        rl.OnPolicyRun(rl.PPO(wide, agent.critic), env, **sizes)
    with pytest.raises(ValueError, match="needs the `extras`"):
        agent.update(one_env(window([1])), key=jr.key(0))
    with pytest.raises(ValueError, match=r"leading axes \[steps, envs\]"):
        rl.PQN(network).update(window([1]), key=KEY)


def test_one_pass_through_a_shared_encoder_learns_what_two_would(monkeypatch):
    env = rl.GymnaxEnv("CartPole-v1")
    spaces = env.observation_space, env.action_space
    encoder = eqx.nn.Sequential([eqx.nn.Linear(4, 8, key=KEY), eqx.nn.Dropout(0.25)])
    actor = rl.CategoricalActor(*spaces, encoder=encoder, key=KEY)
    critic = rl.ValueNetwork(spaces[0], encoder=encoder, key=KEY)
    agent = rl.PPO(actor, critic, optimizer=optax.sgd, learning_rate=0.1, num_minibatches=1)
    collect = jax.vmap(lambda key: rl.rollout(agent, env, steps=8, key=key)[0], out_axes=1)
    steps = collect(keys(2))

    def learned():
        return eqx.filter_jit(lambda x: x.update(steps, key=KEY)[0])(agent).actor.encoder[0].weight

    once = learned()
    monkeypatch.setattr("eqx_rl.agents._ppo.encoded_once", lambda networks, obs, key: networks)
    np.testing.assert_allclose(once, learned(), atol=1e-6)
    assert np.abs(once - encoder[0].weight).max() > 1e-4
