"""Adding one NumPy item at a time from a Python loop."""

import jax
import numpy as np
from common.loops import repeating
from common.serving import serve
from replay import EXAMPLE

import eqx_rl as rl


def setup(capacity, donate):
    buffer = rl.PrioritizedReplayBuffer(EXAMPLE, capacity)
    item = jax.tree.map(np.ones_like, EXAMPLE)
    add = jax.jit(lambda buffer, item: buffer.add(item), donate_argnums=0 if donate else ())
    return repeating(lambda buffer: add(buffer, item), buffer, 1)


serve(setup)
