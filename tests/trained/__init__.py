"""Checkpoint folders in mid-run, which every later release must resume. Never rewrite one.

Each folder also has `expected.json`. Under `loaded`, that says how the checkpoint's agent behaved
in the code that wrote it.
"""

import contextlib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

import eqx_rl as rl
from eqx_rl.agents._renumbered import Renumbered
from eqx_rl.host._env_statistics import WithEnvStatistics

from .scripts import STOP

FOLDER = Path(__file__).parent
CHECKPOINT = f"step-{STOP:012d}.safetensors"
# The public names of the networks that are not learned, but follow those that are.
TARGETS = ("target_network", "target_critics", "target_actor")


def behaviour(agent, env):
    """What the first member does in three observations, and the weights of its targets."""
    if agent.population_shape:
        agent = rl.member(agent, (0,) * len(agent.population_shape))
    if isinstance(agent, rl.Teams):
        spaces = {
            side: SimpleNamespace(observation_space=x) for side, x in env.observation_space.items()
        }
        sides = {side: behaviour(team, spaces[side]) for side, team in agent.teams.items()}
        return {f"{side}.{name}": x for side in sides for name, x in sides[side].items()}
    agents = (agent.num_agents,) if isinstance(agent, rl.Team | rl.SharedTeam) else ()

    def three_of(box):
        if isinstance(box, rl.Discrete):
            return np.arange(3, dtype=np.int32) + getattr(box, "start", 0)
        shape = 3, *agents, *box.shape
        numbers = np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)
        if box.dtype in (np.int8, bool):
            return (numbers > 0).astype(box.dtype)
        return (2 * numbers + 2).astype(np.int32) if box.dtype == np.int32 else numbers

    space = env.observation_space
    observations = jax.tree.map(
        three_of, space, is_leaf=lambda x: isinstance(x, rl.Box | rl.Discrete)
    )
    found = _behave(agent, observations)
    inner = agent.agent if isinstance(agent, rl.AbstractAgentWrapper) else agent
    found |= {name: getattr(inner, name) for name in TARGETS if hasattr(inner, name)}
    return {name: _numbers(x) for name, x in found.items()}


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, 0))
def _behave(agent, obs):
    key = jr.key(0)
    action, memory, extras = agent.step(obs, agent.start(key=key), key=key)
    found = {"action": action, "extras": extras}
    if isinstance(
        agent, Renumbered | WithEnvStatistics
    ):  # They have come since, and hold no weight.
        agent = agent.agent
    if isinstance(agent, rl.Normalized | rl.DQN) and jax.tree.leaves(memory):
        return found | {"memory": memory}
    if isinstance(agent, rl.Team):
        return found | {"each": eqx.filter_vmap(_values)(agent.agents, obs)}
    return found | {"values": _values(agent, obs)}


def _values(agent, obs):
    if isinstance(agent, rl.Normalized):
        return _values(agent.agent, agent.normalize(obs))
    if isinstance(agent, rl.SharedTeam):  # None was recorded: its values are of one agent's `obs`.
        return []
    if isinstance(agent, rl.ScaledRewards):  # They were recorded in the units that it learns.
        agent = agent.agent
    if isinstance(agent, rl.SAC | rl.TD3):
        return agent.critics(obs, jnp.ones(1))
    if isinstance(agent, rl.MRQ):
        return agent.q_values(obs, jnp.ones(1))
    methods = [getattr(agent, name) for name in ("q_values", "value") if hasattr(agent, name)]
    return [method(obs) for method in methods]


def _numbers(tree):
    return [float(x) for leaf in jax.tree.leaves(tree) for x in np.ravel(leaf)]


@contextlib.contextmanager
def intercepted():
    """A list that gains the run that a script trains, or one like a block of its sweep."""
    built, train, sweep = [], rl.train, rl.sweep

    def note_run(run, *args, **kwargs):
        built.append(run)
        return train(run, *args, **kwargs)

    def note_block(make, settings, *args, **kwargs):
        built.append(eqx.filter_vmap(make)(jr.split(jr.key(0)), jnp.zeros(2)))
        return sweep(make, settings, *args, **kwargs)

    with mock.patch.multiple(rl, train=note_run, sweep=note_block):
        yield built
