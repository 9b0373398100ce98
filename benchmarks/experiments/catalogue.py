"""Every experiment. Its settings are the preset's defaults, apart from those given here."""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr

import eqx_rl as rl
from eqx_rl import presets

from . import games, goals, offline, protocols


@dataclasses.dataclass
class Experiment:
    """`run()` gives the rows of its results."""

    agent: str
    task: str
    run: Callable


def experiment(agent, protocol, *arguments, task, **settings):
    return Experiment(agent, task, functools.partial(protocol, task, *arguments, **settings))


def final(agent, preset, task, steps, seeds, **settings):
    return experiment(agent, protocols.final, preset, steps, seeds, task=task, **settings)


def muzero(task, steps, seeds=4, episodes=64, agent="MuZero", **settings):
    return final(agent, presets.muzero, task, steps, seeds, episodes=episodes, **settings)


def deep_sea(agent, preset, **settings):
    return experiment(agent, protocols.deep_sea, preset, task="DeepSea-bsuite", **settings)


def with_and_without_curiosity(name, task, steps):
    preset = getattr(presets, name.lower())
    variants = {"plain": preset, "with curiosity": functools.partial(preset, curiosity=True)}
    return experiment(name, protocols.side_by_side, steps, variants, task=task)


def cooperating(task, steps, *names, **settings):
    variants = {name: COOPERATING[name] for name in names}
    return experiment("Teams", protocols.side_by_side, steps, variants, task=task, **settings)


def to_solve(agent, preset, steps):
    return experiment(agent, protocols.steps_to_solve, preset, steps, task="Pendulum-v1")


def control(planner):
    return experiment(
        f"MPC with {planner.__name__}", protocols.control, planner, task="Pendulum-v1"
    )


def standing_still(task):
    return experiment("Doing nothing", protocols.standing_still, task=task)


def remembering(name, task, steps, seeds=8):
    preset = getattr(presets, name.lower())
    protocol = protocols.with_and_without_memory
    return experiment(f"Recurrent {name}", protocol, preset, steps, seeds, task=task)


def longest_chain(name, steps, lengths):
    preset, protocol = getattr(presets, name.lower()), protocols.longest_chain
    return experiment(f"Recurrent {name}", protocol, preset, steps, lengths, task="MemoryChain")


def with_cell(name, cell):
    agent = f"PPO with {name}"
    return final(agent, presets.ppo, POSITIONS, [100_000, 200_000], 8, recurrent=cell)


def stall(agent, task, **settings):
    return final(agent, presets.ppo, task, 500_000, 4, **settings)


def independent_ppo(env, key):
    """A network for each agent, with MAPPO's other settings."""

    def agent(key):
        return presets.ppo(env, **LIKE_MAPPO, key=key).agent.agent

    team_key, run_key = jr.split(key)
    team = rl.Team(eqx.filter_vmap(agent)(jr.split(team_key, 4)))
    return rl.OnPolicyRun(team, env, num_envs=32, horizon=32, key=run_key)


def tally(agent, preset, **settings):
    return final(agent, preset, "Tally", [50_000, 200_000], 4, shift=1, **settings)


def falling(rate, updates):
    """A learning rate that reaches 0 after so many updates."""
    return lambda count: rate * jnp.maximum(1 - count / updates, 0)


