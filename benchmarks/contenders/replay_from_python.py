"""Adding one NumPy item at a time from a Python loop."""

import jax
import numpy as np
from harness import serve
from replay import EXAMPLE

import eqx_rl as rl


def setup(capacity, adds, donate):
    buffer = rl.PrioritizedReplayBuffer(EXAMPLE, capacity)
    item = jax.tree.map(np.ones_like, EXAMPLE)
    add = jax.jit(lambda buffer, item: buffer.add(item), donate_argnums=0 if donate else ())

    def work():
        nonlocal buffer
        for _ in range(adds):
            buffer = add(buffer, item)
        jax.block_until_ready(buffer)
        return adds

    return work


serve(setup)
