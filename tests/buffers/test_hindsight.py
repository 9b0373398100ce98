"""Relabelling, against a list of all the steps that were ever stored."""

import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, keys, recorded, train


def reward_of(achieved, desired):
    return jnp.where(achieved == desired, 0.0, -1.0), achieved == desired


def steps(first, ends, terminated=False, desired=-1):
    """Step `i` achieves the goal `i`, and shows `i` as its observation."""
    ends = np.asarray(ends, bool)
    number = first + np.arange(ends.size, dtype=np.int32).reshape(ends.shape)
    obs = {
        "observation": number,
        "achieved_goal": number - 1000,
        "desired_goal": 0 * number + desired,
    }
    next_obs = obs | {"achieved_goal": number}
    reward = np.full(ends.shape, -7.0, np.float32)
    return rl.Transition(
        obs, 0 * number, reward, next_obs, ends & terminated, ends & (not terminated)
    )


EXAMPLE = jax.tree.map(lambda x: x[0], steps(0, [False]))
extend = eqx.filter_jit(lambda buffer, steps: buffer.extend(steps))
sample = eqx.filter_jit(lambda buffer, window=None: buffer.sample(4_000, key=KEY, window=window))


def pairs_of(buffer):
    obs = sample(buffer).items.obs
    return set(zip(obs["observation"].tolist(), obs["desired_goal"].tolist()))


@pytest.mark.parametrize("capacity, width", [(7, 1), (11, 3)])
@hypothesis.settings(max_examples=25)
@hypothesis.given(
    st.lists(st.sampled_from([1, 2, 9, "end"]), min_size=1, max_size=7), st.integers(0, 99)
)
def test_the_goals_are_exactly_the_stored_futures_of_the_same_episode(
    capacity, width, writes, seed
):
    random, ends = np.random.default_rng(seed), np.zeros((0, width), bool)
    buffer = rl.HindsightBuffer(
        rl.ReplayBuffer(EXAMPLE, capacity, num_envs=width), reward_of, share=1
    )
    for count in [1, *writes]:
        if count == "end":
            buffer, ends[-1] = buffer._end_episodes(), True
            continue
        new = random.random((count, width)) < [0.05, 0.3, 0.9][seed % 3]
        buffer, ends = extend(buffer, steps(ends.size, new)), np.concatenate([ends, new])
    expected = set()
    for first in range(max(ends.size - capacity, 0), ends.size):
        for later in range(first, ends.size, width):
            expected.add((first, later))
            if ends.flat[later]:
                break
    assert pairs_of(buffer) == expected
    assert pairs_of(rl.HindsightBuffer(buffer.buffer, reward_of, share=1)) == expected


def test_the_share_is_relabelled_with_goals_that_are_equally_likely():
    buffer = rl.HindsightBuffer(
        rl.ReplayBuffer(EXAMPLE, 4).extend(steps(0, [0, 0, 0, 1])), reward_of, share=0.6
    )
    items = sample(buffer).items
    goals = np.asarray(items.obs["desired_goal"][items.obs["observation"] == 0])
    np.testing.assert_allclose(np.bincount(goals + 1) / len(goals), [0.4, *[0.15] * 4], atol=0.05)
    assert (items.reward[items.obs["desired_goal"] == -1] == -7).all()


@pytest.mark.parametrize("ending", ["time", "goal", "fall"])
def test_a_windows_return_is_that_of_its_new_goal(ending):
    first = steps(
        0, [0, 0, 0, 1], terminated=ending != "time", desired=3 if ending == "goal" else -1
    )
    buffer = rl.ReplayBuffer(EXAMPLE, 8).extend(first).extend(steps(4, [0, 0]))
    batch = sample(rl.HindsightBuffer(buffer, reward_of, share=1), 3)
    ahead = jax.vmap(rl.n_step, (0, None, 0))(batch.items, 0.5, batch.mask)
    start, goal = (np.asarray(batch.items.obs[x][:, 0]) for x in ("observation", "desired_goal"))
    misses = np.minimum(goal - start, 3)
    np.testing.assert_allclose(ahead.reward, -2 * (1 - 0.5**misses))
    np.testing.assert_allclose(ahead.discount, np.where(goal - start < 3, 0, 0.125))
    assert (ahead.next_obs["desired_goal"] == goal).all()
    # The window from step 2 with the goal 2 runs on through step 3, into the next episode.
    window = jax.tree.map(lambda x: x[((start == 2) & (goal == 2)).argmax()], batch.items)
    assert window.obs["desired_goal"].tolist() == [2, 2, -1]
    assert window.terminated.tolist() == [True, ending == "fall", False]
    assert window.truncated.tolist() == [False, ending != "fall", False]


