"""The speed of SAC: a population beside rejax, one agent beside SBX, and a delayed actor."""

import argparse
import dataclasses

from harness import REJAX, TORCH, Contender, describe_machine, peer_python, race

PARTS = ["rejax", "sbx", "delay"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
parser.add_argument("--rounds", type=int, default=7)
args = parser.parse_args()

WORK = {"members": 8, "iterations": 75}
describe_machine()
if "rejax" in args.parts:
    peer = Contender(
        "rejax, sharded", "peers_rejax.py", WORK | {"name": "sac"}, peer_python(*REJAX)
    )
    plain = dataclasses.replace(
        peer, name="rejax, one device", settings=peer.settings | {"devices": 1}
    )
    race(
        [Contender("eqx_rl", "sac_ours.py", WORK), peer, plain],
        rounds=args.rounds,
        unit="member-update",
    )
if "sbx" in args.parts:
    python = peer_python(*TORCH)
    contenders = [
        Contender("eqx_rl", "sac_ours.py", {"members": None, "iterations": 300}),
        Contender("SBX", "sac_sbx.py", {"iterations": 300}, python),
    ]
    race(contenders, rounds=args.rounds, unit="step and update")
if "delay" in args.parts:
    contenders = [
        Contender(name, "sac_ours.py", WORK | {"actor_period": period})
        for name, period in [("actor never", 2**30), ("every 20th update", 20), ("every update", 1)]
    ]
    race(contenders, rounds=args.rounds, unit="member-update")
