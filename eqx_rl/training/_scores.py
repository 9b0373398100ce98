"""The score by which members are ranked, unless the user gives one."""

import equinox as eqx
import jax

from ..runs._run import AbstractRun
from ..support._types import Key, Tree
from ._evaluate import evaluate
from ._match import match


def usual_scores(
    agent: Tree, env: Tree, *, episodes: int, key: Key, env_per_member: bool = False
) -> Tree:
    """Greedy returns or, in a game of two players, the score against random moves.

    The return of self-play adds up the rewards of both sides, and so says nothing of strength.
    """
    if not getattr(env, "takes_turns", None):
        return evaluate(agent, env, episodes=episodes, key=key, env_per_member=env_per_member)
    if env_per_member and any(map(eqx.is_array, jax.tree.leaves(env))):
        raise TypeError(
            "Each member has a game of its own, but a match is played in one. Pass "
            "`score=lambda runs, key: rl.match(runs.agent, opponent, game, games=..., key=key)`."
        )
    return match(agent, None, env, games=episodes, key=key).score


def scores_of_runs(runs: AbstractRun, key: Key, episodes: int) -> Tree:
    """`usual_scores`, with each member in its own environment."""
    return usual_scores(runs.agent, runs.env, episodes=episodes, key=key, env_per_member=True)