def test_priorities_and_masks_go_through():
    masked = lambda x: eqx.tree_at(  # noqa: E731
        lambda x: (x.obs, x.next_obs),
        x,
        replace_fn=lambda obs: rl.Masked(obs, x.reward[..., None] < 0),
    )
    inner = rl.PrioritizedReplayBuffer(masked(EXAMPLE), 2, alpha=1)
    buffer = rl.HindsightBuffer(inner, reward_of, share=1).extend(masked(steps(0, [0, 1])))
    batch = sample(buffer)
    buffer = buffer.update_priorities(batch.ids, jnp.where(batch.ids.slot == 0, 0.0, 1.0))
    obs = sample(buffer).items.obs
    assert (obs.obs["desired_goal"] == 1).all() and obs.legal.all()


def test_no_work_grows_with_the_capacity():
    def temporary_bytes(capacity):
        def step(buffer):
            buffer = buffer.add(jax.tree.map(jnp.asarray, EXAMPLE))
            return buffer, buffer.sample(8, key=KEY, window=3)

        buffer = rl.HindsightBuffer(rl.ReplayBuffer(EXAMPLE, capacity), reward_of)
        compiled = eqx.filter_jit(step, donate="all").lower(buffer).compile().compiled
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(200_000) < 50_000


@pytest.mark.usefixtures("without_type_checks")
def test_what_cannot_be_relabelled_is_refused():
    buffer = rl.ReplayBuffer(EXAMPLE, 4)
    with pytest.raises(TypeError, match=r"two scalars.*\(reward, False\)"):
        rl.HindsightBuffer(buffer, lambda a, b: a - b)
    with pytest.raises(ValueError, match=r"achieved_goal.*float32\[4\]"):
        rl.presets.dqn(rl.GymnaxEnv("CartPole-v1"), hindsight=reward_of, key=KEY)
    with pytest.raises(ValueError, match="recurrent"):
        rl.presets.dqn(Bits(), hindsight=all_equal, recurrent=True, capacity=999, key=KEY)


class Bits(rl.AbstractEnv):
    action_space = property(lambda _: rl.Discrete(10))
    observation_space = property(
        lambda _: dict.fromkeys(
            ["observation", "achieved_goal", "desired_goal"], rl.Box(0, 1, (10,))
        )
    )

    def observe(self, bits, goal):
        return (bits, goal), {"observation": bits, "achieved_goal": bits, "desired_goal": goal}

    def reset(self, *, key):
        return self.observe(*jax.random.bernoulli(key, shape=(2, 10)).astype(float))

    def step(self, state, action, *, key):
        state, obs = self.observe(jnp.abs(state[0] - (jnp.arange(10) == action)), state[1])
        return state, rl.Step(obs, *all_equal(*state), False)


def all_equal(achieved, desired):
    reached = (achieved == desired).all()
    return reached - 1.0, reached


@pytest.mark.slow
def test_dqn_flips_ten_bits_with_it(optimized):
    env = rl.TimeLimit(Bits(), 10)
    runs = eqx.filter_vmap(lambda key: rl.presets.dqn(env, hindsight=all_equal, key=key))(keys(2))
    runs, _ = train(runs, 40_000)
    assert ((rl.evaluate(runs.agent, env, episodes=100, key=KEY) > -10).mean(1) > 0.9).all()


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_reward_that_lacks_a_term_of_the_environments_is_refused(is_offline):
    env = rl.MapReward(rl.TimeLimit(Bits(), 10), lambda reward: reward - 0.5)
    run = rl.presets.dqn(env, hidden=(), capacity=64, hindsight=all_equal, key=KEY)
    if is_offline:
        run = rl.OfflineRun(run.agent, rl.HindsightBuffer(recorded(env), all_equal), key=KEY)
    with pytest.raises(ValueError, match=r"`reward_of` disagrees with 100%.*cost of the action"):
        train(run, 10**6)
