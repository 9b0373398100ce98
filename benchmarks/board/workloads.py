"""The workloads of the scoreboard, and who contends in each. Their sizes are in `sizes.py`."""

import dataclasses

from common.harness import Contender
from common.machine import cores, machine
from common.peers import CPPRB, FLASHBAX, JAXNASIUM, REJAX, RLTOOLS, TORCH
from common.sizes import SMALL_PPO, SMALL_SAC, SOLVE

from . import flops

FLOPS = {"dqn": flops.dqn(), "sac": flops.sac(), "ppo": flops.ppo(), "pqn": flops.pqn()}
FLOPS |= {"gru": flops.recurrent_ppo(3), "lstm": flops.recurrent_ppo(4)}
FLOPS |= {"small_ppo": flops.ppo(SMALL_PPO, inputs=3), "small_sac": flops.sac(SMALL_SAC)}
UNITS = {"dqn": "µs", "sac": "ms", "ppo": "ms", "pqn": "ms"}
MEMBERS = {"dqn": 16, "sac": 8, "ppo": 16, "pqn": 2}
MORE_MEMBERS_ON_GPU = {"dqn": (1, 256, 4_096), "sac": (64, 256), "ppo": (256, 1_024), "pqn": (16,)}


@dataclasses.dataclass
class Workload:
    """`contenders` are by role: "ours", each "peer", any "reference" and the "limit"."""

    title: str
    unit: str
    per: str
    contenders: dict[str, list[Contender]]
    flops: int | None = None

    @property
    def field(self):
        """Every contender with its role."""
        return [(role, c) for role, contenders in self.contenders.items() for c in contenders]

    @property
    def cold(self):
        return self.contenders["ours"][0].cold


def on_gpu():
    return machine()["platform"] == "gpu"


def both_ways(name, script, settings, peer, cold=False):
    """A JAX peer as it is used, under `vmap` on one device, and as we can shard it."""
    ways = {name: False} if machine()["devices"] == 1 else {name: False, f"{name}, sharded": True}
    return [Contender(n, script, settings | {"sharded": s}, peer, cold) for n, s in ways.items()]


def matmul(algorithm):
    return Contender("matrix products", "matmul.py", {"flops": FLOPS[algorithm]})


def population(algorithm, members):
    work = {"algorithm": algorithm, "members": members}
    by_hand = [Contender("hand-written JAX", "plain_jax.py", work)]
    contenders = {"ours": [Contender("eqx_rl", "ours.py", work)], "peer": by_hand}
    if algorithm != "pqn":  # rejax's PQN has no convolution.
        contenders["peer"] = both_ways("rejax", "peers_rejax.py", work, REJAX)
        contenders["reference"] = by_hand
    if algorithm == "dqn" and members == MEMBERS["dqn"]:
        size = {"members": members}
        contenders["peer"] += both_ways("jaxnasium", "peers_jaxnasium.py", size, JAXNASIUM)
    contenders["limit"] = [matmul(algorithm)]
    title = f"{algorithm.upper()}, {members:,} member{'s' * (members > 1)}"
    return Workload(title, UNITS[algorithm], "member-update", contenders, FLOPS[algorithm])


def recurrent(cell, members):
    """sb3-contrib has only an LSTM, and trains one agent at a time, on Gymnasium."""
    work = {"algorithm": cell, "members": members}
    contenders = {
        "ours": [Contender("eqx_rl", "ours.py", work)],
        "peer": [Contender("hand-written JAX", "plain_jax.py", work)],
        "limit": [matmul(cell)],
    }
    if cell == "lstm":
        contrib = {"algorithm": cell, "library": "sb3_contrib", "device": "cpu"}
        contenders["peer"].append(Contender("sb3-contrib", "peers_baselines.py", contrib, TORCH))
    title = f"PPO with {'a GRU' if cell == 'gru' else 'an LSTM'}, {members:,} members"
    return Workload(title, "ms", "member-update", contenders, FLOPS[cell])


def small_agent(algorithm):
    """The package of rl-tools steps Gymnasium's Pendulum, and is slower than its native build."""
    name = f"small_{algorithm}"
    work = {"algorithm": name, "members": 1}
    contenders = {
        "ours": [Contender("eqx_rl", "ours.py", work)],
        "peer": [
            Contender("rl-tools", "peers_rltools.py", {"algorithm": name}, RLTOOLS),
            Contender("hand-written JAX", "plain_jax.py", work),
        ],
        "limit": [matmul(name)],
    }
    title = f"{algorithm.upper()}, one small agent"
    return Workload(title, "ms" if algorithm == "ppo" else "µs", "update", contenders, FLOPS[name])


