import dataclasses
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, Count, Duet, Lock, assert_same, assert_slopes, dqn_run, keys, train


class Slide(rl.AbstractEnv):
    """Moves by `speed * action` for 5 steps, and is paid its position."""

    speed: jax.Array = eqx.field(converter=jnp.float32, default=1.0)
    truncates: bool = eqx.field(static=True, default=False)
    observation_space = property(lambda self: rl.Box(-np.inf, np.inf, (2,)))
    action_space = property(lambda self: rl.Box(0, 1, ()))

    def reset(self, *, key):
        return jnp.zeros(2), jnp.zeros(2)

    def step(self, state, action, *, key):
        # A step after the end has a NaN for its value and its slope.
        state = state + jnp.stack([self.speed * action * jnp.sqrt(jnp.sign(4.5 - state[1])), 1])
        done = state[1] == 5
        flags = (False, done) if self.truncates else (done, False)
        return state, rl.Step(state, state[0], *flags, info={"time": state[1]})

    def draw(self, states, path):
        path.write_text(str([int(state[1]) for state in states]))


def same(x):
    return x


def faster(env, key):
    return eqx.tree_at(lambda env: env.speed, env, env.speed * jr.uniform(key, minval=1, maxval=2))


def inner_space(env):
    space = env.observation_space
    return space.obs if isinstance(space, rl.Masked) else space


class Plain(rl.AbstractWrapper):
    pass


def unchanged(env, key):
    return env


WRAPPERS = {
    "own": Plain,
    "FrameStack": lambda env: rl.FrameStack(env, 3),
    "ActionRepeat": lambda env: rl.ActionRepeat(env, 2),
    "MapObs": lambda env: rl.MapObs(env, same, inner_space(env)),
    "MapReward": lambda env: rl.MapReward(env, same),
    "MapAction": lambda env: rl.MapAction(env, same, env.action_space),
    "Randomized": lambda env: rl.Randomized(env, unchanged),
    "TimeLimit": lambda env: rl.TimeLimit(env, 99),
}


def in_all(env):
    for wrap in WRAPPERS.values():
        env = wrap(env)
    return env


def play(env, action=1.0, steps=6):
    return rl.rollout(lambda obs, key: action, env, steps=steps, key=KEY)[0]


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_ends_infos_and_the_true_successor_pass_through(name, truncates):
    steps = play(WRAPPERS[name](Slide(truncates=truncates)))
    last = 2 if name == "ActionRepeat" else 4
    ends, others = (steps.terminated, steps.truncated)[:: -1 if truncates else 1]
    assert ends.argmax() == last and not others.any()
    assert steps.info["time"][last] == 5 and steps.reward[: last + 1].sum() == 15
    assert steps.next_obs[last].ravel()[-2:].tolist() == [5, 5] and not steps.obs[last + 1].any()


@pytest.mark.parametrize("name", WRAPPERS)
def test_gradients_pass_through_and_members_stack(name, tmp_path):
    def total(speed, action):
        return (
            play(WRAPPERS[name](Slide(speed)), action, steps=5).reward[: 3 if repeats else 5].sum()
        )

    repeats = name == "ActionRepeat"
    assert jax.jit(jax.grad(total, (0, 1)))(2.0, 0.5) == (7.5, 30)
    envs = rl.stack([WRAPPERS[name](Slide(speed)) for speed in (1.0, 3.0)])
    rewards = eqx.filter_vmap(lambda env: play(env, steps=1).reward[0])(envs)
    assert rewards[1] == 3 * rewards[0]
    rl.render(rl.OpenLoop([1.0]), rl.member(envs, 0), tmp_path / "drawn", key=KEY)
    assert (tmp_path / "drawn").read_text() == ("[0, 2, 4]" if repeats else "[0, 1, 2, 3, 4]")


@pytest.mark.parametrize("env", [Lock(), Duet(), Slide()], ids=["masked", "shared", "continuous"])
def test_all_wrappers_together_pass_the_check(env):
    wrapped = rl.ObservePrevious(in_all(env))
    rl.check_env(wrapped, steps=6)
    assert type(wrapped.unwrapped) is type(env)
    assert_same(pickle.loads(pickle.dumps(wrapped)), wrapped)


