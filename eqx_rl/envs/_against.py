"""A two-player game as a task for one."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array

from ..backend._random import fused, split
from ..core._calls import check_single
from ..core._data import Step
from ..core._env import AbstractEnv, Position, State, check_takes_turns, checked_step
from ..core._info import checked_info
from ..core._policy import (
    AbstractPolicy,
    Decision,
    Memory,
    Policy,
    as_policy,
    decide,
    random_action,
)
from ..core._rollout import Carry, begin, take_step
from ..core._world import checked_action
from ..support._arguments import as_count
from ..support._tree import conform, copy, default_float, replace, select
from ..support._types import Action, Count, Flag, Key, Obs, Tree
from ._wrapper import AbstractWrapper


@final
class Against(AbstractWrapper):
    """A two-player game against a fixed `opponent`, as an environment for any one-player agent.

    A step is a move and the opponent's answer, and its reward is the first's minus the second's.
    If the opponent begins, that move's reward, and its end of the game, come with the first step.

    Args:
        env: A game in which two players take turns.
        opponent: A policy or a callable, which does not explore. By default it moves at random.
        first: Whether the agent has the first move. By default a coin decides, in each game.
        opening: How many random moves are made before that, so that games between deterministic
            players differ. One that would end the game is left out.

    Example:
        ```python
        run = rl.presets.ppo(rl.Against(rl.PgxEnv("connect_four")), key=key)
        ```
    """

    opponent: AbstractPolicy
    first: Array | None
    opening: int = eqx.field(static=True)

    def __init__(
        self,
        env: AbstractEnv,
        opponent: Policy | None = None,
        *,
        first: Flag | bool | None = None,
        opening: Count = 0,
    ):
        self._wrap(env)
        check_takes_turns(env, "`Against`")
        self.opponent = copy(as_policy(_Random(env) if opponent is None else opponent, "Against"))
        check_single(self.opponent, "Against")
        if first is None:
            self.first = None
        else:
            self.first = conform(first, jnp.array(False), "first")
        self.opening = as_count(opening, "opening", minimum=0)

    @property
    def takes_turns(self) -> bool:
        return False

    @property
    def costly_reset(self) -> bool:
        return True

    def inner_state(self, state: State) -> State:
        return state[0].state

    def _position(self, state: State, obs: Obs) -> Position:
        return Position(self.env, self.inner_state(state), obs, takes_turns=True)

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        def open_with(carry: Carry, key: Key) -> tuple[Carry, Tree]:
            return take_step(_Random(self.env), self.env, carry, key, explore=False, restart=False)

        begin_key, opening_key, side_key, move_key = split(key, 4)
        carry = begin(self.opponent, self.env, begin_key)
        if self.opening:
            carry = jax.lax.scan(open_with, carry, split(opening_key, self.opening))[0]
        if self.first is None:
            is_first = jr.bernoulli(fused(side_key))
        else:
            is_first = self.first
        answered, lead = self._answer(carry, move_key)
        lead = select(is_first, _nothing(lead), lead)
        carry = select(is_first | _ends(lead), carry, answered)
        return (carry, lead), carry.obs

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        carry, lead = state
        own_key, answer_key = split(key)
        moved, own = self._play(carry, action, own_key)
        answered, theirs = self._answer(moved, answer_key)
        step = select(_ends(own), own, replace(theirs, reward=own.reward + theirs.reward))
        # Past a time limit the answer does not count, but values bootstrap from the agent's view.
        carry, obs = select(own.terminated, (moved, own.obs), (answered, theirs.obs))
        step = replace(step, obs=obs, reward=step.reward + lead.reward)
        return (carry, _nothing(lead)), select(_ends(lead), lead, step)

    def _answer(self, carry: Carry, key: Key) -> tuple[Carry, Step]:
        """The opponent's move, with the reward that it is for the agent."""
        choice_key, move_key = split(key)
        seen = _Game(self.env), carry.state, carry.obs, carry.memory
        action, memory, _ = decide(self.opponent, *seen, key=choice_key, explore=False)
        answered, step = self._play(replace(carry, memory=memory), action, move_key)
        return answered, replace(step, reward=-step.reward)

    def _play(self, carry: Carry, action: Action, key: Key) -> tuple[Carry, Step]:
        action = checked_action(self.env, carry.obs, action)
        state, step = checked_step(self.env, carry.state, action, key)
        moved = conform(Carry(state, step.obs, carry.memory), carry, "next")
        flags = (jnp.asarray(x, bool) for x in (step.terminated, step.truncated))
        reward = jnp.asarray(step.reward, default_float())
        return moved, Step(moved.obs, reward, *flags, info=checked_info(step, ()))


def _ends(step: Step) -> Flag:
    return step.terminated | step.truncated


def _nothing(step: Step) -> Step:
    return jax.tree.map(jnp.zeros_like, step)


@final
class _Game(AbstractWrapper):
    """`env`, known to be played in turns even if it does not say so."""

    def __init__(self, env: AbstractEnv):
        self.env = env

    @property
    def takes_turns(self) -> bool:
        return True


@final
class _Random(AbstractPolicy):
    env: AbstractEnv

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        return random_action(self.env, obs, key=key), memory, None
