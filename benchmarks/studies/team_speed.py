"""A shared team's speed beside a hand-written loop, and its cost as the team grows."""

import argparse

from common.harness import Contender, compare
from common.machine import print_machine

TEAMS = {
    "ppo": {},
    "ppo with the index": {"agent_index": True},
    "mappo": {},
    "pqn": {},
    "dqn": {"warmup_steps": 64},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["spread", "growth"])
parser.add_argument("--members", type=int, default=4, help="for spread")
parser.add_argument("--agents", type=int, nargs="+", default=[4, 1_000], help="for growth")
parser.add_argument("--teams", nargs="+", choices=TEAMS, default=TEAMS, help="for growth")
parser.add_argument("--rounds", type=int, default=7)
args = parser.parse_args()

print_machine()
if args.part == "spread":
    work = {"algorithm": "ippo", "members": args.members}
    both = [Contender("eqx_rl", "ours.py", work), Contender("By hand", "plain_jax.py", work)]
    compare(both, rounds=args.rounds, unit="iteration")
else:
    for name in args.teams:
        work = TEAMS[name] | {"preset": name.split()[0]}
        teams = [Contender(f"{name}, {n:,}", "crowd.py", work | {"agents": n}) for n in args.agents]
        compare(teams, rounds=args.rounds, unit="step of a world")
