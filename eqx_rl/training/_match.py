"""Playing two policies against each other."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ..core._divergence import has_diverged
from ..core._env import AbstractEnv, check_takes_turns
from ..core._policy import Policy, as_policy
from ..envs._against import Against
from ..support._arguments import as_count
from ..support._types import Count, Flag, Key, Tree
from ._evaluate import MatchResult, evaluate


def match(
    policy: Policy,
    opponent: Policy | None,
    env: AbstractEnv,
    *,
    games: Count,
    key: Key,
    opening: Count = 0,
    max_steps: Count = 100_000,
) -> MatchResult:
    """Plays a two-player game from both sides, without exploration.

    A game is won if the rewards of `policy` add up to more than the opponent's. A function for
    `train`'s `evaluate` may return the result: the history then has its `score` as the evaluation,
    and the three shares in `evaluation_info`.

    Args:
        policy: A policy or a callable, or a population of agents.
        opponent: Likewise, or `None` for random moves. A population plays member against member.
        env: A game in which two players take turns.
        games: How many are played from each side. Both sides get the same openings.
        key: Split into one key for each game.
        opening: How many random moves begin a game. Without any, two deterministic players repeat
            one game.
        max_steps: As for `evaluate`, in moves of `policy`.

    Returns:
        An object with the shares of `wins`, `draws` and `losses` of `policy`, each
        `[*members, 2]` for moving first and second, and their `score`, `[*members]`. They are NaN
        where either player has diverged.

    Example:
        ```python
        def leftmost(obs, key):
            return jnp.argmax(obs.legal)


        result = rl.match(leftmost, None, rl.PgxEnv("connect_four"), games=8, key=key)
        ```
    """
    check_takes_turns(env, "`match`")
    policy = as_policy(policy, "match")
    if opponent is not None:
        opponent = as_policy(opponent, "match")
    members = () if opponent is None else opponent.population_shape
    if members not in ((), policy.population_shape):
        raise ValueError(
            f"`opponent` is a population of shape {members}, and `policy` has "
            f"{policy.population_shape}. Give them one shape, or make `opponent` the single one."
        )

    def returns(first: bool) -> Array:
        def against(opponent: Tree) -> tuple[Against, Flag]:
            game = Against(env, opponent, first=first, opening=opening)
            return game, has_diverged(game.opponent)

        for _ in members:
            against = eqx.filter_vmap(against)
        how = {"max_steps": max_steps, "env_per_member": bool(members), "key": key}
        game, diverged = against(opponent)
        found = evaluate(policy, game, episodes=as_count(games, "games"), **how)
        return jnp.where(jnp.broadcast_to(diverged, found.shape[:-1])[..., None], jnp.nan, found)

    signs = jnp.sign(jnp.stack([returns(True), returns(False)], -2))
    shares = (jnp.where(jnp.isnan(signs), jnp.nan, signs == x).mean(-1) for x in (1, 0, -1))
    return MatchResult(*shares)
