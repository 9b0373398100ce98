import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

from eqx_rl.backend._random import fused, random_index, shuffled, split, uniform_weights

from ..helpers import assert_same, keys


@pytest.mark.parametrize("key", [jr.key(7), jr.PRNGKey(8), jr.key(9, impl="rbg")])
@pytest.mark.parametrize(
    "draw",
    [
        lambda key: jr.normal(key, (3, 5)),
        lambda key: jr.randint(key, (7,), 0, 1000),
        lambda key: jr.bits(key, (4,), jnp.uint8),
        lambda key: jr.uniform(jr.fold_in(jr.split(key, 3)[2], 11)),
    ],
)
def test_fused_keys_give_the_bits_of_jax(key, draw):
    assert_same(draw(fused(key)), draw(key))


def test_a_chain_of_keys_compiles_to_one_hash_for_each_kernel():
    def draw(key):
        for i in range(3):
            key = jr.fold_in(fused(split(key)[1]), i)
        return jr.uniform(key, (16, 4))

    if jax.default_backend() != "cpu":
        pytest.skip("Only XLA's CPU back end is known to need this.")
    kernels = jax.jit(draw).lower(jr.key(0)).compile().as_text().split("\n}\n")
    rotations = [kernel.count(" shift-left(") for kernel in kernels]
    assert max(rotations) == 20 and sum(rotations) >= 7 * 20


def test_split_gives_the_keys_of_jax():
    assert_same(
        jax.vmap(lambda key: split(key, (2, 3)))(keys(4)),
        jax.vmap(lambda key: jr.split(key, (2, 3)))(keys(4)),
    )


@pytest.mark.parametrize("count", [1, 3, 200])
def test_numpy_and_each_compiled_form_give_the_same_keys(count):
    def draw(key):
        return split(key, count), jr.bits(fused(key), (count, 2))

    expected = jax.vmap(lambda key: (jr.split(key, count), jr.bits(key, (count, 2))))(keys(2))
    assert_same(jax.vmap(draw)(keys(2)), expected)
    assert_same(jax.jit(jax.vmap(draw))(keys(2)), expected)


@pytest.mark.parametrize("key", [jr.key(7), jr.key(9, impl="rbg")])
@pytest.mark.parametrize("bound", [1.0, 3**-0.5])
def test_first_weights_are_those_of_jax_however_they_are_drawn(key, bound):
    def draw(key):
        return uniform_weights(key, (33, 64), bound)

    eager = draw(key)
    assert_same(jax.jit(draw)(key), eager)
    assert_same(jax.vmap(draw)(key[None])[0], eager)
    # JAX's own rounds twice unless XLA optimises it, which the tests turn off.
    expected = jr.uniform(key, (33, 64), minval=-bound, maxval=bound)
    np.testing.assert_allclose(eager, expected, rtol=0, atol=2**-24)


def test_a_key_on_another_device_is_split_there():
    device = jax.devices()[-1]
    assert split(jax.device_put(jr.key(0), device)).devices() == {device}


def test_results_follow_jax_into_its_other_modes():
    with jax.enable_x64(True):
        assert_same(jr.uniform(fused(jr.key(1)), (3,)), jr.uniform(jr.key(1), (3,)))
    with jax.threefry_partitionable(False):
        assert_same(split(jr.key(1), 3), jr.split(jr.key(1), 3))


@pytest.mark.parametrize("key", [jr.key(7), jr.key(9, impl="rbg")])
@pytest.mark.parametrize("n", [3, 3 * 2**20, 3 * 2**28])
def test_below_is_uniform(key, n):
    thirds = np.bincount(random_index(key, n, (100_000,)) // (n // 3)) / 100_000
    np.testing.assert_allclose(thirds, [1 / 3] * 3, atol=0.008)


def orders(n, count):
    return np.asarray(jax.jit(jax.vmap(lambda key: shuffled(key, n)))(keys(count)))


@pytest.mark.parametrize("n", [1, 2, 7, 100_003])
def test_a_shuffle_keeps_every_item(n):
    assert (np.sort(orders(n, 3)) == np.arange(n)).all()


def test_every_order_of_a_few_items_is_as_likely():
    counts = np.unique(orders(4, 48_000), axis=0, return_counts=True)[1]
    np.testing.assert_allclose(counts, [2_000] * 24, atol=4 * 2_000**0.5)


def test_items_share_a_minibatch_by_chance_alone():
    minibatch = np.argsort(orders(96, 4_000)) // 24
    together = (minibatch[:, :, None] == minibatch[:, None, :]).mean(0)
    np.testing.assert_allclose(together[np.triu_indices(96, 1)], 23 / 95, atol=0.03)
    np.testing.assert_allclose((minibatch == 0).mean(0), 1 / 4, atol=0.03)


def test_keys_keep_their_sharding_under_jaxs_own_checks():
    def draw(key):
        return jr.uniform(fused(split(key)[1]), (3,))

    def on_devices(key):
        return jr.uniform(jr.fold_in(fused(key), jax.lax.axis_index("x")), (1,))

    devices, spec = jax.device_count(), jax.P("x")
    expected = jax.vmap(draw)(keys(2 * devices))
    own = jnp.stack([jr.uniform(jr.fold_in(jr.key(0), i)) for i in range(devices)])
    with jax.set_mesh(jax.make_mesh((devices,), ("x",), (jax.sharding.AxisType.Explicit,))):
        sharded = jax.device_put(keys(2 * devices), spec)
        for transform in (jax.jit, lambda f: f):
            drawn = transform(jax.vmap(draw))(sharded)
            assert drawn.sharding.spec[0] == "x"
            assert_same(drawn, expected)
        assert_same(jax.jit(jax.shard_map(jax.vmap(draw), out_specs=spec))(sharded), expected)
        assert_same(jax.jit(jax.shard_map(on_devices, out_specs=spec))(jr.key(0)), own)


def test_keys_can_be_split_without_jit():
    with jax.disable_jit():
        assert_same(jr.normal(fused(split(jr.key(1))[0])), jr.normal(jr.split(jr.key(1))[0]))