@pytest.mark.parametrize("name", WRAPPERS)
def test_masks_pass_through(name):
    state, obs = (env := WRAPPERS[name](Lock())).reset(key=KEY)
    assert obs.legal.tolist() == [False, True, True]
    assert env.step(state, 1, key=KEY)[1].obs.legal.tolist() == [True, False, True]


@pytest.mark.slow
def test_a_wrapped_population_trains_and_resumes(tmp_path):
    def go(steps, folder):
        runs = eqx.filter_vmap(lambda key: dqn_run(key, in_all(Count())))(keys(2))
        return train(runs, steps, checkpoints=rl.Checkpoints(tmp_path / folder))[0]

    go(20, "resumed")
    assert_same(go(32, "resumed"), go(32, "whole"))


def test_a_wrapper_forwards_attributes_but_not_its_own_errors(without_type_checks):
    class Narrow(rl.AbstractWrapper):
        observation_space: rl.Box

        @property
        def action_space(self):
            return self.missing

    env = Narrow(rl.TimeLimit(Slide(2.0), 3), rl.Box(0, 1, (1,)))
    assert env.speed == 2 and env.max_steps == 3 and env.observation_space.shape == (1,)
    with pytest.raises(AttributeError, match="missing"):
        _ = env.action_space
    with pytest.raises(TypeError, match="Gymnasium's own wrappers"):
        rl.FrameStack(rl.GymnasiumEnv("CartPole-v1"), 2)


def test_frames_are_oldest_first_and_start_afresh():
    steps = play(rl.FrameStack(Slide(), 3), steps=7)
    times = [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 0, 0], [0, 0, 1]]
    assert steps.obs[..., 1].tolist() == times and steps.next_obs[4, :, 1].tolist() == [3, 4, 5]
    assert rl.FrameStack(Duet(), 3).reset(key=KEY)[1].shape == (2, 3)


def showing(space):
    return rl.MapObs(Count(), lambda obs: jnp.full(space.shape, obs[0], space.dtype), space)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((10, 10, 4), "THWC"), ((40, 40), "THW"), ((10, 5), "flat"), ((4,), "flat")],
)
@pytest.mark.filterwarnings("error")
def test_a_stack_of_images_is_convolved_and_any_stack_is_stored_once(shape, layout):
    env = rl.FrameStack(showing(rl.Box(0, 255, shape, np.uint8)), 4)
    assert env.observation_space.layout == layout
    steps, example = play(env, 0, 30), rl.example_transition(env)
    whole = rl.ReplayBuffer(example, 30).extend(steps)
    shared = rl.ReplayBuffer(example, 30, frame_axis=0, spare_frames=0.5).extend(steps)
    assert_same(*(buffer.sample(20, key=KEY).items for buffer in (whole, shared)))
    assert shared.num_lost == 0 and shared._ring.frames[0].pixels.shape == (49, *shape)
    eqx.filter_eval_shape(lambda: rl.Encoder(env.observation_space, key=KEY)(example.obs))


def test_a_repeated_action_sums_rewards_and_stops_at_the_end_or_where_it_is_illegal():
    assert play(rl.ActionRepeat(Slide(), 3), steps=3).reward.tolist() == [6, 9, 6]
    steps = play(rl.ActionRepeat(Lock(), 3), 1, steps=1)
    assert steps.reward[0] == 0 and steps.next_obs.obs["digit"][0] == 1


def test_each_repeat_has_a_key_of_its_own():
    class Noisy(rl.AbstractWrapper):
        def step(self, state, action, *, key):
            state, step = self.env.step(state, action, key=key)
            return state, dataclasses.replace(
                step, reward=jr.normal(key) + jr.normal(jr.split(key)[0])
            )

    env = rl.ActionRepeat(rl.ActionRepeat(Noisy(Count(4)), 2), 2)
    assert play(env, 0, steps=2000).reward.var() == pytest.approx(8, rel=0.15)


def test_maps_apply_their_functions():
    env = rl.MapAction(Slide(), lambda i: i / 4, rl.Discrete(5))
    env = rl.MapReward(rl.MapObs(env, lambda obs: {"x": -obs[0]}, {"x": rl.Box(-9, 9)}), jnp.square)
    steps = play(env, 2, steps=3)
    assert steps.next_obs["x"].tolist() == [-0.5, -1, -1.5]
    assert steps.reward.tolist() == [0.25, 1, 2.25] and steps.action.tolist() == [2] * 3


