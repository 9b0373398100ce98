"""A loop of `by_hand/`, under a bare `scan` and `vmap`, with one device for each core."""

import importlib

from loops import training
from serving import serve

# Iterations in one compiled call.
LENGTHS = {"dqn": 250, "prioritized": 250, "sac": 10, "ppo": 3, "pqn": 1, "gru": 1, "lstm": 1}


def setup(algorithm, members):
    is_recurrent = algorithm in ("gru", "lstm")
    loop = importlib.import_module(f"by_hand.{'recurrent_ppo' if is_recurrent else algorithm}")
    begin = loop.BEGIN[algorithm] if is_recurrent else loop.begin
    return training(begin, loop.step, members, length=LENGTHS[algorithm])


serve(setup)
