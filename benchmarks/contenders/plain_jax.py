"""A loop of `by_hand/`, under a bare `scan` and `vmap`, with one device for each core."""

import importlib

from loops import training
from serving import serve

# Iterations in one compiled call.
LENGTHS = {"dqn": 250, "prioritized": 250, "sac": 10, "ppo": 3, "pqn": 1}


def setup(algorithm, members):
    loop = importlib.import_module(f"by_hand.{algorithm}")
    return training(loop.begin, loop.step, members, length=LENGTHS[algorithm])


serve(setup)
