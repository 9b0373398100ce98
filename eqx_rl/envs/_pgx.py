"""The adapter for Pgx, which is imported on first use."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

import equinox as eqx
import jax
import jax.random as jr

from ..backend._random import as_key
from ..core._data import Masked, Step
from ..core._env import AbstractEnv, State, check_suffix
from ..core._spaces import Box, Discrete, Space, zeros
from ..support._extras import import_extra, lenient
from ..support._tree import as_arrays, conform, default_float, describe
from ..support._types import Action, Key, Obs
from ._foreign import channels_last, constructing, suggest, unbounded_box, with_dtypes_of

if TYPE_CHECKING:
    from pgx import Env
else:
    Env = object

_REFUSED = {
    "backgammon": "gives a player several moves in a row",
    "kuhn_poker": "hides cards",
    "leduc_holdem": "hides cards",
}


@final
class PgxEnv(AbstractEnv):
    """A game of [Pgx](https://github.com/sotetsuk/pgx), for one player or for two in turn.

    It needs the extra `pgx`. Observations are `Masked`; with two players they are those of the one
    to move, and a reward is that of the one who moved. The state is Pgx's own. No time limit is
    added, so wrap it in `TimeLimit` if a good player could go on for ever.

    Args:
        name: A board game such as `"connect_four"`, `"2048"`, or a MinAtar game such as
            `"minatar-breakout"`; or an instance of `pgx.Env`. Only adapters of the same instance
            stack.
    """

    _task: str | Env = eqx.field(static=True)

    def __init__(self, name: str | Env):
        pgx = import_extra("pgx", "pgx", "`rl.PgxEnv`")
        if isinstance(name, str) and name not in (known := pgx.available_envs()):
            raise ValueError(f"Pgx has no game {name!r}. {suggest(name, known)}")
        if not isinstance(name, str | pgx.Env):
            raise TypeError(f"`name` must be a name or a `pgx.Env`, got {describe(name)}.")
        self._task = name
        game = self._env
        if game.num_players > 2:
            reason = f"has {game.num_players} players"
        else:
            reason = _REFUSED.get(game.id)
        if reason:
            raise ValueError(
                f"Pgx's {game.id} {reason}. `rl.PgxEnv` takes games of one player, and of two who "
                'see the whole board and move in turn, such as "connect_four".'
            )

    @property
    def takes_turns(self) -> bool:
        return self._env.num_players == 2

    @property
    def _env(self) -> Any:
        if isinstance(self._task, str):
            return _make(self._task)
        return self._task

    @property
    def observation_space(self) -> Space:
        state = _state_shapes(self._env)
        image = unbounded_box(state.observation, channels_last(state.observation.shape))
        return Masked(image, Box(False, True, state.legal_action_mask.shape, bool))

    @property
    def action_space(self) -> Space:
        return Discrete(_state_shapes(self._env).legal_action_mask.size)

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        with lenient():
            state = as_arrays(self._env.init(as_key(key)))
        return state, Masked(state.observation, state.legal_action_mask)

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        action = conform(action, zeros(self.action_space), "action")
        mover = state.current_player
        with lenient():
            state = with_dtypes_of(state, self._env.step(state, action, as_key(key)))
        obs = Masked(state.observation, state.legal_action_mask)
        reward = state.rewards[mover if self.takes_turns else 0].astype(default_float())
        return state, Step(obs, reward, state.terminated, state.truncated)

    def draw(self, states: list[State], path: Path) -> None:
        """Writes an animated SVG with Pgx's visualiser."""
        if self._env.id.startswith("minatar"):
            raise TypeError(
                "Pgx cannot animate MinAtar. `rl.GymnaxEnv` can, for four of its games."
            )
        check_suffix(path, ".svg", "Pgx")
        with lenient():
            import_extra("pgx", "pgx", "Drawing").save_svg_animation(states, path)


@functools.cache
def _make(name: str) -> Env:
    with constructing(name, ()):
        return import_extra("pgx", "pgx", "`rl.PgxEnv`").make(name)


@functools.cache
def _state_shapes(env: Env) -> State:
    with lenient():
        return jax.eval_shape(env.init, jr.key(0))
