import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.networks._conv import Conv

from ..helpers import KEY, Aim, Count, assert_close, assert_same, differ, keys


def test_mlp_agrees_with_numpy():
    mlp, x = rl.MLP(3, 2, hidden=(5,), key=KEY), np.array([1.0, -2, 3])
    first, last = jax.tree.map(np.asarray, mlp.layers)
    expected = np.maximum(x @ first.weight + first.bias, 0) @ last.weight.T + last.bias
    np.testing.assert_allclose(mlp(x), expected, rtol=1e-5)


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (4, 2), (8, 4)])
def test_conv_agrees_with_lax(kernel, stride):
    conv, image = Conv(2, 5, kernel, stride, key=KEY), jr.normal(KEY, (13, 17, 2))
    expected = jax.lax.conv_general_dilated(
        image[None],
        conv.linear.weight.T.reshape(kernel, kernel, 2, 5),
        (stride, stride),
        "VALID",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    np.testing.assert_allclose(conv(image), expected[0] + conv.linear.bias[None, None], atol=1e-5)


def test_encoder_joins_nested_parts_whatever_the_order_of_a_dict():
    space = {"b": rl.Discrete(3), "a": (rl.Box(-9, 9, (2,)), rl.Box(0, 255, (), np.uint8))}
    encoder = rl.Encoder(space, key=KEY)
    a = (np.array([1.0, 2.0]), np.uint8(51))
    for obs in ({"b": 2, "a": a}, {"a": a, "b": 2}):
        np.testing.assert_allclose(encoder(obs), [1, 2, 0.2, 0, 0, 1], rtol=1e-6)
    assert encoder.size == 6


@pytest.mark.parametrize(("shape", "size"), [((10, 10, 4), 1024), ((84, 84, 4), 3136)])
def test_images_are_convolved_and_bytes_scaled(shape, size):
    encoders = [rl.Encoder(rl.Box(0, *x), key=KEY) for x in [(255, shape, np.uint8), (1, shape)]]
    features = eqx.filter_jit(encoders[0])(np.full(shape, 255, np.uint8))
    assert features.shape == (size,) == (encoders[0].size,)
    np.testing.assert_allclose(features, eqx.filter_jit(encoders[1])(np.ones(shape)), atol=1e-5)


def test_dueling_values_average_to_the_state_value():
    network = rl.QNetwork(rl.Box(0, 1, (2,)), rl.Discrete(3), dueling=True, key=KEY)
    value, *advantages = network.mlp(jnp.ones(2))
    q_values = network(jnp.ones(2))
    assert q_values.mean() == pytest.approx(float(value), abs=1e-6)
    np.testing.assert_allclose(np.diff(q_values), np.diff(advantages), atol=1e-6)


def test_members_start_with_different_weights():
    def values(key):
        return rl.QNetwork(rl.Discrete(4), rl.Discrete(2), hidden=(8,), key=key)(1)

    assert len(np.unique(jax.vmap(values)(keys(3)))) == 6


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"x": np.zeros(3)}, r"obs\['x'\]` has shape \(3,\), but \(2,\)"),
        ({"y": np.zeros(2)}, r"keys \['y'\].*keys \['x'\]"),
    ],
)
def test_an_observation_that_does_not_fit_is_named(obs, message):
    with pytest.raises(ValueError, match=message):
        rl.QNetwork({"x": rl.Box(0, 1, (2,))}, rl.Discrete(2), key=KEY)(obs)


def test_bad_networks_are_refused():
    box = rl.Box(0, 1, (2,))
    with pytest.raises(TypeError, match=r"DQN.*`Discrete` action space, got a continuous"):
        rl.QNetwork(box, box, key=KEY)
    with pytest.raises(ValueError, match="`hidden` must be at least 1"):
        rl.QNetwork(box, rl.Discrete(2), hidden=(8, 0), key=KEY)
    with pytest.raises(TypeError, match="Expected a space"):
        rl.QNetwork(4, rl.Discrete(2), key=KEY)


def test_stacks_of_large_frames_are_read_as_channels_first():
    image = jr.uniform(KEY, (40, 44, 2))
    first, last = (rl.Encoder(rl.Box(0, 1, s), key=KEY) for s in [(2, 40, 44), image.shape])
    np.testing.assert_allclose(first(jnp.moveaxis(image, -1, 0)), last(image), atol=1e-6)


