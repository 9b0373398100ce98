"""Scoring a sequence of actions by rolling it out in a model."""

from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from ..backend._random import split
from ..core._env import AbstractEnv, State, check_is_env, refuse_turns
from ..support._arguments import as_coefficient, as_count
from ..support._tree import as_arrays, conform, default_float
from ..support._types import Coefficient, Count, Key, Number, Obs, Scalar, Tree


@final
class ModelScore(eqx.Module):
    env: AbstractEnv
    state: State
    gamma: Coefficient
    terminal_value: Callable[[Obs], ArrayLike] | None
    num_particles: int = eqx.field(static=True)

    def __call__(self, actions: ArrayLike, key: Key) -> Scalar:
        actions = jnp.asarray(actions)
        if self.num_particles == 1:
            return self._rollout_return(actions, key)
        keys = split(key, self.num_particles)
        return jax.vmap(self._rollout_return, (None, 0))(actions, keys).mean()

    def _rollout_return(self, actions: Array, key: Key) -> Scalar:
        zero = jnp.zeros((), default_float())

        def step(carry: Tree, x: tuple[Array, Key]) -> tuple[Tree, Obs]:
            state, total, discount = carry
            state, step = self.env.step(state, x[0], key=x[1])
            # After a termination the model's output is arbitrary, and may be NaN.
            total += jnp.where(discount == 0, 0, discount * conform(step.reward, zero, "reward"))
            discount = jnp.where(step.terminated, 0, discount * self.gamma)
            return (state, total, discount), step.obs

        steps = actions, split(key, len(actions))
        (_, total, discount), obs = jax.lax.scan(step, (self.state, zero, zero + 1), steps)
        if self.terminal_value is None:
            return total
        value = self.terminal_value(jax.tree.map(lambda x: x[-1], obs))
        value = conform(value, zero, "terminal_value")
        return total + jnp.where(discount == 0, 0, discount * value)


def model_score(
    env: AbstractEnv,
    state: State,
    *,
    gamma: Number = 1.0,
    terminal_value: Callable[[Obs], ArrayLike] | None = None,
    num_particles: Count = 1,
) -> Callable[[Array, Key], Scalar]:
    """Returns `score(actions, key)`: the discounted return of `actions` in `env` from `state`.

    The sum stops at a termination, and ignores time limits.

    Args:
        env: An `AbstractEnv`, true or learned.
        state: A state of `env`.
        gamma: The discount, from 0 to 1.
        terminal_value: If given, `terminal_value(obs)` of the last observation is added,
            discounted, unless the episode has terminated.
        num_particles: The score is the mean of this many rollouts, for a stochastic model.
    """
    check_is_env(env)
    refuse_turns(env, "A sampling planner")
    gamma = as_coefficient(gamma, "gamma", high=1.0)
    particles = as_count(num_particles, "num_particles")
    return ModelScore(env, as_arrays(state), gamma, terminal_value, particles)
