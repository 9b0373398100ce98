import dataclasses
import pickle
import signal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.core._sums import Counter
from eqx_rl.runs import _chunk, _engine
from eqx_rl.training._history import columns_of

from ..helpers import KEY, Count, assert_same, dqn_run, keys, stopped_by, train


@pytest.fixture(scope="module")
def runs():
    return eqx.filter_vmap(dqn_run)(keys(2))


def test_two_calls_give_the_bits_of_one(runs):
    first, _ = train(runs, 33)
    assert first.steps.tolist() == [36, 36]
    second, history = train(first, 2)
    assert history.steps.shape == (2, 0)
    assert_same(train(second, 65, records=3)[0], train(runs, 1e2)[0])


def test_it_compiles_once_whatever_the_steps_and_coefficients(runs, compilations):
    trained, _ = train(runs, 8)
    assert compilations.count("jit(advance)") <= 1
    compilations.clear()
    train(trained, 100, donate=True)
    train(eqx.filter_vmap(lambda key: dqn_run(key, learning_rate=0.5))(keys(2, seed=1)), 52)
    assert "jit(advance)" not in compilations


def test_the_history_holds_the_returns_of_each_member():
    make = eqx.filter_vmap(lambda key, reward: dqn_run(key, Count(3, reward=reward)))
    _, history = train(make(keys(2), jnp.array([1.0, 2.0])), 28)
    assert history.steps.tolist() == [[4, 8, 12, 16, 20, 24, 28]] * 2
    assert history.episodes[0].tolist() == [0, 0, 4, 0, 0, 4, 0]
    expected = [[np.nan] * 2 + [total] * 5 for total in (3, 6)]
    np.testing.assert_array_equal(history.episode_return, expected)
    assert not history.diverged.any() and not history.interrupted


def test_steps_outlive_32_bits(runs):
    old = Counter([2**31 - 2] * 2)
    old_runs = eqx.tree_at(lambda run: (run._steps_done, run._steps_requested), runs, (old, old))
    assert train(old_runs, 4)[1].steps.tolist() == [[2_147_483_650]] * 2


def test_a_diverged_member_is_named_and_harms_no_other(runs):
    rates = jnp.array([1e-3, 1e30])
    unstable = eqx.tree_at(lambda run: run.agent.learning_rate, runs, rates)
    with pytest.warns(RuntimeWarning, match=r"Members \[1\] diverged"):
        trained, history = train(unstable, 60)
    assert history.diverged[:, 0].tolist() == [False, False]
    assert history.diverged[:, -1].tolist() == [False, True]
    assert_same(rl.member(trained, 0), rl.member(train(runs, 60)[0], 0))


def test_donation_is_opt_in(runs):
    trained, _ = train(runs, 20)
    again, _ = train(trained, 20)
    assert_same(train(trained, 20, donate=True)[0], again)
    with pytest.raises(ValueError, match="donated"):
        train(trained, 20)


def test_callbacks_may_keep_the_runs_they_see_and_stop_the_training(runs):
    seen = []

    def keep(run, history):
        seen.append(run)
        return history.steps[0, -1] >= 40

    stopped, history = train(runs, 100, records=5, callbacks=[keep])
    assert history.steps[0].tolist() == [20, 40]
    assert_same(seen, [train(runs, 20)[0], stopped])
    assert train(stopped, 4)[0].steps.tolist() == [44, 44]


@pytest.mark.parametrize("donate", [False, True])
def test_ctrl_c_in_mid_chunk_hands_back_a_whole_run(runs, monkeypatch, terminal, donate):
    advance, calls = _engine.tuned_jit(_chunk.advance, donate="all-except-first"), []

    def interrupted(*args):
        results = advance(*args)
        calls.append(1)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return results

    fresh = train(runs, 0)[0]
    monkeypatch.setattr(_engine, "tuned_jit", lambda *args, **kwargs: interrupted)
    stopped, history = stopped_by(KeyboardInterrupt, train, fresh, 1e5, donate=donate)
    made = int(stopped.steps[0])
    assert history.interrupted and 0 < made == history.steps[0, -1] < 1e3
    assert_same(train(stopped, 8)[0], train(runs, made + 8)[0])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_records_made_inside_a_chunk_are_those_made_between_chunks(runs, monkeypatch):
    advance, most = _engine.Engine.advance_through, []
    watched = lambda self, n, f: most.append(len(n)) or advance(self, n, f)  # noqa: E731
    monkeypatch.setattr(_engine.Engine, "advance_through", watched)
    monkeypatch.setattr(_engine.Engine, "chunk_seconds", 1e6)
    together, history = train(runs, 1_000, records=70)
    assert max(most) == 32
    apart, expected = train(runs, 1_000, records=70, callbacks=lambda *_: None)
    assert_same(together, apart)
    np.testing.assert_equal(columns_of(history), columns_of(expected))


def test_a_failing_callback_loses_nothing(runs):
    with pytest.raises(ZeroDivisionError) as caught:
        train(train(runs, 0)[0], 100, records=5, callbacks=[lambda *_: 1 / 0], donate=True)
    assert_same(caught.value.run, train(runs, 20)[0])
    assert caught.value.history.steps.shape == (2, 1)


def test_the_progress_bar_shows_returns_rate_and_time_left(runs, capsys):
    rl.train(runs, 400)
    shown = capsys.readouterr().err
    assert "400/400" in shown and "steps/s" in shown and "<00:00" in shown and "return " in shown


def test_bad_calls_are_refused(runs, without_type_checks):
    one_rate = eqx.tree_at(lambda run: run.agent.learning_rate, runs, jnp.float32(0.1))
    for call, message in [
        (lambda: train([rl.member(runs, 0)] * 2, 8), r"rl\.stack"),
        (lambda: train(runs.agent, 8), "takes a run, got a DQN"),
        (lambda: train(eqx.tree_at(lambda r: r.agent.gamma, runs, 0.9), 8), "gamma` is the Python"),
        (lambda: train(runs, -1), "`steps` must be at least 0"),
        (lambda: train(runs, 1.5), "whole number"),
        (lambda: train(one_rate, 8), r"learning_rate` has shape \(\)"),
        (lambda: jax.vmap(lambda run: train(run, 8))(runs), r"run\.step"),
        (lambda: train(jax.tree.map(lambda x: x[:0], runs), 8), "at least 1 member"),
        (lambda: rl.evaluate(runs, Count(), episodes=1, key=KEY), r"run\.agent"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_warning_made_an_error_loses_nothing(runs):
    unstable = eqx.tree_at(lambda run: run.agent.learning_rate, runs, jnp.array([1e-3, 1e30]))
    with pytest.raises(RuntimeWarning) as caught:
        train(unstable, 60)
    assert caught.value.run.steps.tolist() == [60, 60]


def test_a_history_is_saved_and_rebuilt_from_its_fields(tmp_path):
    _, history = train(dqn_run(KEY), 60)
    for fields in (vars(history), dataclasses.asdict(history)):
        rl.save(tmp_path / "history.safetensors", fields)
        rebuilt = rl.History(**rl.load(tmp_path / "history.safetensors", fields))
        np.testing.assert_equal(vars(rebuilt), vars(pickle.loads(pickle.dumps(history))))
