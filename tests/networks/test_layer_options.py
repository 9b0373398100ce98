"""How layers start, and the norms that they can have."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from jax.nn import initializers

import eqx_rl as rl
from eqx_rl.backend._kernels import tracing_for
from eqx_rl.core._world import agent_axes
from eqx_rl.networks._mlp import Linear

from ..helpers import KEY, Count, assert_close, assert_same, differ, keys, recorded
from ..test_contract import PRESETS

IMAGES = rl.Box(0, 1, (6, 6, 2))


def nodes(kind, tree):
    found = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind))
    return [x for x in found if isinstance(x, kind)]


def matrix(layer):
    """The weight as `[in, out]`."""
    return np.asarray(layer.weight.T if layer.narrows else layer.weight)


def test_an_initializer_is_asked_for_inputs_by_outputs_and_biases_start_at_zero():
    def numbered(key, shape, dtype):
        return jnp.arange(shape[0] * shape[1], dtype=dtype).reshape(shape)

    network = rl.QNetwork(IMAGES, rl.Discrete(3), hidden=(300,), weight_init=numbered, key=KEY)
    for layer, shape in zip(nodes(Linear, network), [(18, 16), (256, 300), (300, 3)], strict=True):
        np.testing.assert_array_equal(jax.vmap(layer)(jnp.eye(shape[0])), numbered(0, shape, float))


def test_orthogonal_weights_differ_between_members_and_leave_an_actor_its_small_output():
    options = {"hidden": (8, 8), "weight_init": initializers.orthogonal(2.0)}
    make = eqx.filter_vmap(lambda k: rl.CategoricalActor(IMAGES, rl.Discrete(3), **options, key=k))
    actors = make(keys(2))
    assert differ(rl.member(actors, 0), rl.member(actors, 1))
    for layer, gain in zip(nodes(Linear, rl.member(actors, 1)), [2, 2, 2, 0.02], strict=True):
        np.testing.assert_allclose(np.linalg.svdvals(matrix(layer)), gain, 1e-4)


def test_hes_weights_let_a_sparse_image_outweigh_the_biases():
    env = rl.GymnaxEnv("Breakout-MinAtar")
    images = rl.rollout(lambda obs, key: jr.randint(key, (), 0, 3), env, steps=300, key=KEY)[0].obs

    def varying_share(weight_init):
        encoder = rl.Encoder(env.observation_space, weight_init=weight_init, key=KEY)
        features = jax.vmap(encoder)(images)
        return features.var(0).sum() / (features**2).mean(0).sum()

    assert varying_share(None) == varying_share(initializers.he_normal())
    assert varying_share(None) > 1.3 * 0.045  # The share with `eqx.nn.Conv2d`'s draws.


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("shape", [(6, 6, 1), (6, 6, 2), (36, 36, 1)])
def test_conv_norm_is_a_layer_norm_over_the_channels_before_each_relu(shape, platform):
    encoder = rl.Encoder(rl.Box(0, 1, shape), conv_norm=True, key=KEY)
    encoder = jax.tree.map(lambda x: x + jr.normal(KEY, x.shape) / 10, encoder)

    def plain(encoder, image):
        conv = encoder._parts[0].conv
        for layer, norm in zip(conv.layers, conv.norms, strict=True):
            image = jax.nn.relu(jax.vmap(jax.vmap(norm))(layer(image)))
        return image.ravel()

    def outcome(f):
        both = eqx.filter_value_and_grad(lambda x: jnp.sin(f(x, jr.uniform(KEY, shape))).mean())
        return eqx.filter_jit(both)(encoder)

    with tracing_for(platform):
        assert_close(outcome(rl.Encoder.__call__), outcome(plain))


class Pictured(rl.AbstractWrapper):
    observation_space = property(lambda self: IMAGES)

    def picture(self, obs, key):
        return jnp.broadcast_to(IMAGES.sample(key=key), agent_axes(self.env, obs) + IMAGES.shape)

    def reset(self, *, key):
        state, obs = self.env.reset(key=key)
        return state, self.picture(obs, key)

    def step(self, state, action, *, key):
        state, step = self.env.step(state, action, key=key)
        obs = self.picture(step.obs, key)
        return state, rl.Step(obs, step.reward, step.terminated, step.truncated)


@pytest.mark.parametrize("name", [*sorted(PRESETS.keys() - {"pets"}), "recurrent"])
def test_every_preset_that_convolves_hands_both_options_to_every_convolution(name):
    asked = []

    def noted(key, shape, dtype):
        asked.append(shape)
        return jnp.ones(shape, dtype)

    env, sizes = PRESETS["dqn" if name == "recurrent" else name]
    preset = getattr(rl.presets, name, rl.presets.dqn)
    sizes = sizes | {"recurrent": True, "capacity": 200} if name == "recurrent" else sizes
    options = {"conv_norm": True, "weight_init": noted, "hidden": (4,)}
    sizes = sizes | {"buffer": recorded(Pictured(env()))} if "buffer" in sizes else sizes
    run = eqx.filter_eval_shape(preset, Pictured(env()), **sizes, **options, key=KEY)
    encoders = nodes(rl.Encoder, run.agent)
    if name == "mrq":  # Its critics see codes, and no image.
        encoders = nodes(rl.Encoder, nodes(rl.PredictiveEncoder, run.agent))
    if name == "qmix":  # Its mixer sees the state of the world, which is no image.
        encoders = nodes(rl.Encoder, run.agent.unwrapped.q_network)
    convs = [[part.conv for part in x._parts if part.conv is not None] for x in encoders]
    assert convs and all(len(x) == 1 and x[0].norms for x in convs) and (18, 16) in asked


def test_batch_norm_takes_the_place_of_the_hidden_biases():
    mlp = rl.MLP(3, 2, hidden=(5,), batch_norm=True, key=KEY)
    inputs = 7 + 3 * np.asarray(jr.normal(KEY, (16, 3)))

    def loss(mlp):
        outputs = jax.vmap(mlp, axis_name="batch")(inputs)
        return outputs.sum(), outputs

    def standard(x):
        return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3)

    hidden = np.maximum(standard(standard(inputs) @ matrix(mlp.layers[0])), 0)
    expected = hidden @ matrix(mlp.layers[1]) + np.asarray(mlp.layers[1].bias)
    np.testing.assert_allclose(rl.Learner(mlp).step(loss)[1], expected, atol=1e-5)
    assert mlp.layers[0].bias is None


def test_a_learner_keeps_each_units_weights_at_length_one_unless_they_are_frozen():
    mlp = rl.MLP(3, 2, hidden=(5,), weight_norm=True, key=KEY)
    doubled = rl.Frozen(jax.tree.map(lambda x: 2 * x, mlp))
    learner = rl.Learner((mlp, doubled), learning_rate=1.0, optimizer=optax.sgd)
    stepped, frozen = learner.apply(jax.tree.map(jnp.ones_like, learner.model)).model
    assert_same(frozen, doubled)
    for old, new in zip(mlp.layers, stepped.layers):
        np.testing.assert_allclose(np.linalg.norm(matrix(old), axis=0), 1, 1e-6)
        moved = matrix(old) - 1
        np.testing.assert_allclose(matrix(new), moved / np.linalg.norm(moved, axis=0), 1e-5)
        np.testing.assert_allclose(new.bias, old.bias - 1, 1e-6)


BOX = rl.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (rl.presets.dqn, {"conv_norm": True}, "for images, and the space has none"),
        (rl.presets.dqn, {"weight_init": jnp.zeros}, r"function of `\(key, shape, dtype\)`"),
        (rl.presets.dqn, {"weight_init": initializers.he_normal}, r"result of .*he_normal\(\)"),
        (rl.ValueNetwork, {"conv_norm": True, "encoder": jnp.ravel}, "Build it in there"),
        (rl.MLP, {"batch_norm": True, "layer_norm": True}, "take the same place"),
        (rl.MLP, {"weight_norm": True, "noisy": True}, "`noisy` layers take no"),
        (rl.GaussianActor, {"weight_norm": True, "std": 0.5}, "small last layer"),
        (rl.GaussianActor, {"batch_norm": True, "body": jnp.tanh}, "`body` has replaced"),
        (rl.CriticEnsemble, {"max_value": 3}, "give `num_atoms`"),
        (rl.CriticEnsemble, {"num_atoms": 1}, "num_atoms"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(make, settings, message):
    arguments = {rl.ValueNetwork: [IMAGES], rl.MLP: [2, 2]}.get(make, [BOX, BOX])
    with pytest.raises((TypeError, ValueError), match=message):
        make(*[Count()] if inspect.isfunction(make) else arguments, **settings, key=KEY)


def test_a_population_draws_its_own_orthogonal_weights_with_no_batched_call_of_lapack():
    def make(key):
        return rl.MLP(4, 4, hidden=(), weight_init=jax.nn.initializers.orthogonal(), key=key)

    keys, both = jr.split(KEY, 3), jax.jit(jax.vmap(lambda key: make(key).layers[0].weight))
    assert_close(both(keys)[2], make(keys[2]).layers[0].weight)
    calls = [line for line in both.lower(keys).as_text().splitlines() if "@lapack" in line]
    assert not any("3x4x4" in line for line in calls) and (calls or jax.default_backend() != "cpu")
