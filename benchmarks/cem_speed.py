"""The speed of CEM: beside its rollouts alone and pytorch-mppi, and at ten times the size."""

import argparse

from harness import TORCH, Contender, describe_machine, peer_python, race

PARTS = ["peers", "size"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
parser.add_argument("--rounds", type=int, default=7)
args = parser.parse_args()


def ours(name, what="planning", plans=300, **size):
    return Contender(name, "cem_ours.py", {"what": what, "plans": plans} | size)


describe_machine()
if "peers" in args.parts:
    python = peer_python(*TORCH)
    peers = [
        Contender(f"pytorch-mppi, threads={n}", "cem_torch.py", {"plans": 30, "threads": n}, python)
        for n in (1, 2)
    ]
    race(
        [ours("eqx_rl"), ours("rollouts alone", "rollouts"), *peers],
        rounds=args.rounds,
        unit="plan",
    )
if "size" in args.parts:
    contenders = [
        ours("512 samples, horizon 30"),
        ours("5,120 samples", plans=30, samples=5_120),
        ours("horizon 300", plans=30, horizon=300),
    ]
    race(contenders, rounds=args.rounds, unit="plan")
