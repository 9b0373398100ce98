"""Our statistics and their bootstrap intervals beside rliable's, on the same scores."""

import functools
import json
import subprocess
import sys

import numpy as np

RESAMPLES = 50_000
IMPROVEMENT_RESAMPLES = 4_000  # rliable makes a test of SciPy's for each task of each.
THRESHOLD = 1.5


def cases():
    """Skewed scores from a formula, so that every version of NumPy gives the same."""
    for runs, tasks in [(10, 1), (7, 1), (5, 26), (16, 3)]:
        i = np.arange(runs * tasks).reshape(runs, tasks)
        yield f"{runs} x {tasks}", np.exp(2 * np.sin(i**2.0)) + np.arange(tasks)


def rivals(scores):
    """Two methods with unequal numbers of runs, and with ties."""
    return scores.round(), (scores[1:] + 0.6).round()


def theirs():
    from rliable import library, metrics

    np.random.seed(0)
    pairs = {name: rivals(scores) for name, scores in cases()}
    iqm = lambda scores: np.array([metrics.aggregate_iqm(scores)])  # noqa: E731
    improvement = lambda a, b: np.array([metrics.probability_of_improvement(a, b)])  # noqa: E731
    estimates = {
        "IQM": library.get_interval_estimates(dict(cases()), iqm, reps=RESAMPLES),
        "Profile": library.create_performance_profile(dict(cases()), [THRESHOLD], reps=RESAMPLES),
        "Improvement": library.get_interval_estimates(
            pairs, improvement, reps=IMPROVEMENT_RESAMPLES
        ),
    }
    rows = {
        f"{statistic}, {name}": [*points[name], *intervals[name].ravel()]
        for statistic, (points, intervals) in estimates.items()
        for name in points
    }
    print(json.dumps(rows))


def ours():
    import jax.random as jr

    import eqx_rl as rl

    how = {"resamples": RESAMPLES, "key": jr.key(0)}
    profile = functools.partial(rl.performance_profile, thresholds=THRESHOLD)
    rows = {}
    for name, scores in cases():
        for title, statistic in ("IQM", rl.interquartile_mean), ("Profile", profile):
            interval = rl.bootstrap_interval(scores, statistic=statistic, **how)
            rows[f"{title}, {name}"] = statistic(scores), *interval
        interval = rl.improvement_interval(*rivals(scores), **how)
        rows[f"Improvement, {name}"] = rl.probability_of_improvement(*rivals(scores)), *interval
    return rows


def compare():
    from common.peers import RLIABLE

    python = RLIABLE.python()
    expected = json.loads(subprocess.check_output([python, __file__, "theirs"], text=True))
    found = ours()
    print("| Statistic, runs x tasks | eqx_rl | rliable |\n|---|---|---|")
    for name in expected:
        cells = ["{:.9f} ({:.3f} to {:.3f})".format(*row) for row in (found[name], expected[name])]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    theirs() if sys.argv[1:] == ["theirs"] else compare()
