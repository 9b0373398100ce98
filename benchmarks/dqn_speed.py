"""The speed of a DQN population: beside its peers, against capacity, and against its size."""

import argparse

from harness import REJAX, Contender, describe_machine, peer_python, race

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "parts", nargs="*", default=["peers", "capacity"], help="peers, capacity, members"
)
parser.add_argument("--members", type=int, nargs="+", default=[1, 16, 256, 4096])
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--no-rejax", action="store_true", help="leave out the peer that needs pip")
args = parser.parse_args()

WORK = {"members": 16, "capacity": 50_000, "iterations": 4_000}
describe_machine()
if "peers" in args.parts:
    contenders = [
        Contender("eqx_rl", "dqn_ours.py", WORK),
        Contender("hand-written JAX", "dqn_by_hand.py", WORK),
    ]
    if not args.no_rejax:
        work = WORK | {"name": "dqn", "iterations": 400}
        contenders.append(Contender("rejax", "peers_rejax.py", work, peer_python(*REJAX)))
    race(contenders, rounds=args.rounds, unit="member-update")
if "capacity" in args.parts:
    contenders = [
        Contender(f"{n:,} slots, full", "dqn_ours.py", WORK | {"capacity": n, "fill": True})
        for n in (1_000, 50_000, 1_000_000)
    ]
    race(contenders, rounds=args.rounds, unit="member-update")
if "members" in args.parts:
    for n in args.members:
        work = WORK | {"members": n, "iterations": 4_000 if n <= 256 else 500}
        contenders = [
            Contender(f"eqx_rl, {n:,} members", "dqn_ours.py", work),
            Contender(f"hand-written JAX, {n:,} members", "dqn_by_hand.py", work),
        ]
        race(contenders, rounds=args.rounds, unit="member-update")
