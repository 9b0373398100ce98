"""Exported policies, which every later release must run. Never rewrite one.

`actions.json` has what each did with `OBSERVATIONS` when it was written.
"""

from pathlib import Path

import jax.random as jr
import numpy as np

import eqx_rl as rl

from ..trained.scripts import Dial, Doors, pendulum

FOLDER = Path(__file__).parent
NUMBERS = np.sin(np.arange(18, dtype=np.float32)).reshape(6, 3)
OBSERVATIONS = {
    "continuous": NUMBERS,
    "recurrent": NUMBERS,
    "masked": {"obs": 3 * NUMBERS[:, :2], "legal": NUMBERS < 0.5},
    "shifted": np.arange(3, dtype=np.int32),
}


def build(name):
    """The agent and its environment."""
    sizes = {"hidden": (4,), "key": jr.key(1)}
    if name == "continuous":
        return rl.presets.ppo(pendulum(), **sizes).agent, pendulum()
    if name == "recurrent":
        cell = rl.MinGRUCell(3, 3, key=jr.key(0))
        return rl.presets.ppo(pendulum(), recurrent=cell, **sizes).agent, pendulum()
    env = rl.GymnasiumEnv(Doors, action_mask=True) if name == "masked" else rl.GymnasiumEnv(Dial)
    return rl.presets.ppo(env, **sizes).agent, env


def actions(path):
    """Those of a second step, so that a memory counts."""
    policy, obs = rl.load_policy(path), OBSERVATIONS[path.stem]
    memory = policy.step(obs, None)[1]
    return np.asarray(policy.step(obs, memory)[0]).tolist()
