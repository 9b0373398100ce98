"""What can be seen of a Gymnasium environment is acted on: masks, numbering, statistics, lives."""

import subprocess
import sys
import threading

import equinox as eqx
import gymnasium as gym
import jax
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, ROOT, assert_same, keys, train
from ..trained.scripts import Dial, Doors, ShownDoors

SMALL = {"hidden": (8,), "capacity": 400, "batch_size": 8, "warmup_steps": 16}


def stored(run):
    return jax.tree.map(lambda x: np.asarray(x)[: int(run.buffer.size)], run.buffer._ring.items)


class AskedDoors(Doors):
    """It has sb3-contrib's method in place of an info."""

    def show(self):
        return Doors.show(self)[0], {}

    def action_masks(self):
        return np.arange(3) != self.time % 3


def same_step(make):
    return gym.vector.SyncVectorEnv([make] * 2, autoreset_mode="SameStep")


@pytest.mark.parametrize(
    "make",
    [
        Doors,
        ShownDoors,
        AskedDoors,
        lambda: rl.GymnasiumEnv(lambda: gym.Wrapper(AskedDoors()), num_envs=2),
        lambda: gym.vector.VectorWrapper(same_step(AskedDoors)),
        lambda: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([AskedDoors] * 2)),
    ],
)
def test_no_illegal_action_is_taken_by_default(make):
    steps = stored(train(rl.presets.dqn(make(), **SMALL, key=KEY), 100)[0])
    locked = jax.tree.leaves(steps.obs.obs)[0][:, 1]
    assert (steps.action != locked).all() and len(set(steps.action)) == 3


def test_taxi_is_masked_and_a_policy_that_cannot_read_a_mask_plays_without():
    taxi = rl.GymnasiumEnv(next(x for x in gym.registry if x.startswith("Taxi")))
    steps = stored(train(rl.presets.dqn(taxi, **SMALL, key=KEY), 300)[0])
    assert steps.obs.legal[np.arange(300), steps.action].all() and not steps.obs.legal.all()
    rules = taxi.env.unwrapped
    assert all(rules.action_mask(int(s))[a] for s, a in zip(steps.obs.obs, steps.action))
    assert rl.evaluate(lambda obs, key: obs * 0, taxi, episodes=1, key=KEY).tolist() == [-200]


def test_a_mask_that_comes_only_with_the_steps_is_refused():
    class Late(Doors):
        def reset(self, *, seed=None, options=None):
            return Doors.reset(self)[0], {}

    with pytest.raises(ValueError, match=r"first `reset`.*action_mask=False"):
        train(rl.presets.dqn(Late(), **SMALL, key=KEY), 8)


class Echo(Dial):
    """Shows 1, 2 or 3, and pays for the action that is 2 less."""

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.position = int(self.np_random.integers(1, 4))
        return self.position, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.position, float(action == self.position - 2), True, False, {}


class Lookup(eqx.Module):
    values: jax.Array

    def __call__(self, obs):
        return self.values[obs]


@pytest.mark.slow
@pytest.mark.parametrize("network", ["ours", "own"])
def test_agents_and_their_exports_take_and_give_the_environments_own_numbers(network, tmp_path):
    env = rl.GymnasiumEnv(Echo)
    run = rl.presets.dqn(env, **SMALL, learning_rate=0.03, key=KEY)
    if network == "own":
        agent = rl.DQN(Lookup(jax.numpy.zeros((3, 3))), learning_rate=0.03)
        run = rl.OffPolicyRun(agent, env, run.buffer, batch_size=8, warmup_steps=16, key=KEY)
    agent = train(run, 300)[0].agent
    assert [agent.act(obs, key=KEY, explore=False) for obs in (1, 2, 3)] == [-1, 0, 1]
    assert env.decode(agent.act(env.encode(1), key=KEY, explore=False)) == -1
    rl.export(tmp_path / "policy", agent, env.observation_space)
    policy = rl.load_policy(tmp_path / "policy")
    assert policy(np.int32([1, 2, 3])).tolist() == [-1, 0, 1]
    for player in (agent, policy):
        assert rl.evaluate(player, env, episodes=6, key=KEY).tolist() == [1] * 6


class Long(gym.Env):
    """Its only reward comes at step 50."""

    observation_space = gym.spaces.Box(0, 50, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), float(self.time == 50), self.time == 50, False, {}


