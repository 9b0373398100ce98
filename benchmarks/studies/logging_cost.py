"""What loggers and callbacks add to `train`, for runs that hold 500 MB of buffers."""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path

import jax
from common.machine import print_machine
from contenders.ours import population

import eqx_rl as rl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=25_000, help="of each member, in one call")
parser.add_argument("--records", type=int, default=25)
parser.add_argument("--rounds", type=int, default=31)
args = parser.parse_args()

ITEMS, CASES = 12_400_000, [((16,), False), ((16,), True), ((2, 2), True)]
CALLBACKS = {
    "none": lambda folder: [],
    "`CSVLogger`": lambda folder: [rl.CSVLogger(folder / "log.csv")],
    "`TensorBoardLogger`": lambda folder: [rl.TensorBoardLogger(folder)],
    "a callback that reads the agent": lambda folder: [lambda run, _: int(run.agent.updates.min())],
}


def build(shape):
    members = math.prod(shape)
    runs = population("dqn", members, capacity=ITEMS // members)
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), runs)


def timed(runs, name, steps, donate):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"records": args.records, "donate": donate, "progress": False}
        callbacks, began = CALLBACKS[name](Path(folder)), time.perf_counter()
        runs, _ = jax.block_until_ready(rl.train(runs, steps, callbacks=callbacks, **settings))
        return runs, time.perf_counter() - began


print_machine()
rl.use_cpu_cores()
print(f"\n| Members | `donate` | Buffers, MB | Alone, s | {' | '.join(list(CALLBACKS)[1:])} |")
print("|---" * (3 + len(CALLBACKS)) + "|")
for shape, donate in CASES:
    runs, times = build(shape), {name: [] for name in CALLBACKS}
    steps = args.steps * 16 // math.prod(shape)  # The same work for any number of members.
    for name in CALLBACKS:  # Compiles.
        runs, _ = timed(runs, name, 800, donate)
    for _ in range(args.rounds):
        for name in CALLBACKS:
            runs, seconds = timed(runs, name, steps, donate)
            times[name].append(seconds)
    alone = times.pop("none")
    added = [statistics.median(a / b - 1 for a, b in zip(x, alone)) for x in times.values()]
    size = sum(x.nbytes for x in jax.tree.leaves(runs.buffer)) / 1e6
    cells = [shape, donate, f"{size:.0f}", f"{statistics.median(alone):.1f}"]
    print("|", " | ".join(map(str, cells + [f"{x:+z.1%}" for x in added])), "|", flush=True)