def test_a_masked_space_gives_the_function_the_whole_observation():
    space = rl.Masked(rl.Box(0, 9, (1,)), rl.Box(False, True, 2, bool))
    env = rl.MapObs(Count(), lambda obs: rl.Masked(obs, jnp.array([True, False])), space)
    assert env.reset(key=KEY)[1].legal.tolist() == [True, False]


def test_a_new_action_is_legal_where_its_image_is():
    space = {"pick": rl.Discrete(6), "unused": rl.Box(0, 1)}
    env = rl.MapAction(Lock(), lambda action: 2 - action["pick"] // 2, space)
    legal = env.reset(key=KEY)[1].legal
    assert legal["pick"].tolist() == [True] * 4 + [False] * 2 and legal["unused"] is None
    with pytest.raises(ValueError, match="comes from one `Discrete` part"):
        rl.MapAction(Lock(), lambda x: x.astype(int), rl.Box(0, 2))


def test_a_function_that_does_not_fit_is_refused_at_once():
    with pytest.raises(ValueError, match=r"`f\(obs\)` has shape \(2,\), but \(3,\)"):
        rl.MapObs(Slide(), same, rl.Box(0, 1, 3))
    with pytest.raises(TypeError, match=r"`f\(action\)` has dtype float32, but int32"):
        rl.MapAction(Count(), same, rl.Box(0, 1))
    with pytest.raises(TypeError, match=r"eqx.Partial\(f, value\)"):
        eqx.filter_vmap(lambda scale: rl.MapReward(Count(), lambda x: scale * x))(jnp.ones(2))
    with pytest.raises(TypeError, match="must return an environment"):
        rl.Randomized(Slide(), lambda env, key: jr.uniform(key))
    with pytest.raises(ValueError, match="must keep the spaces"):
        rl.Randomized(Slide(), lambda env, key: Count())


def test_physics_are_drawn_for_each_episode_and_environment_and_hold_within_one():
    env = rl.Randomized(Slide(), faster)
    each = jax.vmap(lambda key: rl.rollout(lambda obs, key: 1.0, env, steps=15, key=key)[0])
    steps = each(keys(40))
    speeds = (steps.next_obs - steps.obs)[..., 0].reshape(120, 5)
    assert np.ptp(speeds, 1).max() < 1e-5 and len(np.unique(speeds[:, 0])) == 120
    assert 1 <= speeds.min() < 1.1 and 1.9 < speeds.max() <= 2
    state, _ = env.reset(key=KEY)
    assert env.step(state, 1.0, key=jr.key(1))[1].reward == env.drawn(state).speed
    rl.check_env(rl.ObserveState(env), steps=6)
    assert_slopes(lambda x: play(rl.Randomized(Slide(x), faster)).reward.sum(), 2.0, step=0.1)


def test_drawing_a_parameter_that_is_never_read_is_refused():
    def vary(name):
        return lambda env, key: eqx.tree_at(lambda env: env.params[name], env, jr.uniform(key))

    rl.Randomized(rl.GymnaxEnv("Acrobot-v1"), vary("link_mass_2"))
    with pytest.raises(ValueError, match="never reads its parameter `link_length_2`"):
        rl.Randomized(rl.GymnaxEnv("Acrobot-v1"), vary("link_length_2"))


def test_the_previous_action_and_reward_are_shown_and_start_afresh():
    actions = rl.OpenLoop(jnp.array([0.5, 1.0]))
    steps, _ = rl.rollout(actions, rl.ObservePrevious(Slide()), steps=7, key=KEY)
    assert_same((steps.next_obs["action"], steps.next_obs["reward"]), (steps.action, steps.reward))
    assert steps.obs["action"].tolist() == [0, 0.5, 1, 1, 1, 0, 0.5]
    assert steps.obs["reward"].tolist() == [0, 0.5, 1.5, 2.5, 3.5, 0, 0.5]
    env = rl.ObservePrevious(rl.MapAction(Slide(), jnp.reciprocal, rl.Box(2, 3, ())))
    assert env.reset(key=KEY)[1]["action"] == 2
