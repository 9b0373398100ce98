"""The speed of a PPO population beside rejax's."""

import argparse

from harness import REJAX, Contender, describe_machine, peer_python, race

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--members", type=int, default=16)
parser.add_argument("--rounds", type=int, default=7)
args = parser.parse_args()

work = {"members": args.members, "iterations": 15}
python, theirs = peer_python(*REJAX), work | {"name": "ppo"}
describe_machine()
contenders = [
    Contender("eqx_rl", "ppo_ours.py", work),
    Contender("rejax, sharded", "peers_rejax.py", theirs, python),
    Contender("rejax, one device", "peers_rejax.py", theirs | {"devices": 1}, python),
]
race(contenders, rounds=args.rounds, unit="member-update")
