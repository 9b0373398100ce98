"""Replay that stores each frame once must give the batches of replay that does not."""

import types

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.backend._memory import tree_bytes

from ..helpers import KEY, assert_close, assert_same, keys, train


def stacked_steps(steps, envs, *, length, axis=-1, zeros=False, levels=256):
    """`[steps, envs]` transitions of 3 stacked frames, in episodes of `length` steps on average."""
    random, rows = np.random.default_rng(0), []

    def frame():
        return random.integers(levels, size=(2, 5), dtype=np.uint8)

    def start():
        first = frame()
        return [first * (not zeros)] * 2 + [first]

    def seen(stack):
        return {"image": np.stack(stack, axis), "sum": np.float32(np.sum(stack))}

    stacks = [start() for _ in range(envs)]
    for i in list(range(envs)) * steps:
        old, new = stacks[i], [*stacks[i][1:], frame()]
        ends, falls = random.random() < 1 / length, random.random() < 0.5
        flags = np.bool_(ends and falls), np.bool_(ends and not falls)
        rows.append(rl.Transition(seen(old), np.int32(len(rows)), np.float32(1), seen(new), *flags))
        stacks[i] = start() if ends else new
    return jax.tree.map(lambda *x: np.stack(x).reshape(steps, envs, *x[0].shape), *rows)


def filled(kind, steps, capacity, **settings):
    example, envs = jax.tree.map(lambda x: x[0, 0], steps), steps.reward.shape[1]
    buffer = kind(example, capacity, num_envs=envs, **settings)
    buffer = jax.jit(kind.add)(buffer, jax.tree.map(lambda x: x[0], steps))
    return jax.jit(kind.extend)(buffer, jax.tree.map(lambda x: x[1:], steps))


@jax.jit
def drawn(buffer):
    return buffer.sample(400, key=KEY, window=3)


@pytest.mark.parametrize(
    "kind, axis, data, spare",
    [
        (rl.ReplayBuffer, -1, {"length": 25}, 0.1),
        (rl.ReplayBuffer, -1, {"length": 1}, 1),
        (rl.ReplayBuffer, -1, {"length": 25, "levels": 1}, 0.1),  # A still screen.
        (rl.PrioritizedReplayBuffer, 0, {"length": 4, "zeros": True}, 1),
    ],
)
def test_the_batches_are_the_same_across_episodes_and_laps(kind, axis, data, spare):
    steps = stacked_steps(150, 3, axis=axis, **data)
    buffer = filled(kind, steps, 200, frame_axis=axis, spare_frames=spare)
    batch = drawn(buffer)
    assert_same(batch, drawn(filled(kind, steps, 200)))
    assert buffer.num_lost == 0 and batch.items.terminated.any() and batch.items.truncated.any()


