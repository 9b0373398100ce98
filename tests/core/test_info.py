"""An environment's info, on its way to rollouts, histories, logs, plots and evaluations."""

import csv
import dataclasses
import itertools
import pickle

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, Aim, Count, Duet, assert_same, dqn_run, keys, train


class Reporting(rl.AbstractWrapper):
    report: object = eqx.field(static=True)

    def step(self, state, action, *, key):
        state, step = self.env.step(state, action, key=key)
        return state, dataclasses.replace(step, info=self.report(step))


def progress(step):
    """At the last step of `Count(3)`, `count` is 3. Before it, `late` is NaN."""
    late = jnp.where(step.terminated, step.reward, jnp.nan)
    return {"count": step.obs[0].astype(int), "end": {"done": step.terminated}, "late": late}


def counting(reward=1.0, length=3):
    return Reporting(Count(length, reward=reward), progress)


def still(obs, key):
    return 0


def on_policy(env, key=KEY):
    return rl.presets.pqn(env, hidden=(4,), num_envs=2, horizon=4, key=key)


def test_a_rollout_has_every_steps_info_unless_told_not_to():
    info = rl.rollout(still, counting(), steps=4, key=KEY)[0].info
    assert info["count"].tolist() == [1, 2, 3, 1]
    assert info["end.done"].tolist() == [False, False, True, False]
    assert rl.rollout(still, counting(), steps=4, key=KEY, info=False)[0].info is None
    assert rl.rollout(still, Count(), steps=4, key=KEY)[0].info is None


def test_an_unused_info_is_not_computed():
    def text(env):
        play = jax.jit(lambda key: rl.rollout(still, env, steps=4, key=key)[0].reward)
        return play.lower(KEY).compile().as_text()

    env = Reporting(Count(), lambda step: {"x": jnp.cos(step.obs[0])})
    assert "cosine" not in text(env)


def test_a_buffer_stores_info_only_if_its_example_has_it():
    env = counting()
    steps = rl.rollout(still, env, steps=4, key=KEY)[0]
    plain = rl.ReplayBuffer(rl.example_transition(env), 8)
    for buffer in (plain.extend(steps), plain.fill(steps)):
        assert buffer.size == 4 and buffer.sample(2, key=KEY).items.info is None
    assert train(dqn_run(KEY, env), 24)[0].buffer.sample(2, key=KEY).items.info is None

    asked = rl.ReplayBuffer(rl.example_transition(env, info=True), 24, num_envs=4)
    run = rl.OffPolicyRun(
        dqn_run(KEY, env).agent, env, asked, batch_size=8, warmup_steps=8, key=KEY
    )
    items = train(run, 24)[0].buffer.sample(16, key=KEY).items
    np.testing.assert_array_equal(items.info["count"], items.next_obs[:, 0].astype(int))


def test_the_history_has_the_mean_of_the_last_values_for_each_member():
    runs = eqx.filter_vmap(lambda reward, key: dqn_run(key, counting(reward)))
    _, history = train(runs(jnp.array([2.0, 5.0]), keys(2)), 16, records=4)
    nan = np.nan  # The first episodes end in the third iteration, and none in the fourth.
    np.testing.assert_array_equal(history.info["late"], [[nan, nan, 2, 2], [nan, nan, 5, 5]])
    assert history.info["count"][:, -1].tolist() == [3, 3]
    assert history.to_pandas()["info.end.done"].tolist()[2:4] == [1, 1]
    assert pickle.loads(pickle.dumps(history)).info.keys() == history.info.keys()


def test_info_changes_no_bit_of_the_training():
    with_info, without = (train(on_policy(env), 32) for env in (counting(), Count()))
    assert_same(with_info[0].agent, without[0].agent)
    assert without[1].info == {} and with_info[1].info["count"][-1] == 3


def test_an_agent_may_learn_from_the_info_and_gradients_stay_finite():
    class Taxed(rl.AbstractAgentWrapper):
        def transform(self, transitions):
            return dataclasses.replace(transitions, reward=0.0 * transitions.info["count"])

    agent = Taxed(on_policy(Count()).agent)
    taxed = rl.OnPolicyRun(agent, counting(), num_envs=2, horizon=4, key=KEY)
    unpaid = rl.OnPolicyRun(agent.agent, Count(reward=0.0), num_envs=2, horizon=4, key=KEY)
    assert_same(train(taxed, 16)[0].agent.agent, train(unpaid, 16)[0].agent)

    env = Reporting(Aim(), lambda step: {"root": jnp.sqrt(0 * step.reward)})
    history = train(rl.presets.apg(env, hidden=(4,), horizon=2, key=KEY), 16)[1]
    assert history.info["root"][-1] == 0 and not history.metrics["skipped"].any()


