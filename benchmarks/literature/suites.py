"""The benchmarks, the agents that run on each, and the published figures that go beside them."""

import dataclasses

TRAIN_SEED, TEST_SEED = 2028, 2029  # Neither was used in tuning the presets.
TUNING_SEED = 7
CURVES = "steps", "seconds", "training", "evaluation"  # What a seed records at each evaluation.
PLAN = {"horizon": 3, "num_samples": 56, "num_iterations": 3, "spread": 0.3}
PLANNERS = {
    "CEM": PLAN | {"num_elites": 8},
    "iCEM": PLAN | {"num_elites": 8},
    "MPPI": PLAN | {"temperature": 0.1},
}


@dataclasses.dataclass(frozen=True)
class Agent:
    """A preset, on all of a suite's tasks or on `only` those.

    A `peer` is an agent of SBX, and stops after `seconds`. On the tasks that it is `planned_on`,
    the last evaluation is repeated with each of `PLANNERS`.
    """

    label: str
    preset: str
    settings: dict = dataclasses.field(default_factory=dict)
    published: dict = dataclasses.field(default_factory=dict)
    tuned_on: tuple = ()
    only: tuple = ()
    peer: bool = False
    seconds: float | None = None
    planned_on: tuple = ()


@dataclasses.dataclass(frozen=True)
class Suite:
    """`num_envs` is for Gymnasium. A curve has `points` evaluations of `episodes` each.

    Where all tasks `share_a_scale`, their mean is given too. With `is_timed`, each task's curves
    are also drawn against the clock.
    """

    title: str
    tasks: tuple
    steps: int
    points: int
    episodes: int
    agents: dict
    notes: str
    num_envs: int | None = None
    is_dm_control: bool = False
    share_a_scale: bool = False
    is_timed: bool = False
    train_seed: int = TRAIN_SEED

    def tasks_of(self, agent):
        return self.agents[agent].only or self.tasks


METHOD = """\
`benchmarks/published.py` writes this page, from the curves in `benchmarks/results/published/`.

A seed's score is its mean return over greedy episodes at the end of training, with no choice of a
best checkpoint. "In training" is the mean return of the episodes that ended in the last twentieth
of the steps, exploration included. Intervals and bands are percentile bootstraps of the mean over
the seeds; with so few they are little more than the range. A cross marks a published figure.
Times are for one seed, with compilation and without the evaluations. The cores were shared with
other work, which can double a time.

Each agent has one setting for all tasks: its preset's defaults, unless noted. A star marks the
tasks on which that setting was chosen, on other seeds and evaluation keys than those here."""
PLANNING = """\
The same trained agents, in the same episodes, when they act by planning 3 steps ahead with 3
iterations of 56 samples. They were trained without a planner."""
MINATAR = """\
5,242,880 steps of gymnax's games, and 128 episodes an evaluation.

The published figures are from the benchmark table of
[Ajax](https://github.com/YannBerthelot/Ajax): means of 10 seeds, on the same games and steps, with
that library's settings. Another edition of it has lower figures for PQN and, on all but Breakout,
higher ones for PPO (5.8, 27.1, 41.7 and 149.9). gymnax's games have no
sticky actions, have only the actions that do something, and end after 1,000 steps (Freeway 2,500).
So these scores do not compare with those on the original MinAtar (Young and Tian, 2019).
SpaceInvaders has no randomness at all, and Breakout only in the side on which the ball starts."""
MUJOCO_PPO = """\
Gymnasium's v4 tasks, with 16 environments, and 16 episodes an evaluation.

The published figures are those of `ppo_continuous_action` in
[CleanRL's documentation](https://docs.cleanrl.dev/rl-algorithms/ppo/). They are returns in
training, so compare them with that column. CleanRL steps one environment for 2,048 steps, and we 16
for 128. Its actions are clipped and have one learned deviation, where ours are squashed by tanh and
have a deviation for each observation."""
MUJOCO_REPLAY = """\
Gymnasium's v4 tasks, with one environment, and 10 episodes an evaluation.

The published figures are read at 50,000 steps from the curves released with
[XQC](https://arxiv.org/abs/2509.25174) (Palenicek et al., 2025), whose runs go on to a million.
XQC's are means of 10 seeds, which lie far apart: from 5,483 to 8,930 on HalfCheetah, and from 1,111
to 3,241 on Hopper. The paper's networks are far larger than our presets':
[the differences](../../docs/algorithms/xqc.md) are listed. SBX has its own defaults, among them
critics of 1,024 by 1,024.

Our XQC and SAC here are not at their presets' defaults, but nearer to the papers. Both have raw
observations, and neither holds its noise. XQC has `scale_rewards="deviation"` and 2,000 steps of
warm-up. SAC has raw rewards, one-step returns, a rate of 0.002, `tau=0.005` and batches of 256.

SBX's row was measured under another load, so its time compares only roughly with the others'."""
DM_CONTROL = """\
EnvPool's ports of five tasks, with one environment, and 10 episodes an evaluation. As in the
papers, each action is taken twice and earns both rewards, so an episode has 500 steps, and 50,000
steps are 100,000 of the simulator's. The observation is one vector of the state.

The published figures are means of the curves that the authors released, read at 50,000 steps of
runs that go on for far longer. Their networks are 512 wide. Those beside MR.Q are DR.Q's, whose
changes ours has. At this point MR.Q's own paper has a mean of 790, and TD-MPC2's 796."""
VARIANTS = """\
`rl.presets.mrq` with one change at a time, under the protocol of dm_control above, for half as many
steps. These seeds are the ones on which its defaults were chosen. The planner acts both in
training and in the evaluations."""
FROM_PIXELS = """\
gymnax's game, as under MinAtar above, with 128 episodes an evaluation. MR.Q makes an update for
each step, and DQN one for every eight."""

