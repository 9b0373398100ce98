"""The forms for an accelerator, run here on any device, must give what those for a CPU give."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from jax.experimental import io_callback
from jax.sharding import AxisType

import eqx_rl as rl
from eqx_rl.backend import _kernels, _threefry
from eqx_rl.backend._kernels import fence, product, tracing_for
from eqx_rl.backend._loops import scan_over

from ..helpers import KEY, Count, assert_close, assert_same, differ, dqn_run, keys, slow_for, train


def in_both_forms(f, *args):
    def once(platform):
        with tracing_for(platform):
            return f(*args)

    return once("cpu"), once("gpu")


@pytest.mark.parametrize("shape", [(), (1,), (3,), (7,), (2, 3)])
def test_the_accelerators_keys_are_jaxs(shape):
    data, first = jr.key_data(keys(2)), jnp.zeros(2, jnp.uint32)
    found = _threefry._elsewhere(data, first, shape=shape, as_keys=True)
    assert_same(found, jax.vmap(lambda key: jr.split(key, shape))(keys(2)))
    found = _threefry._elsewhere(data, first, shape=shape, as_keys=False)
    assert_same(found, jax.vmap(lambda key: jr.bits(key, shape))(keys(2)))


@pytest.mark.parametrize(
    "values", [[1.0], [1, 3, 3], [0, np.nan, 5, np.nan], [np.nan, 1], [-np.inf] * 3, [2, 1, np.inf]]
)
def test_a_written_out_argmax_is_numpys(values):
    assert in_both_forms(_kernels.argmax, jnp.array(values)) == (np.argmax(values),) * 2


@pytest.mark.parametrize("f", [_kernels.total, _kernels.log_softmax])
def test_written_out_sums_have_the_same_values_and_derivatives(f):
    logits = jnp.array([0.5, -200.0, 90.0, 89.0])
    assert_close(*in_both_forms(lambda x: (f(x), jax.jacrev(f)(x), jax.hessian(f)(x)), logits))


def test_the_norm_of_joined_gradients():
    grads = {"large": jnp.full((300, 300), 0.01), "small": (jnp.ones(3), jnp.float32(2), None)}
    assert_close(in_both_forms(_kernels.global_norm, grads), (jnp.float32(4),) * 2)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (200,), (64, 64), (7, 33), (2, 12, 20)])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.complex64])
def test_the_norm_counts_every_entry_once(shape, dtype):
    grads = jr.normal(jr.key(0), shape, dtype), jnp.ones(2)
    expected = jnp.linalg.norm(jnp.concatenate([x.ravel().astype(dtype) for x in grads]))
    assert_close(in_both_forms(_kernels.global_norm, grads), (expected,) * 2)


def test_a_scattered_projection_is_the_dense_one():
    logits, points = jr.normal(KEY, (2, 50, 9)) * 3
    points = points.at[0].set(jnp.arange(-4, 5)).at[1].set(0.3)
    loss = jax.value_and_grad(lambda x, z: rl.categorical_loss(x, jnp.arange(-4, 5), x**2, z))
    assert_close(*in_both_forms(jax.vmap(loss), logits, points))


def test_joined_outputs_of_any_kind_come_back_as_they_were():
    def step(carry, key):
        pixels, number = jr.bits(key, (3, 2), jnp.uint8), jr.randint(key, (2,), 0, 2**31 - 1)
        return carry, (1.5, True, None, key, pixels, number, jr.normal(key, (2, 2)), jnp.ones(300))

    assert_same(*in_both_forms(lambda: scan_over(step, None, keys(3), joined=True)))


@pytest.mark.parametrize("narrows", [False, True])
@pytest.mark.parametrize(
    "shape, batch", [((3, 9), 5), ((3, 130), 5), ((6, 130), 5), ((6, 33), 5), ((6, 33), 256)]
)
def test_every_form_of_a_product_has_the_plain_ones_derivatives(shape, batch, narrows):
    weights = jr.normal(KEY, (2, *shape)) / 10
    inputs = jr.normal(jr.key(1), (batch, 2, shape[narrows]))

    def derivatives(product):
        def loss(weights, inputs):  # A batch of samples, each through an ensemble.
            outputs = jax.vmap(lambda x: jax.vmap(product)(x, weights))(inputs)
            return jnp.sin(outputs).sum() * (5 / batch)  # One tolerance then suits every batch.

        first = jax.grad(loss, (0, 1))
        second = jax.grad(lambda *args: optax.tree.norm(first(*args)), (0, 1))
        both = weights, inputs
        members = jax.vmap(first)(*(jnp.stack([x, -x]) for x in both))
        return members, second(*both), jax.jvp(loss, both, both)

    expected = jax.jit(lambda: derivatives(lambda x, w: w @ x if narrows else x @ w))()
    with tracing_for("cpu"):
        assert_close(jax.jit(lambda: derivatives(lambda x, w: product(x, w, narrows)))(), expected)


@pytest.mark.parametrize("shape", [(10, 7, 1), (6, 6, 4), (38, 41, 2)])
def test_native_convolutions_are_products_of_patches(shape):
    encoders = eqx.filter_vmap(lambda key: rl.Encoder(rl.Box(0, 1, shape), key=key))(keys(2))
    loss = eqx.filter_value_and_grad(lambda f, images: jnp.sin(jax.vmap(f)(images)).sum())
    images = jr.uniform(KEY, (2, 3, *shape))
    assert_close(*in_both_forms(eqx.filter_jit(eqx.filter_vmap(loss)), encoders, images))


def test_an_encoder_learns_from_an_explicitly_sharded_batch():
    encoder = rl.Encoder(rl.Box(0, 1, (6, 6, 2)), key=KEY)
    images = jr.uniform(KEY, (2 * jax.device_count(), 6, 6, 2))
    grad = eqx.filter_jit(eqx.filter_grad(lambda f, images: jax.vmap(f)(images).sum()))
    expected = grad(encoder, images)
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Explicit,))):
        assert_close(grad(encoder, jax.device_put(images, jax.P("x"))), expected)


def lowered_for(platform, f, *args):
    return jax.jit(f).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def test_the_form_follows_the_device_that_is_compiled_for():
    encoder, image = rl.Encoder(rl.Box(0, 1, (6, 6, 2)), key=KEY), jnp.zeros((6, 6, 2))
    assert "convolution" in lowered_for("cuda", lambda x: encoder(x), image)
    assert "convolution" not in lowered_for("cpu", lambda x: encoder(x), image)
    run = jax.eval_shape(lambda: rl.presets.sac(rl.GymnaxEnv("Pendulum-v1"), key=KEY))
    loops = [lowered_for(x, type(run).step, run).count("stablehlo.while") for x in ("cpu", "cuda")]
    assert loops[0] >= 2 and loops[1] == 0  # Loops skip the update, and the actor's.


def test_a_callback_in_an_environment_is_made_once_for_each_step():
    class Talks(rl.AbstractEnv):
        observation_space, action_space = Count.observation_space, Count.action_space
        length, reset = 3, Count.reset

        def step(self, state, action, *, key):
            io_callback(calls.append, None, action)
            return state, rl.Step(state, 1.0, False, False)

    calls, runs = [], eqx.filter_vmap(lambda key: dqn_run(key, Talks()))(keys(2))
    jax.block_until_ready(jax.jit(jax.vmap(lambda run: run.step()))(runs))
    jax.effects_barrier()
    assert len(calls) == 2 * 4


SMALL = {"hidden": (8,), "num_envs": 4}
REPLAY = SMALL | {"capacity": 100, "batch_size": 8}
EPOCHS = SMALL | {"horizon": 20, "num_epochs": 2, "num_minibatches": 2}
CASES = {
    "dqn": ("CartPole-v1", REPLAY),
    "sac": ("Pendulum-v1", REPLAY | {"actor_period": 2}),
    "redq": ("Pendulum-v1", REPLAY | {"updates_per_step": 2, "actor_period": 3, "num_critics": 3}),
    "xqc": ("Pendulum-v1", REPLAY | {"num_atoms": 11, "optimizer": optax.sgd}),
    "ppo": ("CartPole-v1", EPOCHS),
    "pqn": ("Breakout-MinAtar", EPOCHS),
    "shac": ("Pendulum-v1", EPOCHS),
    "recurrent ppo": ("CartPole-v1", EPOCHS | {"recurrent": eqx.nn.LSTMCell(4, 4, key=KEY)}),
    "recurrent dqn": (
        "CartPole-v1",
        REPLAY | {"recurrent": True, "sequence_length": 4, "burn_in": 2},
    ),
}


@pytest.mark.parametrize("name", slow_for(CASES, lambda name: name != "dqn"))
def test_training_ends_alike(name):
    (task, settings), preset = CASES[name], getattr(rl.presets, name.split()[-1])

    def make(key, warmup):
        late = {"warmup_steps": warmup} if "capacity" in settings else {}
        return preset(rl.GymnaxEnv(task), **settings, **late, key=key)

    runs = eqx.filter_jit(eqx.filter_vmap(make))(keys(2), jnp.array([16, 16 + 8 * (name == "sac")]))
    (expected, history), (found, own) = in_both_forms(lambda: train(runs, 80, records=1))
    assert_close(found, expected)
    assert_close((own.metrics, own.episodes), (history.metrics, history.episodes))
    assert differ(found.agent, runs.agent)


IMAGES = rl.Box(0, 255, (8, 8, 2), np.uint8)
NETWORKS = {
    "q": lambda **x: rl.QNetwork(IMAGES, rl.Discrete(3), noisy=True, layer_norm=True, **x),
    "value": lambda **x: rl.ValueNetwork(IMAGES, **x),
    "normed": lambda **x: rl.ValueNetwork(IMAGES, conv_norm=True, **x),
    "actor": lambda **x: rl.GaussianActor(IMAGES, rl.Box(-1, 1, (2,)), **x),
    "critics": lambda **x: rl.CriticEnsemble(IMAGES, rl.Box(-1, 1, (2,)), dropout=0.1, **x),
}


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("name", NETWORKS)
def test_bfloat16_compute_keeps_float32_weights_and_outputs(name, platform):
    inputs = (IMAGES.sample(key=KEY), jnp.zeros(2))[: 1 + (name == "critics")]
    both = eqx.filter_value_and_grad(lambda network: network(*inputs).sum())
    wide, narrow = (
        NETWORKS[name](hidden=(16, 16), compute_dtype=x, key=KEY) for x in (None, jnp.bfloat16)
    )
    assert_same(wide, narrow)
    with tracing_for(platform), jax.numpy_dtype_promotion("strict"):
        (expected, exact), (value, grads) = (eqx.filter_jit(both)(x) for x in (wide, narrow))
        text = jax.jit(lambda network: network(*inputs)).lower(narrow).as_text()
    products = [x for x in text.splitlines() if "dot_general" in x or "convolution" in x]
    assert [x.endswith("bf16>") for x in products] == [True, True, True, False]
    assert {x.dtype for x in jax.tree.leaves((value, grads))} == {np.dtype(np.float32)}
    assert 0 < abs(value - expected) < 0.02
    error = optax.tree.sub(jax.tree.leaves(grads), jax.tree.leaves(exact))
    assert optax.tree.norm(error) < 0.2 * optax.tree.norm(exact)


def test_a_preset_takes_the_compute_dtype_and_one_without_effect_is_refused():
    env = rl.GymnaxEnv("CartPole-v1")
    run = eqx.filter_eval_shape(rl.presets.ppo, env, compute_dtype="bfloat16", key=KEY)
    agent = run.agent.agent
    assert agent.actor.mlp.compute_dtype == agent.critic.mlp.compute_dtype == jnp.bfloat16
    with pytest.raises(ValueError, match="underflow in float16"):
        rl.presets.ppo(env, compute_dtype=jnp.float16, key=KEY)
    with pytest.raises(ValueError, match="this network has none"):
        rl.ValueNetwork(env.observation_space, body=jnp.tanh, compute_dtype=jnp.bfloat16, key=KEY)


def test_a_fence_changes_no_value_and_on_a_cpu_ends_a_fusion():
    def outer(x, keep):
        return keep(x * x + 3)[None] * x[:, None]

    xs = jnp.arange(8.0).reshape(2, 4)
    slopes = [
        jax.jit(jax.vmap(jax.grad(lambda x, keep=keep: outer(x, keep).sum())))(xs)
        for keep in (fence, lambda x: x)
    ]
    np.testing.assert_array_equal(*slopes)
    lowered = jax.jit(outer, static_argnums=1).trace(xs[0], fence)
    assert lowered.lower().compile().as_text().count(" fusion(") == 2
    assert "inlineable" not in lowered.lower(lowering_platforms=("cuda",)).as_text()
