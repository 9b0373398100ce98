"""The folders of a search and of a comparison, which every later release must resume.

Each was stopped with one population finished, and a checkpoint of the next. The scripts stand for
a user's: never edit one, and never rewrite a folder.
"""

from pathlib import Path

import equinox as eqx
import jax.random as jr

import eqx_rl as rl

from ..trained.scripts import MINIBATCHES, ON_POLICY, STEPS

FOLDER = Path(__file__).parent


def cartpole():
    return rl.GymnaxEnv("CartPole-v1")


def pqn(env, *, learning_rate, key):
    return rl.presets.pqn(env, **ON_POLICY, **MINIBATCHES, learning_rate=learning_rate, key=key)


def search(folder):
    make, ranges = eqx.Partial(pqn, cartpole()), {"learning_rate": rl.LogUniform(1e-3, 1e-1)}
    sizes = {"trials": 4, "wave_size": 2, "rungs": 2, "reduction": 2, "finalists": 1, "seeds": 2}
    return rl.tune(make, ranges, STEPS, **sizes, folder=folder, progress=False, key=jr.key(1))


def comparison(folder):
    rates = {"slow": 0.01, "fast": 0.02}
    methods = {name: eqx.Partial(pqn, learning_rate=rate) for name, rate in rates.items()}
    options = {"seeds": 2, "records": 2, "episodes": 2, "folder": folder, "progress": False}
    return rl.compare(methods, {"Pole": cartpole()}, STEPS, **options, key=jr.key(1))
