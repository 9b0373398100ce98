"""Our interquartile mean and bootstrap intervals beside rliable's, on the same scores."""

import json
import subprocess
import sys

import numpy as np

RESAMPLES = 50_000


def cases():
    """Skewed scores from a formula, so that every version of NumPy gives the same."""
    for runs, tasks in [(10, 1), (7, 1), (5, 26), (16, 3)]:
        i = np.arange(runs * tasks).reshape(runs, tasks)
        yield f"{runs} x {tasks}", np.exp(2 * np.sin(i**2.0)) + np.arange(tasks)


def theirs():
    from rliable import library, metrics

    np.random.seed(0)
    iqm = lambda scores: np.array([metrics.aggregate_iqm(scores)])  # noqa: E731
    points, intervals = library.get_interval_estimates(dict(cases()), iqm, reps=RESAMPLES)
    print(json.dumps({name: [*points[name], *intervals[name].ravel()] for name in points}))


def compare():
    import jax.random as jr
    from common.peers import RLIABLE

    import eqx_rl as rl

    python = RLIABLE.python()
    expected = json.loads(subprocess.check_output([python, __file__, "theirs"], text=True))
    print("| Runs x tasks | eqx_rl | rliable |\n|---|---|---|")
    for name, scores in cases():
        interval = rl.bootstrap_interval(scores, resamples=RESAMPLES, key=jr.key(0))
        ours = rl.interquartile_mean(scores), *interval
        cells = ["{:.9f} ({:.3f} to {:.3f})".format(*row) for row in (ours, expected[name])]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    theirs() if sys.argv[1:] == ["theirs"] else compare()
