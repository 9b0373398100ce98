import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, assert_same, dqn_run, keys, train
from ..training.test_checkpoints import Crash, assert_same_course, crash_at

RATE = "agent.learning_rate"
BOUNDS = {RATE: (1e-4, 6e-3), "buffer.alpha": lambda alpha, key: alpha / 2}


def by_rate(runs, key):
    return runs.agent.learning_rate


def pbt(coefficients=BOUNDS, **settings):
    defaults = {"every_steps": 40, "factors": 2, "resample": 0, "score": by_rate}
    return rl.PBT(coefficients, key=KEY, **defaults | settings)


def with_rates(runs, rates):
    return eqx.tree_at(lambda run: run.agent.learning_rate, runs, jnp.array(rates))


@pytest.fixture(scope="module")
def runs():
    """Two repeats of three members."""
    runs = eqx.filter_jit(eqx.filter_vmap(eqx.filter_vmap(dqn_run)))(keys(6).reshape(2, 3))
    return with_rates(runs, [[1e-3, 2e-3, 1.5e-3], [2e-3, 1e-3, 5e-4]])


def test_the_worst_goes_on_as_a_changed_copy_of_the_best_with_its_own_key(runs):
    before, _ = train(runs, 40)
    parents = np.array([[1, 1, 2], [0, 1, 0]])
    replaced = jnp.array(parents != np.arange(3))
    copies = jax.jit(lambda runs: jax.tree.map(lambda x: x[np.c_[:2], parents], runs))(before)
    expected = eqx.tree_at(
        lambda run: (run._key, run.agent.learning_rate, run.buffer.alpha),
        copies,
        (before._key, jnp.where(replaced, 4e-3, runs.agent.learning_rate), 0.6 / (1 + replaced)),
    )
    assert_same(train(runs, 60, pbt=pbt())[0], train(expected, 20)[0])


def test_the_history_has_coefficients_parents_and_lineage(runs):
    _, history = train(runs, 120, records=2, pbt=pbt())
    assert history.steps[0, 0].tolist() == [40, 60, 80, 120]
    assert history.parent[0].tolist() == [[0, 1, 0, 0], [1, 1, 1, 1], [2, 2, 2, 0]]
    assert history.lineage[0].tolist() == [[1, 0, 0, 0], [1, 1, 1, 1], [1, 0, 0, 2]]
    schedules = np.take_along_axis(history.settings[RATE], history.lineage, -2)
    np.testing.assert_allclose(1e3 * schedules[0], [[2, 4, 4, 4], [2] * 4, [2, 4, 4, 6]], 1e-6)
    np.testing.assert_allclose(history.settings["buffer.alpha"][0, :, -1], [0.3, 0.6, 0.15])
    with pytest.raises(ValueError, match="pbt="):
        _ = train(runs, 4)[1].lineage


@pytest.mark.slow
def test_two_calls_and_a_resumed_call_give_the_bits_of_one(runs, tmp_path):
    whole = train(runs, 120, records=1, pbt=pbt())
    for first in (40, 52):
        assert_same(train(train(runs, first, pbt=pbt())[0], 120 - first, pbt=pbt())[0], whole[0])
    for every in (40, 52):  # Just before a round, and between a round and its record.
        settings = {"records": 1, "pbt": pbt()}
        settings["checkpoints"] = rl.Checkpoints(tmp_path / str(every), every_steps=every)
        with pytest.raises(Crash):
            train(runs, 120, callbacks=crash_at(every), **settings)
        assert_same_course(train(runs, 120, **settings), whole)


def test_members_that_tie_stay_as_they_are(runs):
    tied = with_rates(runs, [[1e-3] * 3] * 2)
    assert_same(train(tied, 100, pbt=pbt())[0], train(tied, 100)[0])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_diverged_member_is_replaced_whatever_it_scores(runs):
    unstable = with_rates(runs, [[1e-3, 1e30, 2e-3], [1e-3] * 3])
    _, history = train(unstable, 80, records=2, pbt=pbt())
    assert history.diverged[0, 1].tolist() == [True, False]
    assert history.parent[0, :, 1].tolist() == [0, 2, 2]


@pytest.mark.slow
def test_by_default_it_scores_by_evaluation_and_whole_numbers_stay_whole(runs):
    limits = jnp.array([[5, 2, 3], [2, 3, 5]])  # No pole falls that soon.
    short = eqx.tree_at(lambda run: run.env.params["max_steps_in_episode"], runs, limits)
    explored = {"env.params.max_steps_in_episode": (1, 100), "agent.target_period": (1, 100)}
    trained, _ = train(short, 44, pbt=pbt(explored, factors=1.1, score=None))
    assert trained.env.params["max_steps_in_episode"].tolist() == [[5, 6, 3], [6, 3, 5]]
    assert trained.agent.target_period.tolist() == [[4, 5, 4], [5, 4, 4]]


def test_parents_are_drawn_from_the_best_fraction():
    scores = jnp.array([3, 0, 7, 5, -jnp.inf, 6, 4, 2])
    worst, parents = eqx.filter_vmap(lambda key: pbt()._choose(scores, key))(keys(200))
    assert (worst == jnp.array([[1, 4]])).all()
    assert set(parents.ravel().tolist()) == {2, 5} and 0.4 < (parents == 2).mean() < 0.6


@pytest.mark.parametrize(("bounds", "median"), [((1e-2, 1e2), 1), ((0.0, 100.0), 50)])
def test_a_share_of_the_coefficients_is_drawn_anew(bounds, median):
    explore = lambda key: pbt(resample=0.25)._explore(RATE, bounds, jnp.array(3.0), key)  # noqa: E731
    values = np.asarray(jax.jit(jax.vmap(explore))(keys(40_000)))
    drawn = values[values != 6]
    assert len(drawn) == pytest.approx(10_000, abs=300)
    assert np.median(drawn) == pytest.approx(median, rel=0.15)
    assert [drawn.min(), drawn.max()] == pytest.approx(bounds, abs=0.5)


def test_bad_setups_are_refused_before_training(runs, without_type_checks):
    ages = eqx.tree_at(
        lambda run: run._steps_done.words, runs, replace_fn=lambda x: x.at[0, 0, 0].set(4)
    )
    for call, message in [
        (lambda: pbt([RATE]), "must be a dict"),
        (lambda: pbt({RATE: (1, 0)}), "needs finite bounds"),
        (lambda: pbt(resample=2), "a probability"),
        (lambda: pbt(fraction=0.6), "at most 0.5"),
        (lambda: pbt(factors=(0, 1)), "must be positive"),
        (lambda: train(runs, 0, pbt=pbt({"learning_rate": (0, 1)})), "such as `agent.learning"),
        (lambda: train(runs, 0, pbt=pbt({"batch_size": (1, 9)})), "Sizes cannot differ"),
        (lambda: train(runs, 0, pbt=pbt({"agent.epsilon": (0, 1)})), "LinearSchedule.*`end`"),
        (lambda: train(runs, 0, pbt=pbt({RATE: lambda x, key: x[None]})), r"must give shape \(\)"),
        (lambda: train(dqn_run(KEY), 0, pbt=pbt()), "at least 2 members"),
        (lambda: train(ages, 0, pbt=pbt()), "same number of steps"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
