"""The adapters for Playground, Pgx, Jumanji, JaxMARL and Atari, beside the suites themselves."""

import sys

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import jax.random as jr
import jaxmarl
import jumanji
import numpy as np
import pgx
import pytest
from mujoco_playground import dm_control_suite, registry

import eqx_rl as rl
from eqx_rl.core._policy import random_action

from ..helpers import KEY, assert_close, keys, slow_or_exhaustive, train


@pytest.fixture(autouse=True)
def _suites_broadcast():
    with jax.numpy_rank_promotion("allow"):
        yield


def episode(env, most=200):
    """The first observation, and each action, key and `Step` of random play, to its end."""
    state, first = jax.jit(lambda key: env.reset(key=key))(KEY)

    @jax.jit
    def once(state, obs, key):
        action = random_action(env, obs, key=key)
        return action, *env.step(state, action, key=key)

    obs, made = first, []
    for key in keys(most):
        action, state, step = once(state, obs, key)
        obs = step.obs
        made.append((action, key, step))
        if step.terminated or step.truncated:
            return first, made
    raise AssertionError("The episode did not end.")


def assert_equal(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(np.float32(a), np.float32(b), 1e-5, 1e-6, strict=True)


@pytest.mark.slow
def test_playground_steps_as_its_own_task_does_and_gains_a_time_limit():
    env = rl.PlaygroundEnv("CartpoleBalance", max_steps=20)
    raw = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    (first, made), state, raw_step = episode(env), jax.jit(raw.reset)(KEY), jax.jit(raw.step)
    assert_equal(first, state.obs)
    for action, _, step in made:
        state = raw_step(state, action)
        ours = step.obs, step.reward, step.terminated, step.info
        assert_equal(ours, (state.obs, state.reward, state.done, state.metrics))
    assert len(made) == 20 and step.truncated and not step.terminated
    assert rl.PlaygroundEnv("CartpoleBalance").max_steps == 1000


@pytest.mark.slow
def test_playgrounds_physics_can_be_set_and_randomised():
    mass = rl.PlaygroundEnv("CartpoleBalance").model.body_mass
    env = rl.PlaygroundEnv("CartpoleBalance", params={"body_mass": mass})

    def heavier(env, key):
        return eqx.tree_at(lambda e: e.params["body_mass"], env, mass * jr.uniform(key, minval=0.2))

    @jax.jit
    @jax.vmap
    def push(key):
        varied = rl.Randomized(env, heavier)
        state, obs = varied.reset(key=key)
        gained = varied.step(state, jnp.ones(1), key=key)[1].obs[3] - obs[3]
        return gained, varied.drawn(state).params["body_mass"].sum()

    gained, masses = push(keys(4))
    assert np.ptp(masses) > 0.2
    np.testing.assert_allclose(gained * masses, 0.1, 0.1)  # An impulse of 10 N for 0.01 s.
    with pytest.raises(ValueError, match="never reads 'geom_rgba'"):
        rl.PlaygroundEnv("CartpoleBalance", params={"geom_rgba": env.model.geom_rgba})


@pytest.mark.parametrize("name", ["2048", "minatar-breakout"])
def test_pgx_steps_as_its_own_game_does(name):
    raw, (first, made) = pgx.make(name), episode(rl.PgxEnv(name), 1000)
    state, raw_step = jax.jit(raw.init)(KEY), jax.jit(raw.step)
    assert_equal(first, (state.observation, state.legal_action_mask))
    for action, key, step in made:
        state = raw_step(state, action, key)
        theirs = state.observation, state.legal_action_mask, state.rewards[0]
        assert_equal(step, (*theirs, state.terminated, state.truncated))


@pytest.mark.parametrize(
    ("name", "options", "convert"),
    [
        ("Knapsack-v1", {}, lambda action: action),
        ("Minesweeper-v0", {}, lambda action: jnp.stack(divmod(action, 10))),
        ("LevelBasedForaging-v0", {"time_limit": 9}, jnp.stack),
    ],
)
def test_jumanji_steps_as_its_own_task_does(name, options, convert):
    raw, (first, made) = (
        jumanji.make(name, **options),
        episode(rl.JumanjiEnv(name, options=options)),
    )
    (state, theirs), raw_step = jax.jit(raw.reset)(KEY), jax.jit(raw.step)

    def check(obs, observation):
        fields = observation._asdict()
        assert_equal(jnp.array(obs.legal).ravel(), fields.pop("action_mask").ravel())
        assert_equal(obs.obs, fields)

    check(first, theirs.observation)
    for action, _, step in made:
        state, theirs = raw_step(state, convert(action))
        check(step.obs, theirs.observation)
        ours = step.reward, step.terminated | step.truncated, step.info
        assert_equal(ours, (theirs.reward.sum(), theirs.last(), theirs.extras))
    assert (step.truncated, step.terminated) == (bool(options), not options)


@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("MPE_simple_spread_v3", 26),
        ("MPE_simple_speaker_listener_v4", 26),
        pytest.param("HeuristicEnemySMAX", None, marks=pytest.mark.slow),
    ],
)
def test_jaxmarl_steps_as_its_own_task_does(name, length):
    raw, (first, made) = jaxmarl.make(name), episode(rl.JaxMARLEnv(name, pad=True))
    (obs, state), raw_step = raw.reset(KEY), jax.jit(raw.step_env)

    def check(ours, obs):
        for row, agent in zip(getattr(ours, "obs", ours), raw.agents, strict=True):
            assert_equal(row, np.pad(obs[agent], (0, len(row) - len(obs[agent]))))

    check(first, obs)
    for action, key, step in made:
        actions = dict(zip(raw.agents, action))
        assert all(raw.action_space(agent).contains(x) for agent, x in actions.items())
        obs, state, rewards, dones, _ = raw_step(key, state, actions)
        check(step.obs, obs)
        assert_equal(step.reward, np.array([rewards[agent] for agent in raw.agents]))
        assert dones["__all__"] == (step.terminated | step.truncated)
        if length is None:
            legal = raw.get_avail_actions(state)
            assert_equal(step.obs.legal, np.array([legal[agent] for agent in raw.agents]))
    assert (step.truncated, step.terminated) == (length is not None, length is None)
    assert length in (None, len(made))


