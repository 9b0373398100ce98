"""Choosing the source for an environment, and checking that an agent fits it."""

from typing import TypeAlias, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr

from ..agents._base import AbstractAgent
from ..agents._env_statistics import with_env_statistics
from ..agents._renumbered import renumbered
from ..agents._scaled_rewards import for_num_envs
from ..backend._random import split
from ..buffers._base import AbstractBuffer
from ..core._central import critic_space
from ..core._env import (
    AbstractEnv,
    HasSpaces,
    Spaces,
    check_is_env,
    check_takes_turns,
    checked_reset,
    refuse_turns,
)
from ..core._held_noise import HeldNoise
from ..core._policy import AbstractPolicy, check_single
from ..core._population import member, refuse_list
from ..core._spaces import Masked, Space, is_leaf_space, zeros
from ..core._world import agent_axes, by_side
from ..host._gymnasium import GymnasiumEnv, adapt
from ..host._spaces import recorded_spaces
from ..support._arguments import as_key
from ..support._structure import describe, is_shaped
from ..support._tracing import known_members
from ..support._tree import copy, replace
from ..support._types import Key, Obs, Tree
from ..teams._teams import Teams, by_team, teams_of
from ._host_engine import HostSource
from ._jax_source import JaxSource
from ._run import AbstractSource

Env: TypeAlias = AbstractEnv | GymnasiumEnv | HasSpaces
"""One of our environments, or one of Gymnasium's own objects."""


def as_env(env: object) -> AbstractEnv | GymnasiumEnv:
    adapted = adapt(env)
    if not isinstance(adapted, GymnasiumEnv):
        check_is_env(adapted)
    return adapted


def as_env_or_spaces(env: object) -> AbstractEnv | GymnasiumEnv | Spaces:
    """An environment, or else the spaces of an object that has those, such as a dataset."""
    env = adapt(env)
    if isinstance(env, AbstractEnv | GymnasiumEnv) or not isinstance(env, HasSpaces):
        return as_env(env)
    return recorded_spaces(env)


def as_env_of_data(env: object, data: object) -> AbstractEnv | GymnasiumEnv | Spaces:
    """`as_env_or_spaces`, without a mask that was found but that recorded steps do not have."""
    env = as_env_or_spaces(env)
    if not isinstance(env, GymnasiumEnv) or not isinstance(data, AbstractBuffer):
        return env
    lacks_masks = not isinstance(getattr(data._ring.items, "obs", None), Masked)
    return env._without_masks if env._has_found_masks and lacks_masks else env


def learners_in(agent: object, run: str) -> list[object]:
    """The agent that does the learning, or each side's. It decides the kind of run that fits."""
    if isinstance(agent, dict):
        raise TypeError(f"`{run}` takes one agent. Put a dict of teams in `rl.Teams`.")
    refuse_list(agent, run)
    if not isinstance(agent, AbstractAgent):
        return [agent]
    check_single(agent, run)
    return [team._innermost for team in teams_of(agent)]


def world_axes(env: HasSpaces) -> Tree:
    """`(agents,)` for a shared world, a dict of those if it has sides, and otherwise `()`."""
    if not isinstance(env, AbstractEnv):
        return ()
    obs = eqx.filter_eval_shape(checked_reset, env, jr.key(0))[1]
    if not _has_unlike_agents(env, obs):
        return by_side(agent_axes, env, obs)
    raise ValueError(
        "The agents of a shared world need equal spaces, and their observations are stacked. This "
        f"one gave {describe(obs)}. For unlike agents, give it `has_sides`, and use `rl.Teams`."
    )


def _has_unlike_agents(env: AbstractEnv, obs: Obs) -> bool:
    """Whether `obs` is a list or dict of arrays that differ in shape, where its space has one."""
    shapes = {x.shape for x in jax.tree.leaves(obs) if is_shaped(x)}
    return is_leaf_space(env.observation_space) and len(shapes) > 1


