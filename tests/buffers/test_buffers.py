"""The contract that every buffer keeps."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, assert_same, keys, window


@pytest.fixture(params=[rl.ReplayBuffer, rl.PrioritizedReplayBuffer])
def make(request):
    return request.param


def test_the_newest_items_are_drawn_evenly(make):
    buffer = make(0, 4).extend(np.arange(1, 4))
    assert buffer.size == 3 and set(buffer.sample(200, key=KEY).items.tolist()) == {1, 2, 3}
    buffer = buffer.add(4).add(5).add(6)
    batch = buffer.sample(8000, key=KEY)
    np.testing.assert_allclose(np.bincount(batch.items) / 8000, [0] * 3 + [0.25] * 4, atol=0.02)
    assert buffer.size == 4 and batch.mask.all() and (batch.weights == 1).all()


def n_step_from(buffer, reward, n):
    batch = buffer.sample(100, key=KEY, window=n)
    i = batch.items.reward[:, 0].tolist().index(reward)
    return rl.n_step(jax.tree.map(lambda x: x[i], batch.items), 0.5, batch.mask[i])


def test_a_window_stops_at_the_write_head(make):
    steps = window([1, 2, 3, 4, 5, 6])
    buffer = make(jax.tree.map(lambda x: x[0], steps), 4).extend(steps)
    ahead = n_step_from(buffer, 5, 3)
    assert (ahead.reward, ahead.discount) == (8, 0.25)
    assert n_step_from(buffer, 4, 3).reward == 4 + 2.5 + 1.5


def test_a_window_stays_in_its_environment(make):
    steps = jax.tree.map(lambda *xs: jnp.stack(xs, 1), window([1, 2]), window([10, 20]))
    buffer = make(jax.tree.map(lambda x: x[0, 0], steps), 8, num_envs=2).extend(steps)
    assert [n_step_from(buffer, reward, 2).reward for reward in (1, 10)] == [2, 20]


def test_nested_items_keep_their_dtypes(make):
    example = {"frame": np.zeros((2, 2), np.uint8), "rest": (np.float16(0), False, np.float64(0))}
    item = {"rest": (np.float16(1.5), True, 2.5), "frame": np.full((2, 2), 200, np.uint8)}
    buffer = make(example, 1e2).add(item)
    stored = [x.dtype.name for x in jax.tree.leaves(buffer) if x.shape[:1] == (100,)]
    assert stored == ["uint8", "float16", "bool", "float32"]
    drawn = buffer.sample(1, key=KEY).items
    assert (drawn["frame"] == 200).all() and drawn["rest"] == (1.5, True, 2.5)


def test_the_cursor_outlives_32_bits(make):
    laps, cursor = divmod(2**31 - 2, 5)
    buffer = make(0, 5).extend(np.arange(cursor + 5))
    for laps in (laps, 2**32 - 1):  # noqa: B020
        old = eqx.tree_at(lambda b: b._ring.laps, buffer, jnp.uint32(laps))
        batch = old.extend(np.arange(100, 104)).sample(100, key=KEY, window=5)
        whole = batch.items[batch.mask.all(1)]
        assert whole[0].tolist() == [cursor + 4, 100, 101, 102, 103]


def test_an_empty_buffer_raises_or_under_jit_has_no_weight(make):
    buffer = make(0.0, 4)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(2, key=KEY)
    batch = jax.jit(lambda buffer: buffer.sample(2, key=KEY, window=2))(buffer)
    assert batch.weights.tolist() == [0, 0] and not batch.mask.any()
    assert_same(
        buffer.update_priorities(batch.ids, np.ones(2)).add(1.0).sample(9, key=KEY).items,
        np.ones(9, np.float32),
    )


def test_equal_members_draw_differently_and_reproducibly(make):
    buffers = rl.stack([make(0, 64).extend(np.arange(64))] * 4)
    draw = jax.vmap(lambda buffer, key: buffer.sample(8, key=key).items)
    assert len(np.unique(draw(buffers, keys(4)), axis=0)) == 4
    assert_same(draw(buffers, keys(4)), draw(buffers, keys(4)))
    with pytest.raises(ValueError, match="population of buffers"):
        buffers.add(1)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"x": np.zeros(1), "y": 0}, r"item\['x'\]` has shape \(1,\), but \(4,\)"),
        ({"x": np.zeros(4), "y": 0.5}, r"item\['y'\]` has dtype float64, but uint8"),
        ({"x": np.zeros(4), "y": 300}, r"item\['y'\]` has dtype int64, but uint8"),
        ({"x": np.zeros(4), "y": jnp.int32(3)}, r"item\['y'\]` has dtype int32, but uint8"),
        ({"x": np.zeros(4)}, r"keys \['x'\].*keys \['x', 'y'\]"),
    ],
)
def test_nothing_is_broadcast_or_cast_in_silence(make, item, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make({"x": np.zeros(4), "y": np.uint8(0)}, 4).add(item)


def test_bad_sizes_are_refused(make, without_type_checks):
    buffer = make(0, 4).add(1)
    for call, message in [
        (lambda: make(0, 0), "`capacity` must be at least 1"),
        (lambda: make(0, 2.5), "whole number"),
        (lambda: make(0, 4, num_envs=0), "`num_envs` must be at least 1"),
        (lambda: make(0, 4, num_envs=8), "between 8"),
        (lambda: jax.vmap(lambda n: make(0, n))(jnp.arange(2)), "is a size"),
        (lambda: buffer.sample(0, key=KEY), "`batch_size` must be at least 1"),
        (lambda: buffer.sample(1, key=KEY, window=0), "`window` must be at least 1"),
        (lambda: buffer.sample(1, key=0), "PRNG key"),
        (lambda: buffer.update_priorities(buffer.sample(2, key=KEY).ids, np.ones((2, 1))), "shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_buffers_that_cannot_fit_are_refused_before_they_are_allocated(make):
    with pytest.raises(MemoryError, match=r"1 buffer of 1,000,000,000 items.*lower `capacity`"):
        make(np.zeros((84, 84, 4), np.uint8), 1e9)
    with pytest.raises(MemoryError, match="100,000 buffers"):
        jax.vmap(jax.vmap(lambda _: make(np.zeros(100), 1e6)))(jnp.zeros((100, 1000)))


def test_a_compiled_loop_never_copies_the_storage(make):
    def cycle(buffer, key):
        buffer = buffer.add(jnp.ones((4, 8)))
        batch = buffer.sample(16, key=key, window=2)
        return buffer.update_priorities(batch.ids, batch.items.sum((1, 2))), batch.items.sum()

    def scratch_bytes(capacity):
        buffers = jax.eval_shape(
            jax.vmap(lambda _: make(np.zeros(8), capacity, num_envs=4)), keys(2)
        )
        loop = jax.jit(jax.vmap(lambda b, key: rl.scan(cycle, b, 3, key=key)), donate_argnums=0)
        return loop.lower(buffers, keys(2)).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(2**22) < 2**18


def demonstrations(n):
    steps, no = np.arange(n, dtype=np.float64), np.zeros(n, bool)
    return rl.Transition(steps, np.zeros(n, np.int64), steps, steps + 1, no, no)


@pytest.mark.parametrize("num_envs", [None, 3])
def test_fill_keeps_every_step_and_joins_none_that_were_apart(make, num_envs):
    data = demonstrations(10)
    buffer = make(jax.tree.map(lambda x: x[0], data), 30, num_envs=num_envs).fill(data).fill(data)
    batch = buffer.sample(500, key=KEY, window=4)
    assert set(batch.items.obs[:, 0].tolist()) == set(range(10))
    ahead = jax.vmap(lambda steps, mask: rl.n_step(steps, 1.0, mask))(batch.items, batch.mask)
    spans = list(
        zip(batch.items.obs[:, 0].astype(int).tolist(), ahead.next_obs.astype(int).tolist())
    )
    assert ahead.reward.tolist() == [sum(range(start, end)) for start, end in spans]
    assert max(end - start for start, end in spans) == 4 and all(a < b for a, b in spans)
    with pytest.raises(ValueError, match=r"buffer of 30, which holds \d+, with 31 steps"):
        buffer.fill(demonstrations(31))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(np.float16, 1e5), (np.float32, 1e39), (np.float32, 2**24 + 1), (jnp.bfloat16, 257)],
)
def test_a_value_that_the_dtype_cannot_hold_is_refused(make, dtype, value):
    buffer = make({"x": jnp.zeros((), dtype)}, 4)
    with pytest.raises(ValueError, match=r"\['x'\]` holds .* would store as"):
        buffer.add({"x": value})
    buffer.add({"x": 0.1})  # Rounding a fraction is what a narrower float is for.
    # An array goes into 16 bits only by a cast of the user's, whatever it holds.
    refusal = ValueError if dtype == np.float32 else TypeError
    with pytest.raises(refusal, match=r"\['x'\]` .* cast"):
        buffer.extend({"x": np.full(2, value)})