def test_a_team_trains_in_a_jaxmarl_world():
    env = rl.JaxMARLEnv("MPE_simple_spread_v3", options={"num_agents": 2})
    spaces = env.observation_space, env.action_space
    make = eqx.filter_vmap(lambda key: rl.PQN(rl.QNetwork(*spaces, hidden=(4,), key=key)))
    run = rl.OnPolicyRun(rl.Team(make(keys(env.num_agents))), env, num_envs=2, horizon=26, key=KEY)
    history = train(run, 52)[1]
    assert history.episodes == [2] and -80 < history.episode_return[0] < -5


_NOT_LOADING = "Sokoban", "JaxRobotarium", "LearnedPolicyEnemySMAX"
TASKS = {
    **{name: rl.PlaygroundEnv for name in dm_control_suite.ALL_ENVS},
    **{name: rl.PgxEnv for name in pgx.available_envs() if name.startswith(("2048", "minatar"))},
    **{name: rl.JumanjiEnv for name in sorted(jumanji.registered_environments())},
    **{name: lambda name: rl.JaxMARLEnv(name, pad=True) for name in jaxmarl.registered_envs},
}
TASKS = {name: x for name, x in TASKS.items() if not name.startswith(_NOT_LOADING)}
del TASKS["storm"]
IN_CI = "ReacherEasy", "minatar-freeway", "FlatPack-v0", "MultiCVRP-v0", "overcooked"


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=slow_or_exhaustive(x in IN_CI)) for x in TASKS],
)
def test_every_task_that_loads_offline_passes_the_check(name):
    rl.check_env(TASKS[name](name), steps=50)
    if name not in IN_CI:
        jax.clear_caches()  # All their kernels would not fit one process.


ADAPTERS = {
    "playground": (rl.PlaygroundEnv, "mujoco_playground", "CartpoleBalance"),
    "pgx": (rl.PgxEnv, "pgx", "minatar-breakout"),
    "jumanji": (rl.JumanjiEnv, "jumanji", "Knapsack-v1"),
    "jaxmarl": (rl.JaxMARLEnv, "jaxmarl", "MPE_simple_spread_v3"),
}


@pytest.mark.parametrize("extra", ADAPTERS)
def test_adapters_stack_and_name_an_unknown_task_or_a_missing_extra(extra, monkeypatch):
    kind, module, name = ADAPTERS[extra]
    assert jax.tree.structure(kind(name)) == jax.tree.structure(kind(name))
    with pytest.raises(ValueError, match=f"Did you mean.*'{name}'"):
        kind(name.swapcase())
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"needs the extra `{extra}`"):
        kind(name)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rl.PgxEnv("sparrow_mahjong"), "has 3 players"),
        (lambda: rl.PgxEnv("backgammon"), "several moves in a row"),
        (lambda: rl.PgxEnv("kuhn_poker"), "hides cards"),
        (lambda: rl.JaxMARLEnv("MPE_simple_tag_v3"), r"adversary_0 sees \[\(16,\)\].*`pad=True`"),
        (lambda: rl.JaxMARLEnv("MPE_simple_spread_v3", options={"agnets": 5}), "would ignore"),
        (lambda: rl.JumanjiEnv("Snake-v1", options={"rows": 3}), r"the options \['rows'\]"),
        (lambda: rl.JumanjiEnv("Snake-v1", options={"viewer": {}}), "is not hashable"),
        (
            lambda: rl.JumanjiEnv(jumanji.wrappers.AutoResetWrapper(jumanji.make("Snake-v1"))),
            "hides how episodes end",
        ),
        (lambda: rl.PlaygroundEnv("PointMass", options={"dt": 1}), r"the options \['dt'\]"),
        (lambda: rl.GymnasiumEnv("CartPole-v1", vectorization="ale"), "ALE/Pong-v5"),
    ],
)
def test_what_an_adapter_cannot_do_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "file"), [("2048", "game.svg"), ("Maze-v0", "maze.gif")])
def test_an_episode_is_drawn(name, file, tmp_path):
    env = TASKS[name](name)
    rl.render(lambda obs, key: obs.legal.argmax(), env, tmp_path / file, key=KEY, max_steps=3)
    assert (tmp_path / file).stat().st_size > 2000


