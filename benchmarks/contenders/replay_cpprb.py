"""The replay workload in cpprb, from a Python loop."""

import cpprb
import numpy as np
from common.serving import serve
from common.sizes import REPLAY


def setup():
    generator = np.random.default_rng(0)
    columns = {k: {"shape": shape or 1} for k, shape in REPLAY.shapes.items()}
    columns["done"]["dtype"] = bool
    buffer = cpprb.PrioritizedReplayBuffer(REPLAY.capacity, columns, alpha=0.6)

    def items(count):
        return {k: generator.random((count, *s), np.float32) for k, s in REPLAY.shapes.items()}

    buffer.add(**items(REPLAY.capacity))
    new = items(REPLAY.add)

    def work(cycles):
        for _ in range(cycles):
            buffer.add(**new)
            batch = buffer.sample(REPLAY.batch, beta=0.4)
            errors = (batch["reward"][:, 0] + batch["obs"][:, 1]) * batch["weights"]
            buffer.update_priorities(batch["indexes"], errors)
        return cycles

    return work


serve(setup)
