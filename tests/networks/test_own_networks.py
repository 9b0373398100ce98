"""Networks with parts of the user's: encoders, bodies, frozen weights, dropout and batch norm."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqx_rl as rl

from ..helpers import (
    KEY,
    Aim,
    Count,
    Lock,
    assert_close,
    assert_same,
    differ,
    keys,
    slow_for,
    train,
)

OBS, ACTIONS, BOX = rl.Box(-1, 1, (3,)), rl.Discrete(2), rl.Box(-1, 1, (2,))
X = jnp.array([0.5, -0.25, 1.0])


def linear(in_size, out_size, seed=0):
    return eqx.nn.Linear(in_size, out_size, key=jax.random.key(seed))


class Torso(eqx.Module):
    """It has one of each kind of part, and requires a key."""

    frozen: rl.Frozen
    norm: rl.BatchNorm
    dropout: eqx.nn.Dropout
    layer: eqx.nn.Linear
    size: int = eqx.field(static=True)

    def __init__(self, key):
        self.frozen, self.norm = rl.Frozen(eqx.nn.Linear(1, 4, key=key)), rl.BatchNorm(4)
        self.dropout, self.layer, self.size = eqx.nn.Dropout(0.25), linear(4, 4), 4

    def __call__(self, obs, *, key):
        x = jnp.ravel(jax.tree.leaves(obs)[0]).astype(float)
        return self.layer(self.dropout(self.norm(self.frozen(x)), key=jax.random.split(key)[0]))


NETWORKS = {
    "q": lambda **parts: rl.QNetwork(OBS, ACTIONS, **parts, key=KEY),
    "value": lambda **parts: rl.ValueNetwork(OBS, **parts, key=KEY),
    "categorical": lambda **parts: rl.CategoricalActor(OBS, ACTIONS, **parts, key=KEY),
    "gaussian": lambda **parts: rl.GaussianActor(OBS, BOX, **parts, key=KEY),
    "deterministic": lambda **parts: rl.DeterministicActor(OBS, BOX, **parts, key=KEY),
    "representation": lambda **parts: rl.Representation(OBS, **parts, key=KEY),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_its_head_on_its_body_on_its_encoder(name):
    encoder, body = linear(3, 5), linear(5, 7)
    network = NETWORKS[name](encoder=encoder, body=body)
    assert len(network.mlp.layers) == 1
    assert_close(network._outputs(X, None), network.mlp(body(encoder(X))))
    assert len(NETWORKS[name](body=linear(3, 7), hidden=(4,)).mlp.layers) == 2
    assert len(NETWORKS[name](encoder=encoder).mlp.layers) == len(NETWORKS[name]().mlp.layers)


@pytest.mark.parametrize(("inputs", "layers"), [(5 + 2, 1), (5, 3)])
def test_a_critics_body_takes_the_action_if_it_has_room_for_it(inputs, layers):
    encoder, body, action = linear(3, 5), linear(inputs, 4), jnp.array([0.5, -0.5])
    critics = rl.CriticEnsemble(OBS, BOX, num_critics=3, encoder=encoder, body=body, key=KEY)
    head = rl.member(critics._critics.mlp, 2)
    join = lambda x: jnp.concatenate([x, action])  # noqa: E731
    expected = head(body(join(encoder(X))) if inputs == 7 else join(body(encoder(X))))
    assert len(head.layers) == layers and len(np.unique(critics(X, action))) == 3
    assert_close(critics(X, action, only=jnp.array([2])), expected)


class Keyless(eqx.Module):
    dropout: eqx.nn.Dropout

    def __call__(self, x):
        return self.dropout(x)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda: {"encoder": linear(4, 5)}, r"`encoder` fails on one observation, float32\[3\]"),
        (lambda: {"body": linear(4, 5)}, r"`body` fails on the features, float32\[3\]"),
        (lambda: {"encoder": lambda obs: obs[None]}, r"one vector.*gave float32\[1, 3\]"),
        (lambda: {"body": eqx.nn.BatchNorm(3, "batch", mode="batch")}, r"use `rl\.BatchNorm`"),
        (lambda: {"body": Keyless(eqx.nn.Dropout())}, "a parameter `key=None`"),
        (lambda: {"body": linear(3, 5), "layer_norm": True}, "`layer_norm`.*pass `hidden=`"),
    ],
)
def test_a_part_that_does_not_fit_is_refused(parts, message):
    with pytest.raises(ValueError, match=message):
        NETWORKS["q"](**parts())


def test_frozen_weights_pass_gradients_on_and_escape_weight_decay_and_averaging():
    model = linear(3, 3), rl.Frozen(linear(3, 1, seed=1))
    learner = rl.Learner(model, learning_rate=0.1, optimizer=lambda rate: optax.adamw(rate, 0.5))
    learner, _ = learner.step(lambda model: (model[1](model[0](X))[0], None))
    assert differ(learner.model[0], model[0]) and model[1].out_features == 1
    assert_same(learner.model[1], model[1])
    assert_same(rl.Target(model, tau=0.3).track(learner.model).model[1], model[1])
    assert learner._state[0].mu[1] is None


def batch_loss(norm, xs):
    outputs = jax.vmap(norm, axis_name="batch")(xs)
    return outputs.sum(), outputs


def test_batch_norm_uses_the_batch_in_a_loss_and_its_averages_elsewhere():
    batches = np.random.default_rng(0).normal(3, 2, (4, 8, 5, 2)).astype(np.float32)
    learner = rl.Learner(rl.BatchNorm(2, momentum=0.6), learning_rate=0.0, max_grad_norm=1e-3)
    mean, variance = np.zeros(2), np.ones(2)
    for xs, step in zip(batches, (1, 1 / 2, 0.4, 0.4)):
        learner, outputs = learner.step(batch_loss, jnp.asarray(xs))
        own_mean, own_variance = xs.mean((0, 1)), xs.var((0, 1))
        assert_close(outputs, (xs - own_mean) / np.sqrt(own_variance + np.float32(1e-3)))
        mean, variance = (
            mean + step * (own_mean - mean),
            variance + step * (own_variance - variance),
        )
    norm = learner.model
    np.testing.assert_allclose(
        [norm.statistics.mean, norm.statistics.variance], [mean, variance], 1e-5
    )
    expected = ((batches[0] - mean) / np.sqrt(variance + 1e-3)).astype(np.float32)
    assert_close(batch_loss(norm, jnp.asarray(batches[0]))[1], expected)


def test_batch_norm_averages_its_calls_and_keeps_still_when_frozen_or_off_the_batch_axis():
    def loss(model):
        used, frozen, unnamed = model
        twice = jax.vmap(lambda xs: batch_loss(used, xs)[0])(jnp.stack([xs, xs + 2])).sum()
        return twice + batch_loss(frozen, xs)[0] + jax.vmap(unnamed)(xs).sum(), None

    xs, norm = jnp.array([[1.0], [3.0]]), rl.BatchNorm(1)
    used, frozen, unnamed = rl.Learner((norm, rl.Frozen(norm), norm)).step(loss)[0].model
    assert (used.statistics.mean, used.statistics.variance) == (3, 1)
    assert_same((frozen.statistics, unnamed.statistics), (norm.statistics,) * 2)


def with_torso(name, key):
    """A run whose networks all have one `Torso`, and a function that finds it in the agent."""
    env = Lock() if name in ("dqn", "bootstrapped", "pqn", "ppo") else Aim()
    spaces, parts = (env.observation_space, env.action_space), {"encoder": Torso(key), "key": key}
    parts, settings = parts | {"hidden": ()}, {"learning_rate": 0.01, "optimizer": optax.adamw}
    q, value = lambda: rl.QNetwork(*spaces, **parts), lambda: rl.ValueNetwork(spaces[0], **parts)
    actor, critics = (
        lambda: rl.GaussianActor(*spaces, **parts),
        lambda: rl.CriticEnsemble(*spaces, **parts),
    )
    agent = {
        "dqn": lambda: rl.DQN(q(), target_period=1, **settings),
        "bootstrapped": lambda: rl.BootstrappedDQN(
            rl.stack([q()] * 2), rl.stack([q()] * 2), **settings
        ),
        "pqn": lambda: rl.PQN(q(), **settings),
        "ppo": lambda: rl.PPO(rl.CategoricalActor(*spaces, **parts), value(), **settings),
        "sac": lambda: rl.SAC(actor(), critics(), **settings),
        "td3": lambda: rl.TD3(rl.DeterministicActor(*spaces, **parts), critics(), **settings),
        "apg": lambda: rl.APG(actor(), **settings),
        "shac": lambda: rl.SHAC(actor(), value(), **settings),
        "muzero": lambda: rl.MuZero(
            rl.Representation(spaces[0], latent_size=4, **parts),
            rl.LatentDynamics(spaces[1], latent_size=4, hidden=(), key=key),
            rl.Prediction(spaces[1], latent_size=4, hidden=(), key=key),
            rl.TreeSearch(spaces[1], num_simulations=2),
            unroll_steps=1,
            n_steps=1,
            **settings,
        ),
    }[name]()
    if not isinstance(agent, rl.AbstractReplayAgent):
        return rl.OnPolicyRun(agent, env, num_envs=4, horizon=4, key=key)
    buffer = rl.ReplayBuffer(rl.example_transition(env, agent), 32, num_envs=4)
    return rl.OffPolicyRun(agent, env, buffer, batch_size=8, warmup_steps=8, key=key)


def torsos(agent):
    names = "q_network", "actor", "critic", "critics", "representation"
    return [getattr(agent, name).encoder for name in names if hasattr(agent, name)]


AGENTS = "dqn", "ppo", "sac", "bootstrapped", "pqn", "td3", "apg", "shac", "muzero"


@pytest.mark.parametrize("name", slow_for(AGENTS, AGENTS[1:].__contains__))
def test_every_agent_trains_a_torso_as_a_population_and_saves_it(name, tmp_path):
    runs = eqx.filter_jit(eqx.filter_vmap(lambda key: with_torso(name, key)))(keys(2))
    trained, history = train(runs, 32)
    (before, *_), (after, *others) = torsos(runs.agent), torsos(trained.agent)
    assert not history.diverged.any() and differ(after.layer, before.layer)
    assert_same(after.frozen, before.frozen)
    assert (after.norm.statistics.count > 0).all() and (after.norm.statistics.mean != 0).all()
    assert differ(*(rl.member(after.norm.statistics, i) for i in range(2)))
    for other in others:
        assert_same(other, after)
    if name == "dqn":
        assert_close(trained.agent.target_network.encoder, after)
    rl.save(tmp_path / "agents.safetensors", trained.agent)
    assert_same(rl.load(tmp_path / "agents.safetensors", runs.agent), trained.agent)


class Spy(eqx.Module):
    """Values the first action at a random number whenever it is given a key."""

    def __call__(self, obs, key=None):
        return jnp.array([0.0 if key is None else jax.random.uniform(key), -1.0])


def test_a_key_is_given_for_each_sample_in_learning_and_not_in_greedy_acting():
    agent = rl.DQN(Spy(), gamma=0.0)
    steps = jax.tree.map(lambda x: jnp.stack([x] * 8), rl.example_transition(Count()))
    _, info = agent.update(rl.Batch(steps, jnp.ones(8, bool), jnp.ones(8), None), key=KEY)
    assert len(np.unique(info.priorities)) == 8 and agent.q_values(0).tolist() == [0, -1]


def test_dropout_is_off_in_greedy_acting_also_where_a_key_is_required():
    torso = Torso(KEY)
    network = rl.QNetwork(rl.Box(0, 1, (1,)), ACTIONS, encoder=torso, hidden=(), key=KEY)
    plain = network.mlp(torso.layer(torso.norm(torso.frozen(X[:1]))))
    assert_close(rl.DQN(network).q_values(X[:1]), plain)
    assert len({float(network(X[:1], key=key)[0]) for key in keys(8)}) > 2


def test_only_a_module_that_both_networks_were_given_is_shared_unasked():
    def count(actor, critic, **settings):
        return len(jax.tree.leaves(rl.PPO(actor, critic, **settings).learner.model))

    encoder, body = linear(3, 5), linear(5, 5)
    make = lambda **parts: (NETWORKS["categorical"](**parts), NETWORKS["value"](**parts))  # noqa: E731
    assert count(*make(encoder=encoder, body=body)) == 8
    assert count(*make(encoder=encoder, body=body), share_encoder=False) == 12
    apart = NETWORKS["categorical"](encoder=encoder), NETWORKS["value"](encoder=linear(3, 5))
    assert (count(*apart), count(*apart, share_encoder=True)) == (16, 14)
    with pytest.raises(TypeError, match="build each with `encoder=`"):
        rl.SAC(NETWORKS["gaussian"](), rl.CriticEnsemble(OBS, BOX, key=KEY), share_encoder=True)


def test_a_frozen_network_keeps_its_own_copy_of_an_encoder():
    actor, critic = (
        NETWORKS[x](encoder=encoder) for encoder in [linear(3, 5)] for x in ("categorical", "value")
    )
    assert rl.PPO(actor, rl.Frozen(critic)).shared == ()


def test_freezing_a_part_behind_the_optimisers_back_gets_advice():
    learner = rl.Learner((linear(3, 3), linear(3, 1)))
    learner = eqx.tree_at(lambda x: x.model[0], learner, replace_fn=rl.Frozen)
    with pytest.raises(ValueError, match="Build a new agent from the changed networks"):
        learner.step(lambda model: (model[1](model[0](X))[0], None))


def test_the_statistics_of_a_16_bit_network_keep_moving():
    norm = jax.tree.map(lambda x: x.astype(jnp.bfloat16), rl.BatchNorm(1))
    learner = rl.Learner(norm, learning_rate=0.0)
    for mean in (8, 10):
        xs = jnp.full((2, 1), mean, jnp.bfloat16)
        learner, outputs = rl.scan(
            lambda x, _, xs=xs: x.step(batch_loss, xs), learner, 999, key=KEY
        )
    assert learner.model.statistics.mean == pytest.approx(10, abs=0.01)
    assert outputs.dtype == jnp.bfloat16


@pytest.mark.parametrize("transform", [lambda f: f, eqx.filter_jit], ids=["eager", "jit"])
def test_a_torso_stays_shared_when_its_networks_are_mapped_over_or_edited(transform):
    obs, actions = rl.Box(0, 1, (2,)), rl.Discrete(2)

    def pair(key):
        sizes = {"encoder": eqx.nn.Linear(2, 3, key=key), "hidden": (), "key": key}
        return rl.CategoricalActor(obs, actions, **sizes), rl.ValueNetwork(obs, **sizes)

    @transform
    def agents(key):
        actor, critic = pair(key)
        edited = eqx.tree_at(lambda x: x.mlp.layers[0].bias, actor, jnp.ones(2))
        halved = jax.tree.map(lambda x: x / 2, (actor, critic))
        return rl.PPO(*halved), rl.PPO(edited, critic), rl.PPO(actor, pair(key)[1])

    assert [x.critic.encoder is x.actor.encoder for x in agents(KEY)] == [True, True, False]
    actor, critic = pair(KEY)
    with pytest.raises(ValueError, match=r"changed in only one.*share_encoder"):
        rl.PPO(jax.tree.map(jnp.negative, actor), critic)


@pytest.mark.usefixtures("without_type_checks")
def test_a_thin_layer_refuses_another_length_so_that_a_critic_keeps_its_action():
    body = rl.MLP(3, 8, hidden=(), key=KEY)
    for shape in [(2,), (5,), (3, 3)]:
        with pytest.raises(TypeError, match="one vector of 3"):
            body(jnp.ones(shape))
    spaces = rl.Box(-1, 1, (3,)), rl.Box(-1, 1, (1,))
    critics = rl.CriticEnsemble(*spaces, body=body, hidden=(8,), key=KEY)
    assert (critics(jnp.ones(3), jnp.ones(1)) != critics(jnp.ones(3), -jnp.ones(1))).all()