@pytest.mark.parametrize("sizes", [(1, 1), (3, 9), (9, 3), (4, 2), (9, 5), (5, 9)])
def test_layers_of_any_width_are_matrix_products_with_their_derivatives(sizes):
    mlp, x = rl.MLP(*sizes, hidden=(), key=KEY), np.linspace(-1, 2, sizes[0], dtype=np.float32)
    layer = mlp.layers[0]
    matrix = np.asarray(layer.weight if layer.narrows else layer.weight.T)

    @jax.jit
    def results(mlp, x):
        grads = jax.grad(lambda mlp: mlp(x) @ jnp.arange(1.0, sizes[1] + 1))(mlp).layers[0].weight
        return mlp(x), jax.jacfwd(mlp)(x), jax.jacrev(mlp)(x), grads if layer.narrows else grads.T

    slopes = np.outer(np.arange(1, sizes[1] + 1, dtype=np.float32), x)
    assert_close(results(mlp, x), (matrix @ x + layer.bias, matrix, matrix, slopes))


@pytest.mark.parametrize(
    ("layout", "shape"),
    [("CHW", (3, 32, 32)), ("THWC", (4, 64, 64, 3)), ("TCHW", (2, 3, 9, 8)), ("HW", (40, 41))],
)
def test_an_image_is_convolved_as_its_layout_says(layout, shape):
    image = jr.uniform(KEY, shape)
    plain = jnp.einsum(f"{layout}->{''.join(x for x in 'HWTC' if x in layout)}", image)
    plain = plain.reshape(*plain.shape[:2], -1)
    given = rl.Encoder(rl.Box(0, 1, shape, layout=layout), key=KEY)
    assert_close(given(image), rl.Encoder(rl.Box(0, 1, plain.shape), key=KEY)(plain))
    assert_close(rl.Encoder(rl.Box(0, 1, shape), key=KEY)(image), given(image))
    assert rl.Encoder(rl.Box(0, 1, shape, layout="flat"), key=KEY).size == image.size


LIKELIER = {
    "CHW": [(4, 10, 10), (17, 8, 8), (119, 8, 8), (2, 6, 7), (3, 210, 160), (1, 5, 9)],
    "HWC": [(10, 10, 4), (8, 8, 17), (6, 7, 2), (6, 7, 17), (210, 160, 3), (3, 3, 1), (20, 10, 7)],
    "HW": [(84, 84), (28, 28)],
    "THWC": [(4, 64, 64, 3), (4, 10, 10, 6)],
    "flat": [(17,), (4, 17), (5, 5), (4, 2, 30), (2, 30, 2)],
}


@pytest.mark.parametrize("layout", LIKELIER)
def test_a_shape_gets_its_likelier_reading(layout):
    for shape in LIKELIER[layout]:
        spaces = rl.Box(0, 1, shape), rl.Box(0, 1, shape, layout=layout)
        guessed, told = (eqx.filter_eval_shape(rl.Encoder, x, key=KEY) for x in spaces)
        assert eqx.tree_equal(guessed, told), shape


@pytest.mark.parametrize("shape", [(8, 8, 8), (8, 5, 8), (4, 6, 6, 6)])
def test_a_shape_with_no_likelier_reading_is_refused(shape):
    with pytest.raises(ValueError, match=r"channels first or last.*layout="):
        rl.Encoder(rl.Box(0, 1, shape), key=KEY)


@pytest.mark.parametrize("name", ["dqn", "ppo", "recurrent", "sac"])
def test_a_network_that_convolves_has_hes_weights(name):
    class Screen(Aim if name == "sac" else Count):
        observation_space = property(lambda self: rl.Box(0, 1, (4, 4, 2)))

        def reset(self, *, key):
            return 0, jnp.zeros((4, 4, 2))

    def agent(**settings):
        settings |= {"capacity": 64} if name in ("dqn", "sac") else {}
        settings |= {"recurrent": True} if name == "recurrent" else {}
        preset = getattr(rl.presets, name, rl.presets.ppo)
        return eqx.filter_jit(lambda: preset(Screen(), hidden=(4,), **settings, key=KEY).agent)()

    assert_same(agent(), agent(weight_init=jax.nn.initializers.he_normal()))


def test_only_a_critic_sees_a_privileged_part():
    space = {"state": rl.Box(0, 1, (2,)), "secret": rl.Box(0, 1, (3,), privileged=True)}
    push, sizes = rl.Box(-1, 1, (1,)), {"hidden": (8,), "key": KEY}
    actor, critics = rl.GaussianActor(space, push, **sizes), rl.CriticEnsemble(space, push, **sizes)
    pair = [{"state": jnp.ones(2), "secret": jnp.full(3, x)} for x in (0.0, 1.0)]
    assert not differ(*map(actor, pair))
    assert differ(*map(rl.ValueNetwork(space, **sizes), pair))
    assert differ(*(critics(obs, jnp.zeros(1)) for obs in pair))


@pytest.mark.parametrize("layout", ["HW", "HHC", "NHW", "chw"])
def test_a_layout_must_name_each_axis(layout):
    with pytest.raises(ValueError, match="a letter for each axis"):
        rl.Box(0, 1, (3, 8, 8), layout=layout)
