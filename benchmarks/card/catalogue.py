"""The tasks and the agents of the report card. The peer reads this too, so it imports no JAX."""

import dataclasses
import itertools

SEEDS = 4
TRAIN_SEED, TEST_SEED = 2027, 2026  # Neither was used in tuning the presets.


@dataclasses.dataclass(frozen=True)
class Task:
    """A score of 0 is `random` play, and 1 is `reference`, which comes from `source`.

    Attributes:
        suite: "gymnax", "jumanji", "gymnasium", or "everyday" for those in `everyday.py`.
        is_large: Whether it gets the larger number of steps.
        is_set_aside: Whether it was kept out of all tuning.
        has_twin: Whether Gymnasium has the same task under the same name.
    """

    suite: str
    is_discrete: bool
    random: float
    reference: float
    source: str
    is_large: bool = False
    is_set_aside: bool = False
    has_twin: bool = False


@dataclasses.dataclass(frozen=True)
class Agent:
    """A preset. `peer` is the class of Stable-Baselines3 with the same algorithm."""

    actions: tuple[str, ...]
    steps: int
    large_steps: int
    peer: str | None = None


ZOO, BEST, OURS, EXPERT = "the zoo", "the optimum", "our best", "a simple expert"
TASKS = {
    "CartPole-v1": Task("gymnax", True, 22, 500, BEST, has_twin=True),
    "Acrobot-v1": Task("gymnax", True, -499, -77, ZOO, has_twin=True),
    "MountainCar-v0": Task("gymnax", True, -200, -110, ZOO, has_twin=True),
    "Catch-bsuite": Task("gymnax", True, -0.5, 1, BEST, is_set_aside=True),
    "DiscountingChain-bsuite": Task("gymnax", True, 1.02, 1.1, BEST),
    "FourRooms-misc": Task("gymnax", True, 0.48, 1, BEST),
    "Taxi-v4": Task("gymnasium", True, -187, 8, BEST, is_set_aside=True),
    "LunarLander-v3": Task("gymnasium", True, -185, 242, ZOO, is_large=True),
    "Knapsack-v1": Task("jumanji", True, 13.8, 20.2, EXPERT, is_large=True, is_set_aside=True),
    "Breakout-MinAtar": Task("gymnax", True, 0.4, 24, OURS, is_large=True),
    "Pendulum-v1": Task("gymnax", False, -1_230, -151, ZOO, has_twin=True),
    "MountainCarContinuous-v0": Task("gymnax", False, -33, 95, ZOO, has_twin=True),
    "PointRobot-misc": Task("gymnax", False, 0.2, 3, OURS),
    "Reacher-misc": Task("gymnax", False, 19, 45, OURS, is_set_aside=True),
    "LunarLanderContinuous-v3": Task("gymnasium", False, -212, 271, ZOO, is_large=True),
    "Hopper-v4": Task("gymnasium", False, 19, 2_383, "CleanRL", is_large=True, is_set_aside=True),
    "Shop": Task("everyday", True, -1_940_000, 1_910_000, EXPERT),
    "Heating": Task("everyday", False, -1.03, -0.049, EXPERT),
    "Docking": Task("everyday", False, -266, 4_890, EXPERT),
}
AGENTS = {
    "ppo": Agent(("discrete", "continuous"), 300_000, 1_000_000, "PPO"),
    "pqn": Agent(("discrete",), 300_000, 1_000_000),
    "dqn": Agent(("discrete",), 100_000, 300_000, "DQN"),
    "rainbow": Agent(("discrete",), 100_000, 300_000),
    "sac": Agent(("continuous",), 20_000, 100_000, "SAC"),
    "td3": Agent(("continuous",), 20_000, 100_000, "TD3"),
    "xqc": Agent(("continuous",), 20_000, 100_000),
    "mrq": Agent(("discrete", "continuous"), 30_000, 100_000),
}


@dataclasses.dataclass(frozen=True)
class Cell:
    """One agent on one task. `kind` is "ours", "peer", "curious" or "units", for other units.

    Our seeds train together. The peer's train one by one, so each is a cell, with `seed` from 0.
    """

    kind: str
    agent: str
    task: str
    seed: int | None = None

    @property
    def name(self):
        name = f"{self.kind}.{self.agent}.{self.task}"
        return name if self.seed is None else f"{name}.{self.seed}"

    @property
    def steps(self):
        if self.kind == "units":
            return IN_OTHER_UNITS[self.agent][1]
        agent = AGENTS[self.agent]
        return agent.large_steps if TASKS[self.task].is_large else agent.steps

    @property
    def is_quick(self):
        task = TASKS[self.task]
        is_small = not task.is_large and task.suite != "gymnasium"
        return self.kind == "ours" and is_small and self.agent not in ("xqc", "mrq")


IN_OTHER_UNITS = {
    "ppo": ("CartPole-v1", 100_000),
    "pqn": ("CartPole-v1", 150_000),
    "dqn": ("CartPole-v1", 60_000),
    "rainbow": ("CartPole-v1", 40_000),
    "quantile_dqn": ("CartPole-v1", 40_000),
    "bootstrapped_dqn": ("CartPole-v1", 60_000),
    "muzero": ("CartPole-v1", 30_000),
    "sac": ("Pendulum-v1", 10_000),
    "td3": ("Pendulum-v1", 10_000),
    "xqc": ("Pendulum-v1", 6_000),
    "mrq": ("Pendulum-v1", 6_000),
    "apg": ("Heating", 100_000),
    "shac": ("Pendulum-v1", 200_000),
    "pets": ("Pendulum-v1", 1_000),
    "iql": ("Pendulum-v1", 10_000),
    "td3_bc": ("Pendulum-v1", 10_000),
}
"""By preset, the task and the steps with which units are tried. Offline, a step is an update."""
CURIOUS = "ppo", "dqn"
"""The presets that are also tried with `curiosity=True`."""
UNITS = "As it is", "Observations", "Rewards x400", "Rewards x0.002", "Actions"


def plays(agent, task):
    return ("discrete" if TASKS[task].is_discrete else "continuous") in AGENTS[agent].actions


def peer_plays(agent, task):
    is_in_gymnasium = TASKS[task].has_twin or TASKS[task].suite == "gymnasium"
    return AGENTS[agent].peer is not None and is_in_gymnasium and plays(agent, task)


def cells():
    """The peer takes longest, so it comes last, with a seed of every task before any second."""
    for agent, task in itertools.product(AGENTS, TASKS):
        if plays(agent, task):
            yield Cell("ours", agent, task)
    for agent, (task, _) in IN_OTHER_UNITS.items():
        yield Cell("units", agent, task)
    for agent, task in itertools.product(CURIOUS, TASKS):
        if plays(agent, task):
            yield Cell("curious", agent, task)
    for seed, agent, task in itertools.product(range(SEEDS), AGENTS, TASKS):
        if peer_plays(agent, task):
            yield Cell("peer", agent, task, seed)
