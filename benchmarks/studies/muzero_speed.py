"""The cost of MuZero's acting beside bare mctx with the same networks."""

import argparse

from common.harness import Contender, compare
from common.machine import print_machine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=9)
args = parser.parse_args()

print_machine()
for envs, simulations in [(16, 8), (128, 32)]:
    work = {"envs": envs, "simulations": simulations}
    contenders = [
        Contender(f"mctx, {envs} by {simulations}", "muzero_acting.py", work | {"bare": True}),
        Contender("eqx_rl", "muzero_acting.py", work | {"bare": False}),
    ]
    compare(contenders, rounds=args.rounds, unit="action")
