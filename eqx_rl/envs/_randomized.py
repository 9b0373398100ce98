"""Domain randomisation."""

from collections.abc import Callable
from pathlib import Path
from typing import final

import equinox as eqx
import jax
import jax.random as jr

from ..backend._random import split
from ..core._data import Step
from ..core._env import AbstractEnv, State, checked_reset, checked_step
from ..core._spaces import zeros
from ..support._functions import as_function
from ..support._tree import describe, first_difference
from ..support._types import Action, Key, Obs, Tree
from ._gymnax import GymnaxEnv
from ._wrapper import AbstractWrapper


@final
class Randomized(AbstractWrapper):
    """Plays each episode, of each of a run's environments, in a new draw `f(env, key)`.

    The state is `(the draw's seed, env's state)`. Steps draw again from that seed, so the state
    stays small, and gradients reach the arrays of `env` and of `f`.

    Args:
        env: An `AbstractEnv`.
        f: Gives an environment with the same spaces, usually `env` with other arrays. If it is a
            module, members can differ in its ranges, and a callback can widen them.

    Example:
        ```python
        def vary(env, key):
            length = jr.uniform(key, minval=0.3, maxval=0.8)
            return eqx.tree_at(lambda env: env.params["length"], env, length)


        varied = rl.Randomized(env, vary)
        state, obs = varied.reset(key=key)
        length = varied.drawn(state).params["length"]
        ```
    """

    f: Tree

    def __init__(self, env: AbstractEnv, f: Callable[[Tree, Key], AbstractEnv]):
        self._wrap(env, takes_sides=True)
        self.f = as_function(f, "f(env, key)")
        eqx.filter_eval_shape(_check_draw, f, env, jr.key(0))

    def drawn(self, state: State) -> AbstractEnv:
        """The environment of the episode that `state` is in."""
        return self.f(self.env, jr.wrap_key_data(state[0], impl="threefry2x32"))

    def inner_state(self, state: State) -> State:
        return state[1]

    def draw(self, states: list[State], path: Path) -> None:
        self.drawn(states[0]).draw(list(map(self.inner_state, states)), path)

    def active_agents(self, state: State) -> Tree:
        return self.drawn(state).active_agents(state[1])

    def world_state(self, state: State) -> Tree:
        return self.drawn(state).world_state(state[1])

    @property
    def _agents_can_leave(self) -> bool:
        return self.env._agents_can_leave

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        draw_key, reset_key = split(key)
        seed = jr.key_data(draw_key)[:2]  # Plain integers, which a space can hold.
        state, obs = checked_reset(self.drawn((seed, None)), reset_key)
        return (seed, state), obs

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        inner, step = checked_step(self.drawn(state), state[1], action, key)
        return (state[0], inner), step


def _check_draw(f: Tree, env: AbstractEnv, key: Key) -> None:
    try:
        drawn = f(env, key)
    except KeyError as error:
        error.add_note(
            "brax's and Playground's `params` hold only what their constructor was given."
        )
        raise
    if not isinstance(drawn, AbstractEnv):
        raise TypeError(
            f"`f(env, key)` must return an environment, got {describe(drawn)}. Put what it draws "
            "into `env` with `eqx.tree_at`."
        )
    for name in ("observation_space", "action_space"):
        if difference := first_difference(*(zeros(getattr(x, name)) for x in (env, drawn))):
            raise ValueError(
                "`f(env, key)` must keep the spaces, but changed `{}{}` from {} to {}.".format(
                    name, *difference
                )
            )
    # `eqx.tree_at` skips the constructor, which refuses a parameter that is never read.
    old = set(map(id, jax.tree.leaves(env)))
    for inner in jax.tree.leaves(drawn, is_leaf=lambda x: isinstance(x, GymnaxEnv)):
        if isinstance(inner, GymnaxEnv):
            changed = [name for name, x in inner.params.items() if id(x) not in old]
            inner._check_effects(changed if len(changed) < len(inner.params) else ())