GAMES = tuple(f"{game}-MinAtar" for game in ("Asterix", "Breakout", "Freeway", "SpaceInvaders"))
BODIES = "HalfCheetah-v4", "Hopper-v4", "Walker2d-v4"
CONTROL = tuple(
    f"{task}-v1"
    for task in ("CheetahRun", "PendulumSwingup", "ReacherEasy", "CartpoleSwingup", "WalkerWalk")
)
MINATAR_STEPS, PPO_STEPS = 5 * 2**20, 1_000_000
XQC = {"hold_noise": 1, "scale_rewards": "deviation", "warmup_steps": 2_000, "normalize": False}
SAC = {"learning_rate": 2e-3, "n_steps": 1, "tau": 0.005, "batch_size": 256, "hold_noise": 1}
SAC |= {"normalize": False, "scale_rewards": False}
SUITES = {
    "minatar": Suite(
        "MinAtar",
        GAMES,
        MINATAR_STEPS,
        points=10,
        episodes=128,
        notes=MINATAR,
        agents={
            "pqn": Agent(
                "PQN",
                "pqn_minatar",
                {"steps": MINATAR_STEPS},
                dict(zip(GAMES, (18.7, 70.7, 65.1, 154.7))),
                tuned_on=GAMES[:2],
            ),
            "ppo": Agent(
                "PPO",
                "ppo_minatar",
                {"steps": MINATAR_STEPS},
                dict(zip(GAMES, (3.4, 28.8, 24.1, 141))),
                tuned_on=GAMES[1:2],
            ),
        },
    ),
    "mujoco-1m": Suite(
        "MuJoCo at a million steps",
        BODIES,
        PPO_STEPS,
        points=10,
        episodes=16,
        notes=MUJOCO_PPO,
        num_envs=16,
        agents={
            "ppo": Agent(
                "PPO",
                "ppo_mujoco",
                {"steps": PPO_STEPS},
                dict(zip(BODIES, (1443, 2383, 2288))),
                tuned_on=BODIES[:2],
            )
        },
    ),
    "mujoco-50k": Suite(
        "MuJoCo at 50,000 steps",
        BODIES,
        50_000,
        points=10,
        episodes=10,
        notes=MUJOCO_REPLAY,
        num_envs=1,
        agents={
            "xqc": Agent("XQC", "xqc", XQC, dict(zip(BODIES, (6754, 2735, 2374))), tuned_on=BODIES),
            "narrow": Agent(
                "XQC, half as wide", "xqc", XQC | {"hidden": (32,) * 3}, only=BODIES[:1]
            ),
            "crossq": Agent("CrossQ", "crossq", published={BODIES[0]: 6345}, only=BODIES[:1]),
            "sac": Agent("SAC", "sac", SAC, published={BODIES[0]: 4212}, only=BODIES[:1]),
            "sbx": Agent("SBX's CrossQ", "CrossQ", only=BODIES[:1], peer=True, seconds=300),
        },
    ),
    "dm-control": Suite(
        "dm_control at 50,000 steps",
        CONTROL,
        50_000,
        points=10,
        episodes=10,
        notes=DM_CONTROL,
        num_envs=1,
        is_dm_control=True,
        share_a_scale=True,
        is_timed=True,
        agents={
            "mrq": Agent(
                "MR.Q",
                "mrq",
                published=dict(zip(CONTROL, (638, 680, 958, 858, 936))),
                tuned_on=CONTROL[:3],
                planned_on=CONTROL[:1],
            ),
            "xqc": Agent("XQC", "xqc", published=dict(zip(CONTROL, (722, 85, 934, 869, 955)))),
        },
    ),
    "mrq-variants": Suite(
        "Variants of MR.Q",
        CONTROL[:1],
        25_000,
        points=5,
        episodes=10,
        notes=VARIANTS,
        num_envs=1,
        is_dm_control=True,
        is_timed=True,
        train_seed=TUNING_SEED,
        agents={
            "default": Agent("The defaults", "mrq"),
            "xqc-critics": Agent("XQC's critics", "mrq", {"num_atoms": 101, "batch_norm": True}),
            "no-contrast": Agent("No contrastive loss", "mrq", {"contrastive_weight": 0}),
            "no-fade": Agent("No fading", "mrq", {"fade": 1}),
            "narrow": Agent("64 wide", "mrq", {"hidden": (64, 64)}),
            "cem": Agent("Planning with CEM", "mrq", {"planner": True}),
        },
    ),
    "breakout-100k": Suite(
        "Breakout at 100,000 steps",
        GAMES[1:2],
        100_000,
        points=10,
        episodes=128,
        notes=FROM_PIXELS,
        is_timed=True,
        agents={"mrq": Agent("MR.Q", "mrq", tuned_on=GAMES[1:2]), "dqn": Agent("DQN", "dqn")},
    ),
}