def test_a_teams_info_is_one_number_or_one_for_each_agent():
    env = Reporting(Duet(), lambda step: {"all": 4, "each": jnp.array([1.0, 2.0])})
    make = eqx.filter_vmap(lambda key: rl.PQN(rl.QNetwork(*[rl.Discrete(2)] * 2, key=key)))
    run = rl.OnPolicyRun(rl.Team(make(keys(2))), env, num_envs=2, horizon=4, key=KEY)
    assert {k: x.tolist() for k, x in train(run, 8)[1].info.items()} == {"all": [4], "each": [1.5]}
    info = rl.evaluate(run.agent, env, episodes=3, key=KEY, info=True)[1]
    assert info["each"].tolist() == [[1, 2]] * 3


def scorer(env):
    return lambda run: rl.evaluate(run.agent, env, episodes=2, key=KEY, info=True)


EVALUATIONS = {"easy": scorer(counting()), "hard": scorer(counting(-1.0, 5))}


def test_named_evaluations_reach_the_history_the_log_and_the_plots(tmp_path):
    logger = rl.CSVLogger(tmp_path / "log.csv")
    _, history = train(on_policy(counting()), 16, evaluate=EVALUATIONS, callbacks=logger)
    assert history.evaluation is None
    assert {k: x.tolist() for k, x in history.evaluations.items()} == {
        "easy": [3, 3],
        "hard": [-5, -5],
    }
    last = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))[-1]
    columns = "evaluations.hard", "evaluation_info.hard.count", "info.count"
    assert [float(last[name]) for name in columns] == [-5, 5, 3]

    def ends(value=None):
        lines = rl.plot_curves({"PQN": history}, value=value).axes[0].lines
        return {line.get_label(): line.get_ydata()[-1] for line in lines}

    assert ends() == {"PQN, easy": 3, "PQN, hard": -5}
    assert ends("evaluations.count") == {"PQN, easy": 3, "PQN, hard": 5}
    assert ends("hard") == {"PQN": -5} and ends("count") == ends("info.count") == {"PQN": 3}

    _, history = train(on_policy(counting()), 8, evaluate=EVALUATIONS["hard"])
    assert history.evaluation == [-5] and history.evaluation_info["count"] == [5]
    with pytest.raises(TypeError, match="a name without dots"):
        train(on_policy(counting()), 8, evaluate={"a.b": EVALUATIONS["hard"]})


@pytest.mark.slow
def test_a_sweep_has_infos_and_named_evaluations():
    def make(key, reward):
        return on_policy(counting(reward), key)

    settings = {"key": KEY, "seeds": 2, "progress": False, "evaluate": EVALUATIONS}
    _, history = rl.sweep(make, {"reward": [2.0, 7.0]}, 8, **settings, block_size=2)
    assert history.info["late"][..., 0].tolist() == [[2, 2], [7, 7]]
    for value, expected in [(None, 3), ("evaluations.late", 1)]:
        line = rl.plot_sweep(history, "reward", value=value).axes[0].lines[0]
        assert list(line.get_ydata()) == [expected] * 2


