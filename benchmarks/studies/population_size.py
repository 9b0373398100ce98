"""The cost of a DQN member in populations of several sizes, each trained by one call of `train`."""

import argparse
import statistics
import time

from common.machine import print_machine
from contenders.ours import population

import eqx_rl as rl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--members", type=int, nargs="+", default=[16, 1024])
parser.add_argument("--steps", type=int, default=8_000, help="of each member, in one call")
parser.add_argument("--records", type=int, nargs="+", default=[10, 100])
parser.add_argument("--rounds", type=int, default=2)
args = parser.parse_args()

print_machine()
rl.use_cpu_cores()
runs = {n: population("dqn", n) for n in args.members}


def cost(members, steps, records):
    """In µs for each update of each member."""
    began = time.perf_counter()
    runs[members], _ = rl.train(runs[members], steps, progress=False, donate=True, records=records)
    return 1e6 * (time.perf_counter() - began) / (members * steps / 8)


def turn(members, records):
    """A small population makes several calls, to meet more of the machine's moods."""
    calls = max(96 // members, 1)
    return statistics.mean(cost(members, args.steps, records) for _ in range(calls))


for members in runs:
    cost(members, 64, 1)  # Compiles, and ends the warm-up.
print("\n| Members | Records | µs per member-update, in each round | Ratio |\n|---|---|---|---|")
for records in args.records:
    rounds = [[turn(members, records) for members in runs] for _ in range(args.rounds)]
    for i, members in enumerate(runs):
        ratio = statistics.median(costs[i] / costs[0] for costs in rounds)
        listed = ", ".join(f"{costs[i]:.1f}" for costs in rounds)
        print(f"| {members:,} | {records} | {listed} | {ratio:.2f} |", flush=True)
