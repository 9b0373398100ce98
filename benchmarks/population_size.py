"""The cost of a DQN member in populations of several sizes, each trained by one call of `train`."""

import argparse
import statistics
import time

from contenders.dqn_ours import population
from harness import describe_machine

import eqx_rl as rl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--members", type=int, nargs="+", default=[16, 1024])
parser.add_argument("--steps", type=int, default=8_000, help="of each member, in one call")
parser.add_argument("--records", type=int, default=10)
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()

describe_machine()
rl.use_cpu_cores()
runs = {n: population(n, 50_000) for n in args.members}


def cost(members, steps):
    """In µs for each update of each member."""
    began = time.perf_counter()
    runs[members], _ = rl.train(
        runs[members], steps, progress=False, donate=True, records=args.records
    )
    return 1e6 * (time.perf_counter() - began) / (members * steps / 8)


def turn(members):
    """A small population makes several calls, to meet more of the machine's moods."""
    return statistics.mean(cost(members, args.steps) for _ in range(max(128 // members, 1)))


for members in runs:
    cost(members, 64)  # Compiles, and ends the warm-up.
rounds = [[turn(members) for members in runs] for _ in range(args.rounds)]
print("\n| Members | µs per member-update, in each round | Ratio |\n|---|---|---|")
for i, members in enumerate(runs):
    ratio = statistics.median(costs[i] / costs[0] for costs in rounds)
    print(f"| {members:,} | {', '.join(f'{costs[i]:.1f}' for costs in rounds)} | {ratio:.2f} |")
