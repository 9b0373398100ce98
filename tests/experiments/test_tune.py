"""Most searches here score a trial by its setting, so that the right answer is known."""

import sys

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optuna
import pytest

import eqx_rl as rl
from eqx_rl.experiments import _members
from eqx_rl.experiments._search_space import SearchSpace

from ..helpers import KEY, arrays, assert_close, dqn_run, train

RATES = {"learning_rate": rl.LogUniform(1e-6, 1e-1)}


def make(*, key, **settings):
    return dqn_run(key, **settings)


def nearness(runs, key):
    return -abs(np.log10(runs.agent.learning_rate) + 3)


def tune(make=make, ranges=RATES, steps=320, **options):
    options = {"trials": 32, "key": KEY, "score": nearness, "block_size": 4} | options
    return rl.tune(make, ranges, steps, progress=False, **options)


def summary(study):
    trials = [(x.params, x.state, x.intermediate_values, x.user_attrs) for x in study.trials]
    return trials, study.user_attrs


def test_the_best_quarter_goes_on_and_one_program_serves_all(compilations):
    best, study = tune()
    assert compilations.count("jit(advance)") <= 1 and compilations.count("jit(_build_placed)") <= 1
    errors = np.array([abs(np.log10(x.params["learning_rate"]) + 3) for x in study.trials])
    assert best == study.trials[errors.argmin()].params
    assert study.user_attrs["best_trial"] == errors.argmin()
    for i, trial in enumerate(study.trials[:16]):
        goes_on = errors[i] <= np.sort(errors[:16])[3]
        assert list(trial.intermediate_values) == ([20, 80, 320] if goes_on else [20])
        assert trial.state.name == ("COMPLETE" if goes_on else "PRUNED")
        assert trial.value == pytest.approx(-errors[i], abs=1e-5)
    assert np.median(errors[16:]) < np.median(errors[:16]) / 2  # Optuna has learned from them.


def test_optunas_own_tools_read_the_study():
    _, study = tune(trials=8)
    assert type(study) is optuna.Study and len(study.trials_dataframe()) == 8
    with pytest.warns(optuna.exceptions.ExperimentalWarning):
        axes = optuna.visualization.matplotlib.plot_intermediate_values(study)
    assert len(axes.lines) == 8


def test_a_trial_that_is_moved_between_populations_trains_as_it_would_alone():
    last = {}

    def score(runs, key):
        for i, rate in enumerate(np.asarray(runs.agent.learning_rate)):
            last[rate] = jax.tree.map(jnp.copy, rl.member(runs.agent, i).q_network)
        return nearness(runs, key)

    best, study = tune(steps=80, trials=8, rungs=2, finalists=0, score=score)
    key = jr.fold_in(jr.split(KEY, 4)[1], study.user_attrs["best_trial"])
    alone, _ = train(make(key=key, **best), 80)
    assert_close(last[np.float32(best["learning_rate"])], alone.agent.q_network)


def test_luck_in_the_search_does_not_survive_fresh_seeds():
    seen = []

    def score(runs, key):
        seen.append(np.asarray(jr.key_data(runs._key)))
        sign = 1 if len(seen) == 1 else -1  # The search flatters what is really worst.
        return sign * runs.agent.learning_rate

    best, study = tune(trials=4, rungs=1, score=score)
    rates = sorted(x.params["learning_rate"] for x in study.trials)
    assert study.best_params["learning_rate"] == rates[-1] and best["learning_rate"] == rates[-3]
    searched, *fresh = seen
    assert len(fresh) == 3 and all((x == fresh[0]).all() for x in fresh)
    assert len({tuple(row) for row in [*searched, *fresh[0]]}) == 8


def test_trials_that_tie_or_have_not_begun_to_learn_are_not_stopped():
    _, study = tune(trials=8, score=lambda runs, key: np.zeros(4), finalists=0)
    assert {x.state.name for x in study.trials} == {"COMPLETE"}
    _, study = tune(trials=8, steps=160, finalists=0)  # The first rung is within the warm-up.
    assert {tuple(x.intermediate_values) for x in study.trials} == {(40,), (40, 160)}


def test_of_trials_that_reach_the_top_score_those_that_rose_sooner_go_on():
    def score(runs, key):
        return np.where(runs.steps > 40, 0, nearness(runs, key))

    _, study = tune(trials=16, reduction=2, steps=160, score=score, finalists=0)
    ordered = sorted(study.trials, key=lambda x: -x.intermediate_values[40])
    assert [len(x.intermediate_values) for x in ordered] == [3] * 4 + [2] * 4 + [1] * 8


def test_a_trial_that_diverges_is_marked_and_cannot_win():
    ranges = {"learning_rate": rl.Choice([1e-3, 1e30])}
    best, study = tune(ranges=ranges, trials=8, score=lambda runs, _: runs.agent.learning_rate)
    assert best == {"learning_rate": 1e-3}
    for trial in study.trials:
        assert ("diverged" in trial.user_attrs) == (trial.params["learning_rate"] > 1)
    with pytest.raises(RuntimeError, match=r"Every trial.*diverged") as caught:
        tune(ranges={"learning_rate": rl.Choice([1e30])}, trials=4)
    assert len(caught.value.study.trials) == 4


def test_sizes_switches_and_functions_form_groups_and_numbers_do_not():
    def make(*, key, shape, **settings):
        assert shape in (jnp.tanh, (1, 2))
        return dqn_run(key, **settings)

    ranges = RATES | {
        "capacity": rl.Choice(np.array([200, 400])),
        "warmup_steps": rl.Integers(8, 16),
    }
    space = SearchSpace(make, ranges | {"shape": rl.Choice([jnp.tanh, (1, 2)])}, KEY)
    assert [dict(space.group(x)) for x in space.examples] == [
        {"capacity": 200, "shape": "tanh"},
        {"capacity": 400, "shape": "(1, 2)"},
    ]
    assert space.settings(space.examples[1])["shape"] == (1, 2)


