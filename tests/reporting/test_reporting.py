import dataclasses
import sys

import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY

# What rliable 1.2.0 gives, with 50,000 resamples, in `python -m studies.rliable_check`.
RLIABLE = {
    (10, 1): (0.852276252, 0.285, 3.151),
    (7, 1): (0.965987987, 0.343, 2.921),
    (5, 26): (14.558520256, 14.058, 15.084),
    (16, 3): (2.124544176, 1.799, 3.239),
}


@pytest.mark.parametrize("shape", RLIABLE)
def test_statistics_agree_with_rliable(shape):
    i = np.arange(np.prod(shape)).reshape(shape)
    scores, (mean, *interval) = np.exp(2 * np.sin(i**2.0)) + np.arange(shape[1]), RLIABLE[shape]
    assert rl.interquartile_mean(scores) == pytest.approx(mean, abs=1e-9)
    ours = rl.bootstrap_interval(scores, resamples=50_000, key=KEY)
    assert ours == pytest.approx(interval, abs=0.02 * np.ptp(interval))


# Likewise: the profile at 1.5, and the probability of improvement with 4,000 resamples.
RLIABLE_COMPARISONS = {
    (10, 1): (0.300000000, 0.327777778, 0.117, 0.578),
    (7, 1): (0.285714286, 0.357142857, 0.119, 0.655),
    (5, 26): (0.976923077, 0.301923077, 0.237, 0.366),
    (16, 3): (0.645833333, 0.311111111, 0.211, 0.420),
}


@pytest.mark.parametrize("shape", RLIABLE_COMPARISONS)
def test_comparisons_agree_with_rliable(shape):
    i = np.arange(np.prod(shape)).reshape(shape)
    scores = np.exp(2 * np.sin(i**2.0)) + np.arange(shape[1])
    share, chance, *interval = RLIABLE_COMPARISONS[shape]
    assert rl.performance_profile(scores, [1.5]) == pytest.approx([share], abs=1e-9)
    rivals = scores.round(), (scores[1:] + 0.6).round()
    assert rl.probability_of_improvement(*rivals) == pytest.approx(chance, abs=1e-9)
    assert rl.improvement_interval(*rivals, key=KEY) == pytest.approx(interval, abs=0.025)


def test_a_tie_is_half_a_win_and_not_above_a_threshold_and_nan_is_never_dropped():
    assert rl.probability_of_improvement([1, 3], [1, 2]) == (0.5 + 0 + 1 + 1) / 4
    assert rl.performance_profile([1, 2, 3, 4], [0, 2, 4]).tolist() == [1, 0.5, 0]
    assert np.isnan(rl.probability_of_improvement([1, np.nan], [0]))
    assert np.isnan(rl.performance_profile([1, np.nan], 0))
    with pytest.raises(ValueError, match="same tasks"):
        rl.probability_of_improvement(np.ones((4, 2)), np.ones((4, 3)))
    line = rl.plot_profiles({"a": [1, 2, 3, 4]}, [2, 0]).axes[0].lines[0]
    assert line.get_xydata().tolist() == [[0, 1], [2, 0.5]]
    assert rl.plot_iqm({"a": [1, 2, 3, 40]}).axes[0].lines[0].get_xdata() == [2.5]


def test_the_interquartile_mean_drops_outliers_but_not_nan():
    scores = [[np.inf, 2, 4, -50], [1, 2, 3, np.nan]]
    np.testing.assert_array_equal(rl.interquartile_mean(scores, 1), [3, np.nan])
    assert rl.interquartile_mean([1, 2, 9]) == 4


def test_intervals_along_an_axis_follow_the_binomial_law():
    # Resampled, the mean of 50 zeros and 50 ones is Binomial(100, 0.5) / 100.
    scores = np.arange(100)[:, None] % 2 * [1, 10]
    interval = rl.bootstrap_interval(scores, 0, statistic=np.mean, confidence=0.9, key=KEY)
    np.testing.assert_allclose(interval, [[0.42, 4.2], [0.58, 5.8]])


