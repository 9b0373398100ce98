"""Variations on the scoreboard's workloads: how their costs depend on sizes and on their use."""

import argparse

from common.harness import Contender, compare
from common.machine import print_machine
from common.peers import FLASHBAX


def dqn_capacity():
    work = {"algorithm": "dqn", "members": 16, "fill": True}
    return "member-update", [
        Contender(f"{n:,} slots, full", "ours.py", work | {"capacity": n})
        for n in (1_000, 50_000, 1_000_000)
    ]


def replay_capacity():
    return "cycle", [
        Contender(f"{n:,} slots", "replay.py", {"library": "eqx_rl", "capacity": n})
        for n in (10_000, 100_000, 1_000_000, 10_000_000)
    ]


def replay_vmap():
    return "cycle of one of 16 buffers", [
        Contender(name, "replay.py", {"library": name, "members": 16}, peer)
        for name, peer in [("eqx_rl", None), ("flashbax", FLASHBAX)]
    ]


def replay_python():
    return "add", [
        Contender(
            f"{name}, {n:,} slots", "replay_from_python.py", {"capacity": n, "donate": donate}
        )
        for name, n, donate in [
            ("donated", 1_000, True),
            ("donated", 1_000_000, True),
            ("not donated", 1_000_000, False),
        ]
    ]


def sac_delay():
    return "member-update", [
        Contender(name, "ours.py", {"algorithm": "sac", "members": 8, "actor_period": period})
        for name, period in [("actor never", 2**30), ("every 20th update", 20), ("every update", 1)]
    ]


def cem_size():
    return "plan", [
        Contender(name, "cem_ours.py", {"what": "planning"} | size)
        for name, size in [
            ("512 samples, horizon 30", {}),
            ("5,120 samples", {"samples": 5_120}),
            ("horizon 300", {"horizon": 300}),
        ]
    ]


def cem_episode():
    return "plan", [
        Contender(what, "cem_ours.py", {"what": what, "episode": 100})
        for what in ("rollouts", "planning")
    ]


def defaults(algorithm, steps):
    work = {"algorithm": algorithm, "steps": steps}
    ways = {"one record, donated, no bar": True, "the defaults": False}
    return "call", [Contender(x, "short_runs.py", work | {"bare": b}) for x, b in ways.items()]


def vectorizations(task, members):
    work = {"algorithm": "ppo", "task": task, "members": members}
    ways = "sync", "async", "envpool"
    return "member-update", [Contender(x, "ours.py", work | {"gymnasium": x}) for x in ways]


STUDIES = {
    study.__name__.replace("_", "-"): study
    for study in (dqn_capacity, replay_capacity, replay_vmap, replay_python, sac_delay, cem_size)
} | {
    "cem-episode": cem_episode,
    "dqn-defaults": lambda: defaults("dqn", 20_000),
    "ppo-defaults": lambda: defaults("ppo", 50_000),
    "cartpole-vectors": lambda: vectorizations("CartPole-v1", 2),
    "humanoid-vectors": lambda: vectorizations("Humanoid-v4", 2),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=f"by default all of: {', '.join(STUDIES)}")
parser.add_argument("--rounds", type=int, default=7)
args = parser.parse_args()
if unknown := set(args.names) - set(STUDIES):
    parser.error(f"no study {sorted(unknown)}; see --help")

print_machine()
for name in args.names or STUDIES:
    unit, contenders = STUDIES[name]()
    print(f"\n{name}")
    compare(contenders, rounds=args.rounds, unit=unit)
