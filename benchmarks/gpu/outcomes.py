"""Trains each workload briefly, and saves the agents. `gpu_check.py` runs it once for each setting.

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
from contenders import ours

import eqx_rl as rl
from eqx_rl.core._backend import tracing_for
from eqx_rl.core._divergence import learners

# So few iterations that rounding has not yet parted the runs.
ITERATIONS = {"dqn": 20, "prioritized": 20, "sac": 5, "ppo": 1, "pqn": 1}


def steady_adam(rate):
    """Plain Adam makes a full step of any gradient, also of one that is only a rounding error."""
    return optax.adam(rate, eps=1e-3)


def weights(agent):
    models = [learner.model for learner in learners(agent)]
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(models) if eqx.is_inexact_array(x)])


def outcome(name):
    runs = ours.population(name, 2, optimizer=steady_adam)
    trained, _ = rl.train(runs, ITERATIONS[name] * runs.steps_per_iteration, progress=False)
    counts = [jr.key_data(trained._key), trained.steps, trained.agent.updates]
    return {
        f"{name}.change": weights(trained.agent) - weights(runs.agent),
        f"{name}.counts": np.concatenate([np.ravel(x).astype(np.int64) for x in counts]),
    }


def main(path, names, options, forms):
    jax.config.update("jax_default_matmul_precision", "highest")
    ours.use_options(options)
    with tracing_for(forms) if forms else contextlib.nullcontext():
        np.savez(path, **{k: x for name in names for k, x in outcome(name).items()})


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