def test_bad_scores_are_refused():
    for call, message in [
        (lambda: rl.interquartile_mean([]), "at least one"),
        (lambda: rl.bootstrap_interval(np.ones((2, 2, 2)), key=KEY), "Average over episodes"),
        (lambda: rl.bootstrap_interval([1, 2], confidence=95, key=KEY), "such as 0.95"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def history_of(shape=(2,), steps=(10, 20, 30), **fields):
    """Member `m` has a return of `100 * m + steps`, and no loss at first."""
    members = np.arange(np.prod(shape, dtype=int)).reshape(*shape, 1)
    steps = np.array(steps, int) + 0 * members
    loss = np.where(steps > 10, 1 / steps, np.nan)
    return rl.History(
        steps=steps,
        episode_return=100.0 * members + steps,
        episodes=steps // 10,
        diverged=steps < 0,
        metrics={"loss": loss},
        **fields,
    )


def swept(**settings):
    count = len(next(iter(settings.values())))
    columns = {
        k: np.broadcast_to(np.reshape(x, (-1, 1, 1)), (count, 4, 3)) for k, x in settings.items()
    }
    return history_of((count, 4), settings=columns)


def test_pandas_gets_a_row_for_each_member_and_record():
    table = swept(rate=[0.1, 0.2]).to_pandas({"task": "a", "group": ["x", "y"]})
    assert len(table) == 24
    assert table.iloc[16].to_dict() == {
        **{"member": 5, "task": "a", "group": "y", "steps": 20, "episode_return": 520},
        **{"episodes": 2, "diverged": False, "loss": 0.05, "rate": 0.2},
    }
    assert history_of(()).to_pandas()["steps"].tolist() == [10, 20, 30]
    history = history_of()
    clash = dataclasses.replace(history, metrics={"steps": history.episodes})
    assert clash.to_pandas()[["steps", "metrics.steps"]].iloc[0].tolist() == [10, 1]
    for labels, message in [({"loss": 1}, "rename it"), ({"a": [1, 2, 3]}, "one for each member")]:
        with pytest.raises(ValueError, match=message):
            history.to_pandas(labels)


def legend(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_curves_are_interquartile_means_in_their_intervals():
    evaluated = history_of((4,), evaluation=np.ones((4, 3)))
    figure = rl.plot_curves({"four": evaluated, "_one$": history_of(())})
    four, one = figure.axes[0].lines
    assert four.get_xydata().tolist() == [[10, 160], [20, 170], [30, 180]]
    assert one.get_ydata().tolist() == [10, 20, 30] and legend(figure) == ["four", r" _one\$"]
    band = figure.axes[0].collections[0].get_paths()[0].vertices
    low, high = rl.bootstrap_interval([10, 110, 210, 310], resamples=2000, key=KEY)
    assert set(band[band[:, 0] == 10, 1]) == {low, high}
    assert rl.plot_curves(evaluated).axes[0].lines[0].get_ydata().tolist() == [1, 1, 1]


def test_a_sweep_has_a_curve_for_each_setting_and_names_the_best():
    figure = rl.plot_curves(swept(rate=np.arange(12), fixed=np.ones(12)))
    assert len(figure.axes[0].lines) == 12
    assert legend(figure) == [f"rate={rate}" for rate in range(2, 12)]


def test_a_grid_is_plotted_as_lines_and_a_draw_as_points():
    figure = rl.plot_sweep(swept(**rl.grid(rate=[1e-2, 1e-4], period=[1, 2])), "rate")
    lines = [line.get_xydata().tolist() for line in figure.axes[0].lines]
    assert lines == [[[1e-4, 980], [1e-2, 180]], [[1e-4, 1380], [1e-2, 580]]]
    assert legend(figure) == ["period=1", "period=2"] and figure.axes[0].get_xscale() == "log"
    axes = rl.plot_sweep(swept(rate=[1, 3, 2], other=[4, 5, 6]), "rate", value="loss").axes[0]
    (points,) = axes.lines
    assert points.get_linestyle() == "None" and points.get_ydata().tolist() == [1 / 30] * 3
    assert axes.get_xscale() == "linear"


def test_bad_plots_are_refused(without_type_checks):
    for call, message in [
        (lambda: rl.plot_curves([history_of()]), "a dict of them"),
        (lambda: rl.plot_curves(history_of(steps=[])), "without records"),
        (lambda: rl.plot_curves(history_of(), value="los"), "choose from .*'loss'"),
        (lambda: rl.plot_sweep(swept(rate=[1]), "gamma"), r"its settings are \['rate'\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    for module, extra, call in [
        ("pandas", "pandas", history_of().to_pandas),
        ("matplotlib.figure", "plot", lambda: rl.plot_curves(history_of())),
        ("tensorboardX.proto.event_pb2", "tensorboard", lambda: rl.TensorBoardLogger(tmp_path)),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(ImportError, match=rf"pip install \".\[{extra}\]\""):
            call()
