"""A loop of `by_hand/`, under a bare `scan` and `vmap`, with one device for each core."""

from common.loops import hand_written, training
from common.serving import serve

# Iterations in one compiled call, if more than one.
LENGTHS = {"dqn": 250, "prioritized": 250, "sac": 10, "ppo": 3, "small_sac": 100, "small_ppo": 3}


def setup(algorithm, members, options=None):
    length = LENGTHS.get(algorithm, 1)
    return training(*hand_written(algorithm), members, length=length, options=options)


serve(setup)
