"""Trains one workload, and saves how its agents changed. `gpu_check.py` runs it for each setting.

Its arguments are a file to write, and the settings as JSON.
"""

import contextlib
import json
import sys

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
import optax
from common.serving import answer
from contenders import ours

import eqx_rl as rl
from eqx_rl.backend._kernels import tracing_for
from eqx_rl.core._divergence import learners

# So few iterations that rounding has not yet parted the runs.
ITERATIONS = {"dqn": 20, "prioritized": 20, "sac": 5, "ppo": 1, "pqn": 1, "gru": 1, "large_ppo": 1}
LONGER = 50


def steady_adam(rate):
    """Plain Adam makes a full step of any gradient, also of one that is only a rounding error."""
    return optax.adam(rate, eps=1e-3)


def weights(agent):
    models = [learner.model for learner in learners(agent)]
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(models) if eqx.is_inexact_array(x)])


def outcome(name, repeat):
    runs = ours.population(name, 2, optimizer=steady_adam)
    steps = ITERATIONS[name] * runs.steps_per_iteration
    trained, _ = rl.train(runs, steps, progress=False)
    counts = [jr.key_data(trained._key), trained.steps, trained.agent.updates]
    # Kernels that race for an array would part two long runs from one start.
    ends = [rl.train(runs, LONGER * steps, progress=False)[0].agent for _ in range(2 * repeat)]
    return {
        "change": weights(trained.agent) - weights(runs.agent),
        "counts": np.concatenate([np.ravel(x).astype(np.int64) for x in counts]),
        "repeats": not ends or np.array_equal(*map(weights, ends)),
    }


def main(path, name, options, forms):
    jax.config.update("jax_default_matmul_precision", "highest")
    ours.use_options(options)
    with tracing_for(forms) if forms else contextlib.nullcontext():
        np.savez(path, **outcome(name, repeat=jax.default_backend() != "cpu"))
    answer()


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
