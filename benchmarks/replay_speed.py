"""The speed of prioritized replay: beside flashbax, against capacity, and from a Python loop."""

import argparse

from harness import Contender, describe_machine, peer_python, race

PARTS = ["peers", "vmap", "capacity", "python"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--peer-python", help="an interpreter that has flashbax; made by default")
args = parser.parse_args()


def ours(name, **work):
    return Contender(name, "replay.py", {"library": "eqx_rl"} | work)


def beside_flashbax(unit, **work):
    python = args.peer_python or peer_python("flashbax", "flashbax==0.1.3", "jax==0.10.2")
    peer = Contender("flashbax", "replay.py", {"library": "flashbax"} | work, python)
    race([ours("eqx_rl", **work), peer], rounds=args.rounds, unit=unit)


describe_machine()
if "peers" in args.parts:
    beside_flashbax("cycle", capacity=2**20, cycles=5_000)
if "vmap" in args.parts:
    beside_flashbax("cycle of one of 16 buffers", capacity=2**20, cycles=400, members=16)
if "capacity" in args.parts:
    sizes = (10_000, 100_000, 1_000_000, 10_000_000)
    race(
        [ours(f"{n:,} slots", capacity=n, cycles=5_000) for n in sizes],
        rounds=args.rounds,
        unit="cycle",
    )
if "python" in args.parts:
    contenders = [
        Contender(name, "replay_from_python.py", {"capacity": n, "adds": adds, "donate": donate})
        for name, n, adds, donate in [
            ("donated, 1,000 slots", 1_000, 10_000, True),
            ("donated, 1,000,000 slots", 1_000_000, 10_000, True),
            ("not donated, 1,000,000 slots", 1_000_000, 10, False),
        ]
    ]
    race(contenders, rounds=args.rounds, unit="add")
