"""Keeping the statistics of Gymnasium's normalising wrappers with the agent that relies on them."""

from typing import final

import jax.numpy as jnp
from jaxtyping import Array

from ..agents._base import AbstractAgent
from ..agents._wrapper import AbstractAgentWrapper, wrapper_in
from ..support._types import Tree


@final
class WithEnvStatistics(AbstractAgentWrapper):
    """An agent with the moments by which its environment's wrappers normalise what it sees.

    Its inputs mean nothing without them, so they go wherever it goes: into an evaluation, a
    checkpoint or a file. The wrappers do the normalising, and `train` keeps this copy up to date.

    Attributes:
        env_statistics: By the name of the wrapper's attribute, a `mean`, a `var` and a `count`,
            which is 0 before the first step.
    """

    env_statistics: dict[str, dict[str, Array]]


def with_env_statistics(agent: AbstractAgent, shapes: dict[str, tuple[int, ...]]) -> AbstractAgent:
    """`agent` with room for statistics of these shapes, unless it has that or needs none."""
    if not shapes or wrapper_in(agent, WithEnvStatistics) is not None:
        return agent
    members = agent.population_shape
    statistics = {}
    for name, shape in shapes.items():
        mean = jnp.zeros(members + shape)
        count = jnp.zeros(members)
        statistics[name] = {"mean": mean, "var": jnp.ones_like(mean), "count": count}
    return WithEnvStatistics(agent, statistics)


def env_statistics_of(policy: Tree) -> dict[str, Tree]:
    """Those of an agent or of an exported policy. Wrappers forward the attribute."""
    return getattr(policy, "env_statistics", {})