@pytest.mark.parametrize("make", [Long, lambda: rl.GymnasiumEnv(Long)], ids=["object", "function"])
def test_evaluating_in_the_runs_own_environment_changes_nothing(make):
    def call(evaluates):
        env = make()
        score = lambda run: rl.evaluate(run.agent, env, episodes=1, key=KEY)  # noqa: E731
        run = rl.presets.dqn(env, **SMALL, key=KEY)
        run, _ = train(run, 30, records=1)
        if evaluates:
            score(run)
        return train(run, 170, records=10, evaluate=score if evaluates else None)

    run, history = call(evaluates=True)
    assert history.episodes.sum() == 4 and (history.evaluation == 1).all()
    assert_same(run, call(evaluates=False)[0])


def test_that_is_refused_where_the_environment_cannot_be_copied():
    env = Long()
    env.lock = threading.Lock()
    run = rl.presets.dqn(env, **SMALL, key=KEY)
    with pytest.raises(ValueError, match="reset in mid-training") as caught:
        train(run, 40, records=2, evaluate=lambda x: rl.evaluate(x.agent, env, episodes=1, key=KEY))
    assert caught.value.run.steps == 20


class Sign(gym.Env):
    """Shows 999 or 1,001 through an episode of 10 steps, and pays for saying which."""

    observation_space = gym.spaces.Box(0, 2_000, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.time, self.side = 0, int(self.np_random.integers(2))
        return np.float32([999 + 2 * self.side]), {}

    def step(self, action):
        self.time += 1
        return (
            np.float32([999 + 2 * self.side]),
            float(action == self.side),
            False,
            self.time == 10,
            {},
        )


def normalized_sign():
    return gym.wrappers.NormalizeObservation(Sign())


def normalized_signs():
    return gym.wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([Sign] * 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make, members",
    [(normalized_sign, ()), (normalized_sign, (3,)), (normalized_signs, ())],
    ids=["lone", "population", "vector"],
)
def test_the_statistics_of_wrappers_reach_evaluations_resumes_and_files(make, members, tmp_path):
    def call(steps):
        env = rl.GymnasiumEnv(make, num_envs=2 if make is normalized_sign else None)

        def build(key):
            return rl.presets.dqn(env, **SMALL, gamma=0.0, learning_rate=0.02, key=key)

        run = eqx.filter_vmap(build)(keys(members)) if members else build(KEY)
        return train(run, steps, records=1, checkpoints=rl.Checkpoints(tmp_path))[0], env

    def score(agent, env):
        return np.asarray(rl.evaluate(agent, env, episodes=6, key=KEY))

    run, env = call(1_000)
    assert (score(run.agent, env) == 10).all()
    resumed, env = call(1_010)
    assert (score(resumed.agent, env) == 10).all()
    assert (np.asarray(resumed.agent.env_statistics["obs_rms"]["count"]) > 500).all()
    loaded = rl.load(rl.Checkpoints(tmp_path).latest(), part="agent")
    assert (score(loaded, rl.GymnasiumEnv(make)) == 10).all()
    rl.export(tmp_path / "policy", rl.member(loaded, (0,) * len(members)), env.observation_space)
    assert (score(rl.load_policy(tmp_path / "policy"), rl.GymnasiumEnv(make)) == 10).all()


def test_a_new_run_inherits_no_statistics_from_an_earlier_one():
    env = rl.GymnasiumEnv(normalized_sign)
    assert_same(*(train(rl.presets.dqn(env, **SMALL, key=KEY), 20)[0] for _ in range(2)))


def test_an_object_whose_function_reads_it_is_not_copied():
    base = Long()
    env = gym.wrappers.TransformReward(base, lambda _: float(base.time))
    agent = train(rl.presets.dqn(env, **SMALL, key=KEY), 3)[0].agent
    assert rl.evaluate(agent, env, episodes=1, key=KEY) == 50 * 51 / 2


def test_without_a_run_or_an_environment_our_networks_know_their_actions_numbers(tmp_path):
    env = rl.GymnasiumEnv(Echo)
    network = rl.QNetwork(env.observation_space, env.action_space, hidden=(), key=KEY)
    obs = np.int32([1, 2, 3])
    rl.export(tmp_path / "policy", rl.DQN(network), env.observation_space)
    expected = jax.vmap(network)(obs).argmax(1) - 1
    assert_same(rl.load_policy(tmp_path / "policy")(obs), expected)
    data = {"obs": obs, "action": obs - 2, "reward": [1] * 3, "terminal": [1] * 3}
    run = rl.OfflineRun(rl.DQN(network), rl.from_arrays(data, env), key=KEY)
    assert [run.agent.act(x, key=KEY, explore=False) for x in obs] == expected.tolist()


def test_recorded_steps_without_masks_go_with_an_environment_that_has_them():
    data = {"obs": np.zeros((3, 2)), "action": [1, 1], "reward": [0, 0]}
    data = rl.from_arrays(data, rl.GymnasiumEnv(Doors, action_mask=False))
    assert train(rl.presets.bc(Doors(), data, hidden=(), key=KEY), 1)[0].agent.updates == 1


def test_a_forced_reset_ends_the_running_return_of_scaled_rewards(tmp_path):
    class Paying(Long):
        def step(self, action):
            return Long.step(self, action)[0], 1.0, False, False, {}

    def call(steps):
        env = rl.GymnasiumEnv(Paying)
        run = rl.presets.dqn(env, **SMALL, gamma=1.0, key=KEY)
        agent = rl.ScaledRewards(run.agent, num_envs=1, max_return=1e6)
        run = rl.OffPolicyRun(agent, env, run.buffer, batch_size=8, warmup_steps=16, key=KEY)
        return train(run, steps, checkpoints=rl.Checkpoints(tmp_path))[0].agent.scale

    call(10)
    assert call(20) == pytest.approx(np.arange(1, 11).std(), rel=1e-5)


class Lives(gym.Wrapper):
    """It ends as `AtariPreprocessing(terminal_on_life_loss=True)` does, which needs OpenCV."""

    def step(self, action):
        before = self.unwrapped.ale.lives()
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated or info["lives"] < before, truncated, info


def space_invaders(kind, *, at_each_life):
    if kind == "wrapper":
        wrap = Lives if at_each_life else gym.Wrapper
        return rl.GymnasiumEnv(
            lambda: wrap(gym.make("ale_py:ALE/SpaceInvaders-v5", obs_type="ram"))
        )
    if kind == "envpool":
        pytest.importorskip("envpool")
        options = {"episodic_life": at_each_life}
        return rl.GymnasiumEnv("SpaceInvaders-v5", vectorization="envpool", options=options)
    return rl.GymnasiumEnv(
        "ALE/SpaceInvaders-v5", vectorization="ale", options={kind: at_each_life}
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["episodic_life", "life_loss_info", "envpool", "wrapper"])
def test_a_lost_life_terminates_while_the_game_and_its_return_go_on(kind):
    def play(env):
        pool, lives = env._pool(1), []
        pool.reset([0])
        while len(lives) < 4:
            if pool.step(np.int32([1]))[2][0]:
                lives.append(pool.numbers(0)["lives"])
        return lives

    def score(env):
        return rl.evaluate(lambda obs, key: np.int32(1), env, episodes=1, key=KEY)

    env = space_invaders(kind, at_each_life=True)
    assert play(env) == [2, 1, 0, 2]
    assert score(env) == score(space_invaders(kind, at_each_life=False)) > 0


def test_what_cannot_be_adapted_names_its_cause_and_remedy():
    class Mission(Long):
        observation_space = gym.spaces.Dict(
            image=Long.observation_space, mission=gym.spaces.Text(9)
        )

    listed = gym.wrappers.vector.DictInfoToList(gym.vector.SyncVectorEnv([Long]))
    with pytest.raises(TypeError, match=r"'mission'.*FilterObservation"):
        rl.GymnasiumEnv(Mission)
    with pytest.raises(TypeError, match=r"DictInfoToList.*leave that wrapper out"):
        rl.GymnasiumEnv(listed)
    with pytest.raises(ValueError, match=r"each lost life.*vectorization=.ale."):
        rl.GymnasiumEnv(gym.make_vec("ale_py:ALE/Breakout-v5", 1, episodic_life=True))
    for name, remedy in [("batch_size", "num_envs="), ("seed", "`key`")]:
        with pytest.raises(ValueError, match=f"Leave `{name}` out.*{remedy}"):
            rl.GymnasiumEnv("CartPole-v1", vectorization="envpool", options={name: 2})


@pytest.mark.slow
def test_workers_that_are_spawned_from_an_unguarded_script_name_the_guard(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import multiprocessing, eqx_rl as rl\n"
        "multiprocessing.set_start_method('spawn', force=True)\n"
        "rl.GymnasiumEnv('CartPole-v1', vectorization='async')\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=ROOT)
    assert 'put all that the script does under `if __name__ == "__main__":`' in done.stderr
