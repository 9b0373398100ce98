import csv
import functools
import os
import signal
import subprocess
import sys

import equinox as eqx
import gymnasium
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.experiments import _compare
from eqx_rl.training._history import columns_of
from eqx_rl.tuning import _blocks

from ..helpers import KEY, QUICK, ROOT, assert_same, dqn_run


def method(env, *, key, **settings):
    return dqn_run(key, env, **settings)


METHODS = {"=slow": method, "../fast": functools.partial(method, learning_rate=0.03)}


def tasks():
    params = {"Short": {"length": 0.3}, "Long": {"length": 2.0}}
    return {name: rl.GymnaxEnv("CartPole-v1", params=x) for name, x in params.items()}


def compare(methods=METHODS, envs=None, steps=60, **options):
    options = {"seeds": 4, "key": KEY, "records": 3, "episodes": 2, "progress": False} | options
    return rl.compare(methods, envs or tasks(), steps, **options)


def everything(results):
    return [columns_of(x) for by_task in results.histories.values() for x in by_task.values()]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("comparison")


@pytest.fixture(scope="module")
def results(folder):
    return compare(folder=folder)


def test_a_cell_depends_on_no_other_and_its_score_is_that_of_its_agents(results, folder):
    assert results.methods == list(METHODS) and results.tasks == ["Short", "Long"]
    seen = {}

    def score(runs, env, key):
        seen["key"] = key
        return rl.evaluate(runs.agent, env, episodes=2, key=key)

    long = {"Long": tasks()["Long"]}
    alone = compare({"other": METHODS["../fast"]}, long, score=score, episodes=None)
    np.testing.assert_array_equal(alone.scores["other"][:, 0], results.scores["../fast"][:, 1])
    agents = rl.load_agents(folder, "../fast", "Long")
    returns = rl.evaluate(agents, long["Long"], episodes=2, key=seen["key"])
    np.testing.assert_array_equal(returns.mean(1), results.scores["../fast"][:, 1])
    np.testing.assert_array_equal(agents.learning_rate, np.float32([0.03] * 4))
    assert len(set(results.histories["=slow"]["Long"].metrics["loss"][:, -1])) == 4
    assert_same(everything(rl.load_comparison(folder)), everything(results))


def test_tables_and_figures(results, tmp_path):
    table = results.to_pandas().set_index(["method", "task", "seed"])
    assert table.score["../fast", "Long", 2] == results.scores["../fast"][2, 1]
    assert len(table) == 16 and set(results.to_pandas(curves=True).steps) == {20, 40, 60}
    results.to_csv(tmp_path / "scores.csv")
    with (tmp_path / "scores.csv").open(newline="") as file:
        assert next(csv.DictReader(file))["method"] == "'=slow"
    scaled = results.normalized({"Short": (0, 2), "Long": (10, 20)})
    np.testing.assert_allclose(
        scaled.scores["=slow"], (results.scores["=slow"] - [0, 10]) / [2, 10]
    )
    with pytest.raises(ValueError, match="None for 'Long'"):
        results.normalized({"Short": (0, 2)})
    middle = rl.interquartile_mean(results.scores["../fast"][:, 1])
    assert f"{middle:.4g} (" in str(results).splitlines()[-1]
    panels = results.plot_curves().axes
    assert [x.get_title() for x in panels] == results.tasks
    assert panels[1].lines[1].get_ydata()[-1] == middle