def on_gymnasium(algorithm, members=1):
    """The peers train one agent at a time, so their cost is the same for any `members`."""
    work = {"algorithm": algorithm}
    # The products of DQN and PPO are too small to gain from threads or from a GPU.
    torch = {"threads": cores()} if algorithm == "sac" else {"device": "cpu"}
    libraries = {"SB3": torch | {"library": "stable_baselines3"}, "SBX": {"library": "sbx"}}
    ours = work | {"gymnasium": "sync", "members": members}
    contenders = {
        "ours": [Contender("eqx_rl", "ours.py", ours)],
        "peer": [Contender(n, "peers_baselines.py", work | s, TORCH) for n, s in libraries.items()],
        "limit": [matmul(algorithm)],
    }
    who, per = ("one agent", "update") if members == 1 else (f"{members} members", "member-update")
    if algorithm == "dqn":
        envpool = ours | {"gymnasium": "envpool"}
        contenders["reference"] = [Contender("eqx_rl on EnvPool", "ours.py", envpool)]
    title = f"{algorithm.upper()}, {who} on Gymnasium"
    return Workload(title, UNITS[algorithm], per, contenders, FLOPS[algorithm])


def replay():
    contenders = {
        "ours": [Contender("eqx_rl", "replay.py", {"library": "eqx_rl"})],
        "peer": [
            Contender("flashbax", "replay.py", {"library": "flashbax"}, FLASHBAX),
            Contender("cpprb", "replay_cpprb.py", {}, CPPRB),
        ],
        "limit": [Contender("writes and gathers", "replay.py", {"library": "bare"})],
    }
    return Workload("Prioritized replay", "µs", "cycle", contenders)


def cem():
    ways = {"pytorch-mppi": {}, "pytorch-mppi, compiled": {"compiled": True}}
    if on_gpu():
        ways = {"pytorch-mppi": {}, "pytorch-mppi, CUDA": {"device": "cuda"}}
    contenders = {
        "ours": [Contender("eqx_rl", "cem_ours.py", {"what": "planning"})],
        "peer": [Contender(name, "cem_torch.py", way, TORCH) for name, way in ways.items()],
        "limit": [Contender("rollouts alone", "cem_ours.py", {"what": "rollouts"})],
    }
    return Workload("CEM", "ms", "plan", contenders)


def solve(algorithm, quick, slow):
    """`slow` adds the contenders that take many minutes on a few cores."""
    seeds, max_steps = (4, SOLVE.interval) if quick else (SOLVE.seeds, SOLVE.max_steps)
    work = {"algorithm": algorithm, "seeds": seeds, "max_steps": max_steps}
    peers = both_ways("rejax", "solve_rejax.py", work, REJAX, cold=True)
    if algorithm == "ppo" or slow:
        peers.append(Contender("SB3", "solve_baselines.py", work, TORCH, cold=True))
    else:
        peers = peers[-1:]
    contenders = {"ours": [Contender("eqx_rl", "solve_ours.py", work, cold=True)], "peer": peers}
    title = f"Solve CartPole with {algorithm.upper()}, {seeds} seeds"
    return Workload(title, "s", "cold start", contenders)


def workloads(*, quick, slow):
    """Those for this machine by name, in the order of the table."""
    found = {}
    for algorithm, usual in MEMBERS.items():
        for members in sorted([usual, *MORE_MEMBERS_ON_GPU[algorithm] * on_gpu()]):
            name = algorithm if members == usual else f"{algorithm}-{members}"
            found[name] = population(algorithm, members)
    found |= {f"ppo-{cell}": recurrent(cell, MEMBERS["ppo"]) for cell in ("gru", "lstm")}
    found |= {f"{name}-small": small_agent(name) for name in ("ppo", "sac")}
    found |= {"replay": replay(), "cem": cem()}
    found |= {f"{name}-gymnasium": on_gymnasium(name) for name in ("dqn", "sac", "ppo")}
    found["dqn-gymnasium-16"] = on_gymnasium("dqn", MEMBERS["dqn"])
    return found | {f"solve-{name}": solve(name, quick, slow) for name in ("ppo", "dqn")}