@pytest.mark.parametrize("axis, least_lost", [(-1, 30), (0, 100)])
def test_when_frames_run_out_the_oldest_items_go_and_the_rest_are_right(axis, least_lost):
    steps = stacked_steps(150, 3, length=2)  # With axis 0, they are no stacks at all.
    buffer = filled(rl.PrioritizedReplayBuffer, steps, 200, frame_axis=axis, spare_frames=0.1)
    batch, lost = drawn(buffer), int(buffer.num_lost)
    numbers = np.asarray(batch.items.action)
    assert_same(batch.items, jax.tree.map(lambda x: x[numbers // 3, numbers % 3], steps))
    assert least_lost < lost < 190 and (batch.weights == 1).all()
    assert len(np.unique(numbers[:, 0])) > 0.7 * (200 - lost) and numbers.min() >= 250 + lost - 6


def test_a_saved_buffer_with_less_room_gets_todays_and_loses_no_more(tmp_path):
    steps = stacked_steps(150, 3, length=2)
    like = filled(rl.ReplayBuffer, steps, 200, frame_axis=-1)
    small = filled(rl.ReplayBuffer, steps, 200, frame_axis=-1, spare_frames=0.1)
    rl.save(path := tmp_path / "buffer.safetensors", small)
    grown = rl.load(path, like)
    assert grown.num_lost == small.num_lost > 0
    assert_same(drawn(grown), drawn(small))
    later = jax.jit(rl.ReplayBuffer.extend)(grown, steps)
    assert later.num_lost == 0
    assert_same(drawn(later), drawn(like.extend(steps)))

    rl.save(path, rl.stack([small, small]))
    assert_same(rl.member(rl.load(path, rl.stack([like, like])), 1), grown)


@pytest.mark.parametrize("length", [1, 3])
def test_by_default_short_episodes_lose_nothing_and_too_little_room_is_refused(length):
    steps = stacked_steps(150, 3, length=length, zeros=True)
    buffer = filled(rl.ReplayBuffer, steps, 200, frame_axis=-1)
    assert buffer.num_lost == 0
    assert_same(drawn(buffer), drawn(filled(rl.ReplayBuffer, steps, 200)))
    example = jax.tree.map(lambda x: x[0, 0], steps)
    with pytest.raises(ValueError, match=r"would lose their frames.*`spare_frames`"):
        rl.ReplayBuffer(example, 200, num_envs=3, frame_axis=-1, spare_frames=0.1).extend(steps)


def test_fill_keeps_all_recorded_steps_or_refuses_them():
    steps = jax.tree.map(lambda x: x[:, 0], stacked_steps(100, 1, length=25))
    example = jax.tree.map(lambda x: x[0], steps)
    buffer, plain = (rl.ReplayBuffer(example, 100, num_envs=2, frame_axis=x) for x in (-1, None))
    assert_same(drawn(buffer.fill(steps)), drawn(plain.fill(steps)))
    buffer = rl.ReplayBuffer(example, 100, num_envs=2, frame_axis=-1, spare_frames=0.1)
    with pytest.raises(ValueError, match="would lose their frames"):
        buffer.fill(jax.tree.map(lambda x: x[::-1], steps))


def test_the_count_of_frames_may_wrap_around():
    steps = stacked_steps(40, 2, length=25)
    example = jax.tree.map(lambda x: x[0, 0], steps)
    buffer = rl.ReplayBuffer(example, 100, num_envs=2, frame_axis=-1)
    late = eqx.tree_at(lambda b: b._ring.frames[0].written, buffer, jnp.uint32(2**32 - 30))
    assert_same(drawn(late.extend(steps)), drawn(buffer.extend(steps)))


def test_an_atari_transition_takes_under_8000_bytes():
    obs = np.zeros((84, 84, 4), np.uint8)
    example = rl.Transition(obs, 0, 0.0, obs, False, False)
    make = lambda: rl.PrioritizedReplayBuffer(example, 10_000, num_envs=8, frame_axis=-1)  # noqa: E731
    assert 84 * 84 < tree_bytes(jax.eval_shape(make)) / 10_000 < 8_000


@pytest.mark.parametrize(
    "shape, settings, message",
    [
        ((4,), {"frame_axis": 0}, "three axes or more"),
        ((4, 5, 5), {"frame_axis": 3}, "must be an axis"),
        ((4, 5, 5), {"spare_frames": 0.5}, "give `frame_axis` too"),
        ((4, 5, 5), {"frame_axis": 0, "spare_frames": -1}, "spare_frames"),
        (None, {"frame_axis": 0}, "rl.Transition"),
    ],
)
def test_what_cannot_be_stacked_frames_is_refused(shape, settings, message):
    obs = np.zeros(shape or (4, 5, 5))
    example = rl.Transition(obs, 0, 0.0, obs, False, False) if shape else {"obs": obs}
    with pytest.raises((TypeError, ValueError), match=message):
        rl.ReplayBuffer(example, 100, **settings)


class Noise(rl.AbstractEnv):
    """Two stacked frames of noise, for 15 steps."""

    observation_space = property(lambda self: rl.Box(0, 255, (4, 4, 2), np.uint8))
    action_space = property(lambda self: rl.Discrete(2))

    def reset(self, *, key):
        obs = jnp.tile(jr.bits(key, (4, 4, 1), jnp.uint8), (1, 1, 2))
        return (0, obs), obs

    def step(self, state, action, *, key):
        obs = jnp.concatenate([state[1][..., 1:], jr.bits(key, (4, 4, 1), jnp.uint8)], -1)
        return (state[0] + 1, obs), rl.Step(obs, 1.0 * action, False, state[0] >= 14)


def population(**settings):
    sizes = {"hidden": (8,), "capacity": 120, "num_envs": 2, "batch_size": 8, "warmup_steps": 8}
    make = eqx.filter_vmap(lambda key: rl.presets.dqn(Noise(), **sizes, **settings, key=key))
    return eqx.filter_jit(make)(keys(2))


@pytest.mark.slow
def test_a_population_trains_as_without_and_resumes(tmp_path):
    settings = {"checkpoints": rl.Checkpoints(tmp_path), "records": 1}
    train(population(frame_axis=-1), 150, **settings)
    runs, _ = train(population(frame_axis=-1), 300, **settings)
    assert_close(runs.agent, train(population(), 300)[0].agent)
    with pytest.raises(ValueError, match=r"lost their frames.*`frame_axis`") as caught:
        train(population(frame_axis=0), 300, donate=True)
    assert 0 < caught.value.run.steps[0] <= 300


@pytest.mark.slow
def test_a_step_needs_no_scratch_memory_that_grows_with_the_buffer():
    make = lambda key: rl.presets.dqn(Noise(), capacity=2**22, frame_axis=-1, key=key)  # noqa: E731
    steps = jax.vmap(lambda run: rl.scan(lambda run, _: run.step(), run, 3, key=KEY))
    compiled = jax.jit(steps, donate_argnums=0).lower(jax.eval_shape(jax.vmap(make), keys(2)))
    assert compiled.compile().memory_analysis().temp_size_in_bytes < 2**23


def test_a_dataset_of_frames_is_checked_for_nan():
    frames = np.arange(12.0).reshape(6, 2)
    frames[3, 0] = np.nan
    stacks = np.stack([frames[:-1], frames[1:]], 1)
    zeros = np.zeros(4, bool)
    steps = rl.Transition(stacks[:-1], np.zeros(4, np.int32), np.zeros(4), stacks[1:], zeros, zeros)
    env = types.SimpleNamespace(
        observation_space=rl.Box(0, 12, (2, 2)), action_space=rl.Discrete(2)
    )
    data = rl.ReplayBuffer(
        jax.tree.map(lambda x: jnp.asarray(x[0]), steps), 4, frame_axis=0
    ).extend(steps)
    with pytest.raises(ValueError, match=r"A frame.*holds nan"):
        rl.presets.bc(env, data, key=KEY)


def test_a_time_out_that_leads_into_the_next_episode_is_found_by_the_frames_pixels():
    frames = np.float32([0, 1, 2, 3, 50, 51, 52])
    stacks = np.stack([frames[:, None]] * 2, 1)
    never, action = np.zeros(6, bool), np.arange(6, dtype=np.int32)
    steps = rl.Transition(stacks[:-1], action, np.zeros(6), stacks[1:], never, action == 3)
    example = jax.tree.map(lambda x: jnp.asarray(x[0]), steps)
    plain, framed = (
        rl.ReplayBuffer(example, 6, **settings).extend(steps)._with_breaks()
        for settings in ({}, {"frame_axis": 0, "spare_frames": 2})
    )
    assert (drawn(plain).items.action != 3).all()
    assert_same(drawn(framed), drawn(plain))