def test_a_changed_experiment_is_refused_and_nothing_is_lost(results, folder):
    before = files(folder)
    heavier = tasks() | {"Long": rl.GymnaxEnv("CartPole-v1", params={"length": 2.5})}
    slower = METHODS | {"=slow": functools.partial(method, learning_rate=1e-4)}
    schedule = rl.LinearSchedule(1e-3, 1e-4, 10)
    scheduled = METHODS | {"=slow": functools.partial(method, learning_rate=schedule)}
    for change, message in [
        ({"steps": 80}, "`steps` was 60"),
        ({"seeds": 5}, "`seeds` was 4"),
        ({"episodes": 3}, "`episodes` was 2"),
        ({"key": jr.key(1)}, "`key` was"),
        ({"envs": heavier}, r"on 'Long', .*length` was 2"),
        ({"methods": scheduled}, r"learning_rate` was 0.001"),
        ({"methods": slower}, r"'=slow' on 'Short', .*learning_rate` was 0.001"),
        ({"methods": {"=slow": method}}, "has '../fast' on 'Short', which this call lacks"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare(folder=folder, **change)
    with pytest.raises(ValueError, match=r"a folder of `rl\.compare`"):
        ranges = {"learning_rate": rl.Uniform(0, 1)}
        rl.tune(lambda key, **x: dqn_run(key, **x), ranges, 60, key=KEY, folder=folder)
    assert files(folder) == before


def test_a_comparison_grows_by_a_method_and_one_whose_files_are_deleted_may_change(
    results, tmp_path, monkeypatch
):
    compare({"=slow": METHODS["../fast"]}, folder=tmp_path)
    for path in (tmp_path / "work").iterdir():
        path.unlink()
    compare({"=slow": method}, folder=tmp_path)
    drive, trained = _blocks.drive, []
    monkeypatch.setattr(_blocks, "drive", lambda *x: trained.append(1) or drive(*x))
    assert_same(everything(compare(folder=tmp_path)), everything(results))
    assert len(trained) == 2


@pytest.mark.parametrize("on_host", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("terminal")
def test_one_that_is_interrupted_ends_as_an_unbroken_one(on_host, tmp_path, monkeypatch):
    envs = {"Pole": rl.GymnasiumEnv("CartPole-v1", num_envs=4)} if on_host else tasks()
    expected = compare(envs=envs)
    scores, calls = _compare.usual_scores, iter(range(1, 100))

    def interrupting(*arguments, **options):
        if next(calls) == 5:  # In the middle of the second cell.
            signal.raise_signal(signal.SIGINT)
        return scores(*arguments, **options)

    monkeypatch.setattr(_compare, "usual_scores", interrupting)
    with pytest.raises(KeyboardInterrupt):
        compare(envs=envs, folder=tmp_path)
    assert len(list(tmp_path.rglob("step-*"))) == (0 if on_host else 1)
    with pytest.raises(FileNotFoundError, match="unfinished"):
        rl.load_comparison(tmp_path)
    assert_same(everything(compare(envs=envs, folder=tmp_path)), everything(expected))
    assert not list(tmp_path.rglob("step-*"))


KILLED = """
import os, signal, sys
from tests import conftest
from eqx_rl.files import _checkpoints
from tests.experiments.test_compare import compare

_checkpoints._DEFAULT_SECONDS = 0.0
writes, fsync = iter(range(1, 1000)), os.fsync

def dying(descriptor):
    if next(writes) == 21:  # A file of the second cell is written, but not yet in its place.
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(descriptor)

os.fsync = dying
compare(folder=sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGKILL")
def test_one_that_is_killed_in_a_write_ends_as_an_unbroken_one(results, tmp_path):
    command = [sys.executable, "-c", KILLED, tmp_path]
    assert subprocess.run(command, cwd=ROOT, env=os.environ | QUICK).returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("*.unfinished"))
    assert_same(everything(compare(folder=tmp_path)), everything(results))


def test_seeds_that_diverge_are_named_and_never_dropped():
    wild = {"wild": functools.partial(method, learning_rate=1e30)}
    with pytest.warns(RuntimeWarning, match=r"'wild' on 'Short' with seeds \[0, 1, 2, 3\]"):
        results = compare(wild)
    assert np.isnan(results.scores["wild"]).all() and "a seed diverged" in str(results)
    with pytest.raises(ValueError, match="nan_to_num"):
        rl.plot_iqm(results.scores)


@pytest.mark.usefixtures("without_type_checks")
def test_what_would_fail_later_is_refused_before_any_training(tmp_path, monkeypatch):
    monkeypatch.setattr(_blocks, "drive", None)
    stacked = {"stacked": lambda env, key: method(rl.FrameStack(env, 2), key=key)}
    brief = functools.partial(method, learning_rate=rl.LinearSchedule(1e-3, 0, 10))
    population = {"many": lambda env, key: eqx.filter_vmap(dqn_run)(jr.split(key))}
    for change, message in [
        ({"methods": METHODS | {"SAC": rl.presets.sac}}, "building 'SAC' on 'Short'"),
        ({"methods": stacked}, "pass `score="),
        ({"methods": population}, "one run"),
        ({"methods": {"brief": brief}, "steps": 10_000}, "rate"),
        ({"envs": {"Pole": gymnasium.make_vec("CartPole-v1", 4)}}, "environments of its own"),
        ({"methods": [method]}, "a dict by name"),
        ({"methods": {"run": dqn_run(KEY)}}, "Give a function"),
        ({"envs": {"Pole": "CartPole-v1"}}, r"rl\.GymnaxEnv\('CartPole-v1'\)"),
        ({"steps": {"Short": 10}}, "one entry for each"),
        ({"score": lambda runs, env, key: 0}, "in place of `episodes`"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            compare(folder=tmp_path / "new", **change)
    assert not (tmp_path / "new").exists()
    (tmp_path / "work").mkdir()
    with pytest.raises(FileExistsError, match=r"no `experiment\.json`"):
        compare(folder=tmp_path)
    (tmp_path / "experiment.json").write_text("{")
    with pytest.raises(ValueError, match="damaged"):
        compare(folder=tmp_path)