POSITIONS, CHAIN = "CartPole-v1 without velocities", "MemoryChain of length 10"
ANGLE, LONG_CHAIN = "Pendulum-v1 without velocities", "MemoryChain of length 200"
SHORT_DOOR = "navix Navix-DoorKey-6x6-v0, episodes of 50"
LENGTHS = 30, 50, 100, 200, 400
POND = "The pond of `swimmers.py`"
SPREAD, LIKE_MAPPO = "MPE_simple_spread_v3", {"learning_rate": 1e-3, "num_minibatches": 4}
COOPERATING = {
    "QMIX": presets.qmix,
    "VDN": functools.partial(presets.qmix, mixer=rl.SumMixer()),
    "independent DQN, shared": presets.dqn,
    "independent DQN, shared, with QMIX's settings": functools.partial(
        presets.dqn, gamma=0.95, n_steps=1, layer_norm=True, prioritized=False, agent_index=True
    ),
}
MOUNTAIN_CAR = {
    "hidden": (64, 64),
    "num_heads": 4,
    "prior_scale": 10,
    "mask_probability": 1,
    "learning_rate": lambda updates: 3e-3 * (1 - 0.9 * updates / 25_000),
    "n_steps": 3,
    "target_period": 100,
    "scale_rewards": False,
    "capacity": 200_000,
    "batch_size": 64,
    "warmup_steps": 1_000,
}
MINATAR = {
    "hidden": (128,),
    "n_steps": 3,
    "target_period": 100,
    "num_envs": 32,
    "warmup_steps": 5e3,
}
PPO_BREAKOUT = {
    "learning_rate": falling(5e-3, 900),
    "normalize": False,
    "num_envs": 64,
    "horizon": 128,
    "shift": 2,
}
PPO_ANT = {
    "episodes": 16,
    "learning_rate": falling(1e-3, 750),
    "std": 0.4,
    "gamma": 0.97,
    "entropy_weight": 0.0,
    "num_envs": 64,
}
MUZERO_REACHER = {
    "num_bins": 11,
    "max_reward": 3,
    "max_value": 50,
    "gamma": 0.98,
    "learning_rate": 1e-3,
    "capacity": 50_000,
}
MUZERO_POLE = {
    "num_bins": 15,
    "num_samples": 6,
    "num_simulations": 12,
    "n_steps": 10,
    "max_reward": 2,
    "max_value": 110,
    "entropy_weight": 0.05,
    "learning_rate": falling(1.5e-3, 5_000),
    "num_envs": 32,
}
EXPERIMENTS = {
    "dqn-cartpole": final("DQN", presets.dqn, "CartPole-v1", 100_000, 16),
    "dqn-acrobot": final("DQN", presets.dqn, "Acrobot-v1", 100_000, 16),
    "dqn-breakout": final(
        "DQN, own settings", presets.dqn, "Breakout-MinAtar", 1_000_000, 4, **MINATAR
    ),
    "dqn-deepsea": deep_sea("DQN", presets.dqn),
    "dqn-swimmers": experiment("Five DQNs", protocols.swimmers, task=POND),
    "shared-swimmers": experiment(
        "One DQN for 100", protocols.swimmers, 10_000, 100, shared=True, task=POND
    ),
    "rainbow-cartpole": final("Rainbow", presets.rainbow, "CartPole-v1", 100_000, 8),
    "quantile-cartpole": final("Quantile DQN", presets.quantile_dqn, "CartPole-v1", 100_000, 8),
    "bootstrapped-deepsea": deep_sea("Bootstrapped DQN", presets.bootstrapped_dqn),
    "ppo-deepsea-14": deep_sea("PPO", presets.ppo, size=14, episodes=20_000),
    "dqn-deepsea-14": deep_sea("DQN", presets.dqn, size=14),
    "curious-ppo-deepsea": deep_sea(
        "PPO with curiosity", presets.ppo, size=14, episodes=20_000, curiosity=True
    ),
    "curious-dqn-deepsea": deep_sea("DQN with curiosity", presets.dqn, size=14, curiosity=True),
    "curious-ppo-navix": with_and_without_curiosity("PPO", "Navix-DoorKey-6x6-v0", 400_000),
    "curious-ppo-short": with_and_without_curiosity("PPO", SHORT_DOOR, 500_000),
    "curious-dqn-short": final(
        "DQN with curiosity", presets.dqn, SHORT_DOOR, [300_000, 450_000], 4, curiosity=True
    ),
    "bootstrapped-mountaincar": final(
        "Bootstrapped DQN, own settings",
        presets.bootstrapped_dqn,
        "MountainCar-v0",
        200_000,
        8,
        **MOUNTAIN_CAR,
    ),
    "sac-pendulum": final("SAC", presets.sac, "Pendulum-v1", 10_000, 8),
    "td3-pendulum": final("TD3", presets.td3, "Pendulum-v1", 20_000, 8),
    "sac-to-solve": to_solve("SAC", presets.sac, 10_000),
    "redq-to-solve": to_solve("REDQ", presets.redq, 5_000),
    "droq-to-solve": to_solve("DroQ", presets.droq, 5_000),
    "sac-inverted-pendulum": experiment(
        "SAC", protocols.on_gymnasium, presets.sac, 30_000, task="InvertedPendulum-v5"
    ),
    "cem-pendulum": control(rl.CEM),
    "icem-pendulum": control(rl.iCEM),
    "mppi-pendulum": control(rl.MPPI),
    "pets-pendulum": final("PETS", presets.pets, "Pendulum-v1", 3_000, 5, episodes=32),
    "ppo-cartpole": final("PPO", presets.ppo, "CartPole-v1", 150_000, 16),
    "ppo-bfloat16": final(
        "PPO in bfloat16", presets.ppo, "CartPole-v1", 150_000, 8, compute_dtype="bfloat16"
    ),
    "ppo-gymnasium": experiment(
        "PPO", protocols.on_gymnasium, presets.ppo, 100_000, 8, 8, 64, task="CartPole-v1"
    ),
    "pqn-gymnasium": experiment(
        "PQN", protocols.on_gymnasium, presets.pqn, 400_000, 8, 8, 64, task="CartPole-v1"
    ),
    "pqn-cartpole": final("PQN", presets.pqn, "CartPole-v1", 400_000, 16),
    "ppo-breakout": final(
        "PPO, own settings",
        presets.ppo,
        "flat Breakout-MinAtar",
        [2_000_000, 4_000_000, 7_000_000],
        4,
        **PPO_BREAKOUT,
    ),
    "ppo-conv": stall("PPO", "Breakout-MinAtar"),
    "ppo-conv-flat": stall("PPO", "flat Breakout-MinAtar"),
    "ppo-playground": final("PPO", presets.ppo, "CartpoleBalance", 800_000, 4, episodes=32),
    "ppo-jumanji": experiment(
        "PPO", protocols.masked, presets.ppo, 1_000_000, 4, task="Game2048-v1"
    ),
    "ppo-navix": final("PPO", presets.ppo, "Navix-DoorKey-5x5-v0", [100_000, 300_000], 4),
    "ppo-hybrid": experiment(
        "PPO, own settings", protocols.hybrid, task="The launcher of `hybrid_actions.py`"
    ),
    "recurrent-ppo-cartpole": remembering("PPO", POSITIONS, [100_000, 200_000]),
    "recurrent-ppo-pendulum": remembering("PPO", ANGLE, [200_000, 500_000]),
    "recurrent-sac-pendulum": remembering("SAC", ANGLE, [15_000, 25_000], seeds=4),
    "recurrent-td3-pendulum": remembering("TD3", ANGLE, 15_000, seeds=4),
    "recurrent-xqc-pendulum": remembering("XQC", ANGLE, 10_000, seeds=4),
    "lstm-cartpole": with_cell("an LSTM", eqx.nn.LSTMCell),
    "mingru-cartpole": with_cell("a minGRU", rl.MinGRUCell),
    "recurrent-pqn-cartpole": remembering("PQN", POSITIONS, 200_000),
    "recurrent-dqn-cartpole": remembering("DQN", POSITIONS, 150_000),
    "recurrent-ppo-chain": remembering("PPO", CHAIN, 30_000),
    "recurrent-pqn-chain": remembering("PQN", CHAIN, 50_000),
    "recurrent-dqn-chain": remembering("DQN", CHAIN, 20_000),
    "recurrent-ppo-longest": longest_chain("PPO", 400_000, LENGTHS),
    "attention-ppo-chain": final(
        "PPO with attention",
        presets.ppo,
        LONG_CHAIN,
        [400_000, 800_000],
        4,
        recurrent=rl.AttentionCell,
    ),
    "recurrent-pqn-longest": longest_chain("PQN", 400_000, LENGTHS),
    "recurrent-dqn-longest": longest_chain("DQN", 50_000, LENGTHS),
    "ppo-spread": final("Shared PPO", presets.ppo, SPREAD, 1_000_000, 4, episodes=512, shift=1),
    "mappo-spread": final("MAPPO", presets.mappo, SPREAD, 1_000_000, 4, episodes=512, shift=1),
    "mappo-tally": tally("MAPPO", presets.mappo),
    "ppo-tally": tally("Shared PPO, MAPPO's settings", presets.ppo, **LIKE_MAPPO),
    "independent-tally": tally("Four PPOs, MAPPO's settings", independent_ppo),
    "mappo-pettingzoo": experiment(
        "MAPPO", protocols.on_pettingzoo, presets.mappo, 250_000, task="mpe2 simple_spread_v4"
    ),
    "qmix-two-step": cooperating("The two-step game", 30_000, "QMIX", "VDN", epsilon=1.0),
    "qmix-spread": cooperating(SPREAD, 200_000, *COOPERATING, episodes=512),
    "qmix-smax": cooperating("JaxMARL SMAX 2s3z", 150_000, "QMIX", "independent DQN, shared"),
    "alphazero-tic-tac-toe": experiment(
        "AlphaZero", games.tic_tac_toe, 1_500_000, task="tic_tac_toe"
    ),
    "alphazero-connect-four": experiment(
        "AlphaZero", games.connect_four, 750_000, task="connect_four"
    ),
    "hindsight-bits": experiment(
        "DQN", goals.with_and_without, presets.dqn, 160_000, task="Flipping 15 bits"
    ),
    "hindsight-reaching": experiment(
        "SAC", goals.with_and_without, presets.sac, 15_000, task="Reaching"
    ),
    "offline-pendulum": experiment("Offline", offline.half_random, task="Pendulum-v1"),
    "offline-hopper": experiment("Offline", offline.half_trained, task="Hopper-v4"),
    "offline-hopper-far": experiment(
        "Offline, own settings",
        offline.half_trained,
        task="Hopper-v4",
        presets={"IQL": offline.far_sighted_iql},
    ),
    "shac-pendulum": final("SHAC", presets.shac, "Pendulum-v1", 300_000, 8),
    "ppo-pole": final("PPO", presets.ppo, "inverted_pendulum", 400_000, 8, episodes=16, shift=3),
    "ppo-reacher": final("PPO", presets.ppo, "reacher", [100_000, 500_000], 4),
    "apg-reacher": final("APG", presets.apg, "reacher", [20_000, 60_000], 4),
    "ppo-ant": final("PPO, own settings", presets.ppo, "ant", 1_500_000, 4, **PPO_ANT),
    "still-reacher": standing_still("reacher"),
    "still-ant": standing_still("ant"),
    "muzero-cartpole": muzero(
        "CartPole-v1", [10_000, 20_000, 100_000], also=protocols.without_search
    ),
    "muzero-pole": muzero(
        "inverted_pendulum", 150_000, episodes=8, agent="MuZero, own settings", **MUZERO_POLE
    ),
    "muzero-reacher": muzero("reacher", 120_000, agent="MuZero, own settings", **MUZERO_REACHER),
    "muzero-ant": muzero("ant", 10_000, seeds=2, episodes=2),
    "muzero-catch": muzero("Catch-bsuite", 30_000),
    "muzero-pendulum": muzero(
        "Pendulum-v1", [10_000, 20_000, 50_000], also=protocols.without_search
    ),
}

# Roughly from the longest down. They start first, so that none is left to run alone at the end.
LONG = (
    "pets-pendulum",
    "ppo-ant",
    "muzero-pole",
    "ppo-breakout",
    "redq-to-solve",
    "muzero-reacher",
    "muzero-pendulum",
    "muzero-ant",
    "sac-inverted-pendulum",
    "ppo-pole",
    "muzero-cartpole",
    "dqn-breakout",
    "bootstrapped-deepsea",
    "apg-reacher",
    "ppo-reacher",
    "droq-to-solve",
)