@pytest.mark.slow
def test_a_jumanji_run_resumes(tmp_path):
    def go(steps, folder):
        run = rl.presets.ppo(rl.JumanjiEnv("TSP-v1"), hidden=(4,), num_envs=2, horizon=4, key=KEY)
        return train(run, steps, checkpoints=rl.Checkpoints(tmp_path / folder))[0]

    go(8, "resumed")
    assert_close(go(48, "resumed"), go(48, "whole"), 0)


def test_atari_steps_as_ale_does_with_the_games_own_score():
    env = rl.GymnasiumEnv("ALE/Asterix-v5", num_envs=2, vectorization="ale")
    raw = gymnasium.make_vec("ALE/Asterix-v5", 4, "vector_entry_point", reward_clipping=False)
    pool, rewards, ends = env._pool(2), set(), 0
    np.testing.assert_array_equal(pool.reset([3, 9]), raw.reset(seed=np.array([3, 4, 9, 10]))[0])
    for actions in np.random.default_rng(0).integers(9, size=(350, 4), dtype=np.int32):
        ours, theirs = pool.step(actions), raw.step(actions)
        np.testing.assert_equal(ours[:4], theirs[:4])
        rewards, ends = rewards | set(ours[1]), ends + ours[2].sum()
    assert rewards == {0, 50} and ends and pool.numbers(0).keys() >= {"lives"}
    assert env.observation_space.layout == "THW"


@pytest.mark.slow
def test_options_reach_a_gymnasium_constructor_and_identify_the_experiment(tmp_path):
    def go(lives):
        options = {"episodic_life": lives, "img_height": 8, "img_width": 8}
        env = rl.GymnasiumEnv("ALE/Breakout-v5", vectorization="ale", options=options)
        run = rl.presets.dqn(env, hidden=(), capacity=64, frame_axis=0, spare_frames=1, key=KEY)
        return train(run, 60, checkpoints=rl.Checkpoints(tmp_path))[0]

    assert go(True).buffer._ring.items.terminated.any()  # A whole game takes longer.
    with pytest.raises(ValueError, match="episodic_life"):
        go(False)
    assert rl.GymnasiumEnv("Pendulum-v1", options={"g": 2.0}).env.unwrapped.g == 2


@pytest.mark.slow
def test_smax_gives_its_world_state_and_loses_its_dead():
    env = rl.JaxMARLEnv("HeuristicEnemySMAX")
    team = rl.presets.mappo(env, hidden=(4,), normalize=False, key=KEY).agent
    steps, _ = jax.jit(lambda: rl.rollout(team, env, steps=60, key=KEY))()
    is_alive = (steps.obs.obs != 0).any(-1)  # SMAX shows nothing to a dead unit.
    np.testing.assert_array_equal(steps.active, is_alive)
    assert not is_alive.all()
    state = env.reset(key=KEY)[0]
    theirs = jaxmarl.make("HeuristicEnemySMAX").reset(KEY)[0]["world_state"]
    assert_close(env.world_state(state), theirs)
    assert steps.critic_obs["world"].shape == (60, env.num_agents, len(theirs))


@pytest.mark.parametrize("tells", [True, False])
def test_a_riddle_that_is_answered_on_its_last_day_terminates(tells):
    env = rl.JaxMARLEnv("switch_riddle")
    state = env.reset(key=KEY)[0].replace(step=jnp.int32(5), has_been=jnp.ones(3, int))
    _, step = env.step(state, jnp.full(3, 2 * tells), key=KEY)
    assert (step.terminated, step.truncated, step.reward[0]) == (tells, not tells, tells)


def test_playgrounds_episode_length_takes_effect_and_its_privileged_state_is_marked():
    from mujoco_playground import dm_control_suite

    assert rl.PlaygroundEnv("CartpoleBalance", options={"episode_length": 7}).max_steps == 7

    class Asymmetric(dm_control_suite.cartpole.Balance):
        def _get_obs(self, data, info):
            return {"state": data.qpos, "privileged_state": data.qvel}

    task = Asymmetric(swing_up=False, sparse=False, config_overrides={"impl": "jax"})
    space = rl.PlaygroundEnv(task).observation_space
    assert space["privileged_state"].privileged and not space["state"].privileged
