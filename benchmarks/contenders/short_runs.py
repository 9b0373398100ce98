"""Short calls of `rl.train`, with its defaults or with as little bookkeeping as it allows."""

from common.serving import serve
from ours import population

import eqx_rl as rl

BARE = {"progress": False, "donate": True, "records": 1}


def setup(algorithm, steps, bare):
    rl.use_cpu_cores()
    runs = population(algorithm, 16)

    def work(calls):
        nonlocal runs
        for _ in range(calls):
            runs, _ = rl.train(runs, steps, **BARE if bare else {})
        return calls

    return work


serve(setup)