def fitted(agent: Tree, env: object) -> Tree:
    """`agent` with what Gymnasium's spaces and wrappers need of it. Most need nothing."""
    if not isinstance(agent, AbstractAgent) or not isinstance(env, GymnasiumEnv | Spaces):
        return agent
    if agent._team_shape:  # `check_agent` refuses it.
        return agent
    agent = renumbered(agent, env)
    if isinstance(env, GymnasiumEnv):
        agent = with_env_statistics(agent, env._statistics_shapes)
    return agent


def check_agent(agent: AbstractAgent, env: AbstractEnv | GymnasiumEnv) -> None:
    name = type(agent._innermost).__name__
    (check_takes_turns if agent._searches else refuse_turns)(env, name)
    world, own = world_axes(env), by_team(lambda team: team._team_shape, agent)
    if agent._searches and world:
        raise TypeError(
            f"{name} is for two players in turn, not agents that act at once: use MAPPO."
        )
    if own != world:
        remedy = "one agent, not a team"
        if isinstance(world, dict):
            remedy = "`rl.Teams`, with a team of that size for each side"
        elif world:
            remedy = f"an `rl.SharedTeam` or an `rl.Team` of {world[0]} agents"
        raise ValueError(
            f"The agent axes must agree, but `agent` has {own} and the environment's "
            f"observations {world}. This environment takes {remedy}."
        )
    agent.check_spaces(env.observation_space, env.action_space)
    if agent._has_central_critic:
        by_team(_check_central_critic, agent, critic_space(cast(AbstractEnv, env)))


def _check_central_critic(team: AbstractAgent, space: Space) -> None:
    learner: Tree = member(team._innermost, 0) if team._learners_shape else team._innermost
    try:
        eqx.filter_eval_shape(lambda: team._has_central_critic and learner.value(zeros(space)))
    except (TypeError, ValueError) as error:
        error.add_note("Build a central critic on `rl.critic_space(env)`.")
        raise


def for_environments(agent: AbstractAgent, num_envs: int) -> AbstractAgent:
    """`agent` as it learns from so many environments, in each of which it may play for several."""
    fit = by_team(lambda team: for_num_envs(team, num_envs * team._streams), agent)
    return replace(agent, teams=fit) if isinstance(agent, Teams) else fit


def exploring(policy: AbstractPolicy, agent: AbstractAgent) -> AbstractPolicy:
    """`policy` with its noise held as `agent` asks. Sides share a key, so the shortest applies."""
    learners = [team._innermost for team in teams_of(agent)]
    # An agent of the user's need not have these attributes.
    steps = min(getattr(learner, "hold_noise", 1) for learner in learners)
    if steps == 1:
        return policy
    for learner in learners:
        if (is_needed := getattr(learner, "_needs_held_noise", None)) is not None:
            steps = jnp.where(is_needed.all(), steps, 1)
    return HeldNoise(policy, steps)


def start_source(
    agent: AbstractAgent, env: AbstractEnv | GymnasiumEnv, num_envs: int, key: Key
) -> tuple[AbstractSource, Key]:
    """The source of a new run, and that run's key."""
    if isinstance(env, GymnasiumEnv):
        env._check_members(known_members())
        return HostSource(num_envs), copy(as_key(key))
    key, begin_key = split(key)
    return JaxSource(exploring(agent, agent), env, num_envs, begin_key), key


def check_num_envs(
    env: AbstractEnv | GymnasiumEnv, num_envs: int, name: str = "`num_envs`"
) -> None:
    if isinstance(env, GymnasiumEnv) and num_envs != env.num_envs:
        raise ValueError(
            f"{name} is {num_envs}, but the Gymnasium environment brings {env.num_envs}. Pass "
            f"`num_envs=env.num_envs`, or use `rl.GymnasiumEnv(name, num_envs={num_envs})`."
        )