def test_a_resumed_run_has_the_same_infos_and_evaluations(tmp_path):
    def go(steps, folder, evaluate=EVALUATIONS):
        settings = {"records": steps // 8, "checkpoints": rl.Checkpoints(tmp_path / folder)}
        return train(dqn_run(KEY, counting()), steps, **settings, evaluate=evaluate)[1]

    go(16, "resumed")
    np.testing.assert_equal(vars(go(32, "resumed")), vars(go(32, "whole")))
    with pytest.raises(ValueError, match=r"has `evaluations\.hard`"):
        go(40, "resumed", {"easy": EVALUATIONS["easy"]})


def by_a_counter():
    calls = itertools.count()
    return lambda step: {f"key {next(calls)}": 1.0}


def by_a_cond(step):
    return jax.lax.cond(step.terminated, lambda: {"success": 1.0}, lambda: {"steps": 1.0})


def by_an_if(step):
    return {"success": 1.0} if step.terminated else {}


@pytest.mark.parametrize("report", [by_a_counter(), by_a_cond, by_an_if])
def test_keys_that_change_are_named_as_the_cause(report):
    env = Reporting(Count(), report)
    with pytest.raises(ValueError, match="`info` must have the same keys at every step"):
        rl.check_env(env)
    if report is not by_an_if:
        with pytest.raises((TypeError, ValueError), match="same keys at every step"):
            train(on_policy(env), 8)


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"position": np.zeros(2)}, r"`info\['position'\]` must be one number"),
        ({"cause": "fell"}, r"`info\['cause'\]` must be one number"),
        (1.0, "must be a dict of numbers"),
        ({"a.b": 1, "a": {"b": 2}}, "both named 'a.b'"),
    ],
)
def test_a_malformed_info_is_refused(info, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rl.rollout(still, Reporting(Count(), lambda step: info), steps=2, key=KEY)


@pytest.mark.slow
def test_the_metrics_of_gymnax_reach_rollouts_and_the_history():
    env = rl.TimeLimit(rl.GymnaxEnv("Snake-misc"), 2)
    steps = rl.rollout(still, env, steps=2, key=KEY, info=False)[0]
    assert jax.tree.structure(steps) == jax.tree.structure(rl.example_transition(env))
    length = rl.rollout(still, env, steps=2, key=KEY)[0].info["length"]
    assert train(on_policy(env), 8)[1].info.keys() == {"length"} and length.min() >= 1
    own = Reporting(env, lambda step: {"paid": step.reward})
    assert rl.rollout(still, own, steps=1, key=KEY)[0].info.keys() == {"paid"}


def test_a_rollout_that_was_saved_without_an_info_opens(tmp_path):
    """So did the first release save those of gymnax and brax."""
    env = rl.GymnaxEnv("Snake-misc")
    bare = rl.rollout(still, env, steps=2, key=KEY, info=False)[0]
    rl.save(tmp_path / "steps.safetensors", bare)
    like = jax.eval_shape(lambda: rl.rollout(still, env, steps=2, key=KEY)[0])
    assert eqx.tree_equal(rl.load(tmp_path / "steps.safetensors", like), bare)


class Walk(gymnasium.Env):
    """Ends after 3 steps. Like many, it has a key at the end alone, and entries of other kinds."""

    observation_space, action_space = gymnasium.spaces.Discrete(4), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {"steps": -1}

    def step(self, action):
        self.steps += 1
        info = {"steps": self.steps, "name": "walk", "position": np.zeros(2), "episode": {"t": 1.0}}
        ended = self.steps == 3
        return self.steps, 1.0, ended, False, info | ({"is_success": True} if ended else {})


def walks(mode):
    vector = gymnasium.vector.SyncVectorEnv([Walk] * 4, autoreset_mode=mode)
    return rl.GymnasiumEnv(gymnasium.vector.VectorWrapper(vector))


@pytest.mark.parametrize("mode", [None, *gymnasium.vector.AutoresetMode])
def test_gymnasiums_numbers_are_those_of_the_last_step_in_every_autoreset_mode(mode):
    env = rl.GymnasiumEnv(Walk, num_envs=4) if mode is None else walks(mode)
    run, history = train(dqn_run(KEY, env), 16, records=4)
    expected = {"steps": [np.nan, np.nan, 3, 3], "is_success": [np.nan, np.nan, 1, 1]}
    np.testing.assert_equal(history.info, expected)
    info = rl.evaluate(run.agent, env, episodes=5, key=KEY, info=True)[1]
    assert {k: x.tolist() for k, x in info.items()} == {"steps": [3] * 5, "is_success": [1] * 5}


def test_each_member_on_gymnasium_has_its_own_infos():
    made = itertools.count()

    class Numbered(Walk):
        def __init__(self):
            self.numbers = [next(made)]

        def step(self, action):
            return *Walk.step(self, action)[:4], {"number": self.numbers[0]}

    env = rl.GymnasiumEnv(Numbered, num_envs=4)
    runs = eqx.filter_vmap(lambda key: dqn_run(key, env))(keys(2))
    assert np.diff(train(runs, 12)[1].info["number"][:, -1]) == [4]


@pytest.mark.filterwarnings("error")
def test_logs_go_on_when_a_key_comes_late_or_is_absent_from_a_later_call(tmp_path):
    def go(run, steps):
        loggers = [rl.CSVLogger(tmp_path / "log.csv"), rl.TensorBoardLogger(tmp_path / "events")]
        callbacks = [*loggers, lambda run, history: None]  # So they are shown every record.
        return train(run, steps, records=steps // 4, callbacks=callbacks)[0]

    for _ in range(2):  # A rerun finds its own rows.
        go(go(dqn_run(KEY, rl.GymnasiumEnv(Walk, num_envs=4)), 12), 12)
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [row["info.is_success"] for row in rows] == ["", "", "1.0"] * 2
    assert [row["steps"] for row in rows] == [str(4 * i) for i in range(1, 7)]
    assert not list(tmp_path.rglob("*earlier*"))


@pytest.mark.filterwarnings("error")
def test_a_log_with_no_ledger_and_no_info_gains_the_columns(tmp_path):
    path = tmp_path / "log.csv"
    run, _ = train(on_policy(Count()), 16, callbacks=rl.CSVLogger(path))
    (tmp_path / ".log.csv.ledger").unlink()
    train(eqx.tree_at(lambda run: run.env, run, counting()), 8, callbacks=rl.CSVLogger(path))
    rows = csv.DictReader(path.read_text().splitlines())
    assert [row["info.count"] for row in rows] == ["", "", "3.0"]