@pytest.mark.slow
def test_a_search_over_sizes_on_gymnasium_with_the_usual_score():
    env = rl.GymnasiumEnv("CartPole-v1", num_envs=4)
    ranges = RATES | {"capacity": rl.Choice([200, 400])}
    options = {"trials": 4, "rungs": 1, "finalists": 0, "score": None, "block_size": None}
    sampler = lambda seed: optuna.samplers.QMCSampler(seed=seed)  # noqa: E731
    with pytest.warns(optuna.exceptions.ExperimentalWarning):
        best, study = tune(
            lambda key, **x: dqn_run(key, env, **x), ranges, 40, **options, sampler=sampler
        )
    assert {x.params["capacity"] for x in study.trials} == {200, 400}
    assert best == study.best_params and all(8 < x.value <= 500 for x in study.trials)


@pytest.mark.parametrize("stop_at", [3, 6, 12, 14])
def test_a_search_that_is_cut_short_ends_as_an_unbroken_one(stop_at, tmp_path, monkeypatch):
    """The stops are within a rung, at the end of each wave, and among the finalists."""

    def score(runs, key):  # It depends on all of the training.
        weights = sum(x.reshape(4, -1).sum(1) for x in arrays(runs.agent.q_network))
        return nearness(runs, key) + weights / 10

    expected = tune(score=score)
    drive, calls = _members.drive, iter(range(1, 100))

    def failing(*arguments):
        result = drive(*arguments)
        if next(calls) == stop_at:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(_members, "drive", failing)
    with pytest.raises(KeyboardInterrupt):
        tune(score=score, folder=tmp_path)
    best, study = tune(score=score, folder=tmp_path)
    assert best == expected[0] and summary(study) == summary(expected[1])
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_folder_extends_its_search_and_refuses_another(tmp_path, monkeypatch):
    tune(trials=16, folder=tmp_path)
    extended = tune(folder=tmp_path)
    assert summary(extended[1]) == summary(tune()[1])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
    for change, message in [
        ({"steps": 640}, "`steps` was 320"),
        ({"key": jr.key(1)}, "`key` was"),
        ({"ranges": {"learning_rate": rl.LogUniform(1e-5, 1e-1)}}, "`ranges` was"),
        ({"make": lambda key, **x: dqn_run(key, warmup_steps=8, **x)}, "warmup_steps` was 16"),
        ({"score": lambda runs, key: -nearness(runs, key)}, "`score"),
        ({"trials": 16}, "holds 32 trials"),
    ]:
        with pytest.raises(ValueError, match=message):
            tune(folder=tmp_path, **change)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.json")} == before
    monkeypatch.setattr(_members, "drive", None)  # Nothing is left to train.
    assert tune(folder=tmp_path)[0] == extended[0]


@pytest.mark.usefixtures("without_type_checks")
def test_bad_searches_are_refused_before_any_training(monkeypatch):
    monkeypatch.setattr(_members, "drive", None)
    for call, message in [
        (lambda: rl.LogUniform(0, 1), "positive bounds"),
        (lambda: rl.Uniform(1, 0), "low <= high"),
        (lambda: rl.Uniform(0, np.inf), "finite"),
        (lambda: rl.Integers(0.5, 2), "whole number"),
        (lambda: rl.Choice([]), "at least one"),
        (lambda: rl.Choice("abc"), "a list of values"),
        (lambda: rl.Choice([lambda x: x, lambda x: -x]), "a dict of them by name"),
        (lambda: tune(ranges={"learning_rate": (1e-5, 1)}), r"rl\.Uniform"),
        (lambda: tune(ranges={"learning_rate": rl.Uniform(-1, 1)}), "must be at least 0"),
        (lambda: tune(ranges={"rate": rl.Uniform(0, 1)}), "'rate'"),
        (lambda: tune(make=lambda key, learning_rate: None), "must give one run"),
        (lambda: tune(sampler=optuna.samplers.RandomSampler()), "must be a class"),
        (lambda: tune(reduction=1), "at least 2"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ImportError, match="extra `tune`"):
        tune()


def test_a_sampler_that_keeps_state_goes_on_where_it_was(tmp_path):
    with pytest.warns(optuna.exceptions.ExperimentalWarning):
        options = {
            "sampler": optuna.samplers.QMCSampler,
            "wave_size": 4,
            "rungs": 1,
            "finalists": 0,
        }
        tune(trials=8, folder=tmp_path, **options)
        _, study = tune(trials=12, folder=tmp_path, **options)
        assert summary(study) == summary(tune(trials=12, **options)[1])


def test_sizes_that_make_refuses_are_pruned_and_the_search_goes_on():
    def make(*, key, size, **settings):
        if int(size) == 2:
            raise ValueError("Two will not do.")
        return dqn_run(key, **settings)

    with pytest.warns(UserWarning, match="Two will not do"):
        best, study = tune(
            make, RATES | {"size": rl.Integers(1, 3)}, trials=8, rungs=1, finalists=0
        )
    assert best["size"] != 2
    assert all(("refused" in x.user_attrs) == (x.params["size"] == 2) for x in study.trials)


def test_a_call_that_failed_before_any_result_does_not_hold_its_folder(tmp_path):
    with pytest.raises(ValueError, match="`score` must give"):
        tune(trials=4, folder=tmp_path, score=lambda runs, key: 0.0)
    assert tune(trials=4, folder=tmp_path)[0] == tune(trials=4)[0]
