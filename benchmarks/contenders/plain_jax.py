"""A loop of `by_hand/`, under a bare `scan` and `vmap`, with one device for each core."""

from loops import hand_written, training
from serving import serve

# Iterations in one compiled call.
LENGTHS = {"dqn": 250, "prioritized": 250, "sac": 10, "ppo": 3, "pqn": 1, "gru": 1, "lstm": 1}


def setup(algorithm, members, options=None):
    return training(*hand_written(algorithm), members, length=LENGTHS[algorithm], options=options)


serve(setup)
